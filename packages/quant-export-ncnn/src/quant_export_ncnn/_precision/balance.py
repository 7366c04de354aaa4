"""The planner's goal without a budget: a good verdict, with a margin for unseen data."""

import math
from collections.abc import Collection

import numpy as np

from .._int8.plan import Plan
from .._measure.evaluator import Evaluator
from .._measure.judge import Judge, decibels
from .._ncnn.graph import Array
from .._report.verdict import FAIR_DB, is_intact

# Of the loss that is still good. A few samples that also chose the plan tend to show less of it.
_MOST_LOSS = 2 / 3
_MARGIN_DB = 6.0
# A task's measure may show no loss by luck, so the outputs must be near float's as well.
_LEAST_DB = FAIR_DB + 4
_RAW_WEIGHT = 0.03  # Beside the decoded parts, raw ones are mostly places where nothing is.


def _result_blobs(judge: Judge, states: Collection[str]) -> list[str]:
    ports = zip(
        judge.conversion.model.outputs, judge.conversion.check.reference.outputs, strict=True
    )
    return [port.blob for port, name in ports if name not in states]


def part_weights(judge: Judge, signals: Array, states: Collection[str]) -> Array:
    """By how much the noise in each part counts."""
    results = _result_blobs(judge, states)
    is_state = [blob not in results for blob, parts in judge.parts.of.items() for _ in parts]
    weights, count = np.ones(len(signals)), len(is_state)
    weights[:count] = _RAW_WEIGHT if signals[count:].any() else 1
    weights[:count][is_state] *= _RAW_WEIGHT
    return weights


class GoodVerdict:
    """The goal that the model stays good. On `is_random` inputs, only its SQNR can count."""

    reason = "int8 would cost too much accuracy there"

    def __init__(self, evaluator: Evaluator, states: Collection[str], is_random: bool) -> None:
        self._evaluator, self._states, self._is_random = evaluator, states, is_random

    def is_met(self, plan: Plan) -> bool:
        judge, score = self._evaluator.judge, self._evaluator.score(plan)
        weights = part_weights(judge, score.parts.signals, self._states)
        figure = decibels((weights * score.parts.shares()).max())
        loss = judge.task.loss(score.records) if judge.task and not self._is_random else None
        if judge.task and loss is not None:
            return loss <= _MOST_LOSS and (judge.task.is_steady or figure >= _LEAST_DB)
        if figure < FAIR_DB + _MARGIN_DB or self._is_random:
            return figure >= FAIR_DB + _MARGIN_DB
        model, blobs = judge.conversion.model, _result_blobs(judge, self._states)
        main = max(blobs, key=lambda blob: math.prod(model.shapes[blob]))
        return all(
            is_intact(output.meter.db, output.variation_db, blob == main, _MARGIN_DB)
            for blob, output in score.outputs.items()
            if blob in blobs
        )
