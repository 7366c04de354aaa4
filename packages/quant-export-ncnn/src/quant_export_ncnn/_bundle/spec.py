"""What a bundle's code knows of its model. files/cpp/spec.h explains each field."""

import zlib
from dataclasses import asdict
from typing import Any

from .._data.conditions import as_terms
from .._ncnn.schema import BOX_VALUES
from .._options import OLDEST_NCNN
from .._pipeline.run import WrittenModel
from .._report.stored import StoredInput, StoredOutput
from .._tasks.classify import Classify
from .._tasks.decoders import Layout
from .._tasks.detect import Detect
from .._tasks.heads import Heads
from .._tasks.images import Matte, SemanticMask
from .._tasks.vectors import Embed

Spec = dict[str, Any]


def describe(written: WrittenModel) -> Spec:
    """All but its `test`."""
    report, param = written.report, written.file("model.param")
    order = written.graph(param).in_order(x.ncnn_name for x in report.outputs)
    states = {x.state_from for x in report.inputs}
    results = [x for x in report.outputs if x.is_result and x.onnx_name not in states]
    outputs = [_port(x) for x in sorted(results, key=lambda x: order.index(x.ncnn_name))]
    if boxes := report.box_outputs:
        common: Spec = {"shape": (None, BOX_VALUES), "ncnn_drops_axis": None}
        outputs = [_port(StoredOutput(onnx_name=x, ncnn_name=x, **common)) for x in boxes]
    photos = asdict(written.recipe) if written.recipe else {}
    return {
        "param_checksum": zlib.adler32(param.read_bytes().replace(b"\r", b"")),
        "bin_checksum": zlib.adler32(written.file("model.bin").read_bytes()),
        "needs_ncnn": written.need.release if written.need else OLDEST_NCNN,
        "inputs": [_input(x, written) for x in report.inputs],
        "outputs": outputs,
        "photos": {name: 0 if x is None else x for name, x in photos.items()},
        "task": _task(written, [x["name"] for x in outputs]),
        "conditions": [[x, as_terms(x)] for x in report.conditions if ".tolist" not in x],
    }


def _port(entry: StoredOutput) -> Spec:
    return {
        "name": entry.onnx_name,
        "blob": entry.ncnn_name,
        "shape": [size or -1 for size in entry.shape],
        "dropped_axis": _place(entry.ncnn_drops_axis),
        "if_empty": "",
    }


def _input(entry: StoredInput, written: WrittenModel) -> Spec:
    return _port(entry) | {
        "is_int32": entry.ncnn_dtype == "int32",
        "table_rows": entry.table_rows,
        "state": written.outputs[entry.state_from].blob if entry.state_from else "",
        "if_empty": entry.if_empty or "",
    }


def _place(index: int | None) -> int:
    return -1 if index is None else index


def _task(written: WrittenModel, outputs: list[str]) -> Spec:
    """It is empty for the tasks whose result is the outputs themselves."""
    if written.report.box_outputs:
        stored = (written.report.task and written.report.task.settings) or {}
        usual = {"min_score": 0.0, "nms_iou": 1.0, "names": []}
        given = {name: stored.get(name, x) for name, x in usual.items()}
        return {"kind": "boxes", **given, "decoder": {"form": "layers"}}
    match task := written.task:
        case Classify(output, names):
            return {"kind": "classes", "output": outputs.index(output), "names": list(names)}
        case SemanticMask(output, threshold, channels_last):
            more = {"threshold": threshold, "channels_last": channels_last}
            return {"kind": "mask", "output": outputs.index(output), **more}
        case Matte(output):
            return {"kind": "matte", "output": outputs.index(output)}
        case Embed(output, mask):
            index = outputs.index(output)
            return {"kind": "embedding", "output": index, "padding_mask": _place(mask)}
        case Detect(decoder=Layout() | Heads() as decoder):
            more = {"min_score": task.min_score, "nms_iou": task.nms_iou}
            found = _detector(decoder, outputs)
            return {"kind": "boxes", "names": list(task.names), **more, "decoder": found}
    return {}


def _detector(decoder: Layout | Heads, outputs: list[str]) -> Spec:
    if isinstance(decoder, Heads):
        heads = [
            asdict(x) | {"scores": [*map(outputs.index, x.scores)], "boxes": outputs.index(x.boxes)}
            for x in decoder.heads
        ]
        return {"form": decoder.form, "heads": heads}
    return asdict(decoder) | {
        "boxes": outputs.index(decoder.boxes),
        "scores": outputs.index(decoder.scores),
        "prototypes": outputs.index(decoder.prototypes) if decoder.prototypes else -1,
        "background": _place(decoder.background),
        "keypoints": decoder.keypoints or (),
        "activation": decoder.activation or "",
    }
