"""A vision and a text transformer for `--target x86`: accuracy, and speed on this CPU.

usage: python benchmarks/encoders.py PHOTOS
"""

import argparse
import os
import random
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnxruntime

import peers
import scoring
from phones import timm_onnx
from quant_export_ncnn import Report, quantize, run
from quantizers import header, row
from run import split_photos

Sample = dict[str, np.ndarray]
TOKENS = 128


def _sentences(count: int) -> list[Sample]:
    """Random words of the vocabulary, each sample with all its tokens in use."""
    chance, ones = random.Random(0), np.ones((1, TOKENS), np.int64)
    rows = ([101, *chance.choices(range(2000, 12000), k=TOKENS - 2), 102] for _ in range(count))
    return [
        {"input_ids": np.array([x]), "attention_mask": ones, "token_type_ids": 0 * ones}
        for x in rows
    ]


def _in_ncnn(param: Path, report: Report, sample: Sample) -> scoring.Model:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = 1
    if net.load_param(str(param)) or net.load_model(str(param.with_suffix(".bin"))):
        raise RuntimeError(f"ncnn cannot load {param}")
    feed = {
        x["ncnn_name"]: sample[x["onnx_name"]][0].astype(x["ncnn_dtype"]) for x in report["inputs"]
    }

    def forward(_: np.ndarray) -> np.ndarray:
        with net.create_extractor() as extractor:
            for blob, values in feed.items():
                extractor.input(blob, ncnn.Mat(values).clone())
            return np.array(extractor.extract("out0")[1])

    return forward


def print_transformers(calibration: list[Path], evaluation: list[Path], work: Path) -> None:
    from huggingface_hub import hf_hub_download

    header("Model", "Linear layers", "SQNR", "Speed over float.param", "Over pnnx's float")
    vit, text = "vit_tiny_patch16_224.augreg_in21k_ft_in1k", _sentences(64)
    photos = [
        [{"x": peers.load_photo(x)} for x in some] for some in (calibration, evaluation[:100])
    ]
    minilm = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    for name, path, (seen, unseen) in (
        ("ViT-tiny", timm_onnx(vit, work / "vit.onnx"), photos),
        (f"MiniLM, {TOKENS} tokens", minilm, [text[:48], text[48:]]),
    ):
        session = onnxruntime.InferenceSession(path)
        expected = np.stack([session.run(None, x)[0].ravel() for x in unseen])
        # pnnx converts the ViT only from torch's old exporter, and MiniLM is float.param as it is.
        peer = None
        if path != minilm:
            peer = peers.with_pnnx(timm_onnx(vit, work / "old.onnx", False), seen[0], work / "pnnx")
        for form, release in (("Gemm, the default", None), ("1x1 convolutions", 20240820)):
            out = work / f"{name}-{release}"
            shape = {name: x.shape for name, x in seen[0].items()}
            report = quantize(path, seen, out, target="x86", min_ncnn=release, shape=shape)
            actual = np.stack([next(iter(x.values())).ravel() for x in run(out, unseen)])
            params = out / "model.param", out / "float.param", peer or out / "float.param"
            int8, *floats = (_in_ncnn(x, report, seen[0]) for x in params)
            speeds = (f"{scoring.speedup(x, int8, actual):.2f}" for x in floats)
            row(name, form, f"{scoring.accuracy(expected, actual)[0]:.1f} dB", *speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    calibration, evaluation = split_photos(parser.parse_args().photos)
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        print_transformers(calibration, evaluation, Path(name))


if __name__ == "__main__":
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    main()
