"""An ncnn model that the user brings. Its inputs are known only by their names and `--shape`."""

from pathlib import Path

from ._errors import QuantizeError, one_line
from ._float_model import FloatModel
from ._interface import Input, Port, Shape
from ._ncnn import weighted as w
from ._ncnn.files import read_graph
from ._ncnn.graph import Graph, Layer, readers
from ._onnx.signature import ShapeOption, shapes_by_index


def load_graph(param: Path) -> Graph:
    for path in (param, param.with_suffix(".bin")):
        if not path.is_file():
            raise QuantizeError(f"There is no file {path}. Give a .param with its .bin beside it.")
    try:
        return read_graph(param)
    except (ValueError, ArithmeticError, IndexError) as error:
        raise QuantizeError(
            f"Cannot read {param} with its .bin: {one_line(error)}. Give both files of one model."
        ) from error


def load_ncnn_model(param: Path, shape: ShapeOption | None) -> tuple[FloatModel, list[Input]]:
    graph = load_graph(param)
    if int8 := [layer.name for layer in graph if w.is_int8(layer)]:
        raise QuantizeError(f"{param} has the int8 layer {int8[0]!r}. Give the float model first.")
    sources = [layer for layer in graph if layer.type == "Input"]
    given = shapes_by_index([layer.outputs[0] for layer in sources], shape)
    inputs = []
    for index, layer in enumerate(sources):
        [blob] = layer.outputs
        indexes = any(reader.type == "Embed" for reader in readers(graph, blob))
        sizes = _sizes(graph, layer, given.get(index))
        inputs.append(
            Input(name=blob, shape=sizes, dtype="int32" if indexes else "float32", batch_axis=0)
        )
    ports = [Port(blob=x.name, batch_axis=0, dtype=x.dtype) for x in inputs]
    outputs = [Port(blob=x, batch_axis=0) for x in graph.producer if x not in graph.consumer]
    origins: dict[str, list] = {x.name: [] for x in graph if x.type in w.WEIGHTED}  # type: ignore[type-arg]
    return FloatModel(graph, param, ports, outputs, origins), inputs


def _sizes(graph: Graph, source: Layer, given: tuple[int, ...] | None) -> Shape:
    """With a batch axis of 1 in front."""
    if given:
        return given if given[0] == 1 and len(given) not in (1, 3) else (1, *given)
    if stated := [size for key in (2, 11, 1, 0) if (size := source.integer(key)) > 0]:
        return (1, *stated)
    [blob] = source.outputs
    first = next(readers(graph, blob), None)
    while first is not None and first.type in ("Padding", "BinaryOp", "Scale", "BatchNorm"):
        first = next(readers(graph, first.outputs[0]), None)
    if first is not None and first.type in ("Convolution", "ConvolutionDepthWise"):
        return 1, w.input_channels(first), None, None
    raise QuantizeError(
        f"The model does not state the shape of its input {blob!r}. Give it without the batch, as "
        f"in --shape {blob}=3,224,224."
    )
