"""A ResNet-18 training step under our layers and under torch.ao's eager QAT, timed in turns.

usage: python benchmarks/qat_speed.py [--device cuda] [--batch N...]
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.ao.quantization
import torchvision
from torch import Tensor, nn

import quant_qat_modules as qat
from quant_calib_runner import calibrate
from quant_observers import QConfig, get_qconfig

TORCH: Any = torch.ao.quantization  # It has no type annotations.
TURNS = 7


def torch_ao(observing: bool, images: Tensor) -> nn.Module:
    model = torchvision.models.quantization.resnet18().train()
    model.fuse_model(is_qat=True)
    model.qconfig = TORCH.get_default_qat_qconfig("x86")
    prepared: nn.Module = TORCH.prepare_qat(model).to(images.device)
    prepared(images)
    return prepared if observing else prepared.apply(TORCH.disable_observer)


def folded(qconfig: QConfig) -> nn.Module:
    """ResNet-18 with each convolution and its BatchNorm as one layer."""
    model: nn.Module = torchvision.models.resnet18()
    for parent in list(model.modules()):
        children = list(parent.named_children())
        for (name, conv), (after, bn) in pairwise(children):
            if isinstance(bn, nn.BatchNorm2d):
                parent.add_module(name, qat.ConvBn2d.from_float(nn.Sequential(conv, bn), qconfig))
                parent.add_module(after, nn.Identity())
    for name, kind in (("avgpool", qat.AdaptiveAvgPool2d), ("fc", qat.Linear)):
        model.add_module(name, kind.from_float(model.get_submodule(name), qconfig))
    return model


def calibrated(model: nn.Module, images: Tensor) -> nn.Module:
    calibrate(model.to(images.device), [images], progress=False)
    return model


def stepper(model: nn.Module, images: Tensor) -> Callable[[], float]:
    """A function that takes one step, and returns its seconds."""
    optimizer = torch.optim.SGD(model.to(images.device).train().parameters(), 1e-3, momentum=0.9)
    labels = torch.arange(len(images), device=images.device)

    def step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        if not images.is_cpu:
            torch.accelerator.synchronize()
        return time.perf_counter() - start

    return step


def medians(images: Tensor) -> dict[str, float]:
    with qat.switch_on_quantization():
        switched = torchvision.models.resnet18()
    models = {
        "torch.ao, observing": torch_ao(True, images),
        "torch.ao, fixed scales": torch_ao(False, images),
        "Folding layers, `x86`, observing": folded(get_qconfig("x86", method="moving_average")),
        "Folding layers, `ncnn`, observing": folded(get_qconfig("ncnn", method="moving_average")),
        "Folding layers, calibrated": calibrated(folded(get_qconfig("ncnn")), images),
        "Folding layers, learned scales": calibrated(
            folded(get_qconfig("ncnn", learnable=True)), images
        ),
        "`switch_on_quantization`, calibrated": calibrated(switched, images),
        "Float": torchvision.models.resnet18(),
    }
    steps = [stepper(model, images) for model in models.values()]
    turns = [[step() for step in steps] for _ in range(TURNS + 1)][1:]  # The first warms up.
    return dict(zip(models, map(statistics.median, zip(*turns, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, nargs="+", default=[16, 2])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    columns = [
        medians(torch.randn(n, 3, 224, 224, device=arguments.device)) for n in arguments.batch
    ]
    print("| Time of a step, over torch.ao's |", *(f"Batch {n} |" for n in arguments.batch))
    print("|---" * (len(columns) + 1) + "|")
    peer, *others = columns[0]
    print(f"| {peer} |", *(f"1 ({column[peer] * 1000:,.0f} ms) |" for column in columns))
    for name in others:
        print(f"| {name} |", *(f"{column[name] / column[peer]:.2f} |" for column in columns))


if __name__ == "__main__":
    main()
