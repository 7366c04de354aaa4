"""What the model declares about its inputs, settled by `--shape` where that is given."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from ...._errors import QuantizeError
from ...._ncnn.ports import Input, Shape, ShapeOption, format_shape, shapes_by_index
from ...._ncnn.schema import MOST_AXES

_Declared = tuple[int | str | None, ...]  # A size, the name of a dynamic axis, or None.
_NOT_A_BATCH = re.compile(r"seq|time|len|frame|token|step", re.IGNORECASE)
_A_BATCH = re.compile(r"batch|^bs?$", re.IGNORECASE)


@dataclass(frozen=True)
class Signature:
    """The model's inputs and outputs.

    Attributes:
        output_shapes: As the model declares them, if it does.
        free_axes: The (input, axis) pairs declared dynamic, batch axes apart, grouped by name.
        batch: The size of a fixed batch. ncnn is given one sample at a time all the same.
        guesses_batch: Whether an axis is taken for a batch, though the model does not call it one.
        pinned: Whether `--shape` was given.
    """

    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]
    output_shapes: tuple[Shape | None, ...]
    free_axes: tuple[tuple[tuple[int, int], ...], ...]
    batch: int
    guesses_batch: bool
    pinned: bool


def read_signature(graph: ir.Graph, shape: ShapeOption | None, may_batch: bool) -> Signature:
    """Inputs of unknown rank get the rank of their `shape`, which changes `graph`.

    Unless it `may_batch`, a first axis belongs to the sample, but for one that is named a batch.
    """
    given = shapes_by_index([value.name or "" for value in graph.inputs], shape)
    declared = [_declared(value, given.get(i)) for i, value in enumerate(graph.inputs)]
    batch = _fixed_batch(declared, graph.outputs) if may_batch else 1
    leading = {dims[0] for dims in declared if _leads_with_batch(dims, may_batch)} - {1}
    batch_names = leading - {None}
    guesses = batch > 1 or not all(_A_BATCH.search(str(name)) for name in leading)
    inputs = []
    free_axes: dict[object, list[tuple[int, int]]] = {}
    for index, (value, dims) in enumerate(zip(graph.inputs, declared, strict=True)):
        name, sizes = value.name or "", given.get(index)
        batch_axis = next((axis for axis, dim in enumerate(dims) if dim in batch_names), None)
        if batch_axis is None and (batch > 1 or _leads_with_batch(dims, may_batch)):
            batch_axis = 0
        if batch_axis is not None and sizes is not None:
            if len(sizes) == len(dims) - 1:
                sizes = (*sizes[:batch_axis], 1, *sizes[batch_axis:])
            elif len(sizes) == len(dims) < 4 and sizes[batch_axis] != 1 != dims[batch_axis]:
                batch_axis = None  # The user says that this axis belongs to the sample.
        sample = tuple(
            1 if axis == batch_axis else dim if isinstance(dim, int) else None
            for axis, dim in enumerate(dims)
        )
        for axis, size in enumerate(sample):
            if size is None:
                free_axes.setdefault(dims[axis] or (index, axis), []).append((index, axis))
        if sizes is not None:
            sample = _settle(name, sample, sizes, batch_axis)
        spec = Input(name=name, shape=sample, dtype=_dtype(value), batch_axis=batch_axis)
        inputs.append(replace(spec, may_be_empty=index > 0 and _grows(value, spec)))
    outputs = tuple(value.name or "" for value in graph.outputs)
    groups = tuple(tuple(group) for group in free_axes.values())
    declared_outputs = (value.shape and declared_sizes(value.shape) for value in graph.outputs)
    shapes = tuple(
        tuple(x if isinstance(x, int) else None for x in dims) if dims else None
        for dims in declared_outputs
    )
    return Signature(tuple(inputs), outputs, shapes, groups, batch, guesses, pinned=bool(given))


def _grows(value: ir.Value, spec: Input) -> bool:
    """Whether the model appends to the input along its one dynamic axis, as it does to a cache."""
    shape = spec.shape
    if shape.count(None) != 1 or spec.dtype != "float32" or len(shape) > MOST_AXES:
        return False
    joins = (node for node, index in value.uses() if node.op_type == "Concat" and not index)
    axes = {node.attributes.get_int("axis", 0) % len(shape) for node in joins}
    return shape[0] in (1, None) and shape.index(None) in axes


def _dtype(value: ir.Value) -> str:
    dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
    if not dtype or dtype.numpy().kind not in "fiub":
        raise QuantizeError(
            f"The input {value.name!r} is a {value.type}, and ncnn takes only tensors of real "
            "numbers. Export the model without the part that needs it."
        )
    return dtype.numpy().name


def _declared(value: ir.Value, given: Sequence[int] | None) -> _Declared:
    if value.shape is None:
        if given is None:
            raise QuantizeError(
                f"The model does not declare the shape of its input {value.name!r}. "
                f"Give it, as in --shape {value.name}=1,3,224,224."
            )
        value.shape = ir.Shape(given)
    dims = declared_sizes(value.shape)
    value.shape = ir.Shape(dims)
    return dims


def declared_sizes(shape: ir.Shape) -> _Declared:
    """Exporters also write an unnamed dynamic axis as -1, 0 or "?"."""
    dims = [dim if isinstance(dim, int) else dim.value for dim in shape]
    return tuple(None if dim == "?" or (isinstance(dim, int) and dim < 1) else dim for dim in dims)


def _leads_with_batch(dims: _Declared, may_guess: bool) -> bool:
    if len(dims) < 2:
        return False
    if not may_guess:
        return dims[0] == 1 or bool(_A_BATCH.search(str(dims[0])))
    return dims[0] in (1, None) or (isinstance(dims[0], str) and not _NOT_A_BATCH.search(dims[0]))


def _fixed_batch(declared: list[_Declared], outputs: Sequence[ir.Value]) -> int:
    """The size of a fixed batch.

    Only in an image model is a shared first axis surely a batch, and not time or tokens.
    """
    firsts: set[object] = {dims[0] if dims else None for dims in declared}
    firsts |= {value.shape[0] for value in outputs if value.shape and value.shape.is_static(0)}
    first = firsts.pop()
    return first if isinstance(first, int) and not firsts and len(declared[0]) >= 4 else 1


def _settle(name: str, sample: Shape, sizes: Sequence[int], batch_axis: int | None) -> Shape:
    settled = tuple(1 if axis == batch_axis else size for axis, size in enumerate(sizes))
    if len(settled) != len(sample) or any(
        wanted not in (None, size) for wanted, size in zip(sample, settled, strict=True)
    ):
        raise QuantizeError(
            f"--shape {format_shape(sizes)} does not fit the input {name!r}, which is "
            f"{format_shape(sample)}. Only the axes marked ? can be chosen."
        )
    return settled
