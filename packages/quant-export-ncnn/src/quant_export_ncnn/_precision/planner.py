"""Gives each layer a form, from its noise, its work and its bytes together.

A choice costs its work, plus its size, plus its noise at some price. Raising that price leads from
the fastest and smallest choice to the most accurate one, and ncnn tells where the goal is reached.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from .._ncnn import weighted as w
from .forms import Choice, Form, Forms
from .work import WorkModel

Noises = Mapping[
    str, Mapping[Form, float]
]  # What each form adds to the outputs, over their signal.

# Each is in shares of the float model's work. A hundredth of its size is worth two of those.
_PRICE_OF_SIZE = 2.0
# Of having all weights as floats in memory. The costs count instructions, and no waits for memory.
_PRICE_OF_MEMORY = 0.04
# At the first, noise of -30 dB is worth 0.3% of the work, so that no accuracy goes for nothing.
_LEAST_PRICE_OF_NOISE, _MOST_PRICE_OF_NOISE, _PRICE_STEP = 3.0, 1e12, 1.25
# Of a layer for one token, over its time in float, as timed for SmolLM2 on x86.
_STEP_TIMES = {Form.INT8: 0.35, Form.SYMMETRIC: 0.35, Form.BLOCKS: 0.85}
_LEAST_GAIN = 1e-9


class Planner:
    """Chooses among the `allowed` forms of each layer, of which the last is the most accurate.

    Args:
        work: Without it, each layer that leaves int8 costs the same.
        is_stepwise: Whether it costs by its weights instead, as in a decoder's step, which reads
            each of them once.
    """

    def __init__(
        self,
        forms: Forms,
        allowed: Mapping[str, Sequence[Form]],
        noises: Noises,
        work: WorkModel | None,
        price_of_size: float = _PRICE_OF_SIZE,
        is_stepwise: bool = False,
    ) -> None:
        self._allowed, self._noises, self._work = allowed, noises, work
        counts = {name: w.weight_count(forms.layers[name]) for name in allowed}
        weights, each = max(sum(counts.values()), 1), 0 if work else 1 / max(len(allowed), 1)

        def price(name: str, form: Form) -> float:
            in_float = 0 if form.is_int8 else each + _PRICE_OF_MEMORY * counts[name] / weights
            if is_stepwise:
                is_read = forms.layers[name].type != "Embed"
                in_float = _STEP_TIMES.get(form, 1) * is_read * counts[name] / weights
            return in_float + price_of_size * forms.size(name, form) / (4 * weights)

        self._prices = {name: {x: price(name, x) for x in some} for name, some in allowed.items()}
        # A layer's work depends on its neighbours, so short runs of layers move together too.
        both = [name for name, some in allowed.items() if some[0].is_int8 and not some[-1].is_int8]
        lengths = (2, 3) if work else ()
        self._runs = [both[i : i + n] for n in lengths for i in range(len(both) + 1 - n)]

    def noise(self, choice: Choice) -> float:
        return sum(self._noise(name, form) for name, form in choice.items())

    def cheapest(self) -> Choice:
        """The best choice where noise counts for next to nothing."""
        price = _LEAST_PRICE_OF_NOISE
        starts = (
            {name: self._best_alone(name, price, is_int8) for name in self._allowed}
            for is_int8 in (True, False)[: 1 + bool(self._runs)]
        )
        found = [self._improve(start, price) for start in starts]
        return min(found, key=lambda choice: self._cost(choice, price))

    def without_needless_noise(self, choice: Choice) -> Choice:
        return self._improve(choice, _LEAST_PRICE_OF_NOISE)

    def ladder(self, first: Choice) -> list[Choice]:
        """Choices with less and less noise, from `first` to the most accurate."""
        found, price = [first], _LEAST_PRICE_OF_NOISE
        last = {name: some[-1] for name, some in self._allowed.items()}
        while self.noise(found[-1]) > self.noise(last) and price < _MOST_PRICE_OF_NOISE:
            price *= _PRICE_STEP
            if (choice := self._improve(found[-1], price)) != found[-1]:
                found.append(choice)
        return found if found[-1] == last else [*found, last]

    def _noise(self, name: str, form: Form) -> float:
        return self._noises.get(name, {}).get(form, 0)

    def _alone(self, name: str, form: Form, price: float) -> float:
        return self._prices[name][form] + price * self._noise(name, form)

    def _best_alone(self, name: str, price: float, is_int8: bool) -> Form:
        some = [x for x in self._allowed[name] if x.is_int8 == is_int8] or self._allowed[name]
        return min(some, key=lambda form: self._alone(name, form, price))

    def _cost(self, choice: Choice, price: float) -> float:
        alone = sum(self._alone(name, form, price) for name, form in choice.items())
        return alone + (self._work.total(choice) if self._work else 0)

    def _moves(self, price: float) -> Iterator[Choice]:
        yield from ({name: form} for name, some in self._allowed.items() for form in some)
        for run, is_int8 in itertools.product(self._runs, (True, False)):
            yield {name: self._best_alone(name, price, is_int8) for name in run}

    def _improve(self, start: Choice, price: float) -> Choice:
        """Make each move that gains, until none does."""
        choice, moves, seen = dict(start), list(self._moves(price)), list[Choice]()
        while choice not in seen:
            seen.append(dict(choice))
            for move in moves:
                if any(choice[name] is not form for name, form in move.items()):
                    added = sum(
                        self._alone(name, form, price) - self._alone(name, choice[name], price)
                        for name, form in move.items()
                    )
                    added += self._work.change(choice, move) if self._work else 0
                    choice |= move if added < -_LEAST_GAIN else {}
        return choice


def first_that_holds(ladder: Sequence[Choice], holds: Callable[[Choice], bool]) -> Choice:
    """By bisection. The first is known to fail, and the last is taken without a trial."""
    failing, holding = 0, len(ladder) - 1
    while holding - failing > 1:
        middle = (failing + holding) // 2
        failing, holding = (failing, middle) if holds(ladder[middle]) else (middle, holding)
    return ladder[holding]
