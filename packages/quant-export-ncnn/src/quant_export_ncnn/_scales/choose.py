"""The scale source that the model and the options call for. It imports torch only when used."""

from typing import TYPE_CHECKING

from .._data.decoder import Decoder
from .._errors import QuantizeError, optional_path
from .._frontends.frontend import Frontend
from .._options import Options
from .._support.events import Events
from .._targets.releases import INT8, first_release
from .._targets.target import TARGETS

if TYPE_CHECKING:
    from .source import ScaleSource


def require_one_source(
    frontend: Frontend, options: Options, has_data: bool, events: Events
) -> None:
    table = optional_path("--table", options.table)
    given = {
        f"the Q/DQ model {frontend.title}": frontend.onnx and frontend.onnx.qdq,
        "--table": table,
    }
    found = {
        "--engine ppq": options.engine == "ppq",
        "--method": options.method,
        "qconfig": options.qconfig,
    }
    givers, finders = ([name for name, value in x.items() if value] for x in (given, found))
    if (givers or options.qconfig) and len(both := givers + finders) > 1:
        raise QuantizeError(f"The scales cannot come from {both[0]} and {both[1]}. Drop one.")
    if table and not table.is_file():
        raise QuantizeError(f"There is no table {table}. Give --table the path of a file.")
    if options.engine == "ppq" and frontend.onnx is None:
        raise QuantizeError("ppq reads only ONNX. Give the ONNX model, or drop --engine ppq.")
    if not has_data and not givers and (finders or options.prefer == "size"):
        raise QuantizeError(
            f"{frontend.title} is a float model, so its scales must be calibrated. Give --data, "
            "with a hundred samples like those that it will see."
        )
    if options.effort == "best" and (givers or options.engine == "ppq"):
        events.warn(f"--effort has no effect, since the scales come from {(givers + finders)[0]}.")


def choose_source(
    frontend: Frontend, options: Options, has_data: bool, events: Events
) -> "ScaleSource":
    from quant_observers import get_qconfig

    from .._int8.observers import require_ncnn_grids
    from .calibrate import Calibration
    from .ppq.source import PpqScales
    from .qdq import QdqScales
    from .source import NoScales
    from .table import TableScales

    if options.qconfig:
        require_ncnn_grids(options.qconfig)
    if table := optional_path("--table", options.table):
        return TableScales(table, events.warn)
    if frontend.onnx and frontend.onnx.qdq:
        return QdqScales(frontend.onnx.qdq, TARGETS[options.target].pads_with_values)
    if frontend.onnx and options.engine == "ppq":
        return PpqScales(frontend.onnx, options, events)
    if not has_data:
        return NoScales()
    qconfig = options.qconfig or get_qconfig("ncnn", method=options.method or "mse")
    is_decoder = Decoder.of(frontend.inputs, frontend.outputs) is not None
    return Calibration(qconfig, is_decoder and options.has_free_ranges and has_int8_gemm(options))


def has_int8_gemm(options: Options) -> bool:
    """Whether the target can round each token by its own range."""
    return options.has(first_release("Gemm", INT8)) and TARGETS[options.target].has_int8_gemm
