"""quant-ncnn on a real text detector, recogniser and sentence encoder, and on audio and YOLO."""

import random
import warnings

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn

from quant_export_ncnn import quantize, run
from real_data import decibels
from rendered import line, page, pp_ocr, sentence
from shipping import ALL_INT8


def both(model, folder, samples):
    """The first output of ONNX Runtime and of the int8 ncnn model, for each sample."""
    session = onnxruntime.InferenceSession(model)
    feeds = [x if isinstance(x, dict) else {session.get_inputs()[0].name: x} for x in samples]
    shipped = [next(iter(outputs.values())) for outputs in run(folder, feeds)]
    return [(session.run(None, x)[0], y) for x, y in zip(feeds, shipped, strict=True)]


def int8_share(report):
    int8 = sum(x["weights"] for x in report["layers"] if x["precision"] == "int8")
    return int8 / sum(x["weights"] for x in report["layers"])


def mask_iou(pairs):
    masks = [(a > 0.3, b > 0.3) for a, b in pairs]
    return sum((a & b).sum() for a, b in masks) / sum((a | b).sum() for a, b in masks)


def test_the_text_detector_finds_the_same_text_at_other_sizes(tmp_path):
    rng = random.Random(0)
    seen = [page(rng, *rng.choice([(224, 160), (160, 192)])) for _ in range(32)]

    def metric(expected, actual):
        return mask_iou((*a.values(), *b.values()) for a, b in zip(expected, actual, strict=True))

    report = quantize(pp_ocr("det"), seen, tmp_path, metric=metric, min_metric=0.98, **ALL_INT8)
    unseen = [page(rng, *size) for size in [(320, 256), (480, 128), (256, 384)] * 4]
    iou = mask_iou(both(pp_ocr("det"), tmp_path, unseen))
    print(f"Detector: IoU {iou:.3f}, {int8_share(report):.1%} int8")
    assert iou >= 0.97
    assert int8_share(report) > 0.8


@pytest.mark.long
def test_the_text_recogniser_reads_the_same_at_several_widths(tmp_path):
    def text(scores):
        """Without spaces at its ends: whether the margin is one is a toss-up in float too."""
        best = scores[0].argmax(1)
        kept = best[(best != 0) & (np.diff(best, prepend=0) != 0)]
        return "".join(" " if x == scores.shape[-1] - 1 else chr(256 + x) for x in kept).strip()

    rng = random.Random(0)
    report = quantize(
        pp_ocr("rec"), [line(rng, 1 + index % 3) for index in range(48)], tmp_path, **ALL_INT8
    )
    unseen = [line(rng, words) for words in [1, 2, 3, 4] * 25]
    lines = [(text(a), text(b)) for a, b in both(pp_ocr("rec"), tmp_path, unseen)]
    same = np.mean([a == b for a, b in lines])
    print(f"Recogniser: {same:.0%} the same, {int8_share(report):.1%} int8")
    assert all(a for a, _ in lines)
    assert same >= 0.98
    assert int8_share(report) > 0.8


def test_minilm_gives_the_same_embeddings(tmp_path):
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    rng = random.Random(0)
    seen = [sentence(rng, rng.randint(4, 24)) for _ in range(48)]
    unseen = [
        *("A man is eating food.", "How do I reset my password?", "Rain."),
        "Central banks raised interest rates again, citing stubborn inflation in services.",
        "She sold the violin that her grandfather had carried across two borders in 1939.",
        "Photosynthesis turns light, water and carbon dioxide into sugar and oxygen.",
    ]
    seen, unseen = ([dict(tokenizer(x, return_tensors="np")) for x in xs] for xs in (seen, unseen))
    report = quantize(model, seen, tmp_path)
    means = [(a[0].mean(0), b[0].mean(0)) for a, b in both(model, tmp_path, unseen)]
    cosine = min(a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in means)
    print(f"MiniLM: cosine {cosine:.4f} at worst, {int8_share(report):.1%} int8")
    assert cosine >= 0.99
    assert int8_share(report) > 0.8


class Audio(nn.Module):
    """An encoder of dilated and depthwise layers, and a decoder back to the waveform."""

    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Conv1d(1, 32, 16, 8, 4), nn.BatchNorm1d(32), nn.ReLU())
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(32, 32, 3, padding=step, dilation=step, groups=32),
                nn.LeakyReLU(0.1),
                nn.Conv1d(32, 32, 1),
            )
            for step in (1, 2, 4)
        )
        self.decode = nn.ConvTranspose1d(32, 1, 16, 8, 4)

    def forward(self, x):
        x = self.encode(x)
        for block in self.blocks:
            x = x + block(x)
        return self.decode(x)


def exported(model, example, path, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (example,), path, verbose=False, **options)
    return path


def test_an_audio_network_runs_in_int8_at_any_length(tmp_path):
    def chirps(count, length):
        time = torch.arange(length) / 50
        return torch.sin(time * (torch.rand(count, 1, 1) * 9 + time / 9)) * torch.rand(count, 1, 1)

    torch.manual_seed(0)
    model, free = Audio(), [{2: torch.export.Dim.DYNAMIC}]
    path = exported(model, chirps(1, 800), tmp_path / "audio.onnx", dynamic_shapes=free)
    report = quantize(path, chirps(24, 800), tmp_path, **ALL_INT8)
    assert [x["precision"] for x in report["layers"]] == ["int8"] * 8
    pairs = both(path, tmp_path, chirps(4, 2048)[:, None].numpy())
    assert decibels(*map(np.stack, zip(*pairs, strict=True))) > 30
