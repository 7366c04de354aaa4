"""An ONNX graph as an ncnn graph, with the conditions under which that is right."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ...._ncnn.graph import Array, Graph, readers, tidy, with_blobs_renamed, without_splits
from ...._ncnn.ports import Port, Shape, format_shape
from ...._ncnn.schema import MOST_AXES, Sizes
from .builder import Builder, Forms
from .sizes import Dim, is_dynamic, on_sample
from .tensor import Tensor, UnsupportedError, as_blob
from .walk import Indices, Walk, picks_rows

Axes = Sequence[tuple[int, int]]  # Pairs of an input and an axis, which keep one size.


@dataclass(frozen=True)
class Lowered:
    """The ncnn graph that an ONNX graph became.

    Attributes:
        graph: It has no `Split` yet.
        shapes: Of each blob, on the sample.
        dynamic_axes: Those of each blob.
        output_shapes: As ONNX has them.
        may_be_empty: The axes of the inputs that may have size 0, as conditions name them.
        conditions: What the inputs must meet, each with the node that needs it, if one does.
        owners: The node that each layer was made for, by the layer's name.
    """

    graph: Graph
    shapes: Mapping[str, Sizes]
    dynamic_axes: Mapping[str, Sequence[int]]
    inputs: list[Port]
    outputs: list[Port]
    output_shapes: list[Shape]
    may_be_empty: Collection[str]
    conditions: Mapping[str, ir.Node | None]
    owners: Mapping[str, ir.Node]


def _in_ncnn(shape: Sequence[Dim], batch_axis: int | None) -> tuple[list[Dim], int | None]:
    """The blob's sizes, and the axis that it lacks. Beyond four axes, the first are merged."""
    if batch_axis is None and len(shape) > 1 and shape[0] == 1:
        batch_axis = 0
    if batch_axis is None and len(shape) > MOST_AXES and 1 in shape:
        batch_axis = shape.index(1)
    sizes = [size for axis, size in enumerate(shape) if axis != batch_axis] or [1]
    merged = max(len(sizes) - MOST_AXES + 1, 1)
    return [math.prod(sizes[:merged]), *sizes[merged:]], batch_axis


def fits_ncnn(shape: Sequence[Dim]) -> bool:
    """Whether ncnn gives a tensor of this shape with its axes as they are."""
    return 0 not in shape and sum(size != 1 for size in shape) <= MOST_AXES


