"""Feed samples to a written model, as its report says they must be fed."""

from collections.abc import Callable, Iterator
from pathlib import Path

from ._data.dataset import Data, Dataset
from ._data.preprocess import Preprocess
from ._errors import QuantizeError, file_errors, one_line
from ._interface import Input, Port, make_feed
from ._ncnn.files import read_graph
from ._ncnn.graph import Array
from ._report import damaged_report, read_report
from ._runtime.client import Runtime


def infer(
    folder: Path, data: Data, use_float: bool, warn: Callable[[str], None]
) -> Iterator[tuple[str, dict[str, Array]]]:
    """For each sample, its name and the outputs by their ONNX names."""
    with file_errors():
        report = read_report(folder)
        try:
            inputs = [
                Input(
                    name=x["onnx_name"],
                    shape=tuple(x["shape"]),
                    dtype=x["dtype"],
                    batch_axis=x["batch_axis"],
                )
                for x in report["inputs"]
            ]
            ports = [
                Port(blob=x["ncnn_name"], batch_axis=x["ncnn_drops_axis"], dtype=x["ncnn_dtype"])
                for x in report["inputs"]
            ]
            outputs = {
                x["onnx_name"]: (
                    Port(blob=x["ncnn_name"], batch_axis=x["ncnn_drops_axis"]),
                    tuple(x["shape"]),
                )
                for x in report["outputs"]
            }
            recorded = Preprocess(**report["preprocessing"]) if report["preprocessing"] else None
        except (KeyError, TypeError) as error:
            raise damaged_report(folder, error) from error

        def recipe() -> Preprocess:
            if recorded is None:
                raise QuantizeError(
                    f"The model in {folder} was calibrated on arrays, so no preprocessing for "
                    "photos is recorded. Give an .npy or .npz file."
                )
            return recorded

        samples = Dataset(data, inputs, recipe, warn)
        param = folder / ("float.param" if use_float else "model.param")
        try:
            # ncnn itself takes many a damaged file without complaint.
            order = read_graph(param).in_order(port.blob for port, _ in outputs.values())
            if len(order) != len(outputs):
                raise ValueError("it lacks an output that the report lists")
        except ValueError as error:
            raise QuantizeError(
                f"{param} or its .bin is damaged: {one_line(error)}. Quantize the model again."
            ) from error
        with Runtime() as runtime:
            net = runtime.load_ncnn(param, str(param))
            jobs = ((x.name, make_feed(ports, x.arrays), x.name) for x in samples)
            for name, blobs in net.stream(jobs, order):
                yield (
                    name,
                    {
                        key: port.from_ncnn(blobs[port.blob], shape)
                        for key, (port, shape) in outputs.items()
                    },
                )
