"""Converted models beside float and torch's own int8, timed in turns.

usage: python benchmarks/converted_speed.py [--device cuda] [--target x86_vnni]
"""

import argparse
import copy
import io
import statistics
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.ao.quantization.quantize_fx
import torchvision
import transformers
from torch import Tensor, nn

from quant_calib_runner import calibrate
from quant_dbr import convert, prepare
from quant_observers import get_qconfig

TORCH: Any = torch.ao.quantization  # It has no type annotations.
SECONDS = 8


def with_fx(model: nn.Module, x: Tensor) -> Any:
    mapping = TORCH.get_default_qconfig_mapping("x86")
    prepared = TORCH.quantize_fx.prepare_fx(copy.deepcopy(model), mapping, (x,))
    prepared(x)
    return TORCH.quantize_fx.convert_fx(prepared)


def with_dynamic(model: nn.Module, x: Tensor) -> Any:
    return TORCH.quantize_dynamic(model, {nn.Linear})


def cases() -> Iterator[tuple[str, nn.Module, list[Tensor], Any]]:
    """The weights are random, which the kernels do not notice."""
    images = [torch.randn(batch, 3, 224, 224) for batch in (1, 8)]
    yield "ResNet-18", torchvision.models.resnet18(), images, with_fx
    yield "MobileNetV2", torchvision.models.mobilenet_v2(), images, with_fx
    bert: Any = transformers.AutoModelForSequenceClassification
    texts = [torch.randint(1, 30000, shape) for shape in ((1, 32), (1, 128), (8, 128))]
    yield "DistilBERT", bert.from_config(transformers.DistilBertConfig()), texts, with_dynamic


def milliseconds(models: list[nn.Module], x: Tensor, seconds: float = SECONDS) -> list[float]:
    def once(model: nn.Module) -> float:
        start = time.perf_counter()
        model(x)
        if not x.is_cpu:
            torch.accelerator.synchronize()
        return 1000 * (time.perf_counter() - start)

    turns: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(turns) < 8 or time.perf_counter() < end:
        # The first call of each turn refills the caches that the model before it emptied.
        turns.append([[once(model) for _ in range(2)][-1] for model in models])
    return [statistics.median(times) for times in zip(*turns[1:], strict=True)]


def size(model: nn.Module) -> int:
    torch.save(model.state_dict(), file := io.BytesIO())
    return file.tell()


def fused_sums() -> None:
    """What oneDNN's fused sum would save on the last convolution of ResNet-18's blocks."""
    print("\n| Channels | Size | Sum and ReLU apart | Fused | Fused, and the residual not copied |")
    print("|---" * 5 + "|")
    for channels, side in ((64, 56), (128, 28), (256, 14), (512, 7)):
        times = milliseconds(_sums(channels, side), torch.empty(0), SECONDS / 4)
        print(f"| {channels} | {side} |", " | ".join(f"{ms:.2f} ms" for ms in times), "|")


def _sums(channels: int, side: int) -> list[Any]:
    ops: Any = torch.ops.onednn
    residual = torch.rand(1, channels, side, side).contiguous(memory_format=torch.channels_last)
    q, spare = (255 * residual).to(torch.uint8), residual.clone()
    weight = torch.randint(-60, 60, (channels, channels, 3, 3), dtype=torch.int8)
    ones, geometry = torch.ones(channels), ([1, 1], [1, 1], [1, 1], 1)
    packed = ops.qconv_prepack(weight, ones, 1.0, 0, *geometry, q.shape)
    first, last = (
        (q, 1.0, 0, packed, ones, 0 * ones.int()),
        (ones, *geometry, 1.0, 0, torch.float32),
    )

    def fused(into: Tensor) -> Any:  # It writes over the residual, which the model may read again.
        return ops.qconv2d_pointwise.binary(*first, into, *last, 1.0, 0, "sum", 1.0, "relu", [], "")

    return [
        lambda _: ops.qconv_pointwise.default(*first, *last, "none", [], "").add_(residual).relu_(),
        lambda _: fused(residual.clone()),
        lambda _: fused(spare),
    ]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--target", default="x86")
    parser.add_argument("--only", help="the name of one model")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    print("| Model | Input | Float | torch's int8 | Ours | Speed over torch's | Size, of float |")
    print("|---" * 7 + "|")
    for name, model, inputs, peer in cases():
        if arguments.only not in (None, name):
            continue
        model, inputs = model.eval().to(arguments.device), [x.to(arguments.device) for x in inputs]
        prepared = prepare(model, {"": get_qconfig(arguments.target)}, (inputs[0],))
        calibrate(prepared, inputs[:1], progress=False)
        ours = convert(prepared)
        # torch's int8 runs on the CPU alone. Elsewhere the float model stands in its place.
        theirs = peer(model, inputs[0]) if inputs[0].is_cpu else model
        for x in inputs:
            times = milliseconds([model, theirs, ours], x)
            cells = [name, " x ".join(map(str, x.shape)), *(f"{ms:.1f} ms" for ms in times)]
            cells += [f"{times[1] / times[2]:.2f}", f"{size(ours) / size(model):.3f}"]
            print("|", " | ".join(cells), "|", flush=True)
    if arguments.device == "cpu":
        fused_sums()


if __name__ == "__main__":
    main()
