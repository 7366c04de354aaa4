"""An ncnn model that the user brings. Its inputs are known only by their names and `--shape`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .._data.fitting import Sample
from .._errors import QuantizeError, one_line
from .._model.conversion import Conversion, Truth
from .._model.float_model import FloatModel, require_known_types, streamlined
from .._model.origin import Origin
from .._ncnn import weighted as w
from .._ncnn.consistency import require_consistent
from .._ncnn.files import read_graph, write_graph
from .._ncnn.graph import Array, Graph, Layer, readers, tidy, uniquely_named
from .._ncnn.ports import Input, Port, Shape, ShapeOption, format_shapes, shapes_by_index
from .._ncnn.table import safe_names
from .._runtime.engine import Net, Runtime

_SHAPE_HINTS = 30


def load_graph(param: Path) -> Graph:
    for path in (param, param.with_suffix(".bin")):
        if not path.is_file():
            raise QuantizeError(f"There is no file {path}. Give a .param with its .bin beside it.")
    try:
        graph = read_graph(param)
        require_consistent(graph)
    except ValueError as error:
        raise QuantizeError(
            f"Cannot read {param} with its .bin: {one_line(error)}. Give both files of one model."
        ) from error
    return graph


def load_float_graph(param: Path) -> Graph:
    graph = load_graph(param)
    if int8 := [layer.name for layer in graph if w.is_int8(layer)]:
        raise QuantizeError(f"{param} has the int8 layer {int8[0]!r}. Give the float model first.")
    return graph


@dataclass(frozen=True)
class NcnnSource:
    path: Path
    model: FloatModel
    inputs: Sequence[Input]


def load_ncnn_source(param: Path, shape: ShapeOption | None, copy: Path) -> NcnnSource:
    """ncnn is given the `copy`, since it reads fewer forms of text than we do."""
    given = load_float_graph(param)
    ends = [blob for blob, x in given.producer.items() if blob not in given.consumer and x.inputs]
    # A spare branch of a Split is no output.
    ends = [x for x in ends if given.producer[x].type != "Split"] or ends
    graph = uniquely_named(tidy(map(_without_hints, given), ends))
    sources = [layer for layer in graph if layer.type == "Input"]
    if not sources or not ends:
        raise QuantizeError(f"{param} has no Input layer or no output. Give a whole model.")
    sizes = shapes_by_index([layer.outputs[0] for layer in sources], shape)
    inputs = [_input(graph, layer, sizes.get(index)) for index, layer in enumerate(sources)]
    ports = [Port(blob=x.name, batch_axis=0, dtype=x.dtype) for x in inputs]
    outputs = [Port(blob=blob, batch_axis=0) for blob in ends]
    origins: dict[str, list[Origin]] = {x.name: [] for x in graph if x.type in w.WEIGHTED}
    model = FloatModel(graph, write_graph(graph, copy), ports, outputs, origins)
    return NcnnSource(param, model, inputs)


def _without_hints(layer: Layer) -> Layer:
    """They hold for one size and one graph, and ncnn would believe them."""
    return replace(layer, params={k: x for k, x in layer.params.items() if k != _SHAPE_HINTS})


def _input(graph: Graph, source: Layer, given: tuple[int, ...] | None) -> Input:
    blob = source.outputs[0]
    indexes = any(reader.type == "Embed" for reader in readers(graph, blob))
    sizes = _sizes(graph, source, given)
    return Input(name=blob, shape=sizes, dtype="int32" if indexes else "float32", batch_axis=0)


def _sizes(graph: Graph, source: Layer, given: tuple[int, ...] | None) -> Shape:
    """With a batch axis of 1 in front."""
    if given:
        return given if given[0] == 1 and len(given) not in (1, 3) else (1, *given)
    if stated := [size for key in w.INPUT_SIZES[4] if (size := source.integer(key)) > 0]:
        return (1, *stated)
    blob = source.outputs[0]
    first = next(readers(graph, blob), None)
    while first is not None and first.type in ("Padding", "BinaryOp", "Scale", "BatchNorm"):
        first = next(readers(graph, first.outputs[0]), None)
    if first is not None and first.type in ("Convolution", "ConvolutionDepthWise"):
        return 1, w.input_channels(first), None, None
    raise QuantizeError(
        f"The model does not state the shape of its input {blob!r}. Give it without the batch, as "
        f"in --shape {blob}=3,224,224."
    )


class Original:
    """The model as it was given, run only on sizes that its weights fit."""

    def __init__(self, runtime: Runtime, source: NcnnSource) -> None:
        self._source, self._sizes = source, set[object]()
        require_known_types(
            runtime, source.model.graph, f"{source.path} has layers that ncnn lacks"
        )
        self.net: Net = source.model.load(runtime)

    def require_fit(self, sample: Sample) -> Sample:
        """ncnn would read past the end of the weights, or of the blob, without a word."""
        model = self._source.model
        if sample.shapes in self._sizes:
            return sample
        blobs: dict[str, Array] = dict(model.feed(sample))
        for layer in (x for x in model.graph if x.type in w.STATIC_INT8 and "weight" in x.arrays):
            blob, wanted = layer.inputs[0], w.input_channels(layer)
            if blob not in blobs:  # From the last layer on, so that each runs only on a good input.
                needed = model.graph.in_order(model.cut(layer))
                fresh = [x for x in needed if x not in blobs]
                blobs |= self.net.run(blobs, fresh, sample.name)
                blobs = {x: blobs[x] for x in needed}
            x = blobs[blob]
            if layer.type == "InnerProduct":
                fits = x[0].size == wanted or (x.ndim == 3 and x.shape[-1] == wanted)
            else:
                fits = (1 if x.ndim == 3 else x.shape[1]) == wanted
            if not fits:
                raise QuantizeError(
                    f"{self._source.path} cannot take {format_shapes(sample.shapes)}, as in "
                    f"{sample.name}: its layer {model.describe(layer)} needs {wanted} inputs and "
                    f"gets {list(x.shape[1:])}. Give the size that it was made for, with --shape."
                )
        self._sizes.add(sample.shapes)
        return sample

    def run(self, sample: Sample) -> list[Array]:
        model = self._source.model
        blobs = self.net.run(model.feed(self.require_fit(sample)), model.output_blobs, sample.name)
        return [blobs[port.blob] for port in model.outputs]


def convert_ncnn(
    runtime: Runtime, source: NcnnSource, samples: Sequence[Sample], param: Path
) -> Conversion:
    """Write `param` and its .bin, with the rewrites that int8 needs, checked on `samples`."""
    given, original = source.model, Original(runtime, source)
    truth = Truth(
        title="the given model",
        outputs=[port.blob for port in given.outputs],
        run=original.run,
        unload=original.net.unload,
        blame=f"We read {source.path} otherwise than ncnn does",
        advice="Check that each fractional param has a decimal point.",
    )
    names = safe_names([layer.name for layer in given.graph])
    pairs = list(zip(given.graph, names, strict=True))
    # A layer that needs another name for the table keeps its old one for options and the report.
    origins = {
        name: [Origin(layer.name)] * (name != layer.name)
        for layer, name in pairs
        if layer.type in w.WEIGHTED
    }
    graph = Graph(replace(layer, name=name) for layer, name in pairs)
    model = streamlined(replace(given, graph=graph, param=param, origins=origins))
    return Conversion(runtime, model, truth, [spec.shape for spec in source.inputs], samples)
