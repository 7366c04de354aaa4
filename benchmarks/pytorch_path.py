"""Models that are calibrated and trained in PyTorch, on photos that they have not seen.

usage: python benchmarks/pytorch_path.py PHOTOS [--model NAME=WEIGHTS] [--only dino] [--device cuda]

PHOTOS holds calibration/ and evaluation/. Each --model is one of timm's 224 x 224 classifiers, with
a safetensors file after the "=" unless timm is to download its weights.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from torch import Tensor, nn
from torchvision import transforms

import scoring
from quant_calib_runner import calibrate
from quant_dbr import prepare
from quant_export_ncnn import export
from quant_observers import get_qconfig
from run import split_photos

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import distill

NORMALIZE = [
    transforms.ToTensor(),
    transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]
PLAIN = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), *NORMALIZE])


class Features(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).last_hidden_state  # type: ignore[no-any-return]


def models(arguments: argparse.Namespace) -> Iterator[tuple[str, nn.Module]]:
    if arguments.only != "dino":
        for given in arguments.model or ["resnet18.a1_in1k"]:
            name, _, weights = given.partition("=")
            yield name, timm.create_model(name, not weights, checkpoint_path=weights or None)
    if arguments.only != "classifiers":
        yield "dinov2-small", Features("facebook/dinov2-small")


@torch.no_grad()
def outputs(model: nn.Module, images: Tensor, device: str) -> Any:
    found = torch.cat([model(batch.to(device)).cpu() for batch in torch.split(images, 4)])
    return found.flatten(1).double().numpy()


def measure(name: str, model: nn.Module, arguments: argparse.Namespace) -> None:
    device, is_classifier = arguments.device, not isinstance(model, Features)
    photos, unseen = split_photos(arguments.photos)
    unseen = unseen[:: 1 if is_classifier else 4]
    images, unseen_images = distill.stacked(photos, PLAIN), distill.stacked(unseen, PLAIN)
    expected = outputs(model.eval().to(device), unseen_images, device)
    student = prepare(model, {"": get_qconfig("ncnn", learnable=True)}, (images[:1].to(device),))

    def row(stage: str, ships: bool = True) -> None:
        simulated = scoring.accuracy(expected, outputs(student, unseen_images, device))[0]
        cells = [name, stage, f"{simulated:.1f} dB", "", ""]
        if ships:
            export(student, images[:1], folder := arguments.out / f"{name}-{stage}", jobs=1)
            shipped = scoring.in_ncnn(folder / "model.param")
            actual = scoring.logits(shipped, [x[None] for x in unseen_images.numpy()])
            sqnr, agreement = scoring.accuracy(expected, actual)
            cells[3:5] = f"{sqnr:.1f} dB", f"{agreement:.1f}%" if is_classifier else ""
        print("|", " | ".join(cells), "|", flush=True)

    efforts: list[Any] = ["fast", "default"]
    for effort in efforts:
        report = calibrate(student, torch.split(images, 10), effort=effort)
        print(*report.steps, sep="\n", file=sys.stderr)
        row(effort, ships=effort != "fast")
    if is_classifier and arguments.steps:
        torch.manual_seed(0)
        count = len(photos) // 5
        draw = distill.drawing(photos[count:], distill.varied(224, NORMALIZE), device)
        distill.distill(student, model, draw, images[:count].to(device), arguments.steps)
        row("distilled")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", action="append")
    parser.add_argument("--only", choices=["classifiers", "dino"])
    parser.add_argument("--steps", type=int, default=distill.STEPS)
    parser.add_argument("--out", type=Path, default=Path("build/pytorch_path"))
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    print("| Model | Stage | Simulated | In ncnn | Agreement |", "|---" * 5 + "|", sep="\n")
    for name, model in models(arguments):
        measure(name, model, arguments)


if __name__ == "__main__":
    main()
