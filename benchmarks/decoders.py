"""Models of speech and text, on sentences that calibration did not see.

usage: python benchmarks/decoders.py [--keep FOLDER] [--only NAME...] [--llama-cpp BENCH GGUF]

It needs espeak-ng, and qemu for the Cortex-A76. BENCH is llama.cpp's llama-bench, and GGUF its
Q8_0 file of SmolLM2.
"""

import argparse
import ast
import json
import math
import os
import re
import shlex
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnxruntime
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic
from scipy.io import wavfile

import emulators
import peak_memory
import truths
from quant_export_ncnn import run, verify
from quant_export_ncnn._tasks.sequences import edit_distance
from quantizers import header, row

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from chat import sequences
from stepping import Decoder

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAST, STEPS, TURNS, FAR, WINDOWS = 256, 24, 5, 2000, 12
COMMAND = str(Path(sys.executable).with_name("quant-ncnn"))
PIPER_RATE = 22050
# Optimum needs an older transformers than the workspace has.
OPTIMUM = "optimum-onnx==0.1.0 optimum==2.1.* transformers==4.57.* huggingface_hub<1"
OPTIMUM += " tokenizers==0.22.* requests urllib3 charset_normalizer"


def unseen_texts() -> list[str]:
    """The docstrings of Python's own modules, the longest first."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    found = (ast.get_docstring(ast.parse(x.read_bytes())) or "" for x in files)
    return sorted(found, key=len, reverse=True)


def sentences(texts: list[str], count: int) -> list[str]:
    every = (x for text in texts for x in re.split(r"(?<=\.) ", " ".join(text.split())))
    plain = (x for x in every if re.fullmatch(r"[A-Z][a-z]*(,? [a-z]+){7,20}\.", x))
    return list(dict.fromkeys(plain))[:count]


def exported(work: Path) -> Path:
    if not (folder := work / "smol").exists():
        place = "--quiet", "--no-deps", "--python", sys.executable, "--target", work / "optimum"
        subprocess.run(["uv", "pip", "install", *place, *OPTIMUM.split()], check=True)
        command = "optimum.commands.optimum_cli", "export", "onnx", "--model", SMOL, folder
        environment = os.environ | {"PYTHONPATH": str(work / "optimum")}
        subprocess.run([sys.executable, "-m", *command], env=environment, stdout=2, check=True)
    return folder


def quantized(model: Path | str, data: Path, out: Path, *options: str) -> peak_memory.Cost:
    if not (kept := out.with_suffix(".cost")).exists():
        command = [COMMAND, "quantize", str(model), "--data", str(data), "--out", str(out)]
        kept.write_text(json.dumps(peak_memory.measure([*command, "--require=nothing", *options])))
    return peak_memory.Cost(*json.loads(kept.read_text()))


def verdict(out: Path) -> str:
    return str(json.loads((out / "report.json").read_bytes())["verdict"])


class InOnnxRuntime:
    """A decoder with the calls of `Decoder`."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)
        self.restart()

    def restart(self) -> None:
        inputs = [x for x in self.session.get_inputs() if x.name.startswith("past")]
        self.caches = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), "f") for x in inputs}

    def feed(self, tokens: Any) -> dict[str, Any]:
        start = next(iter(self.caches.values())).shape[2]
        positions = np.arange(start, end := start + len(tokens))[None]
        given = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, end), np.int64)}
        return {**given, "position_ids": positions, **self.caches}

    def step(self, tokens: Any) -> Any:
        logits, *caches = self.session.run(None, self.feed(tokens))
        self.caches = dict(zip(self.caches, caches, strict=True))
        return logits[0]


def perplexity(logits: list[Any], windows: list[Any]) -> float:
    losses = [
        np.mean(np.logaddexp.reduce(x[:-1], -1) - x[np.arange(len(ids) - 1), ids[1:]])
        for x, ids in zip(logits, windows, strict=True)
    ]
    return math.exp(np.mean(losses))


def tokens_a_second(model: Decoder | InOnnxRuntime, ids: Any) -> float:
    model.restart()
    model.step(ids[:PAST])
    start = time.perf_counter()
    for token in ids[PAST : PAST + STEPS]:
        model.step([token])
    return STEPS / (time.perf_counter() - start)


def in_llama_cpp(bench: Path, gguf: Path) -> float:
    options = f"-t 1 -p 0 -n {STEPS} -d {PAST} -r 1 -o json".split()
    return float(json.loads(subprocess.check_output([bench, "-m", gguf, *options]))[0]["avg_ts"])


