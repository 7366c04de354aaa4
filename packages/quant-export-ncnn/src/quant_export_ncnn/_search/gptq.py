"""GPTQ and bias correction, for an ncnn layer."""

from dataclasses import replace

import numpy as np
import torch

from quant_observers import algorithms

from .._int8.plan import Int8Layer
from .._int8.qparams import ActivationQParams
from .._int8.qspec import INT8
from .._ncnn.graph import Layer
from .hessian import Hessian, Mean


def gptq_round(layer: Layer, chosen: Int8Layer, hessian: Hessian) -> Int8Layer:
    groups, outputs, taps = hessian.moments.filters.shape
    by_tap = torch.tensor(chosen.qparams.tap_scales(layer)).expand(groups * outputs, taps)
    scales = torch.tensor(1 / chosen.inv_scales)
    found = algorithms.gptq_round(hessian.moments, scales, by_tap[::outputs, None], INT8.qmax)
    if found is None:
        return chosen
    return replace(chosen, weights=found[0].cpu().numpy(), inv_scales=1 / found[1].cpu().numpy())


def with_qparams(layer: Layer, chosen: Int8Layer, qparams: ActivationQParams) -> Int8Layer | None:
    """The same integers for other input qparams, if those change each filter by one factor."""
    ratios = qparams.tap_scales(layer) / chosen.qparams.tap_scales(layer)
    if not np.allclose(ratios, ratios[:, :1], rtol=1e-6, atol=0):
        return None
    weights = chosen.weights * np.sign(ratios[:, :1]).astype(np.int8)
    inv_scales = chosen.inv_scales * np.abs(ratios[:, 0])
    return replace(chosen, weights=weights, inv_scales=inv_scales, qparams=qparams)


def correct_bias(layer: Layer, chosen: Int8Layer, means: tuple[Mean, Mean]) -> Int8Layer:
    """With the bias that keeps each channel's mean. `means` are the exact and the seen input's."""
    filters = (torch.tensor(x) for x in (layer.arrays["weight"], chosen.filters(layer)))
    correction = algorithms.bias_correction(*filters, *(mean.value() for mean in means)).numpy()
    return replace(chosen, bias=layer.arrays.get("bias", 0) + correction)
