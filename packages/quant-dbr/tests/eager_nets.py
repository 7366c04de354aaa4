"""Small models, and the steps that most tests share."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from quant_dbr import convert, prepare, summary
from quant_observers import FakeQuantize, SqnrMeter, get_qconfig

X86 = get_qconfig("x86")
_needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
DEVICES = ["cpu", pytest.param("cuda", marks=_needs_cuda)]


def decibels(reference, actual):
    assert reference.shape == actual.shape
    meter = SqnrMeter()
    meter.update(reference.detach().cpu(), actual.detach().cpu())
    return meter.db


def observe(prepared, *calls):
    """Calibration, as one does it without quant-calib-runner."""

    def switch(observing):
        for quantizer in prepared.modules():
            if isinstance(quantizer, FakeQuantize):
                quantizer.enable_observer(observing or quantizer.for_weight)
                quantizer.enable_fake_quant(not observing)

    switch(True)
    with torch.no_grad():
        for arguments in calls:
            prepared(*arguments)
    switch(False)
    return prepared


def both(model, *inputs, config=X86, rules=(), **options):
    """The calibrated and the converted model."""
    prepared = observe(prepare(model, {"": config, **dict(rules)}, inputs, **options), inputs)
    return prepared, convert(prepared)


def precisions(model):
    return {row.name: row.precision for row in summary(model).rows}


def norm(channels):
    """With statistics that matter, and a factor of each sign and of zero."""
    layer = nn.BatchNorm2d(channels)
    layer.running_mean.normal_(0, 0.3)
    layer.running_var.uniform_(0.1, 1)
    layer.weight.data.normal_()[0] = 0
    layer.bias.data.normal_()
    return layer


class Code(nn.Module):
    """Runs ``function(self, *inputs)``, with the members that it is given."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, nn.Parameter(member) if torch.is_tensor(member) else member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Mixed(nn.Module):
    """A residual block, a functional weight, a product of activations and a rare branch."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), norm(8), nn.ReLU())
        self.conv, self.bn = nn.Conv2d(8, 8, 3, padding=1, bias=False), norm(8)
        self.weight, self.rare = (nn.Parameter(torch.randn(8, 8) / 3) for _ in range(2))
        self.head = nn.Linear(8, 4)

    def forward(self, x, rare=False):
        x = self.stem(x)
        y = self.bn(self.conv(x))
        y += x
        tokens = functional.linear(y.relu_().flatten(2).mT, self.weight)
        tokens = (tokens @ tokens.mT / 8).softmax(-1) @ tokens
        return self.head((tokens @ self.rare if rare else tokens).mean(1))


def images(count=4):
    return torch.randn(count, 3, 6, 6, generator=torch.Generator().manual_seed(count))


def mixed(config=X86, **options):
    torch.manual_seed(0)
    prepared = prepare(Mixed().eval(), {"": config}, (images(),), **options)
    return observe(prepared, (images(16),), (images(16), True))
