"""Helpers that the observers' tests share."""

import torch

from quant_observers import SqnrMeter, dequantize, quantize

DISTRIBUTIONS = {
    "gaussian": torch.randn,
    "laplace": lambda n: torch.distributions.Laplace(0, 1).sample((n,)),
    "relu": lambda n: torch.randn(n).relu(),
    "sparse relu": lambda n: (torch.randn(n) - 1.28).relu(),
    "relu6": lambda n: (torch.randn(n) * 4).clamp(0, 6),
    "student": lambda n: torch.distributions.StudentT(3).sample((n,)),
    "silu": lambda n: torch.nn.functional.silu(torch.randn(n) * 2),
    "negative": lambda n: -torch.randn(n).abs() - 1,
    "tiny": lambda n: torch.randn(n) * 1e-20,
}


def draw(name, count):
    torch.manual_seed(0)
    return DISTRIBUTIONS[name](count)


def fed(observer, *batches):
    for batch in batches:
        observer(batch)
    return observer


def scale_of(observer):
    return observer.calculate_qparams()[0]


def qparams(observer):
    return tuple(part.tolist() for part in observer.calculate_qparams())


def grid_ends(observer):
    """The least and greatest value that the observer's grid holds."""
    (scale,), (zero_point,) = qparams(observer)
    return tuple(scale * (q - zero_point) for q in (observer.spec.qmin, observer.spec.qmax))


def state(module):
    return {key: tensor.tolist() for key, tensor in module.state_dict().items()}


def rounded(x, spec, scale, zero_point=None):
    return dequantize(quantize(x, scale, spec, zero_point), scale, spec, zero_point)


def sqnr(x, spec, scale, zero_point=None):
    meter = SqnrMeter()
    meter.update(x, rounded(x, spec, scale, zero_point))
    return meter.db
