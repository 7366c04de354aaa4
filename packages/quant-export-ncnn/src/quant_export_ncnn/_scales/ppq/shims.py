"""What ppq 0.6.6 needs beside today's onnx and protobuf. Only its own process may call these."""

import sys
import types
from collections.abc import Callable
from typing import Any

import onnx

_REDUCTIONS = ("ReduceMean", "ReduceMax", "ReduceL2")


class _AnyNames(types.ModuleType):
    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {})


def before_import() -> None:
    # Generated for a protobuf that no longer loads it, and of use only for Caffe.
    caffe = "ppq.parser.caffe.ppl_caffe_pb2"
    sys.modules[caffe] = _AnyNames(caffe)
    mapping: Any = types.ModuleType("onnx.mapping")  # Gone since onnx 1.19.
    mapping.TENSOR_TYPE_TO_NP_TYPE = {
        kind: onnx.helper.tensor_dtype_to_np_dtype(kind)
        for kind in onnx.helper.get_all_tensor_dtypes()
    }
    sys.modules[mapping.__name__] = mapping


def after_import() -> None:
    """Mend ppq's reading of reductions, whose axes are an input since opset 18."""
    from ppq.executor.base import OPERATION_FORWARD_TABLE

    for handlers in OPERATION_FORWARD_TABLE.values():
        for kind in handlers.keys() & _REDUCTIONS:
            handlers[kind] = _taking_axes(handlers[kind])


def _taking_axes(forward: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(op: Any, values: list[Any], *arguments: Any, **options: Any) -> Any:
        if len(values) > 1 and values[1] is not None:
            axes = op.attributes["axes"] = values[1].tolist()
            if op.type == "ReduceMax":  # ppq's own takes only one axis.
                return values[0].amax(axes, keepdim=bool(op.attributes.get("keepdims", 1)))
        return forward(op, values[:1], *arguments, **options)

    return wrapped
