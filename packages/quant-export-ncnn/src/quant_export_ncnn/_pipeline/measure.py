"""What `quantize` and `compare` both measure of a float and an int8 model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from .._data.fitting import Sample
from .._data.preprocess import Preprocess
from .._frontends.frontend import Run
from .._inputs.splits import TestSet
from .._int8.plan import Plan
from .._measure.judge import Judge, Score
from .._measure.range_check import resizing_cost
from .._measure.sensitivity import LayerSensitivity, accumulated_error
from .._measure.timing import Times, time_layers, time_models
from .._measure.verify import as_run_by, verify
from .._model.conversion import Conversion
from .._model.sqnr import Meter
from .._report.schema import Measure, ResizingCost
from .._runtime.engine import Net
from .._support.events import Events
from .._targets.releases import Need
from .judging import pictures

_TIMED_ROUNDS = 5


@dataclass(frozen=True)
class Int8Model:
    """The int8 model that is measured, as users would load it.

    Attributes:
        conversion: The float model that `plan` is for.
        need: The layer form that needs the latest ncnn.
    """

    conversion: Conversion
    plan: Plan
    param: Path
    net: Net
    need: Need | None


@dataclass(frozen=True)
class LayerFigures:
    """Each layer's error and time, by name, as measured on a few `samples`."""

    samples: Sequence[Sample]
    sensitivity: Mapping[str, LayerSensitivity]
    accumulated: Mapping[str, Meter]
    times: Mapping[str, Times]


@dataclass(frozen=True)
class Measurement:
    """The accuracy and the time of a whole model.

    Attributes:
        pictures: The results on the samples that differ most, by the sample's name.
        further: The task's measures that no single run shows.
    """

    judge: Judge
    test: TestSet
    score: Score
    times: Times
    resizing_cost: ResizingCost | None
    pictures: list[tuple[str, Image.Image]]
    further: Sequence[Measure] = ()


def measure_layers(
    conversion: Conversion,
    unfused: Net,
    names: Collection[str],
    samples: Sequence[Sample],
    sensitivity: Mapping[str, LayerSensitivity],
    rounds: int,
) -> LayerFigures:
    """Add the accumulated error and the times of the int8 layers with these `names`."""
    model, engine = conversion.model, conversion.net.engine
    with unfused, engine.load_ncnn(model.param, "the float model") as floats:
        accumulated = accumulated_error(conversion, unfused, samples)
        conversion.make_room()
        times = time_layers(model, floats, (floats, unfused), names, samples[0], rounds)
    engine.trim()
    return LayerFigures(samples, sensitivity, accumulated, times)


def measure(
    judge: Judge,
    int8: Net,
    test: TestSet,
    few: Sequence[Sample],
    recipe: Preprocess | None,
    events: Events,
    simulation: Run | None = None,
) -> Measurement:
    """Compare `int8` with the judge's float model on the test set, and time both on `few`."""
    model = judge.conversion.model
    judge.conversion.make_room()
    with int8.engine.load_ncnn(model.param, "the float model") as floats:  # As users load it.
        times = Times(*time_models(model, [floats, int8], few[0], _TIMED_ROUNDS))

    samples = as_run_by(judge.conversion, int8, test.samples)
    verified = verify(judge, int8, events.count(samples), simulation)
    drawn = pictures(judge, int8, verified.worst_samples, recipe)
    return Measurement(judge, test, verified.score, times, resizing_cost(judge, recipe, few), drawn)
