"""Weights that lie in files beside the model."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from ...._errors import QuantizeError, one_line
from .normalize import all_values


def load_external_data(model: ir.Model, path: Path) -> list[Path]:
    """Read them into `model`, and return their files."""
    files: dict[Path, None] = {}
    for tensor, store in _tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            file = _locate(path, os.fspath(tensor.location))
            try:
                store(_read(tensor, file))
            except (OSError, ValueError) as error:
                raise QuantizeError(
                    f"Cannot read the external data of {path}: {one_line(error)}. Put a complete "
                    f"copy of {one_line(tensor.location)} in the model's folder."
                ) from error
            files[file] = None
    return list(files)


def _tensors(model: ir.Model) -> Iterator[tuple[object, Callable[[ir.TensorProtocol], None]]]:
    """Each constant, and what puts another in its place."""

    def store(node: ir.Node, name: str, tensor: ir.TensorProtocol) -> None:
        node.attributes[name] = ir.AttrTensor(name, tensor)

    for value in all_values(model):
        yield value.const_value, partial(setattr, value, "const_value")
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            for name, attribute in list(node.attributes.items()):
                yield attribute.value, partial(store, node, name)


def _locate(model: Path, location: str) -> Path:
    """A model must not make us copy any file of the machine into what the user ships.

    So a link may lead only to where the model's own link does, as in Hugging Face's cache.
    """
    file = model.parent / location
    homes = model.parent.resolve(), model.resolve().parent
    if not any(file.resolve().is_relative_to(home) for home in homes):
        raise QuantizeError(
            f"The external data {one_line(location)} of {model} lies outside the model's folder, "
            f"in {file.resolve().parent}. Put a copy in the model's folder."
        )
    return file


def _read(tensor: ir.ExternalTensor, file: Path) -> ir.TensorProtocol:
    with file.open("rb") as opened:
        opened.seek(tensor.offset or 0)
        data = opened.read(tensor.nbytes)
    if len(data) < tensor.nbytes:
        raise ValueError(f"{file.name} ends within the tensor {tensor.name!r}")
    proto = onnx.TensorProto(data_type=tensor.dtype, dims=tensor.shape.numpy(), raw_data=data)
    return ir.Tensor(ir.serde.deserialize_tensor(proto).numpy(), tensor.dtype, name=tensor.name)
