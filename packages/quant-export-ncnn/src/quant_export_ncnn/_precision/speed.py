"""`--prefer speed`: the layers to leave float, by a target's costs or by the clock."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from .._data.fitting import Sample
from .._int8.lower import lower, unfused
from .._int8.plan import Plan
from .._measure.timing import Times, time_layers, time_models
from .._model.conversion import Conversion
from .._model.float_model import FloatModel
from .._ncnn import weighted as w
from .._ncnn.files import write_graph
from .._ncnn.graph import Graph, part_of
from .._ncnn.layers import passes_int8
from .._runtime.remote import Remote
from .._targets.target import WITH_COSTS, Target
from .._targets.work import by_layer, estimate

_ROUNDS = 20
# A smaller lead could be noise, and should cost neither size nor the promise to be no slower than
# float. So int8 must beat float by the first of these, and some of it must beat all by the second.
_LEAD_OVER_FLOAT, _LEAD_OVER_ALL = 1.03, 1.02
# To have all weights in int8 is worth this share of the work. Costs do not count the memory read.
_WORTH_OF_SIZE = 0.04


class _Costs:
    """The work of a model, or of a part of it, with some of a plan's layers in int8."""

    def __init__(self, model: FloatModel, plan: Plan, target: Target) -> None:
        # Lowering then computes next to nothing, and still makes the same layers.
        self.graph = Graph(w.with_one_tap(x) if x.type in w.STATIC_INT8 else x for x in model.graph)
        int8 = {
            k: replace(x, weights=np.ones((len(x.weights), 1), np.int8))
            for k, x in plan.int8.items()
        }
        self._plan, self._target = replace(plan, int8=int8, half_floats=False), target
        self._shapes = by_layer(model.graph, model.shapes)
        self._shapes |= {f"from+{blob}": [shape] for blob, shape in model.shapes.items()}
        self._neighbours = defaultdict(list)
        for blob, reader in self.graph.consumer.items():
            self._neighbours[reader.name].append(self.graph.producer[blob])
            self._neighbours[self.graph.producer[blob].name].append(reader)
        self._part = cache(lambda names: part_of(self.graph, names))
        self._work_of_part = cache(lambda part, int8: self.work(int8, self._part(part)))

    def work(self, int8: Collection[str], graph: Graph | None = None) -> float:
        plan = self._plan
        plan = replace(
            plan,
            int8={name: plan.int8[name] for name in int8 if name in plan.int8},
            dynamic={name: plan.dynamic[name] for name in int8 if name in plan.dynamic},
        )
        return estimate(lower(graph or self.graph, plan), self._shapes, self._target)

    def change(self, int8: frozenset[str], flipped: frozenset[str]) -> float:
        """The work that flipping some layers adds.

        Only the layers around those count: what they give and take, and who shares it.
        """
        part = self._around(self._around(flipped))
        return self._work_of_part(part, (int8 ^ flipped) & part) - self._work_of_part(
            part, int8 & part
        )

    def _around(self, names: frozenset[str]) -> frozenset[str]:
        found, left = set(names), list(names)
        while left:
            for layer in (x for x in self._neighbours[left.pop()] if x.name not in found):
                found.add(layer.name)
                left += [layer.name] * passes_int8(layer)
        return frozenset(found)


def least_work(model: FloatModel, plan: Plan, target: Target) -> Plan:
    """A layer's cost depends on its neighbours, so layers are flipped until no flip gains."""
    costs, names = _Costs(model, plan, target), frozenset(plan.names)
    order = [layer for layer in model.graph if layer.name in names]
    in_float, weights = costs.work(()), max(sum(map(w.weight_count, order)), 1)
    worth = {x.name: _WORTH_OF_SIZE * in_float * w.weight_count(x) / weights for x in order}
    moves = [
        [x.name for x in order[i : i + n]] for n in (1, 2, 3) for i in range(len(order) + 1 - n)
    ]

    def improved(int8: frozenset[str]) -> frozenset[str]:
        before, seen = int8, set()
        while before not in seen:
            seen.add(before)
            for move in moves:
                gain = sum(-worth[name] if name in int8 else worth[name] for name in move)
                if costs.change(int8, frozenset(move)) < gain:
                    int8 ^= frozenset(move)
            before = int8
        return int8

    def weighed(int8: frozenset[str]) -> float:
        return costs.work(int8) - sum(worth[x.name] for x in order if x.name in int8)

    best = min(improved(names), improved(frozenset()), key=weighed)
    best = best if costs.work(best) * _LEAD_OVER_FLOAT < in_float else frozenset()
    slower = (x.name for x in order if x.name not in best)
    return plan.with_float(f"int8 would be slower on {target.name}, by our estimate", *slower)


def fastest(
    conversion: Conversion, plan: Plan, sample: Sample, remote: Remote | None = None
) -> tuple[Plan, dict[str, Times]]:
    """The fastest plan on this CPU or the remote one, with the layers' times there.

    The plans are timed whole as well, since a layer alone pays for what its neighbours would do.
    """
    model, engine = conversion.model, conversion.net.engine
    runner: Any = remote or engine

    def load(graph: Graph, name: str) -> Any:
        return runner.load_ncnn(write_graph(graph, model.param.with_stem(name)), "a timed model")

    with runner.load_ncnn(model.param, "the float model") as floats:
        with load(unfused(model.graph, plan), "apart") as int8:
            times = time_layers(model, conversion.net, [floats, int8], plan.names, sample, _ROUNDS)
        slower = [name for name, x in times.items() if (x.int8_ms or 0) > x.float_ms]
        is_arm = remote is not None and remote.machine.lower().startswith(("arm", "aarch"))
        estimated = (
            least_work(model, plan, x) for x in WITH_COSTS if remote and x.is_arm == is_arm
        )
        choices = [
            [],
            slower,
            *([x for x in plan.names if x not in some.names] for some in estimated),
        ]
        reason = f"int8 makes it slower {'where --on runs it' if remote else 'on this CPU'}"
        best, least = plan.with_float(reason, *plan.names), 1 / _LEAD_OVER_FLOAT
        for names in _distinct(choices, plan.names):
            trial = plan.with_float(reason, *names)
            with load(lower(model.graph, trial), "timed") as net:
                before, after = time_models(model, [floats, net], sample, _ROUNDS)
            if (share := after / before * (_LEAD_OVER_ALL if names else 1)) < least:
                best, least = trial, share
    engine.clear()
    return best, times


def _distinct(choices: Iterable[list[str]], everything: list[str]) -> list[frozenset[str]]:
    return [x for x in dict.fromkeys(map(frozenset, choices)) if x != frozenset(everything)]
