"""One graph for inputs of any size, from two that were built for two sizes.

What differs between them is written in terms of the blobs' own sizes. That is a guess from two
points, so the result must be checked at a third.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from ...._ncnn.graph import Array, Graph, Layer, new_layer
from ...._ncnn.schema import SIZE_NAMES, TO_THE_END, Sizes

_GREATEST_RATIO = 64
_Pair = tuple[int, int]


@dataclass(frozen=True)
class Sized:
    """A graph that has no `Split` yet, with the shape of each blob."""

    graph: Graph
    shapes: Mapping[str, Sizes]


class FixedSizeError(Exception):
    """A layer has no form for any size. The argument is that layer, in the first graph."""


def for_any_size(first: Sized, second: Sized, tables: Sequence[Array]) -> list[Layer]:
    """Merge the graphs for two sizes into one for any size.

    `tables` are constants of which the model may take as many rows as its input has.
    """
    layers: list[Layer] = []
    known = _KnownSizes()
    for a, b in zip(first.graph, second.graph, strict=False):
        if (a.type, len(a.inputs)) != (b.type, len(b.inputs)):
            raise FixedSizeError(a)
        for own, other in zip(a.outputs, b.outputs, strict=True):
            if len(first.shapes[own]) != len(second.shapes[other]):
                raise FixedSizeError(a)
            known.shapes[own] = list(zip(first.shapes[own], second.shapes[other], strict=True))
        is_same = a.params == b.params and all(
            np.array_equal(x, b.arrays[role]) for role, x in a.arrays.items()
        )
        try:
            layers += [a] if is_same else _general(a, b, known, tables)
        except LookupError:
            raise FixedSizeError(a) from None
        known.made += a.outputs if a.type not in ("MemoryData", "Reshape") else ()
    if len(first.graph.layers) != len(second.graph.layers):
        raise FixedSizeError(layers[-1])
    return layers


class _KnownSizes:
    """The sizes of the blobs in the two lowered graphs, from which expressions are made.

    Attributes:
        shapes: For each axis of each blob, its size in both graphs.
        made: The blobs so far that a later layer may take a size from.
    """

    def __init__(self) -> None:
        self.shapes: dict[str, list[_Pair]] = {}
        self.made: list[str] = []

    def expression(self, size: _Pair, inputs: list[str]) -> str:
        """A size in ncnn's syntax. A blob that it needs is added to `inputs`."""
        if size[0] == size[1]:
            return str(size[0])
        # The latest is the likeliest to be what the model itself took it from.
        found = [x for blob in (*inputs, *reversed(self.made)) for x in self._multiples(blob, size)]
        if not found:
            raise LookupError
        blob, letter, ratio = min(found, key=lambda x: x[2] != 1)
        inputs += [] if blob in inputs else [blob]
        text = f"{inputs.index(blob)}{letter}"
        text = f"*({text},{ratio.numerator})" if ratio.numerator > 1 else text
        return f"//({text},{ratio.denominator})" if ratio.denominator > 1 else text

    def _multiples(self, blob: str, size: _Pair) -> Iterator[tuple[str, str, Fraction]]:
        shape = self.shapes[blob]
        for letter, (a, b) in zip(SIZE_NAMES[len(shape)], shape, strict=True):
            ratio = Fraction(size[0], a)
            if ratio == Fraction(size[1], b) and max(ratio.as_integer_ratio()) <= _GREATEST_RATIO:
                yield blob, letter, ratio


def _general(a: Layer, b: Layer, known: _KnownSizes, tables: Sequence[Array]) -> list[Layer]:
    shape, inputs = known.shapes[a.outputs[0]], list(a.inputs)
    varying = [axis for axis, (x, y) in enumerate(shape) if x != y]
    if a.type == "Reshape":
        if len(varying) == 1:
            return [a.with_params(**{SIZE_NAMES[len(shape)][varying[0]]: -1})]
        for free in varying:
            inputs = list(a.inputs)
            try:
                sizes = [
                    "-1" if i == free else known.expression(x, inputs) for i, x in enumerate(shape)
                ]
            except LookupError:
                continue
            return [
                new_layer(a.type, a.name, inputs, a.outputs, shape_expr=",".join(reversed(sizes)))
            ]
    elif a.type == "Interp":
        height, width = (known.expression(size, inputs) for size in shape[1:])
        unsized = replace(a, inputs=tuple(inputs)).without_params("output_height", "output_width")
        return [unsized.with_params(size_expr=f"{width},{height}")]
    elif a.type == "Crop" and a.get("axes") == b.get("axes"):
        whole = known.shapes[a.inputs[0]][int(a.numbers("axes")[0])]
        ends = {key: (int(a.numbers(key)[0]), int(b.numbers(key)[0])) for key in ("starts", "ends")}
        return [a.with_params(**{key: (_from_an_end(x, whole),) for key, x in ends.items()})]
    elif a.type in ("LayerNorm", "RMSNorm") and not a.arrays:
        return [a]  # Without weights, it takes the length of a row from the blob.
    elif a.type == "MemoryData" and len(varying) == 1:
        return _rows_of_a_table(a, b, varying[0], known, tables)
    raise LookupError


def _from_an_end(place: _Pair, whole: _Pair) -> int:
    if place[0] == place[1]:
        return place[0]
    if place[0] - whole[0] != place[1] - whole[1]:
        raise LookupError
    return place[0] - whole[0] or TO_THE_END


def _rows_of_a_table(
    a: Layer, b: Layer, axis: int, known: _KnownSizes, tables: Sequence[Array]
) -> list[Layer]:
    """The layers that take the first rows of a constant, such as embeddings of positions."""
    shape = known.shapes[a.outputs[0]]
    if any(size != 1 for size, _ in shape[:axis]):
        raise LookupError
    parts = [x.arrays["data"] for x in (a, b)]
    width = parts[0].size // shape[axis][0]
    for table in (x.ravel() for x in tables if x.size % width == 0):
        if all(np.array_equal(table[: x.size], x) for x in parts):
            name, key = f"{a.name}+table", SIZE_NAMES[len(shape)][axis]
            whole = replace(a, name=name, outputs=(name,), arrays={"data": table})
            known.shapes[name], inputs = [(1, 1)], [name]
            params = {
                "starts_expr": "0",
                "ends_expr": known.expression(shape[axis], inputs),
                "axes_expr": str(axis),
            }
            crop = new_layer("Crop", a.name, inputs, a.outputs, **params)
            return [whole.with_params(**{key: table.size // width}), crop]
    raise LookupError