def print_smol(work: Path, llama_cpp: list[Path]) -> None:
    onnx, out, theirs = exported(work) / "model.onnx", work / "smol-int8", work / "dynamic.onnx"
    tokenizer = transformers.AutoTokenizer.from_pretrained(onnx.parent)
    np.save(work / "tokens.npy", sequences(tokenizer, [*topics.values()]))
    cost = quantized(onnx, work / "tokens.npy", out)
    if not theirs.exists():
        quantize_dynamic(onnx, theirs)
    windows = sequences(tokenizer, unseen_texts())[:WINDOWS]
    text, floats, dynamic = np.concatenate(windows), InOnnxRuntime(onnx), InOnnxRuntime(theirs)

    def in_onnxruntime(model: InOnnxRuntime) -> float:
        return perplexity([(model.restart(), model.step(x))[1] for x in windows], windows)  # type: ignore[func-returns-value]

    exact, ours = in_onnxruntime(floats), [x["logits"][0] for x in run(out, windows)]
    models = Decoder(out / "float.param", 1), Decoder(out / "model.param", 1), dynamic
    rows: dict[str, tuple[Path, float | None, Callable[[], float]]] = {
        "Float, in ncnn": (out / "float.bin", exact, lambda: tokens_a_second(models[0], text)),
        "Ours": (
            out / "model.bin",
            perplexity(ours, windows),
            lambda: tokens_a_second(models[1], text),
        ),
        "ONNX Runtime's dynamic int8": (
            theirs,
            in_onnxruntime(dynamic),
            lambda: tokens_a_second(dynamic, text),
        ),
    }
    if llama_cpp:
        rows["llama.cpp's Q8_0"] = llama_cpp[1], None, lambda: in_llama_cpp(*llama_cpp)
    turns = [[speed() for *_, speed in rows.values()] for _ in range(TURNS)]
    header(
        "SmolLM2-135M", "Perplexity over float's", "Size over the ONNX file's", "Tokens a second"
    )
    for (name, (file, figure, _)), speeds in zip(rows.items(), np.transpose(turns), strict=True):
        size, ratio = file.stat().st_size / onnx.stat().st_size, figure and figure / exact
        row(
            name, f"{ratio:.3f}" if ratio else "", f"{size:.2f}", f"{statistics.median(speeds):.1f}"
        )
    floats.restart()
    for start in range(0, FAR, 250):
        floats.step(text[start : start + 250])
    steps = [(floats.feed([x]), floats.step([x]))[0] for x in text[FAR : FAR + 8]]
    found = verify(out, steps, emulators.command("armv8.2"), timeout=600)
    print(
        f"\nIt took {cost.seconds:.0f} s and {cost.peak_mib / 1024:.1f} GiB, and the verdict is "
        f"{verdict(out)}. At position {FAR:,}, the logits have {found['sqnr_db']:.1f} dB on the "
        f"A76 and {found['here_sqnr_db']:.1f} dB on x86."
    )


def spoken(texts: list[str], folder: Path) -> list[Path]:
    folder.mkdir(exist_ok=True)
    voices, paths = ("en-us", "en-gb", "en-us+f3"), [folder / f"{i}.wav" for i in range(len(texts))]
    for index, (text, path) in enumerate(zip(texts, paths, strict=True)):
        voice = voices[index % len(voices)]
        subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "-w", path, text], check=True)
    return paths


def spoken_by_piper(texts: list[str], folder: Path) -> list[Path]:
    folder.mkdir(exist_ok=True)
    (model, ids), paths = _piper(), [folder / f"{i}.wav" for i in range(len(texts))]
    onnxruntime.set_seed(0)
    session = onnxruntime.InferenceSession(model)
    for text, path in zip(texts, paths, strict=True):
        wavfile.write(path, PIPER_RATE, session.run(None, _phonemes(text, ids))[0].ravel())
    return paths


