"""What a choice of forms takes on the target, with the conversions between its layers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from .._int8.lower import lower
from .._int8.plan import Int8Layer
from .._model.float_model import FloatModel
from .._ncnn import weighted as w
from .._ncnn.graph import Graph, part_of
from .._ncnn.layers import passes_int8
from .._targets.target import Target
from .._targets.work import by_layer, layer_times
from .forms import Choice, Form, Forms


class WorkModel:
    """The estimated time of a model over that of its float form, as the mean over some targets."""

    def __init__(self, model: FloatModel, forms: Forms, targets: Sequence[Target]) -> None:
        # Lowering then computes next to nothing, and still makes the same layers.
        self._graph = Graph(
            w.with_one_tap(x) if x.type in w.STATIC_INT8 else x for x in model.graph
        )
        self._int8 = {
            form: {name: _with_one_tap(x) for name, x in layers.items()}
            for form, layers in ((Form.INT8, forms.widest.int8), (Form.SYMMETRIC, forms.symmetric))
        }
        self._plan, self._targets = forms.widest, targets
        self._shapes = by_layer(model.graph, model.shapes)
        self._shapes |= {f"from+{blob}": [shape] for blob, shape in model.shapes.items()}
        self._neighbours = defaultdict(list)
        for blob, reader in self._graph.consumer.items():
            self._neighbours[reader.name].append(self._graph.producer[blob])
            self._neighbours[self._graph.producer[blob].name].append(reader)
        self._in_float = self._times(self._graph, {})
        self._part = cache(self._find_part)
        self._of_part = cache(lambda part, forms: self._share(part, dict(forms)))

    def total(self, choice: Choice) -> float:
        return self._share(self._graph, choice)

    def change(self, choice: Choice, changes: Choice) -> float:
        """What some changes add. Only the layers around them count."""
        part, names = self._part(frozenset(changes))
        before = tuple((name, choice[name]) for name in names if name in choice)
        after = tuple((name, changes.get(name, form)) for name, form in before)
        if not any(form.is_int8 for _, form in (*before, *after)):
            return 0
        return self._of_part(part, after) - self._of_part(part, before)

    def _share(self, graph: Graph, choice: Choice) -> float:
        return float(np.mean(self._times(graph, choice) / self._in_float))

    def _times(self, graph: Graph, choice: Choice) -> np.ndarray:
        dynamic, int8 = self._plan.dynamic, {k: x for k, x in choice.items() if x.is_int8}
        plan = replace(
            self._plan,
            int8={
                name: self._int8[form][name] for name, form in int8.items() if name not in dynamic
            },
            dynamic={name: dynamic[name] for name in int8 if name in dynamic},
            tables={name: {} for name, form in choice.items() if form is Form.TABLE},
        )
        lowered = lower(graph, plan, stores=False)
        return np.array([sum(layer_times(lowered, self._shapes, x)) for x in self._targets])

    def _find_part(self, changed: frozenset[str]) -> tuple[Graph, list[str]]:
        """These layers, what they give and take, and who shares that."""
        names = self._around(self._around(changed))
        return part_of(self._graph, names), sorted(names)

    def _around(self, names: Iterable[str]) -> set[str]:
        found, left = set(names), list(names)
        while left:
            for layer in (x for x in self._neighbours[left.pop()] if x.name not in found):
                found.add(layer.name)
                if passes_int8(layer):
                    left.append(layer.name)
        return found


def _with_one_tap(chosen: Int8Layer) -> Int8Layer:
    return replace(chosen, weights=np.ones((len(chosen.weights), 1), np.int8))
