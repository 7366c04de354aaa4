"""Feed samples to a written model, as its report says they must be fed."""

from collections.abc import Callable, Iterator
from pathlib import Path

from .._data.dataset import Data, Dataset
from .._data.preprocess import Preprocess
from .._errors import QuantizeError, file_errors, one_line
from .._ncnn.files import read_graph
from .._ncnn.graph import Array
from .._ncnn.ports import Input, Port, make_feed
from .._report.stored import StoredReport, read_report
from .._runtime.engine import Engine
from .quantize import MODEL_FILES, REPORT_FILES


def infer(
    folder: Path,
    data: Data,
    use_float: bool,
    warn: Callable[[str], None],
    reading: Callable[..., None] = lambda *_: None,
) -> Iterator[tuple[str, dict[str, Array]]]:
    """For each sample, its name and the outputs by their ONNX names."""
    with file_errors():
        report = read_report(folder)
        reading(*(folder / name for name in (*MODEL_FILES, *REPORT_FILES)))
        inputs = [
            Input(name=x.onnx_name, shape=x.shape, dtype=x.dtype, batch_axis=x.batch_axis)
            for x in report.inputs
        ]
        ports = [
            Port(blob=x.ncnn_name, batch_axis=x.ncnn_drops_axis, dtype=x.ncnn_dtype)
            for x in report.inputs
        ]
        samples = Dataset(data, inputs, lambda: _recipe(report, folder), warn, reading=reading)
        param = folder / ("float.param" if use_float else "model.param")
        order = _output_blobs(report, param)
        with Engine() as engine:
            net = engine.load_ncnn(param, str(param), dirty=False)
            for sample in samples:
                blobs = net.run(make_feed(ports, sample.arrays), order, sample.name)
                yield sample.name, _as_in_onnx(report, blobs)


def _recipe(report: StoredReport, folder: Path) -> Preprocess:
    if report.preprocessing is None:
        raise QuantizeError(
            f"The model in {folder} was calibrated on arrays, so no preprocessing for photos is "
            "recorded. Give an .npy or .npz file."
        )
    return Preprocess(**report.preprocessing.model_dump())


def _output_blobs(report: StoredReport, param: Path) -> list[str]:
    """Read from the files themselves, since ncnn takes many a damaged one without complaint."""
    try:
        graph = read_graph(param)
        for entry in (*report.inputs, *report.outputs):
            if entry.ncnn_name not in graph.producer:
                raise ValueError(f"it lacks the blob {entry.ncnn_name!r} of report.json")
    except ValueError as error:
        raise QuantizeError(
            f"{param} or its .bin is damaged: {one_line(error)}. Quantize the model again."
        ) from error
    return graph.in_order(entry.ncnn_name for entry in report.outputs)


def _as_in_onnx(report: StoredReport, blobs: dict[str, Array]) -> dict[str, Array]:
    outputs = {}
    for entry in report.outputs:
        port = Port(blob=entry.ncnn_name, batch_axis=entry.ncnn_drops_axis)
        outputs[entry.onnx_name] = port.from_ncnn(blobs[port.blob], entry.shape)
    return outputs