def _words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def print_whisper(work: Path, _: object) -> None:
    import transcribe

    if not (out := work / "whisper").joinpath("decoder").exists():
        transcribe.build(spoken(sentences([*topics.values()], 32), work / "heard"), out)
    models = [transcribe.Whisper(out, name, 1) for name in ("float.param", "model.param")]
    said = [*map(_words, texts := sentences(unseen_texts(), 30))]
    header("Voice", "Words that differ from float's", "Wrong in float", "Wrong in int8", "Speed")
    for voice, speak in (("Piper", spoken_by_piper), ("espeak-ng", spoken)):
        sounds, results, seconds = speak(texts, work / voice), [], []
        for model in models:
            start = time.perf_counter()
            results.append([_words(model.transcribe(x)) for x in sounds])
            seconds.append(time.perf_counter() - start)
        pairs = results, (said, results[0]), (said, results[1])
        shares = (sum(map(edit_distance, a, b)) / sum(map(len, a)) for a, b in pairs)
        row(voice, *(f"{x:.1%}" for x in shares), f"{seconds[0] / seconds[1]:.2f}")
    sizes = [
        sum(x.stat().st_size for x in out.glob(f"*/{name}.bin")) for name in ("float", "model")
    ]
    print(
        f"\nwhisper-tiny has {sizes[1] / sizes[0]:.2f} of its size. The verdicts are "
        f"{verdict(out / 'encoder')} and {verdict(out / 'decoder')}."
    )


def _piper() -> tuple[str, dict[str, list[int]]]:
    """The voice's model, and the numbers of its phonemes."""
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model, config = (hf_hub_download("rhasspy/piper-voices", name + x) for x in ("", ".json"))
    return model, json.loads(Path(config).read_bytes())["phoneme_id_map"]


def _phonemes(text: str, ids: dict[str, list[int]]) -> dict[str, Any]:
    said = subprocess.check_output(["espeak-ng", "-q", "--ipa", "-v", "en-us", text], text=True)
    symbols = ["^", *(x for x in " ".join(said.split()) if x in ids), "."]
    numbers = [n for x in symbols for n in (*ids[x], *ids["_"])] + ids["$"]
    return {"input": [numbers], "input_lengths": [len(numbers)], "scales": [0.667, 1, 0.8]}


def print_piper(work: Path, _: object) -> None:
    (model, ids), out = _piper(), work / "piper"
    (data := work / "phonemes").mkdir(exist_ok=True)
    for index, text in enumerate(sorted(sentences([*topics.values()], 200), key=len)[:32]):
        np.savez(data / f"{index}.npz", **_phonemes(text, ids))
    lines = subprocess.check_output([COMMAND, "inspect", model], text=True).splitlines()
    options = shlex.split(lines[1 + next(i for i, x in enumerate(lines) if "'dec'" in x)])
    quantized(model, data, out, *options)

    import onnx

    whole = onnx.load(model)
    whole.graph.output.add().name = options[1]
    session = onnxruntime.InferenceSession(whole.SerializeToString())
    pairs = [session.run(None, _phonemes(x, ids)) for x in sentences(unseen_texts(), 8)]
    ours = [next(iter(x.values())) for x in run(out, [latent for _, latent in pairs])]
    expected, actual = (
        [{"": np.hstack([*map(_spectrum, some)])}] for some in ([x for x, _ in pairs], ours)
    )
    report = json.loads((out / "report.json").read_bytes())
    print(
        f"\nPiper's vocoder: the verdict is {verdict(out)}, at a spectral SQNR of "
        f"{report['task']['measures'][0]['value']:.1f} dB. On other sentences it has "
        f"{truths.sqnr(expected, actual):.1f} dB."
    )


def _spectrum(sound: Any) -> Any:
    import scipy.signal

    return np.abs(scipy.signal.stft(np.ravel(sound), nperseg=1024)[2])


def print_distilgpt2(*_: object) -> None:
    import torch

    from quant_calib_runner import calibrate
    from quant_dbr import convert, prepare
    from quant_observers import get_qconfig

    name = "distilbert/distilgpt2"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    seen, unseen = (
        [torch.tensor(ids[None]) for ids in sequences(tokenizer, texts)[:WINDOWS]]
        for texts in ([*topics.values()], unseen_texts())
    )
    calibrate(prepared := prepare(model, {"": get_qconfig("x86")}, (seen[0],)), seen)
    with torch.no_grad():
        before, after = (
            math.exp(np.mean([float(x(ids, labels=ids).loss) for ids in unseen]))
            for x in (model, convert(prepared))
        )
    print(f"\ndistilgpt2's perplexity: {before:.1f} to {after:.1f}, or {after / before:.3f}.")


def main() -> None:
    parts: dict[str, Callable[..., None]] = {
        "smol": print_smol,
        "whisper": print_whisper,
        "piper": print_piper,
    }
    parts["distilgpt2"] = print_distilgpt2
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="to go on from what is there")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--llama-cpp", type=Path, nargs=2, metavar=("BENCH", "GGUF"))
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        (work := (given.keep or Path(name)).resolve()).mkdir(exist_ok=True)
        for part in given.only:
            parts[part](work, given.llama_cpp)


if __name__ == "__main__":
    main()
