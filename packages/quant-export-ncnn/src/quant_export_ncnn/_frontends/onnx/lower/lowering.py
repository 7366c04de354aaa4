"""An ONNX graph as an ncnn graph, for one size of its inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ...._ncnn.graph import Array, Graph, tidy, with_blobs_renamed, without_splits
from ...._ncnn.ports import Port, format_shape
from ...._ncnn.schema import MOST_AXES
from .any_size import Sized
from .builder import Builder
from .tensor import Tensor, UnsupportedError, as_blob
from .walk import Indices, Walk, looked_up_rows


@dataclass(frozen=True)
class Lowered:
    """The ncnn graph that an ONNX graph became.

    Attributes:
        owners: The node that each layer was made for, by the layer's name.
    """

    sized: Sized
    inputs: list[Port]
    outputs: list[Port]
    owners: Mapping[str, ir.Node]


def _in_ncnn(shape: Sequence[int], batch_axis: int | None) -> tuple[list[int], int | None]:
    """The blob's sizes, and the axis that it lacks."""
    if batch_axis is None and len(shape) > 1 and shape[0] == 1:
        batch_axis = 0
    sizes = [size for axis, size in enumerate(shape) if axis != batch_axis] or [1]
    while len(sizes) > MOST_AXES and 1 in sizes:
        sizes.remove(1)
    return sizes, batch_axis


def fits_ncnn(shape: Sequence[int]) -> bool:
    return len(_in_ncnn(shape, None)[0]) <= MOST_AXES and all(shape)


class Lowering:
    def __init__(
        self,
        model: ir.Model,
        shapes: Sequence[Sequence[int]],
        batch_axes: Sequence[int | None],
        fixed: Mapping[int, Array],
        batch: int = 1,
    ) -> None:
        """`fixed` has, by position, the inputs that are taken for constants."""
        self._net, self._ports, self._names = Builder(), list[Port](), dict[str, str]()
        inputs: dict[ir.Value, object] = {}
        for index, value in enumerate(model.graph.inputs):
            sizes, dropped = _in_ncnn(shape := shapes[index], batch_axes[index])
            if len(shape) - (dropped is not None) > MOST_AXES or not all(shape):
                raise UnsupportedError(
                    f"its input {value.name!r} is {format_shape(shape)}, and ncnn takes one to "
                    f"{MOST_AXES} axes beside the batch, none of them empty"
                )
            x = Tensor.of(self._net, self._net.input(sizes), shape)
            rows = 0 if index in fixed else looked_up_rows(value)
            inputs[value] = fixed[index] if index in fixed else Indices(x, rows) if rows else x
            self._names[x.blob.name] = name = f"in{index}"
            self._ports.append(
                Port(blob=name, batch_axis=dropped, dtype="int32" if rows else "float32")
            )
        self.walk = Walk(self._net, batch)
        self.walk.run(model.graph, model.opset_imports[""], inputs)

    def up_to(self, outputs: Sequence[ir.Value]) -> Lowered:
        """The graph that computes these values, which must be among the walk's."""
        net, names, ports = self._net, dict(self._names), []
        for index, value in enumerate(outputs):
            x = self.walk.value_of(value)
            if not isinstance(x, Tensor | np.ndarray) or not fits_ncnn(x.shape):
                raise UnsupportedError(
                    f"its output {value.name!r} is {format_shape(x.shape)}, and ncnn gives one to "
                    f"{MOST_AXES} axes beside the batch, none of them empty"
                )
            sizes, dropped = _in_ncnn(x.shape, None)
            net.owner = value.producer()
            blob = as_blob(net, x, sizes)
            names[(net.alias(blob) if blob.name in names else blob).name] = f"out{index}"
            ports.append(Port(blob=f"out{index}", batch_axis=dropped))
        kept = [port.blob for port in ports]
        shapes = {names.get(blob, blob): shape for blob, shape in net.shapes.items()}
        graph = tidy(with_blobs_renamed(Graph(net.layers), names), kept)
        graph = without_splits(graph, kept)
        layers = (replace(x, name=x.outputs[0]) if x.type == "Input" else x for x in graph)
        return Lowered(Sized(Graph(layers), shapes), self._ports, ports, net.owners)
