"""Small models and data that the runner's tests share."""

import torch
from torch import nn

from quant_observers import get_qconfig


class Layer(nn.Linear):
    def __init__(self, qconfig):
        super().__init__(4, 4)
        self.input_q, self.weight_q = qconfig.activation(), qconfig.weight()

    def forward(self, x):
        return nn.functional.linear(self.input_q(x), self.weight_q(self.weight), self.bias)


class Net(nn.Module):
    """With `branch`, a batch that holds a value above 50 takes an extra layer."""

    def __init__(self, branch=False, qconfig=None, **options):
        super().__init__()
        qconfig = qconfig or get_qconfig("x86", **options)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.first, self.norm, self.drop = Layer(qconfig), nn.BatchNorm1d(4), nn.Dropout()
            self.last = Layer(qconfig)
            self.rare = Layer(qconfig) if branch else None

    def forward(self, x):
        y = self.drop(self.norm(self.first(x)).relu())
        return self.last(self.rare(y) if self.rare and x.max() > 50 else y)


def batches(count=6, size=16):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(size, 4, generator=generator) * (n + 1) for n in range(count)]


def state(model):
    """All that a model holds, as bytes that can be compared."""
    return {key: t.cpu().numpy().tobytes() for key, t in model.state_dict().items()}


def scales(ranges):
    return {name: entry.scale.tolist() for name, entry in ranges.items()}


def counted(quantizer):
    return int(quantizer.observer.counts.sum() + quantizer.observer.zeros)
