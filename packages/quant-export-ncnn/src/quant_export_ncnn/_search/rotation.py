"""The float model with its linear bottlenecks in the basis that suits int8."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from quant_observers.algorithms import Hessian
from quant_observers.search import NoGradientError

from .._data.fitting import Sample
from .._measure.evaluator import Evaluator
from .._model.conversion import Conversion
from .._model.parallel import each, observe
from .._ncnn import weighted as w
from .._ncnn.files import write_graph
from .._ncnn.graph import Array
from .._passes.rows import in_fast_forms
from .._support.events import Events
from .basis import Reader, Writer, best_basis, rounding_noise
from .gradients import Differentiable
from .layers import patches
from .streams import Stream, find_streams, with_basis

_MOST_CHANNELS, _MOST_TAPS = 512, 4096  # The time goes with their cubes.
_GRADIENT_SAMPLES = 32


def rotate_bottlenecks(
    evaluator: Evaluator, fit: Sequence[Sample], int8: Collection[str], events: Events
) -> Conversion | None:
    """A float model that computes the same, with the same layers. None if no stream would gain."""
    conversion = evaluator.conversion
    model, engine = conversion.model, conversion.net.engine
    streams = [x for x in find_streams(model.graph, model.shapes) if _suits(x, int8)]
    if not streams:
        return None
    events.stage("Rotating the bottlenecks")
    # A basis suits the samples that it was fitted to too well. The ranges need others.
    fit = fit[::2]
    try:
        gradients = _gradient_moments(evaluator, streams, fit[:_GRADIENT_SAMPLES], events)
    except NoGradientError:
        return None
    shifts, noises = _of_writers(conversion, streams, fit, events)
    moments = _of_readers(conversion, streams, shifts, fit, events)

    def basis(stream: Stream) -> Tensor | None:
        writers = [
            Writer(
                torch.tensor(w.filters(x)).double(), gradients[x.outputs[0], True], noises[x.name]
            )
            for x in stream.writers
            if x.name in int8
        ]
        readers = [
            Reader(
                torch.tensor(w.filters(x)).double().view(w.outputs(x), stream.channels, -1).mT,
                gradients[x.inputs[0], True],
                gradients[x.outputs[0], False],
                *moments[x.inputs[0]],
            )
            for x in stream.readers
            if x.name in int8
        ]
        return best_basis(writers, readers)

    graph = model.graph
    for stream, matrix in zip(streams, each(engine, basis, events.over(streams)), strict=True):
        if matrix is not None:
            graph = with_basis(graph, stream, matrix.numpy(), shifts)
    if graph is model.graph:
        return None
    param = write_graph(in_fast_forms(graph), model.param.with_name("rotated.param"))
    model = replace(model, graph=graph, param=param)
    model = model.measured(net := model.load(engine), fit[0])
    return replace(conversion, model=model, net=net, baseline=conversion.floats)


def _suits(stream: Stream, int8: Collection[str]) -> bool:
    taps = max(w.filters(layer).shape[1] for layer in stream.writers)
    is_small = 1 < stream.channels <= _MOST_CHANNELS and taps <= _MOST_TAPS
    return is_small and any(layer.name in int8 for layer in stream.readers)


def _gradient_moments(
    evaluator: Evaluator, streams: Sequence[Stream], samples: Sequence[Sample], events: Events
) -> dict[tuple[str, bool], Tensor]:
    """The gradients' second moments: by a blob, and whether it is the square or its diagonal."""
    readers = {x.name: x.inputs[0] for stream in streams for x in stream.readers}
    ends = {x.name for stream in streams for x in (*stream.writers, *stream.readers)}
    inside = {*readers.values(), *(x.outputs[0] for stream in streams for x in stream.writers)}
    model = Differentiable(evaluator, readers, samples[0], ends)

    def measure(sample: Sample) -> dict[tuple[str, bool], Tensor]:
        found = {}

        def watch(blob: str, x: Tensor) -> Callable[[Tensor], None]:
            def see(gradient: Tensor) -> None:
                # Where a fused ReLU gave zero, no error of the weights comes through.
                found[blob, False] = (gradient * (x != 0)).double().square().sum((1, 2))
                if blob in inside:
                    rows = gradient.flatten(1).double()
                    found[blob, True] = rows @ rows.T

            return see

        model.backward(sample, watch)
        return found

    totals: dict[tuple[str, bool], Tensor] = {}
    engine = evaluator.conversion.net.engine
    for found in each(engine, measure, events.over(samples), model.extra_bytes):
        totals |= {key: totals.get(key, 0) + x for key, x in found.items()}
    graph = evaluator.conversion.model.graph
    if any((x.outputs[0], False) not in totals for x in graph if x.name in ends):
        raise NoGradientError  # As behind an ArgMax.
    return totals


def _of_writers(
    conversion: Conversion, streams: Sequence[Stream], samples: Sequence[Sample], events: Events
) -> tuple[dict[str, Array], dict[str, Tensor]]:
    """The shift that centres each output, by its blob, and each `rounding_noise`, by name."""
    writers = [x for stream in streams for x in stream.writers]
    hessians = {
        x.inputs[0]: Hessian(torch.tensor(w.filters(x))[None], len(samples)) for x in writers
    }
    by_input = {x.inputs[0]: x for x in writers}
    shifts = {x.outputs[0]: np.zeros(w.outputs(x)) for x in writers}
    centred = {x.outputs[0] for stream in streams if stream.may_shift for x in stream.writers}

    def see(_: Sample, blob: str, x: Array) -> None:
        if blob in hessians:
            hessians[blob].update(patches(by_input[blob], torch.from_numpy(x)))
        if blob in centred:
            shifts[blob] += x.mean((0, 2, 3)) / len(samples)

    observe(conversion.model, conversion.net, events.over(samples), {*hessians, *centred}, see)
    squares = ((x.name, hessians.pop(x.inputs[0]).square()[0]) for x in writers)
    return shifts, {name: rounding_noise(square.double()) for name, square in squares}


def _of_readers(
    conversion: Conversion,
    streams: Sequence[Stream],
    shifts: Mapping[str, Array],
    samples: Sequence[Sample],
    events: Events,
) -> dict[str, tuple[Tensor, Tensor]]:
    """The `Reader.usual` and `Reader.extreme` of each input, once it is shifted."""
    centres = {blob: x for stream in streams for blob, x in stream.summed(shifts).items()}
    blobs = [x.inputs[0] for stream in streams for x in stream.readers]
    counts = dict.fromkeys(blobs, 0)
    sums = {blob: [torch.zeros((), dtype=torch.float64)] * 3 for blob in blobs}

    def see(_: Sample, blob: str, x: Array) -> None:
        rows = torch.from_numpy(x[0].reshape(x.shape[1], -1) - centres[blob][:, None])
        weights, count = rows.square().sum(0).square(), rows.shape[1] * len(samples)
        counts[blob] += rows.shape[1]
        found = rows @ rows.T, rows * weights @ rows.T, weights.sum()
        sums[blob] = [total + new / count for total, new in zip(sums[blob], found, strict=True)]

    observe(conversion.model, conversion.net, events.over(samples), blobs, see)
    return {
        blob: (usual, _shrunk((usual + (weighted / weight).nan_to_num()) / 2, counts[blob]))
        for blob, (usual, weighted, weight) in sums.items()
    }


def _shrunk(square: Tensor, rows: int) -> Tensor:
    """A direction in which few rows had nothing may well hold something in others."""
    return square + square.trace() / rows * torch.eye(len(square))
