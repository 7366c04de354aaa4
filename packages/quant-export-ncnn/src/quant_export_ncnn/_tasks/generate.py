"""The task of a language model: a distribution over the next token, at each position."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._data.fitting import Sample
from .._ncnn.graph import Array
from .._report.schema import Measure
from .statistics import Estimate, jackknife, measure, percentage
from .task import Outputs, Task

# exp(-divergence) in percent, for divergences of 0.03 and 0.15. Perplexity rises by about as much.
_LIMITS = 97, 86
_SHOWN = 5


class _Tokens(NamedTuple):
    """Sums over one sequence.

    Attributes:
        difference: Of the divergence from float's distribution.
        losses: Of float's and of int8's cross-entropy, over the tokens that are `predicted`.
    """

    difference: float
    positions: int
    same: int
    predicted: int
    losses: tuple[float, float]


def _log_softmax(logits: Array) -> Array:
    rows: Array = (logits - logits.max(-1, keepdims=True)).reshape(-1, logits.shape[-1])
    rows -= np.log(np.exp(rows).sum(1, keepdims=True))
    return rows


@dataclass(frozen=True)
class Generate(Task):
    """The task of giving the logits of the next token.

    Attributes:
        tokens: The position of the input with the tokens' ids, if there is one.
    """

    output: str
    tokens: int | None = None

    is_steady = True

    @property
    def decoded(self) -> tuple[str, ...]:
        return ("probabilities",)

    def energies(self, sample: Sample, expected: Outputs, actual: Outputs) -> tuple[Array, Array]:
        """Those of the probabilities' roots, whose error is about half of the divergence."""
        a, b = (np.exp(_log_softmax(x[self.output]) / 2) for x in (expected, actual))
        return np.array([len(a)], float), np.array([np.square(a - b).sum(dtype=float)])

    def record(self, sample: Sample, expected: Outputs, actual: Outputs, thorough: bool) -> _Tokens:
        a, b = (_log_softmax(x[self.output]) for x in (expected, actual))
        ids = np.zeros(0) if self.tokens is None else sample.arrays[self.tokens].ravel()
        following = ids[1 : len(a) if len(ids) == len(a) else 0].astype(int)
        places = np.flatnonzero((following >= 0) & (following < a.shape[1]))
        before, after = (-float(x[places, following[places]].sum()) for x in (a, b))
        divergence = max(float(np.einsum("ij,ij->i", np.exp(a), a - b).sum(dtype=float)), 0)
        same = int((a.argmax(1) == b.argmax(1)).sum())
        return _Tokens(divergence, len(a), same, len(places), (before, after))

    def measures(self, records: Sequence[_Tokens], thorough: bool) -> list[Measure]:
        def mean_divergence(some: Sequence[_Tokens]) -> float:
            return sum(x.difference for x in some) / sum(x.positions for x in some)

        divergence = jackknife(records, mean_divergence).mapped(lambda x: max(x, 0))
        count, same = sum(x.positions for x in records), sum(x.same for x in records)
        kept = divergence.mapped(lambda x: 100 * math.exp(-x))
        detail = f"exp(-divergence) of the next token's distribution, on {count:,} tokens"
        return [
            measure("likelihood kept", kept, _LIMITS, detail=detail),
            measure("divergence", divergence, None, unit="", detail="Kullback-Leibler, in nats"),
            *_perplexity([x for x in records if x.predicted]),
            measure("same next token", percentage(same, count), None, detail=f"{same} of {count}"),
        ]

    def describe(self, sample: Sample, outputs: Outputs) -> Iterator[str]:
        logits = outputs[self.output]
        [last] = np.exp(_log_softmax(logits.reshape(-1, logits.shape[-1])[-1:]))
        best = np.argsort(-last, kind="stable")[:_SHOWN]
        yield "next token " + ", ".join(f"{index}: {last[index]:.1%}" for index in best)


def _perplexity(records: Sequence[_Tokens]) -> Iterator[Measure]:
    def perplexities(some: Sequence[_Tokens]) -> Array:
        losses = np.sum([x.losses for x in some], 0) / sum(x.predicted for x in some)
        return np.exp(np.minimum(losses, 50))  # type: ignore[no-any-return]

    def rise(some: Sequence[_Tokens]) -> float:
        before, after = perplexities(some)
        return float(100 * (after / before - 1))

    if records:
        found: Estimate = jackknife(records, rise)
        detail = "from {:.4g} to {:.4g}".format(*perplexities(records))
        yield measure("rise in perplexity", found, None, detail=detail)
