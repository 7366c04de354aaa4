"""Faster and smaller forms of a plan, each taken only if it costs no accuracy."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .._int8.plan import Int8Layer, Plan
from .._measure.evaluator import Evaluator
from .._ncnn.files import with_half_weights
from .._ncnn.graph import Graph
from .._ncnn.weighted import weight_count

_MOST_LOSS_DB = 0.5
_HALF_MARGIN_DB = 16.5  # An error so much smaller than that of int8 adds 0.1 dB to it.
_LEAST_FLOAT_SHARE = 0.005  # Of the weights. Below that, fp16 saves under a hundredth of the size.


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


def with_fastest_rows(graph: Graph, plan: Plan, evaluator: Callable[[], Evaluator]) -> Plan:
    if (fastest := per_token(graph, plan)) is plan:
        return plan
    plans = [fastest, replace(plan, per_token=True), plan]
    figures = [evaluator().measure(x).db for x in plans]
    return next(
        x for x, db in zip(plans, figures, strict=True) if db >= max(figures) - _MOST_LOSS_DB
    )


def with_half_floats(graph: Graph, plan: Plan, evaluator: Callable[[], Evaluator]) -> Plan:
    sizes = {layer.name: weight_count(layer) for layer in graph}
    in_float = sum(sizes.values()) - sum(sizes[name] for name in plan.names)
    if not plan.names or in_float <= _LEAST_FLOAT_SHARE * sum(sizes.values()):
        return plan
    # By itself, since beside int8 any small change moves the figure by chance.
    halves = {
        x.name: with_half_weights(x) for x in graph if sizes[x.name] and x.name not in plan.names
    }
    alone = evaluator().measure(Plan(dynamic=halves)).db
    is_harmless = alone >= evaluator().measure(plan).db + _HALF_MARGIN_DB
    return replace(plan, half_floats=True) if is_harmless else plan
