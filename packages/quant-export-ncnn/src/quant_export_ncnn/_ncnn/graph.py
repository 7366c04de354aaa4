"""The in-memory form of an ncnn model: frozen layers in a graph.

A layer or blob that we add for a layer is named ``<layer>+<what>``. Names from ONNX never hold a
plus sign, so the two cannot collide.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import NDArray

from .._errors import QuantizeError
from .schema import SIZE_READERS, Param, encode, field_of

Array = NDArray[Any]

MOVING = {"Split", "Reshape", "Flatten", "Squeeze", "ExpandDims", "Crop", "Slice", "Permute"}


class ParamError(QuantizeError, ValueError):
    """A reader adds the file's name. Where a later pass meets it, it is still no bug of ours."""


@dataclass(frozen=True)
class Layer:
    """One line of a .param file, with its flat arrays from the .bin file by role.

    Attributes:
        over_rows: Whether it is an `InnerProduct` of each row of a matrix. The files cannot say so.
        folded_factors: Those that were folded into its filters, in order, each as ``[outputs]``.
        made_from: The layers whose weights it has, if a pass that saves work has changed them.
    """

    type: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    params: Mapping[int, Param] = field(default_factory=dict)
    arrays: Mapping[str, Array] = field(default_factory=dict)
    over_rows: bool = False
    folded_factors: tuple[Array, ...] = ()
    made_from: tuple[str, ...] = ()

    @property
    def data_inputs(self) -> tuple[str, ...]:
        """The inputs whose values it reads. Of any others it takes only the sizes."""
        return self.inputs[:1] if self.type in SIZE_READERS else self.inputs

    def get(self, name: str) -> Param:
        """The param of this name in the schema, or its default."""
        found = field_of(self.type, name)
        if found.id in self.params:
            return self.params[found.id]
        return self.get(found.same_as) if found.same_as else found.default

    def has(self, *names: str) -> bool:
        """Whether the line states any of these params."""
        return any(field_of(self.type, name).id in self.params for name in names)

    def integer(self, name: str) -> int:
        if not isinstance(value := self.get(name), int):
            raise self._needs("a whole number", name)
        return value

    def number(self, name: str) -> float:
        if not isinstance(value := self.get(name), int | float):
            raise self._needs("a number", name)
        return float(value)

    def choice(self, name: str) -> str:
        """The name of the mode that the param selects, or its number if the schema has none."""
        index, choices = self.integer(name), field_of(self.type, name).choices
        return choices[index] if 0 <= index < len(choices) else str(index)

    def numbers(self, name: str) -> tuple[float, ...]:
        if not isinstance(value := self.get(name), tuple):
            raise self._needs("an array", name)
        # ncnn stores each item of a counted array in its own type, and reads all in the last's.
        if any(item and type(item) is not type(value[-1]) for item in value):
            raise ParamError(
                f"layer {self.name!r} mixes whole and fractional numbers in param "
                f"{field_of(self.type, name).id}, which ncnn misreads; give each a decimal point"
            )
        return tuple(map(float, value))

    def with_params(self, **changes: Param) -> Layer:
        return replace(self, params={**self.params, **encode(self.type, changes)})

    def without_params(self, *names: str) -> Layer:
        ids = {field_of(self.type, name).id for name in names}
        return replace(self, params={k: x for k, x in self.params.items() if k not in ids})

    def with_arrays(self, **arrays: Array) -> Layer:
        return replace(self, arrays={**self.arrays, **arrays})

    def _needs(self, what: str, name: str) -> ParamError:
        key = field_of(self.type, name).id
        return ParamError(f"layer {self.name!r} needs {what} for param {key}")


def new_layer(
    kind: str, name: str, inputs: Iterable[str], outputs: Iterable[str], /, **params: Param
) -> Layer:
    return Layer(kind, name, tuple(inputs), tuple(outputs), encode(kind, params))


