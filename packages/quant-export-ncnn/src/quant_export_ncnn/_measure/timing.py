"""How long the models and their layers take on one thread, here or on another machine."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from .._data.fitting import Sample
from .._model.float_model import FloatModel
from .._runtime.engine import Net
from .._runtime.remote import RemoteNet

Nets = Sequence[Net] | Sequence[RemoteNet]


class Times(NamedTuple):
    float_ms: float
    int8_ms: float | None = None


def _milliseconds(nets: Any, *arguments: Any) -> list[float]:
    return [1000 * x for x in nets[0].engine.time(nets, *arguments)]


def time_models(model: FloatModel, nets: Nets, sample: Sample, rounds: int) -> list[float]:
    """The time of each model, in milliseconds."""
    return _milliseconds(nets, model.feed(sample), model.output_blobs, rounds)


def time_layers(
    model: FloatModel, floats: Net, nets: Nets, names: Collection[str], sample: Sample, rounds: int
) -> dict[str, Times]:
    """Each layer alone in the first of the `nets`, and those with these `names` in the second.

    Those are the float and the `unfused` model. `floats` computes the layers' inputs.
    """
    times, layers = {}, model.weighted
    states = model.states(floats, sample, [layer.inputs for layer in layers])
    for layer, feed in zip(layers, states, strict=True):
        timed = nets[: 1 + (layer.name in names)]
        times[layer.name] = Times(*_milliseconds(timed, feed, layer.outputs, rounds))
    return times
