"""How long the models and their layers take on one thread of this CPU."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from .._data.fitting import Sample
from .._model.float_model import FloatModel
from .._runtime.engine import Net


class Times(NamedTuple):
    float_ms: float
    int8_ms: float | None = None


def time_models(model: FloatModel, nets: Sequence[Net], sample: Sample, rounds: int) -> list[float]:
    """In milliseconds."""
    seconds = nets[0].engine.time(nets, model.feed(sample), model.output_blobs, rounds)
    return [1000 * x for x in seconds]


def time_layers(
    model: FloatModel, nets: tuple[Net, Net], names: Collection[str], sample: Sample, rounds: int
) -> dict[str, Times]:
    """Each layer alone in the float model, and those with these `names` in the `unfused` one."""
    times, layers = {}, model.weighted
    states = model.states(nets[0], sample, [layer.inputs for layer in layers])
    for layer, feed in zip(layers, states, strict=True):
        timed = nets[: 1 + (layer.name in names)]
        seconds = nets[0].engine.time(timed, feed, layer.outputs, rounds)
        times[layer.name] = Times(*(1000 * x for x in seconds))
    return times
