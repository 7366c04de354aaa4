"""Fine-tune a quantized classifier on the outputs of its float self, with no labels, and ship it.

usage: python examples/distill.py PHOTOS [--model resnet18.a1_in1k] [--out FOLDER] [--device cuda]
"""

import argparse
import copy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms

from quant_calib_runner import calibrate
from quant_dbr import prepare
from quant_export_ncnn import QuantizeError, export
from quant_observers import SqnrMeter, get_qconfig

BATCH, STEPS, CHECKS = 8, 150, 6
LEAST_GAIN_DB = 0.5  # On a few images, the best of several states gains less than this by chance.
Transform = Callable[[Image.Image], Tensor]


def stacked(photos: Sequence[Path], transform: Transform) -> Tensor:
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in photos])


def varied(size: int, normalize: Sequence[Any]) -> Transform:
    """Random crops and flips make more of few photos."""
    crop = transforms.RandomResizedCrop(size, (0.35, 1))
    return transforms.Compose([crop, transforms.RandomHorizontalFlip(), *normalize])  # type: ignore[no-any-return]


def drawing(photos: Sequence[Path], transform: Transform, device: str) -> Callable[[], Tensor]:
    def draw() -> Tensor:
        some = [photos[index] for index in torch.randint(len(photos), (BATCH,))]
        return stacked(some, transform).to(device)

    return draw


@torch.no_grad()
def sqnr(student: nn.Module, images: Tensor, expected: Tensor) -> float:
    meter = SqnrMeter()
    meter.update(expected, torch.cat([student(batch) for batch in torch.split(images, BATCH)]))
    return meter.db


def distill(
    student: nn.Module, teacher: nn.Module, draw: Callable[[], Tensor], aside: Tensor, steps: int
) -> None:
    """Train on batches from `draw`, and end in the state that did best on the images set `aside`.

    That is the calibrated state, unless another gains `LEAST_GAIN_DB` over it.
    Both stay in eval mode: dropout and batch statistics would add far more error than int8 has.
    """
    with torch.no_grad():
        expected = torch.cat([teacher(batch) for batch in torch.split(aside, BATCH)])
    # The search has fitted each integer weight to the others, and a step of training would undo
    # more than it gains. So only biases, normalization and the inputs' scales are trained.
    student.eval().requires_grad_(False)
    groups = []
    for name, parameter in student.named_parameters():
        if name.endswith("input_quantizer.log2_gain"):
            groups.append({"params": [parameter.requires_grad_()], "lr": 2e-3})
        elif name.endswith("bias"):
            groups.append({"params": [parameter.requires_grad_()], "lr": 5e-5})
    optimizer = torch.optim.Adam(groups)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    calibrated, state = sqnr(student, aside, expected), copy.deepcopy(student.state_dict())
    print(f"Calibrated: {calibrated:.2f} dB on {len(aside)} photos set aside", file=sys.stderr)
    to_beat = calibrated + LEAST_GAIN_DB
    for step in range(1, steps + 1):
        with torch.no_grad():
            wanted = teacher(images := draw())
        optimizer.zero_grad()
        ((student(images) - wanted).square().sum() / wanted.square().sum()).log().backward()
        optimizer.step()
        schedule.step()
        if step % max(steps // CHECKS, 1) == 0 or step == steps:
            figure = sqnr(student, aside, expected)
            print(f"Step {step}: {figure:.2f} dB", file=sys.stderr)
            if figure > to_beat:
                to_beat, state = figure, copy.deepcopy(student.state_dict())
    student.load_state_dict(state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder with a hundred photos or more")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="one of timm's")
    parser.add_argument("--out", type=Path, default=Path("build/distilled"))
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    kinds = Image.registered_extensions()
    photos = sorted(x for x in arguments.photos.rglob("*") if x.suffix.lower() in kinds)
    if len(photos) < 2 * BATCH:
        sys.exit(f"{arguments.photos} has {len(photos)} photos. Give {2 * BATCH} or more.")
    try:
        teacher = timm.create_model(arguments.model, pretrained=True).eval().to(arguments.device)
    except (OSError, RuntimeError) as error:
        sys.exit(f"Cannot get timm's {arguments.model}: {error}")

    torch.manual_seed(0)
    photos = [photos[index] for index in torch.randperm(len(photos))]
    config: Any = teacher.pretrained_cfg
    size, count = config["input_size"][-1], min(len(photos) // 5, 128)
    normalize = [transforms.ToTensor(), transforms.Normalize(config["mean"], config["std"])]
    crop = [transforms.Resize(size * 8 // 7), transforms.CenterCrop(size)]
    plain = transforms.Compose(crop + normalize)
    aside, photos = stacked(photos[:count], plain).to(arguments.device), photos[count:]
    student = prepare(teacher, {"": get_qconfig("ncnn", learnable=True)}, (aside[:1],))
    starts = range(0, min(len(photos), 256), BATCH)
    calibrate(student, (stacked(photos[x : x + BATCH], plain) for x in starts), effort="default")

    draw = drawing(photos, varied(size, normalize), arguments.device)
    distill(student, teacher, draw, aside, arguments.steps)
    try:
        export(student, aside[:1], arguments.out, eval_data=aside.cpu().numpy(), progress=True)
    except QuantizeError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
