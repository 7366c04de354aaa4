"""Finds the convolutions whose sums fp16 holds too coarsely.

On ARM, ncnn adds up in fp16. Where large terms cancel, or Winograd's transform shrinks small
weights further, as on pixels of 0..255, little is left of what the next layers need. We add noise
of that size to each layer, and see what the outputs lose.
"""

import math
from collections.abc import Sequence

import numpy as np

from .._data.fitting import Sample
from .._data.reservoir import within
from .._measure.judge import Judge, PartMeter, added
from .._model.parallel import each
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer
from .._runtime.engine import Feed

_ROUNDING = 2.1e-4  # The relative error of one rounding to fp16, as a root mean square.
_LEAST_ROUNDING = 1.7e-8  # The same in absolute terms, below 0.00006.
# What Winograd multiplies these errors by, as measured on an emulated Cortex-A76.
_WINOGRAD_GAIN, _WINOGRAD_GAIN_OF_SUMS, _WINOGRAD_GAIN_OF_LEAST = 55, 6, 6500
_SAMPLES, _BYTES = 4, 2**23
# A layer is tried only if its noise reaches this share of what one of its channels varies by.
_SUSPECT = 0.03
_MOST_NOISE = 1e-3  # Of all the layers that stay in fp16, in any part of an output: 30 dB.


def cancelling_layers(judge: Judge, samples: Sequence[Sample]) -> set[str]:
    """The names of the fewest layers that must be float32 for the others' noise to be harmless."""
    model, net = judge.conversion.model, judge.conversion.net
    layers = [x for x in model.weighted if x.type in w.STATIC_INT8 and x.type != "InnerProduct"]
    if not layers or model.decoder:
        return set()
    samples = within(samples[:_SAMPLES], _BYTES, 2)
    states = model.states(net, samples[0], [(*x.inputs, *x.outputs) for x in layers])
    layers = [x for x, blobs in zip(layers, states, strict=True) if _is_suspect(x, blobs)]
    cuts = [model.cut(x, after=True) for x in layers]
    needs = [(*x.inputs, *x.outputs, *cut) for x, cut in zip(layers, cuts, strict=True)]

    def effects(sample: Sample) -> list[PartMeter]:
        expected, random, found = model.run(net, sample), np.random.default_rng(0), []
        for layer, cut, blobs in zip(layers, cuts, model.states(net, sample, needs), strict=True):
            output = blobs[layer.outputs[0]]
            noise = _noise(layer, blobs) * random.standard_normal(output.shape, np.float32)
            state = {x: blobs[x] for x in cut} | {layer.outputs[0]: output + noise}
            actual = net.run(state, model.output_blobs, sample.name)
            found.append(judge.meter(sample, expected, actual))
        return found

    by_layer = zip(*each(net.engine, effects, samples if layers else ()), strict=True)
    shares = {x.name: added(meters).shares() for x, meters in zip(layers, by_layer, strict=True)}
    left = dict(shares)
    while left and (total := np.sum([*left.values()], 0)).max() > _MOST_NOISE:
        del left[max(left, key=lambda name: left[name][total.argmax()])]
    return shares.keys() - left.keys()


def _noise(layer: Layer, blobs: Feed) -> Array:
    """The standard deviation of the error in each value of the layer's output."""
    given, output = blobs[layer.inputs[0]][0], blobs[layer.outputs[0]]
    count, area = w.filters(layer).shape[1], math.prod(w.kernel(layer))
    by_group = w.groups(layer), -1, w.inputs_per_group(layer)
    squares = np.square(w.filters(layer), dtype=float).reshape(*by_group, area).sum(3)

    def summed(values: Array, factors: Array) -> Array:
        powers = np.square(values, dtype=float).mean((1, 2)).reshape(by_group)
        sums: Array = (factors * powers).sum(2).ravel()
        return sums

    # The inputs and the weights are rounded once, and the sum after each term.
    terms = summed(given, squares) + np.square(layer.arrays.get("bias", 0))
    energies = _ROUNDING**2 * terms * (2 + count / 2)
    if w.may_use_winograd(layer) and given.shape[2] > 1:
        # Its errors follow how much the input changes from one pixel to the next.
        gain = _WINOGRAD_GAIN**2 + _WINOGRAD_GAIN_OF_SUMS**2 * count / 2
        least = area * (_LEAST_ROUNDING * _WINOGRAD_GAIN_OF_LEAST) ** 2
        energies += summed(np.diff(given), _ROUNDING**2 * gain * squares + least) / 2
    sizes = np.sqrt(energies)
    slopes = output * (1 - output) if w.activation(layer)[0] == "sigmoid" else output != 0
    noise: Array = sizes.astype(np.float32).reshape(-1, *[1] * (output.ndim - 2)) * slopes
    return noise


def _is_suspect(layer: Layer, blobs: Feed) -> bool:
    output = blobs[layer.outputs[0]]
    if (
        not layer.arrays
        or blobs[layer.inputs[0]].ndim != 4
        or len(output) != 1
        or output[0, 0].size == 1
    ):
        return False
    noise = np.square(_noise(layer, blobs), dtype=float).mean((0, 2, 3))
    return bool((noise > _SUSPECT**2 * output.var((0, 2, 3), dtype=float)).any())
