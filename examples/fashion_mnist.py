"""Train on Zalando's Fashion-MNIST, fine-tune under quantization, and ship the result to ncnn.

usage: python examples/fashion_mnist.py [DATA] [--out FOLDER]

DATA holds the four .gz files, as Debian's dataset-fashion-mnist installs them.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from quant_calib_runner import calibrate
from quant_dbr import prepare
from quant_export_ncnn import export, run
from quant_observers import get_qconfig


def block(inputs: int, outputs: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, stride, 1, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(block(1, 16, stride=2), block(16, 32, stride=2))
        self.residual = nn.Sequential(block(32, 32, groups=32), block(32, 32))
        self.head = nn.Linear(32 * 7 * 7, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        scores: Tensor = self.head((x + self.residual(x)).flatten(1))
        return scores


def read(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    images, labels = (
        np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)
        for name, header in (
            (f"{split}-images-idx3-ubyte.gz", 16),
            (f"{split}-labels-idx1-ubyte.gz", 8),
        )
    )
    return torch.tensor(images).view(-1, 1, 28, 28) / 255, torch.tensor(labels).long()


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int, rate: float) -> None:
    optimizer = torch.optim.Adam(model.train().parameters(), rate)
    batches = [x for _ in range(epochs) for x in torch.split(torch.randperm(len(images)), 128)]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for rows in batches:
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(model(images[rows]), labels[rows]))
        optimizer.step()
        schedule.step()


def main(data: Path, out: Path) -> None:
    (images, labels), (test_images, test_labels) = read(data, "train"), read(data, "t10k")

    def show(title: str, scores: Tensor) -> None:
        print(f"{title:<16}{(scores.argmax(1) == test_labels).double().mean():.2%}", flush=True)

    @torch.no_grad()
    def predict(model: nn.Module) -> Tensor:
        return torch.cat([model.eval()(x) for x in torch.split(test_images, 500)])

    torch.manual_seed(0)
    model = Net()
    train(model, images, labels, epochs=2, rate=5e-3)
    show("Float", predict(model))

    model = prepare(model, {"": get_qconfig("ncnn", learnable=True)}, (images[:1],), qat=True)
    calibrate(model, torch.split(images, 128), num_batches=16, progress=False)
    train(model, images, labels, epochs=1, rate=5e-4)
    show("Simulated int8", predict(model))

    export(model, (images[:16],), out)
    shipped = [scores for outputs in run(out, test_images) for scores in outputs.values()]
    show("ncnn", torch.from_numpy(np.concatenate(shipped)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--out", type=Path, default="build/fashion-mnist")
    arguments = parser.parse_args()
    if not (arguments.data / "train-images-idx3-ubyte.gz").is_file():
        parser.error(f"{arguments.data} lacks the data. Install dataset-fashion-mnist.")
    main(arguments.data, arguments.out)
