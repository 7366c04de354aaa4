"""pnnx drops names, so ncnn layers are traced back to ONNX nodes by their weights."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from ...._errors import QuantizeError
from ...._model.origin import Origin
from ...._ncnn.graph import Array, Graph, Layer
from ...._ncnn.weighted import WEIGHTED, filters

_WEIGHTED_OPS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN", "Gather"}
_REARRANGING_OPS = {"Identity", "Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze"}
_CORNER_ROWS, _CORNER_COLUMNS = 32, 256  # Enough to tell a weight matrix from the others.


def find_origins(graph: ir.Graph) -> list[Origin]:
    origins = []
    for node in graph.all_nodes():
        if node.op_type not in _WEIGHTED_OPS:
            continue
        for weight_name, weight in _constant_inputs(node):
            output = node.outputs[0].name or ""
            name = node.name or output
            if not np.isfinite(weight).all():
                raise QuantizeError(
                    f"The weights {weight_name!r} of node {name!r} hold NaN or infinity. "
                    "Export the model from a sound checkpoint."
                )
            if weight.ndim >= 2 and weight.size:
                corners = tuple(
                    map(_corner, (weight, weight.swapaxes(0, 1), as_filters(node, weight)))
                )
                origins.append(
                    Origin(name, weight_name, output, weight.size, _fingerprint(weight), corners)
                )
    return origins


def as_filters(node: ir.Node, weight: Array) -> Array:
    """The node's weights with a row for each output channel, as ncnn keeps them."""
    if node.op_type == "ConvTranspose":
        grouped = weight.reshape(node.attributes.get_int("group", 1), -1, *weight.shape[1:])
        return grouped.swapaxes(1, 2).reshape(len(grouped) * weight.shape[1], -1)
    if node.op_type == "Conv" or node.attributes.get_int("transB"):
        return weight.reshape(len(weight), -1)
    return weight.reshape(-1, weight.shape[-1]).T


def _constant_inputs(node: ir.Node) -> Iterator[tuple[str, Array]]:
    for value in node.inputs:
        while value and (maker := value.producer()) and maker.op_type in _REARRANGING_OPS:
            value = maker.inputs[0]
        tensor = ir.convenience.get_const_tensor(value) if value else None
        if value and tensor is not None and tensor.dtype == ir.DataType.FLOAT:
            yield value.name or "", tensor.numpy()


def _corner(weight: Array) -> Array:
    """A float64 copy of the first values of the first filters."""
    rows = weight[:_CORNER_ROWS]
    return rows.reshape(len(rows), -1)[:, :_CORNER_COLUMNS].astype(np.float64)


def _fingerprint(weight: Array) -> int:
    return int(np.ascontiguousarray(weight).view(np.uint32).sum(dtype=np.uint64))


def match_origins(graph: Graph, origins: Sequence[Origin]) -> dict[str, list[Origin]]:
    """The origins of each weighted layer, by its name. There are none where no weights match."""
    by_size = defaultdict(list)
    for origin in origins:
        by_size[origin.size].append(origin)
    layers = [layer for layer in graph if layer.type in WEIGHTED]
    matches: dict[str, list[Origin]] = {layer.name: [] for layer in layers}
    taken: set[Origin] = set()

    def take(layer: Layer, candidates: list[Origin]) -> None:
        # Nodes that share their weights are told apart by their order.
        if origin := next((origin for origin in candidates if origin not in taken), None):
            taken.add(origin)
            matches[layer.name].append(origin)

    for layer in layers:
        for role, array in layer.arrays.items():
            if role.startswith("weight"):
                fingerprint = _fingerprint(array)
                same = [o for o in by_size[array.size] if o.fingerprint == fingerprint]
                # A permutation of the weights, as in two shuffles, has the same fingerprint.
                if role == "weight":
                    same.sort(key=lambda origin: not _is_rescaled(layer, origin))
                take(layer, same)
    for layer in layers:
        if not matches[layer.name] and "weight" in layer.arrays:
            take(layer, [o for o in by_size[layer.arrays["weight"].size] if _is_rescaled(layer, o)])
    return matches


def _is_rescaled(layer: Layer, origin: Origin) -> bool:
    """Whether each filter is a multiple of the origin's, as after folding a BatchNorm."""
    rows = _corner(filters(layer))
    for corner in origin.corners:
        if corner.shape == rows.shape:
            lengths = np.linalg.norm(rows, axis=1) * np.linalg.norm(corner, axis=1)
            # In sum, since float16 leaves little of a filter that is nearly zero.
            if np.abs((rows * corner).sum(1)).sum() >= lengths.sum() * (1 - 1e-6):
                return True
    return False
