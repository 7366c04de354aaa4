"""How much of what calibration loses at 4 bits is won back by training, on Fashion-MNIST.

usage: python benchmarks/qat_accuracy.py [FOLDER] [--seed N]

The folder holds the four .gz files, as Debian's dataset-fashion-mnist installs them.
"""

import argparse
import copy
import gzip
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import quant_qat_modules as qat
from quant_calib_runner import calibrate
from quant_observers import QConfig, get_qconfig

BATCH = 128
Data = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Task:
    name: str
    build: Callable[[], nn.Sequential]
    loss: Callable[[Tensor, Tensor, Tensor], Tensor]  # Of the output, images and labels.
    score: Callable[[Tensor, Tensor, Tensor], float]


def block(conv: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
    return [nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels)), nn.ReLU()]


def classifier() -> nn.Sequential:
    return nn.Sequential(
        *block(nn.Conv2d(1, 16, 3, 2, 1)),
        *block(nn.Conv2d(16, 16, 3, 1, 1, groups=16)),
        *block(nn.Conv2d(16, 32, 3, 2, 1)),
        *block(nn.Conv2d(32, 64, 3, 1, 1)),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(256, 10),
    )


def encoder_decoder() -> nn.Sequential:
    return nn.Sequential(
        *block(nn.Conv2d(1, 16, 3, 2, 1)),
        *block(nn.Conv2d(16, 32, 3, 2, 1)),
        nn.Conv2d(32, 4, 1),
        *block(nn.ConvTranspose2d(4, 32, 3, 1, 1)),
        *block(nn.ConvTranspose2d(32, 16, 4, 2, 1, groups=2)),
        nn.ConvTranspose2d(16, 1, 4, 2, 1),
    )


TASKS = (
    Task(
        "Classifier, top-1 %",
        classifier,
        loss=lambda y, images, labels: nn.functional.cross_entropy(y, labels),
        score=lambda y, images, labels: 100 * float((y.argmax(1) == labels).float().mean()),
    ),
    Task(
        "Encoder-decoder, PSNR in dB",
        encoder_decoder,
        loss=lambda y, images, labels: nn.functional.mse_loss(y, images),
        score=lambda y, images, labels: -10 * math.log10(nn.functional.mse_loss(y, images)),
    ),
)


def load(folder: Path, split: str) -> Data:
    def read(name: str, header: int) -> Tensor:
        data = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header)

    return read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


def quantized(model: nn.Module, qconfig: QConfig) -> nn.Sequential:
    layers = list(copy.deepcopy(model).children())
    for index, layer in enumerate(layers):
        name = type(layer).__name__
        if isinstance(layer, nn.Sequential):
            name = type(layer[0]).__name__.replace("2d", "Bn2d")
        if hasattr(qat, name):
            layers[index] = getattr(qat, name).from_float(layer, qconfig)
    return nn.Sequential(*layers)


def train(model: nn.Module, task: Task, data: Data, epochs: int, rate: float) -> nn.Module:
    (images, labels), named = data, list(model.train().named_parameters())
    groups: list[dict[str, Any]] = [
        {"params": [p for name, p in named if not name.endswith("log2_gain")], "lr": rate},
        {"params": [p for name, p in named if name.endswith("log2_gain")], "lr": 10 * rate},
    ]
    optimizer = torch.optim.Adam(groups)
    orders = [torch.randperm(len(images)) for _ in range(epochs)]
    batches = [rows for order in orders for rows in torch.split(order, BATCH)]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for step, rows in enumerate(batches):
        if step == len(batches) * 3 // 4:
            qat.freeze_bn_stats(model)
        optimizer.zero_grad()
        task.loss(model(images[rows]), images[rows], labels[rows]).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        schedule.step()
    return model


def score(model: nn.Module, task: Task, data: Data) -> float:
    with torch.no_grad():
        return task.score(torch.cat([model.eval()(x) for x in torch.split(data[0], 500)]), *data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    try:
        training, test = load(arguments.folder, "train"), load(arguments.folder, "t10k")
    except OSError as error:
        parser.error(f"{error}. Install dataset-fashion-mnist, or give the folder of its files.")
    print("| Model | Float | Float, trained on | Calibrated | Trained | With learned scales |")
    print("|---|---|---|---|---|---|")
    for task in TASKS:
        torch.manual_seed(arguments.seed)
        model = train(task.build(), task, training, epochs=5, rate=5e-3)
        # The control: without it, more training could pass for recovery.
        longer = train(copy.deepcopy(model), task, training, epochs=2, rate=1e-3)
        floats = [score(m, task, test) for m in (model, longer)]
        cells = []
        for learnable in (False, True):
            qconfig = get_qconfig(
                "ncnn", activation_bits=4, weight_bits=4, learnable=learnable, every_layer=True
            )
            candidate = quantized(model, qconfig)
            calibrate(candidate, torch.split(training[0], BATCH), num_batches=16, progress=False)
            calibrated = score(candidate, task, test)
            trained = score(train(candidate, task, training, epochs=2, rate=1e-3), task, test)
            share = (trained - calibrated) / (max(floats) - calibrated)
            cells.append(f"{trained:.2f} ({share:.0%})")
        figures = [f"{figure:.2f}" for figure in (*floats, calibrated)]
        print("|", " | ".join([task.name, *figures, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