class Lowering:
    """Lowers each node that it can, on construction.

    Args:
        shapes: Of the inputs, on a sample.
        fixed: By position, the inputs that are taken for constants.
        dynamic: The axes that may have any size.
        growing: By position, the axis along which an input may also be empty.
        unused: The positions of the inputs that ncnn does not take.
    """

    def __init__(
        self,
        model: ir.Model,
        shapes: Sequence[Sequence[int]],
        batch_axes: Sequence[int | None],
        fixed: Mapping[int, Array],
        batch: int = 1,
        dynamic: Sequence[Axes] = (),
        *,
        growing: Mapping[int, int] | None = None,
        unused: Collection[int] = (),
        forms: Forms = Forms(),  # noqa: B008 (It is frozen.)
    ) -> None:
        self._net, self._ports, self._names = Builder(forms), list[Port](), dict[str, str]()
        self._growing = growing or {}
        self._integers: list[str] = []
        inputs: dict[ir.Value, object] = {}
        pairs = zip(model.graph.inputs, self._with_dynamic_axes(shapes, dynamic), strict=True)
        for index, (value, shape) in enumerate(pairs):
            if index in fixed or index in unused:
                inputs[value] = fixed.get(index)
                self._ports.append(Port(blob="", batch_axis=None))
                continue
            if 0 in shape:
                raise UnsupportedError(f"its input {value.name!r} is empty, which ncnn cannot take")
            sizes, dropped = _in_ncnn(shape, batch_axes[index])
            if grows := index in self._growing and is_dynamic(shape[self._growing[index]]):
                sizes, dropped = shape, None  # With a first axis of size 1, ncnn packs nothing.
            blob, is_int32 = self._net.input(sizes, grows), picks_rows(value)
            x = Tensor.of(self._net, blob, shape)
            inputs[value] = Indices(x) if is_int32 else x
            self._names[x.blob.name] = name = f"in{index}"
            dtype = "int32" if is_int32 else "float32"
            port = Port(blob=name, batch_axis=dropped, dtype=dtype)
            self._ports.append(replace(port, if_empty="fed") if grows else port)
            self._integers += [name] if value.dtype and value.dtype.is_integer() else []
        self.walk = Walk(self._net, batch)
        self.walk.run(model.graph, model.opset_imports[""], inputs)

    def _with_dynamic_axes(
        self, shapes: Sequence[Sequence[int]], dynamic: Sequence[Axes]
    ) -> list[list[Dim]]:
        found, assumptions = [list(shape) for shape in shapes], self._net.assumptions
        for group in dynamic:
            least = int(any(self._growing.get(i) != axis for i, axis in group))
            first, *others = (
                assumptions.axis(f"in{i}", axis, shapes[i][axis], least) for i, axis in group
            )
            for other in others:
                assumptions.add(other, "==", first)
            for index, axis in group:
                found[index][axis] = first
        return found

    def up_to(self, outputs: Sequence[ir.Value]) -> Lowered:
        """The graph that computes these values, which must be among the walk's."""
        net, names, ports, output_shapes = self._net, dict(self._names), [], []
        for index, value in enumerate(outputs):
            x = self.walk.value_of(value)
            if not isinstance(x, Tensor | np.ndarray) or 0 in x.shape:
                shape = format_shape(on_sample(x.shape))
                raise UnsupportedError(f"its output {value.name!r} is {shape}, and so empty")
            sizes, dropped = _in_ncnn(x.shape, None)
            net.assumptions.owner = value.producer()
            if isinstance(x, Tensor) and x.blob.name in net.appended and x.shape == x.blob.shape:
                sizes, dropped = list(x.shape), None  # As the input that it goes back to.
            blob = as_blob(net, x, sizes)
            blob = net.cached.get(blob.name, blob)
            names[(net.alias(blob) if blob.name in names else blob).name] = f"out{index}"
            ports.append(Port(blob=f"out{index}", batch_axis=dropped))
            output_shapes.append(tuple(None if is_dynamic(size) else size for size in x.shape))
        kept = [port.blob for port in ports]
        shapes = {names.get(blob, blob): shape for blob, shape in net.shapes.items()}
        whole = tidy(with_blobs_renamed(Graph(net.layers), names), kept)
        graph = without_splits(whole, kept)
        inputs = [replace(port, rows=_rows_to_wrap(whole, port)) for port in self._ports]
        on_values = (x for port in inputs for x in self._conditions_on_values(whole, port))
        return Lowered(
            graph=Graph(replace(x, name=x.outputs[0]) if x.type == "Input" else x for x in graph),
            shapes={blob: on_sample(shape) for blob, shape in shapes.items()},
            dynamic_axes={
                blob: [axis for axis, size in enumerate(shape) if is_dynamic(size)]
                for blob, shape in shapes.items()
            },
            inputs=inputs,
            outputs=ports,
            output_shapes=output_shapes,
            may_be_empty={f"in{i}.shape[{axis}]" for i, axis in self._growing.items()},
            conditions=net.assumptions.found | dict.fromkeys(on_values),
            owners=net.owners,
        )

    def _conditions_on_values(self, graph: Graph, port: Port) -> Iterator[str]:
        if port.blob in self._integers:
            limit, rows = self.walk.whole_numbers.limit, _table_lengths(graph, port)
            yield f"{port.blob}.min() >= {-port.rows if rows else -limit}"
            yield f"{port.blob}.max() <= {min([limit, *(count - 1 for count in rows)])}"


def _table_lengths(graph: Graph, port: Port) -> set[int]:
    return {x.integer("input_dim") for x in readers(graph, port.blob) if x.type == "Embed"}


def _rows_to_wrap(graph: Graph, port: Port) -> int:
    """The length of the tables that an input picks rows of, if that is its one use."""
    lengths = _table_lengths(graph, port)
    is_number = any(x.type == "Dequantize" for x in readers(graph, port.blob))
    return lengths.pop() if len(lengths) == 1 and not is_number else 0
