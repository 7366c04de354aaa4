"""Each verdict beside the truth on unseen data, and how often a met budget holds.

usage: python benchmarks/verdicts.py SHARED [--only PART...] [--run NAME...] [--budget MODEL.onnx]

SHARED has zoo/, detection/, photos/ and cases/verdicts/. Each model is quantized with no
option, and with every layer in int8 at two efforts, which ruins some. With --budget, an ImageNet
classifier is instead quantized on 20 subsets of the photos.
"""

import argparse
import random
import tempfile
import warnings
import wave
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ncnn
import numpy as np
import onnxruntime
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image

import detectors
import peers
import rendered
import scoring
import truths
from figures import ALL_INT8
from quant_export_ncnn import Report, quantize
from quantizers import header, row
from scoring import Array

Sample = list[Array]  # One array for each input but the states.
Split = tuple[list[Sample], list[Sample]]

RUNS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "int8-fast": {**ALL_INT8, "effort": "fast"},
    "int8": ALL_INT8,
}


class Case(NamedTuple):
    """A model, and the figure from which a user would call it usable, and below which ruined."""

    model: Path
    data: Callable[[], Split]
    truth: Callable[[truths.Results, truths.Results], float]
    usable: float
    ruined: float
    unit: str


def _photos(folder: Path, size: tuple[int, int], mean: Any, std: Any, bgr: bool = False) -> Split:
    def load(path: Path) -> Sample:
        pixels = np.array(Image.open(path).convert("RGB").resize(size))[..., :: -1 if bgr else 1]
        return [((pixels - mean) / std).transpose(2, 0, 1)[None].astype("f")]

    if (folder / "calibration").is_dir():
        seen, unseen = (sorted((folder / x).iterdir()) for x in ("calibration", "evaluation"))
    else:
        unseen = (every := sorted(folder.iterdir()))[::3]
        seen = [path for path in every if path not in unseen]
    return [*map(load, seen)], [*map(load, unseen)]


