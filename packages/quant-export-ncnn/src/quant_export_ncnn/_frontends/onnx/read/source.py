"""Read the user's ONNX file, and write the plain copy that is converted."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from ...._data.fitting import Sample
from ...._errors import QuantizeError, one_line
from ...._model.origin import Origin
from ...._ncnn.graph import Array
from ...._ncnn.ports import ShapeOption
from ...._support import limits
from ...metadata import Metadata
from ...ultralytics import metadata_in_onnx
from ..qdq.constants import DEQUANTIZE, QUANTIZE
from ..qdq.strip import QdqParams, strip
from .cutting import Cut, cut_model
from .external import load_external_data
from .merged import is_merged
from .normalize import all_values, has_other_floats, normalize
from .origins import find_weights
from .signature import Signature, declared_sizes, read_signature

_NEWEST_OPSET = 26  # ONNX Runtime lags behind the standard, and refuses a newer one.
_IR_VERSION = 10
_QUANTIZED_OP = re.compile(
    r"Quant|Dequant|QLinear|Integer|NBits|Bnb4|^Q(Gemm|Attention|Ordered)", re.ASCII
)


class NotOnnxError(QuantizeError):
    pass


@dataclass(frozen=True, kw_only=True)
class OnnxSource:
    """The user's model. In `copy` it is one normalized file.

    Attributes:
        files: The model's own, and then those of its external data.
        is_float32: Whether it was so already.
        is_merged: Whether it is a decoder with two branches. `copy` has one for both.
        cut: The part of the file that this is.
        qdq: What its Q/DQ nodes ask for, if it has any. `copy` is then without them.
    """

    title: str
    files: list[Path]
    copy: Path
    is_float32: bool
    is_merged: bool
    cut: Cut
    signature: Signature
    origins: list[Origin]
    qdq: QdqParams | None
    metadata: Metadata | None

    def feed(self, sample: Sample) -> list[Array]:
        """The sample, repeated to fill a fixed batch."""
        batch = self.signature.batch
        return [np.repeat(array, batch, 0) if batch > 1 else array for array in sample.arrays]


def load_source(
    path: Path,
    shape: ShapeOption | None,
    folder: Path,
    title: str | None = None,
    cut: Cut = Cut(),  # noqa: B008 (It is frozen.)
    may_batch: bool = True,
) -> OnnxSource:
    model, files = load_onnx(path)
    has_scales, is_float32 = holds_scales(model, path), not has_other_floats(model)
    has_branches = is_merged(model.graph)
    metadata = None if cut.inputs else metadata_in_onnx(model.metadata_props, path)
    metadata = metadata.without_outputs() if metadata and cut.outputs else metadata
    if metadata and any(
        value.shape is None or value.shape.is_dynamic() for value in model.graph.inputs
    ):
        shape = shape or metadata.shape
    try:
        normalize(model)
        if cut:
            cut_model(model, cut)
        qdq = _strip(model, path) if has_scales else None
        RemoveUnusedNodesPass()(model)
        origins = [origin for _, origin, _ in find_weights(model.graph)]
        signature = read_signature(model.graph, shape, may_batch)
        NameFixPass()(model)  # For the values that took the place of Q/DQ nodes.
        serialized = _serialize(model, path)
    except (ValueError, RuntimeError, TypeError) as error:
        cause = _root_cause(error)
        raise QuantizeError(f"{path} is not a valid model: {cause}. Export it again.") from error
    (copy := folder / "model.onnx").write_bytes(serialized)
    return OnnxSource(
        title=title or str(path),
        files=files,
        copy=copy,
        is_float32=is_float32,
        is_merged=has_branches,
        cut=cut,
        signature=signature,
        origins=origins,
        qdq=qdq,
        metadata=metadata,
    )


def write_plain_copy(source: OnnxSource) -> Path:
    """The user's graph as one float32 file of a version that ONNX Runtime reads."""
    model, _ = load_onnx(source.files[0])
    normalize(model)
    if source.cut:
        cut_model(model, source.cut)
    for value in model.graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape(declared_sizes(value.shape))
    (copy := source.copy.with_name("plain.onnx")).write_bytes(_serialize(model, source.files[0]))
    return copy


def load_onnx(path: Path) -> tuple[ir.Model, list[Path]]:
    """The model, and the files that it was read from."""
    if not path.is_file():
        found = "is a folder" if path.is_dir() else "does not exist"
        raise QuantizeError(
            f"The model {path} {found}. Give the path of an .onnx or .param file. `quantize` also "
            "takes a .pt2 file, or a name such as timm/resnet18.a1_in1k."
        )
    _refuse_large(path, path.stat().st_size)
    try:
        model = ir.load(path, format="protobuf")
        if not model.graph.inputs or not model.graph.outputs or "" not in model.opset_imports:
            raise ValueError("it has no inputs, no outputs or no opset")
    except OSError:
        raise
    except Exception as error:  # protobuf and onnx-ir have no base class in common.
        raise NotOnnxError(
            f"{path} is truncated or not an ONNX model ({_root_cause(error)}). "
            "Export or download it again."
        ) from error
    _refuse_large(path, sum(tensor.nbytes for tensor in _constants(model)))
    files = load_external_data(model, path)
    return model, [path, *files]


def _root_cause(error: BaseException) -> str:
    """onnx-ir wraps an error once for each level of the model."""
    return _root_cause(error.__cause__) if error.__cause__ else one_line(error)


def _refuse_large(path: Path, size: int) -> None:
    if size > limits.MODEL_BYTES:
        raise QuantizeError(
            f"{path} holds {size / 2**30:.1f} GiB, and the limit is 2 GiB. "
            "Export the model in parts."
        )


def holds_scales(model: ir.Model, path: Path) -> bool:
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    found = [
        x for graph in graphs for x in graph.all_nodes() if _QUANTIZED_OP.search(str(x.op_type))
    ]
    for node in found:
        if node.op_type not in (QUANTIZE, DEQUANTIZE) or node.graph not in graphs:
            raise QuantizeError(
                f"{path} computes with integers: its node {node.name!r} is a {node.op_type}. Give "
                "the float model, or one in Q/DQ form with fixed scales (QuantFormat.QDQ)."
            )
    return bool(found)


def _strip(model: ir.Model, path: Path) -> QdqParams:
    try:
        return strip(model)
    except (ValueError, RuntimeError) as error:
        raise QuantizeError(
            f"Cannot take the scales from {path}: {one_line(error)}. Export it with float inputs "
            "and outputs and fixed integer grids, or give the float model with --data."
        ) from error


def _constants(model: ir.Model) -> list[ir.TensorProtocol]:
    return [value.const_value for value in all_values(model) if value.const_value is not None]


def _serialize(model: ir.Model, path: Path) -> bytes:
    # Again, since widening float16 doubles the size.
    _refuse_large(path, sum(tensor.nbytes for tensor in _constants(model)))
    model.ir_version = _IR_VERSION
    proto = ir.to_proto(model)
    if (opset := model.opset_imports[""]) > _NEWEST_OPSET:
        try:
            proto = onnx.version_converter.convert_version(proto, _NEWEST_OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            raise QuantizeError(
                f"{path} uses opset {opset}, which ONNX Runtime cannot read ({one_line(error)}). "
                f"Export it with opset {_NEWEST_OPSET} or lower."
            ) from error
    return bytes(proto.SerializeToString())
