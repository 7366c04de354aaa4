"""Our observers beside torch's and ONNX Runtime's: accuracy of the range, and speed.

usage: python benchmarks/observers.py [--device cuda]
"""

import argparse
import contextlib
import io
import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.ao.quantization
from onnxruntime.quantization.calibrate import HistogramCollector
from torch import Tensor

from quant_observers import HistogramObserver, QuantSpec, SqnrMeter, quantize

TORCH: Any = torch.ao.quantization  # It has no type annotations.
DISTRIBUTIONS: dict[str, Callable[[int], Tensor]] = {
    "Gaussian": torch.randn,
    "Laplace": lambda n: torch.empty(n).exponential_() * torch.randn(n).sign(),
    "After ReLU": lambda n: torch.randn(n).relu(),
    "After ReLU, 90% zeros": lambda n: (torch.randn(n) - 1.2816).relu(),
    "After ReLU6": lambda n: (torch.randn(n) * 4).clamp(0, 6),
    "Student's t, 3 degrees": lambda n: torch.randn(n) / torch.randn(3, n).square().mean(0).sqrt(),
}


def sqnr(x: Tensor, scale: float) -> float:
    meter = SqnrMeter()
    meter.update(x, quantize(x, scale, QuantSpec()) * scale)
    return meter.db


def torch_observer(kind: Any) -> Any:
    grid = {"quant_min": -127, "quant_max": 127}
    return kind(dtype=torch.int8, qscheme=torch.per_tensor_symmetric, **grid)


def scale_from(observer: Any, x: Tensor) -> float:
    observer(x)
    return float(observer.calculate_qparams()[0])


def entropy_search(x: Tensor) -> Callable[[], float]:
    """Collect `x` as ONNX Runtime does, with the same bins and levels as ours."""
    collector = HistogramCollector("entropy", True, 2048, 128, 99.999, "same")
    with contextlib.redirect_stdout(io.StringIO()):
        collector.collect({"x": [x.cpu().numpy()]})

    def search() -> float:
        with contextlib.redirect_stdout(io.StringIO()):
            low, high = collector.compute_collection_result()["x"][:2]
        return max(-float(low), float(high)) / 127

    return search


def accuracy(count: int) -> None:
    print(f"SQNR in dB of {count:,} values at symmetric 8 bits\n")
    print(
        "| Values | Brute force | Ours, MSE | Ours, KL | torch MinMax | torch Histogram "
        "| ONNX Runtime entropy |\n|---|---|---|---|---|---|---|"
    )
    for name, draw in DISTRIBUTIONS.items():
        x = draw(count)
        widest = float(x.abs().max()) / 127
        scales = (
            scale_from(HistogramObserver(), x),
            scale_from(HistogramObserver(method="kl"), x),
            scale_from(torch_observer(TORCH.MinMaxObserver), x),
            scale_from(torch_observer(TORCH.HistogramObserver), x),
            entropy_search(x)(),
        )
        best = max(sqnr(x, widest * share / 1000) for share in range(1, 1001))
        cells = [f"{db:.2f}" for db in (best, *(sqnr(x, scale) for scale in scales))]
        print("|", " | ".join([name, *cells]), "|")


def race(label: str, ours: Callable[[], object], peer: Callable[[], object], device: str) -> None:
    """Print the best of several turns each."""
    best = [math.inf, math.inf]
    for _ in range(7):
        for index, job in enumerate((ours, peer)):
            start = time.perf_counter()
            job()
            if device != "cpu":
                torch.accelerator.synchronize()
            best[index] = min(best[index], (time.perf_counter() - start) * 1000)
    print(f"| {label} | {best[0]:.1f} ms | {best[1]:.1f} ms | {best[1] / best[0]:.1f} |")


def speed(device: str) -> None:
    print(f"\nOn {device}, with {torch.get_num_threads()} threads\n")
    print("| Job, and peer | Ours | Peer | Times as fast |\n|---|---|---|---|")
    for name, count in (("Gaussian", 1 << 24), ("After ReLU", 1 << 24), ("After ReLU", 1 << 16)):
        x = DISTRIBUTIONS[name](count).to(device)
        ours, peer = HistogramObserver(), torch_observer(TORCH.HistogramObserver).to(device)
        label = f"Collect {count:,} values, {name}; torch"
        race(label, partial(ours, x), partial(peer, x), device)
    x = torch.randn(1 << 24, device=device)
    ours, peer = HistogramObserver(), torch_observer(TORCH.HistogramObserver).to(device)
    ours(peer(x))
    race("MSE search; torch", ours.calculate_qparams, peer.calculate_qparams, device)
    ours.method = "kl"
    race("KL search; ONNX Runtime", ours.calculate_qparams, entropy_search(x), device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    warnings.filterwarnings("ignore", module="torch.ao")
    torch.manual_seed(0)
    accuracy(1_000_000)
    speed(device)


if __name__ == "__main__":
    main()
