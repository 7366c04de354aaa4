"""The fastest int8 form of linear layers over rows that costs no accuracy."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .._int8.plan import Int8Layer, Plan
from .._measure.evaluator import Evaluator
from .._ncnn.graph import Graph

_MOST_LOSS_DB = 0.5


def _without_zero_point(chosen: Int8Layer) -> Int8Layer:
    """A row that is rounded by its own range gains little from one, which takes a layer to add."""
    qparams = replace(chosen.qparams, zero_point=0)
    if (factors := qparams.channel_scale) is None or np.ptp(factors):
        return replace(chosen, qparams=qparams)
    return replace(
        chosen,
        weights=chosen.weights * np.int8(np.sign(factors[0])),
        inv_scales=chosen.inv_scales * abs(factors[0]),
        qparams=replace(qparams, channel_scale=None),
    )


def per_token(graph: Graph, plan: Plan) -> Plan:
    """The fastest form of its linear layers over rows."""
    rows = [x.name for x in graph if x.over_rows and x.name in plan.int8]
    int8 = {name: _without_zero_point(plan.int8[name]) for name in rows}
    return replace(plan, int8={**plan.int8, **int8}, per_token=True) if rows else plan


def with_fastest_rows(graph: Graph, plan: Plan, make_evaluator: Callable[[], Evaluator]) -> Plan:
    if (fastest := per_token(graph, plan)) is plan:
        return plan
    plans = [fastest, replace(plan, per_token=True), plan]
    evaluator = make_evaluator()
    figures = [evaluator.measure(x).db for x in plans]
    return next(
        x for x, db in zip(plans, figures, strict=True) if db >= max(figures) - _MOST_LOSS_DB
    )
