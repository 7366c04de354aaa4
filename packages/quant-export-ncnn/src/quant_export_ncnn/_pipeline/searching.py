"""The search of an effort: once, or for `best` again with the bottlenecks rotated."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from quant_observers.search import improves, search, worst_db

from .._data.store import SampleStore
from .._inputs.splits import Splits
from .._int8.plan import Plan
from .._measure.evaluator import Evaluator
from .._measure.judge import Judge
from .._model.device import Device
from .._options import Options
from .._report.schema import SearchStep, reported_db
from .._scales.source import ScaleSource
from .._search.backend import NcnnBackend
from .._search.layers import find_sites
from .._search.rotation import rotate_bottlenecks
from .._support.events import Events
from .._targets.target import TARGETS


@dataclass(frozen=True)
class SearchedPlan:
    """The best plan that was found, and what was tried.

    Attributes:
        judge: It has the float model that the plan is for.
        errors: The plan's, on the validation samples.
    """

    judge: Judge
    plan: Plan
    errors: torch.Tensor
    steps: list[SearchStep]


def search_plan(
    first: Plan,
    source: ScaleSource,
    judge: Judge,
    splits: Splits,
    store: SampleStore,
    options: Options,
    device: Device,
    events: Events,
) -> SearchedPlan:
    thorough = options.effort == "best"

    def run(plan: Plan, evaluator: Evaluator, on: torch.device) -> SearchedPlan:
        pads_with_values = TARGETS[options.target].pads_with_values
        sites = find_sites(evaluator.conversion.model, plan, pads_with_values, on)
        backend = NcnnBackend(plan, sites, splits.fit, evaluator, events, thorough)
        found = search(backend, free_ranges=options.has_free_ranges, thorough=thorough)
        steps = [
            SearchStep(step=x.name, sqnr_db=reported_db(x.sqnr_db), kept=x.kept)
            for x in found.steps
        ]
        return SearchedPlan(evaluator.judge, backend.plan(found.state), found.errors, steps)

    evaluator = Evaluator(judge, splits.validation, store)
    plain = device.run(partial(run, first, evaluator))
    if not thorough or not (
        rotated := rotate_bottlenecks(evaluator, splits.fit, first.int8, events)
    ):
        return plain
    judge.conversion.net.unload()
    events.stage("Calibrating again", len(splits.fit))
    first = source.scales(rotated, replace(first, int8={}), events.count(splits.fit)).plan
    evaluator = Evaluator(replace(judge, conversion=rotated), splits.validation, store)
    found = device.run(partial(run, first, evaluator))
    kept = found.plan.int8.keys() == plain.plan.int8.keys() and improves(found.errors, plain.errors)
    if not kept:
        rotated.net.unload()
    figure = reported_db(worst_db(found.errors))
    step = SearchStep(step="rotated bottlenecks", sqnr_db=figure, kept=kept)
    return replace(found if kept else plain, steps=[*plain.steps, step])
