"""The search of an effort: once, or for `best` again with the bottlenecks rotated."""

from dataclasses import dataclass, replace

from .._data.shelf import Shelf
from .._inputs.splits import Splits
from .._int8.plan import Plan
from .._measure.evaluator import Evaluator
from .._measure.judge import Judge, PartMeter
from .._model.device import Device
from .._options import EFFORTS, Options
from .._report.schema import SearchStep, reported_db
from .._scales.source import ScaleSource
from .._search.fitting import Fitter
from .._search.rotation import rotated
from .._search.steps import gains, search
from .._support.events import Events


@dataclass(frozen=True)
class Searched:
    """Attributes:
    judge: With the float model that the plan is for.
    meter: The plan's errors on the validation samples.
    """

    judge: Judge
    plan: Plan
    meter: PartMeter
    steps: list[SearchStep]


def searched(
    first: Plan,
    source: ScaleSource,
    judge: Judge,
    splits: Splits,
    shelf: Shelf,
    options: Options,
    events: Events,
) -> Searched:
    thorough, device = EFFORTS[options.effort].thorough, Device(options.device, events.warn)

    def run(plan: Plan, evaluator: Evaluator) -> Searched:
        conversion = evaluator.conversion
        layers = [layer for layer in conversion.model.graph if layer.name in plan.int8]
        widening = plan.most_widening
        fitter = Fitter(conversion, layers, splits.fit, device, events, widening, thorough)
        return Searched(evaluator.judge, *search(plan, fitter, evaluator, options))

    plain = run(first, evaluator := Evaluator(judge, splits.validation, shelf))
    if not thorough or not (turned := rotated(evaluator, splits.fit, first.int8, events)):
        return plain
    judge.conversion.net.unload()
    events.stage("Calibrating again", len(splits.fit))
    first = source.scales(turned, replace(first, int8={}), events.count(splits.fit)).plan
    evaluator = Evaluator(replace(judge, conversion=turned), splits.validation, shelf)
    found = run(first, evaluator)
    kept = found.plan.int8.keys() == plain.plan.int8.keys() and gains(found.meter, plain.meter)
    if not kept:
        turned.net.unload()
    step = SearchStep(step="rotated bottlenecks", sqnr_db=reported_db(found.meter.db), kept=kept)
    return replace(found if kept else plain, steps=[*plain.steps, step])