class Graph:
    """Layers, producers first. Each blob has one consumer at most; `Split` fans out."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self.layers = tuple(layers)
        self.producer = {blob: layer for layer in self.layers for blob in layer.outputs}
        self.consumer = {blob: layer for layer in self.layers for blob in layer.inputs}

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def with_replaced(self, parts: Mapping[str, Iterable[Layer]]) -> Graph:
        return Graph(part for layer in self for part in parts.get(layer.name, [layer]))

    def in_order(self, blobs: Iterable[str]) -> list[str]:
        """Sort as ncnn computes. It frees a blob once used, so they must be fetched that way."""
        wanted = set(blobs)
        return [blob for blob in self.producer if blob in wanted]


def with_blobs_renamed(graph: Graph, names: Mapping[str, str]) -> Graph:
    def renamed(blobs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(names.get(blob, blob) for blob in blobs)

    return Graph(replace(x, inputs=renamed(x.inputs), outputs=renamed(x.outputs)) for x in graph)


def part_of(graph: Graph, names: Collection[str]) -> Graph:
    """A graph of these layers, with an `Input` "from+<blob>" for each blob from outside."""
    kept = [layer for layer in graph if layer.name in names]
    given = (blob for x in kept for blob in x.inputs if graph.producer[blob].name not in names)
    return Graph([*(Layer("Input", f"from+{blob}", (), (blob,)) for blob in given), *kept])


def chain(whole: Layer, parts: Sequence[Layer], tag: str = "step") -> Iterator[Layer]:
    """The parts one after another, from the input of `whole` to its output."""
    blobs = [whole.inputs[0], *(f"{whole.name}+{tag}{i}" for i in range(1, len(parts)))]
    for part, before, after in zip(parts, blobs, [*blobs[1:], whole.outputs[0]], strict=True):
        yield replace(part, inputs=(before, *part.inputs[1:]), outputs=(after,))


def helper(layer: Layer, kind: str, suffix: str, /, **params: Param) -> Layer:
    """A layer that is named after `layer` and has no blobs yet, as a part for `chain`."""
    return new_layer(kind, f"{layer.name}+{suffix}", (), (), **params)


def readers(graph: Graph, blob: str) -> Iterator[Layer]:
    """The layers that use the blob's values, past those that only move them about."""
    if (layer := graph.consumer.get(blob)) and blob in layer.data_inputs:
        if layer.type in MOVING:
            for output in layer.outputs:
                yield from readers(graph, output)
        else:
            yield layer


def numbered_outputs(graph: Graph) -> list[str]:
    """The blobs named out0, out1 and so on, as converters name a model's outputs."""
    return [blob for blob in graph.producer if re.fullmatch(r"out\d+", blob)]


def uniquely_named(layers: Iterable[Layer]) -> Graph:
    """Rename the layers whose name is taken. ncnn allows that, but everything here goes by name."""
    named: dict[str, Layer] = {}
    for layer in layers:
        name = layer.name
        while name in named:
            name += "_"
        named[name] = replace(layer, name=name)
    return Graph(named.values())


def tidy(layers: Iterable[Layer], outputs: Collection[str]) -> Graph:
    """Drop what no output needs, and put a `Split` behind each shared blob."""
    readings: Counter[str] = Counter()
    kept = []
    for layer in reversed(list(layers)):
        used = tuple(blob for blob in layer.outputs if readings[blob] or blob in outputs)
        if used or layer.type == "Input":
            kept.append(replace(layer, outputs=used) if layer.type == "Split" else layer)
            readings.update(layer.inputs)
    copies = {
        blob: [f"{blob}_branch{i}" for i in range(count)]
        for blob, count in readings.items()
        if count > 1 or blob in outputs
    }
    wired = []
    for layer in reversed(kept):
        inputs = tuple(copies[blob].pop() if blob in copies else blob for blob in layer.inputs)
        # An output that is also read becomes a branch, so that no rewrite can change it.
        made = {x: f"{x}_shared" if x in copies and x in outputs else x for x in layer.outputs}
        wired.append(replace(layer, inputs=inputs, outputs=tuple(made.values())))
        for blob in filter(copies.__contains__, layer.outputs):
            branches = (*copies[blob], blob) if blob in outputs else tuple(copies[blob])
            wired.append(Layer("Split", f"split+{blob}", (made[blob],), branches))
    return Graph(wired)


def without_splits(graph: Graph, outputs: Collection[str]) -> Graph:
    """The reverse of `tidy`: all readers of a blob name that blob."""
    names: dict[str, str] = {}
    for layer in (x for x in graph if x.type == "Split"):
        source = names.get(layer.inputs[0], layer.inputs[0])
        name = next((blob for blob in layer.outputs if blob in outputs), source)
        names = {old: name if new == source else new for old, new in names.items()}
        names |= dict.fromkeys((source, *layer.outputs), name)
    return with_blobs_renamed(Graph(x for x in graph if x.type != "Split"), names)
