"""quant-ncnn beside ONNX Runtime's quantizer, ppq and NNCF: accuracy, time and memory."""

import json
import random
import statistics
import sys
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil

import peers
import scoring
from peak_memory import Cost, measure

ALL_INT8 = ["--target", "cpu", "--prefer", "size"]  # As the peers have it.
OURS = {
    "`--effort fast`": [*ALL_INT8, "--effort", "fast"],
    "`--effort default`": ALL_INT8,
    "`--effort best`": [*ALL_INT8, "--effort", "best"],
    "`--engine ppq`": [*ALL_INT8, "--engine", "ppq"],
}
PEERS = {"ONNX Runtime, percentile": "onnxruntime", "ppq alone, up to its table": "ppq"}
RACED = [*PEERS]
if find_spec("nncf"):  # `nox -s bench` installs it.
    PEERS["NNCF, in OpenVINO"] = "nncf"
FAST, DEFAULT, BEST = "`--effort fast`", "`--effort default`", "`--effort best`"
SUBSETS = 5
PREPROCESSING = [
    *("--resize", str(peers.RESIZE), "--crop", str(peers.CROP)),
    *("--mean", ",".join(map(str, peers.MEAN)), "--std", ",".join(map(str, peers.STD))),
]


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def spread(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return f"{statistics.median(ordered):.2f} ({ordered[0]:.2f} to {ordered[-1]:.2f})"


class Comparison:
    """For one classifier of 224 x 224 photos."""

    def __init__(self, title: str, model: Path, calibration: Sequence[Path], folder: Path) -> None:
        self._title, self._model, self._photos, self._folder = title, model, calibration, folder
        self._costs: dict[str, list[Cost]] = {}
        self._passes: list[tuple[float, float]] = []

    def _listing(self, photos: Sequence[Path]) -> str:
        path = self._folder / "photos.txt"
        path.write_text("\n".join(str(x.resolve()) for x in photos))
        return str(path)

    def _out(self, name: str) -> Path:
        return self._folder / str([*OURS, *PEERS].index(name))

    def _run(self, name: str, photos: Sequence[Path] = ()) -> Cost:
        print(f"{self._title}: {name}...", file=sys.stderr)
        model, data, out = (
            str(self._model),
            self._listing(photos or self._photos),
            str(self._out(name)),
        )
        if name in PEERS:
            return measure(
                [sys.executable, peers.__file__, PEERS[name], model, data, f"{out}.onnx"]
            )
        command = [str(Path(sys.executable).with_name("quant-ncnn")), "quantize", model]
        return measure(
            [
                *command,
                "--data",
                data,
                "--out",
                out,
                *PREPROCESSING,
                *OURS[name],
                "--require=nothing",
            ]
        )

    def race(self, turns: int) -> None:
        """Our efforts, the peers and the bare forward passes take turns, since machines drift."""
        samples = [peers.load_photo(path) for path in self._photos]
        for _ in range(turns):
            for name in (FAST, *RACED, DEFAULT):
                self._costs.setdefault(name, []).append(self._run(name))
                if name == FAST:
                    param, cores = self._out(FAST) / "float.param", psutil.cpu_count() or 1
                    one, every = (scoring.in_ncnn(param, threads) for threads in (1, cores))
                    self._passes.append(
                        (scoring.seconds(one, samples), scoring.seconds(every, samples))
                    )

    def print_results(self, evaluation: Sequence[Path]) -> None:
        samples = [peers.load_photo(path) for path in evaluation]
        expected = scoring.logits(scoring.in_onnxruntime(self._model), samples)
        header(self._title, "SQNR", "Agreement", "Int8 layers", "Size", "Speed", "Time", "Memory")
        for name in (x for x in (*OURS, *PEERS) if x != BEST):
            costs, out = self._costs.get(name) or [self._run(name)], self._out(name)
            cells = [""] * 5
            if name in OURS:
                model = scoring.in_ncnn(out / "model.param")
                sizes = [(out / f"{x}.bin").stat().st_size for x in ("model", "float")]
                faster = scoring.speedup(scoring.in_ncnn(out / "float.param"), model, samples[0])
                cells[2:] = _int8_layers(out), f"{sizes[0] / sizes[1]:.3f}", f"{faster:.2f}"
            elif PEERS[name] == "onnxruntime":
                model = scoring.in_onnxruntime(out.with_suffix(".onnx"))
            elif PEERS[name] == "nncf":
                model = scoring.in_openvino(out.with_suffix(".xml"))
            if PEERS.get(name) != "ppq":
                sqnr, agreement = scoring.accuracy(expected, scoring.logits(model, samples))
                cells[:2] = f"{sqnr:.1f} dB", f"{agreement:.1f}%"
            seconds = statistics.median(cost.seconds for cost in costs)
            row(name, *cells, f"{seconds:.0f} s", f"{max(x.peak_mib for x in costs):,} MiB")

    def print_best(self, evaluation: Sequence[Path]) -> None:
        samples, figures, costs = [peers.load_photo(path) for path in evaluation], [], []
        expected = scoring.logits(scoring.in_onnxruntime(self._model), samples)
        for name in (DEFAULT, BEST):
            costs.append(self._run(name))
            model = scoring.in_ncnn(self._out(name) / "model.param")
            figures.append(scoring.accuracy(expected, scoring.logits(model, samples))[0])
        header(BEST, "SQNR", "Over `default`", "Int8 layers", "Time over `default`", "Memory")
        row(
            *(self._title, f"{figures[1]:.1f} dB", f"{figures[1] - figures[0]:+.1f} dB"),
            _int8_layers(self._out(BEST)),
            *(f"{costs[1].seconds / costs[0].seconds:.1f}", f"{costs[1].peak_mib:,} MiB"),
        )

    def print_steadiness(self, evaluation: Sequence[Path]) -> None:
        """Each subset leaves out another fifth of the photos."""
        samples, figures = [peers.load_photo(path) for path in evaluation], []
        expected = scoring.logits(scoring.in_onnxruntime(self._model), samples)
        photos = random.Random(0).sample(self._photos, len(self._photos))
        for start in range(SUBSETS):
            self._run(DEFAULT, [x for i, x in enumerate(photos) if i % SUBSETS != start])
            model = scoring.in_ncnn(self._out(DEFAULT) / "model.param")
            figures.append(scoring.accuracy(expected, scoring.logits(model, samples))[0])
        header(f"{self._title}, {DEFAULT}", "SQNR in dB", "Spread")
        each = ", ".join(f"{x:.1f}" for x in figures)
        row(f"{SUBSETS} subsets of the photos", each, f"{max(figures) - min(figures):.1f} dB")

    def print_ratios(self) -> None:
        fast = self._costs[FAST]
        header(f"{self._title}, `--effort fast`", "Ratio")
        pairs = zip(self._costs[DEFAULT], self._costs[RACED[0]], strict=True)
        row(f"`default`: time over {RACED[0]}", spread(a.seconds / b.seconds for a, b in pairs))
        for name in RACED:
            ratios = (a.seconds / b.seconds for a, b in zip(self._costs[name], fast, strict=True))
            row(f"Times as fast as {name}", spread(ratios))
        stages = [x.lines["Checking each layer..."] - x.lines["Calibrating..."] for x in fast]
        for index, threads in enumerate(("one thread", "all cores")):
            ratios = (a / b[index] for a, b in zip(stages, self._passes, strict=True))
            row(f"Calibration, over the float passes on {threads}", spread(ratios))
        more = self._run(FAST, [*self._photos] * 10)
        row("Ten times the photos: time", spread(more.seconds / x.seconds for x in fast))
        row("Ten times the photos: memory", spread(more.peak_mib / x.peak_mib for x in fast))


def print_detector(model: Path, photos: Sequence[Path], size: int, turns: int) -> None:
    """What the default effort costs at the size of a detector's input."""
    listing, out = model.with_suffix(".txt"), model.with_suffix("")
    listing.write_text("\n".join(str(x.resolve()) for x in photos))
    command = [Path(sys.executable).with_name("quant-ncnn"), "quantize", model, "--data", listing]
    samples = [np.random.default_rng(0).random((1, 3, size, size), np.float32)] * len(photos)
    costs, ratios = [], []
    for _ in range(turns):
        costs.append(measure([*map(str, (*command, "--out", out, "--require=nothing"))]))
        passes = scoring.seconds(scoring.in_ncnn(out / "float.param"), samples)
        ratios.append(costs[-1].seconds / passes)
    header("Detector", "Int8 layers", "Time", "Over the float passes on one thread", "Memory")
    row(
        f"YOLO11n at {size}",
        _int8_layers(out),
        f"{statistics.median(x.seconds for x in costs):.0f} s",
        spread(ratios),
        f"{max(x.peak_mib for x in costs):,} MiB",
    )


def _int8_layers(out: Path) -> str:
    layers = json.loads((out / "report.json").read_text())["layers"]
    return f"{sum(layer['precision'] == 'int8' for layer in layers)} of {len(layers)}"
