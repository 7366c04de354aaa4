"""The float model in torch, from which the range search takes its gradients."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from quant_export_ncnn._search.backend import NcnnBackend
from quant_export_ncnn._search.gradients import Differentiable
from toys import noise
from toys import searched as quantize


class Around(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.stem, self.function, self.layers = nn.Conv2d(3, 8, 3), function, nn.ModuleList(layers)

    def forward(self, x):
        y = self.stem(x)
        for layer in self.layers:
            y = layer(y)
        return self.function(y)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.last = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        x = x.flatten(2).mT
        q, k, v = self.qkv(self.norm(x)).view(1, -1, 3, 2, 4).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + functional.gelu(self.last(y))


def moving(y):
    y = functional.pad(y[:, 1:7, 2:, ::2], (1, 2, 0, 1), value=0.5).repeat(1, 2, 1, 1).flip(3)
    a, b = functional.pixel_shuffle(y, 2).split([1, 2], 1)
    return torch.cat([b * a.sigmoid(), 2 - a], 1).permute(0, 2, 3, 1).softmax(-1)


def pooling(y):
    y = functional.avg_pool2d(functional.max_pool2d(y, 3, 2, 1, ceil_mode=True), 3, 1, 1)
    y = functional.interpolate(functional.mish(y), scale_factor=2, mode="bilinear")
    return y * functional.hardsigmoid(y.mean((2, 3), keepdim=True)) + y.amax(1, keepdim=True)


MODELS = {
    "moving": lambda: Around(moving),
    "pooling": lambda: Around(pooling, nn.GroupNorm(2, 8), nn.PReLU(8), nn.BatchNorm2d(8)),
    "convolving": lambda: Around(
        torch.tanh,
        nn.Conv2d(8, 8, (3, 2), 2, (1, 0), groups=4),
        nn.Hardswish(),
        nn.ConvTranspose2d(8, 4, 3, (2, 3), 1, 1, dilation=2),
        nn.SiLU(),
    ),
    "attending": lambda: Around(torch.exp, Attending()),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_gradient_is_torchs_own(name, out, monkeypatch):
    torch.manual_seed(0)
    model, samples, found = MODELS[name]().eval(), noise(8, 3, 12, 12), []

    def at_the_input(backend, candidates, split):
        site, sample, evaluator = next(iter(candidates)), backend._fit[0], backend._evaluator
        mirrored = Differentiable(evaluator, {site.layers[0].name: site.blob}, sample)
        mirrored.backward(sample, lambda *_: found.append)
        found.append(sample)
        return {}

    monkeypatch.setattr(NcnnBackend, "rate_by_gradients", at_the_input)
    quantize(model, samples, out, jobs=1)
    actual, sample = found
    y = model(x := torch.tensor(sample.arrays[0], requires_grad=True))
    signs = 2 * np.random.default_rng(sample.checksum).integers(0, 2, y.shape, np.int8) - 1
    [expected] = torch.autograd.grad(y, x, torch.tensor(signs).float())
    assert torch.cosine_similarity(expected.flatten(), actual.flatten(), 0) > 0.9999