def sound_frames(zoo: Path, kind: str) -> Split:
    """The frames of one sound file, of which the last third is unseen."""
    with wave.open(str(zoo / "noisy_speech_16k.wav")) as file:
        sound = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
    blocks = np.lib.stride_tricks.sliding_window_view(sound, 512)[
        :: 256 if kind == "gtcrn" else 128
    ]
    if kind == "gtcrn":
        spectra = np.fft.rfft(blocks * np.hanning(513)[:-1] ** 0.5)
        frames = np.stack([spectra.real, spectra.imag], 2)[:, None, :, None]
    else:
        frames = np.abs(spectra := np.fft.rfft(blocks)).astype("f")[:, None, None]
    if kind == "dtln_2":  # It takes what the first stage has masked.
        session, state = (
            onnxruntime.InferenceSession(zoo / "dtln_1.onnx"),
            np.zeros((1, 2, 128, 2), "f"),
        )
        for index, frame in enumerate(frames):
            mask, state = session.run(None, {"input_2": frame, "input_3": state})
            spectra[index] *= mask.ravel()
        frames = np.fft.irfft(spectra)[:, None, None]
    samples = [[frame.astype("f")] for frame in frames]
    return samples[: len(samples) * 2 // 3], samples[len(samples) * 2 // 3 :]


def _drawn(draw: Callable[[random.Random], Sample], seen: int, unseen: int) -> Split:
    rng = random.Random(0)
    return [draw(rng) for _ in range(seen)], [draw(rng) for _ in range(unseen)]


def _tokens() -> Split:
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def draw(rng: random.Random) -> Sample:
        found = tokenizer(rendered.sentence(rng, rng.randint(4, 24)), return_tensors="np")
        return [found[name] for name in ("input_ids", "attention_mask", "token_type_ids")]

    return _drawn(draw, 48, 48)


def _stored(model: Path) -> Split:
    samples = [[x] for x in np.load(model.with_suffix(".npz"))["x"]]
    return samples[: len(samples) * 3 // 4], samples[len(samples) * 3 // 4 :]


def cases(shared: Path) -> Iterator[Case]:
    zoo, detection, small = shared / "zoo", shared / "detection", shared / "cases/verdicts"
    scenes, faces = partial(_photos, detection), partial(_photos, zoo / "faces")
    mean, std = np.array(peers.MEAN), np.array(peers.STD)

    def fastestdet(outputs: truths.Outputs) -> Array:
        return detectors.decode_fastestdet({name: x[None] for name, x in outputs.items()})

    for model, data, decode, least in (
        (
            detection / "fastestdet.onnx",
            partial(scenes, (352, 352), 0, 255, True),
            fastestdet,
            0.65,
        ),
        (
            detection / "ultraface.onnx",
            partial(scenes, (320, 240), 127, 128),
            detectors.decode_ultraface,
            0.7,
        ),
        (zoo / "yunet_320.onnx", partial(scenes, (320, 320), 0, 1, True), truths.yunet, 0.6),
        (
            zoo / "nanodet_m.param",
            partial(scenes, (320, 320), mean[::-1], std[::-1], True),
            truths.nanodet,
            0.4,
        ),
        (zoo / "yolox_nano.param", partial(scenes, (416, 416), 0, 1, True), truths.yolox, 0.3),
    ):
        yield Case(model, data, truths.boxes_shared(decode, least), 95, 85, "% of boxes")
    mask = truths.foreground_iou, 95, 85, "% IoU"
    yield Case(zoo / "mp_selfie.onnx", partial(scenes, (256, 256), 0, 255), *mask)
    points = 95, 80, "% of points"
    yield Case(
        zoo / "mp_facemesh.onnx",
        partial(faces, (192, 192), 0, 255),
        truths.landmarks_in_place,
        *points,
    )
    yield Case(
        zoo / "openseeface_lm0.onnx",
        partial(faces, (224, 224), mean, std),
        truths.peaks_in_place,
        *points,
    )
    for name, side in (("safmnpp_x4.onnx", 128), ("waifu2x_photo_x2.param", 156)):
        yield Case(
            zoo / name, partial(scenes, (side, side), 0, 255), truths.psnr, 38, 28, " dB PSNR"
        )
    for name in ("dtln_1", "dtln_2", "gtcrn"):
        yield Case(
            zoo / f"{name}.onnx", partial(sound_frames, zoo, name), truths.sqnr, 25, 10, " dB"
        )
    pages = partial(_drawn, lambda rng: [rendered.page(rng, 224, 160)], 48, 24)
    yield Case(rendered.pp_ocr("det"), pages, *mask)
    lines = partial(_drawn, lambda rng: [rendered.line(rng, rng.randint(1, 3))], 48, 100)
    yield Case(rendered.pp_ocr("rec"), lines, truths.lines_read, 95, 70, "% of lines")
    minilm = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    yield Case(minilm, _tokens, truths.pooled_cosine, 99, 95, "% cosine")
    for model in sorted(small.glob("*.onnx")):
        truth = {"rare_foreground": mask, "zero_state": (truths.sqnr, 25, 10, " dB")}
        yield Case(
            model,
            partial(_stored, model),
            *truth.get(model.stem, (truths.explained, 98, 75, "% R²")),
        )


def in_ncnn(param: Path, report: Report, samples: Sequence[Sample]) -> list[truths.Outputs]:
    """In stock ncnn. The further outputs feed the inputs that the samples leave out, in order."""
    net, results = ncnn.Net(), list[truths.Outputs]()
    net.opt.num_threads = 1
    net.load_param(str(param))
    net.load_model(str(param.with_suffix(".bin")))
    entries = report["inputs"]
    states = [np.zeros(x["shape"], "f") for x in entries[len(samples[0]) :]]  # type: ignore[arg-type]
    for sample in samples:
        with net.create_extractor() as extractor:
            for entry, x in zip(entries, (*sample, *states), strict=True):
                x = (
                    x.reshape([size or -1 for size in entry["shape"]])
                    if x.ndim != len(entry["shape"])
                    else x
                )
                x = x if entry["ncnn_drops_axis"] is None else x.squeeze(entry["ncnn_drops_axis"])
                x = np.ascontiguousarray(x, entry["ncnn_dtype"])
                extractor.input(entry["ncnn_name"], ncnn.Mat(x).clone())
            ports = report["outputs"]
            found = {x["onnx_name"]: np.array(extractor.extract(x["ncnn_name"])[1]) for x in ports}
        states = [
            x.reshape(old.shape) for x, old in zip([*found.values()][1:], states, strict=False)
        ]
        results.append(found)
    return results


def judge(case: Case, run: str, out: Path) -> None:
    seen, unseen = case.data()
    shape = seen[0][0].shape if case.model.suffix == ".param" else None
    report = quantize(case.model, [*map(tuple, seen)], out, shape=shape, **RUNS[run])
    figure = case.truth(*(in_ncnn(out / f"{x}.param", report, unseen) for x in ("float", "model")))
    truth = "usable" if figure >= case.usable else "ruined" if figure < case.ruined else "between"
    task, output = report["task"], report["outputs"][0]
    graded = next((x for x in task["measures"] if x["grades"]), None) if task else None
    if graded:
        basis = f"{graded['name']} {graded['value']:.1f}"
    else:
        basis = f"{output['sqnr_db']:.1f} dB, or {output['variation_db']:.1f} dB of its variation"
    is_false = (truth, report["verdict"]) in (("usable", "poor"), ("ruined", "good"))
    verdict = f"**{report['verdict']}**" if is_false else report["verdict"]
    assert report["comparison"]
    floats, ours, *_ = (x["work"] or 0 for x in report["comparison"]["models"])
    name = "MiniLM" if case.model.stem == "model" else case.model.stem
    row(
        name,
        run,
        task["name"] if task else "",
        basis,
        verdict,
        f"{truth}, {figure:.1f}{case.unit}",
        f"{ours / floats:.2f}" if run == "defaults" else "",
    )


def hold_budgets(model: Path, photos: Path, most: float, run: str, out: Path) -> None:
    samples = [peers.load_photo(path) for path in sorted(photos.rglob("*/*.*"))]
    expected, met, held = scoring.logits(scoring.in_onnxruntime(model), samples), 0, 0
    header("Run", "Met", "Int8 layers", "Reported drop", "Drop on the others")
    for seed in range(20):
        seen, unseen = np.split(np.random.default_rng(seed).permutation(len(samples)), [100])
        report = quantize(model, [samples[i] for i in seen], out, max_drop=most, **RUNS[run])
        actual = scoring.logits(scoring.in_ncnn(out / "model.param"), [samples[i] for i in unseen])
        [goal], drop = report["budget"], 100 - scoring.accuracy(expected[unseen], actual)[1]
        met, held = met + goal["met"], held + (goal["met"] and drop <= most)
        count = sum(layer["precision"] == "int8" for layer in report["layers"])
        row(str(seed), str(goal["met"]), str(count), f"{goal['reached']:.2f}", f"{drop:.2f}")
    print(f"\n--max-drop {most:g} was reported as met {met} times of 20, and held {held} of those.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], metavar="PART", help="parts of paths")
    parser.add_argument("--run", nargs="+", choices=RUNS, default=[*RUNS])
    parser.add_argument("--budget", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--max-drop", type=float, default=2)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        if given.budget:
            photos = given.shared / "photos"
            hold_budgets(given.budget, photos, given.max_drop, given.run[0], Path(name))
            return
        header("Model", "Run", "Task", "Measured", "Verdict", "Truth", "Estimated work")
        for case in (x for x in cases(given.shared) if any(y in str(x.model) for y in given.only)):
            for run in given.run:
                judge(case, run, Path(name))


if __name__ == "__main__":
    main()
