"""An ncnn model that the user brings. Its inputs are known only by their names and `--shape`."""

import difflib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .._data.fitting import Sample
from .._errors import QuantizeError, one_line
from .._model.conversion import Conversion, Reference, prove
from .._model.float_model import FloatModel, optimize, require_known_types
from .._model.origin import Origin
from .._ncnn import weighted as w
from .._ncnn.caches import has_own_cache
from .._ncnn.consistency import require_consistent
from .._ncnn.files import read_graph, write_graph
from .._ncnn.graph import Array, Graph, Layer, numbered_outputs, readers, tidy, uniquely_named
from .._ncnn.int8 import is_int8
from .._ncnn.layers import stated_sizes
from .._ncnn.param import plain_text
from .._ncnn.ports import Input, Port, Shape, ShapeOption, format_shapes, shapes_by_index
from .._ncnn.schema import BOX_LAYERS
from .._ncnn.table import safe_names
from .._options import Options
from .._runtime.engine import Net, WorkerPool
from .._support.events import Events
from .._support.text import read_text
from .custom_layers import without_custom_layers
from .ultralytics import FILE_NAME, metadata_beside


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
    if int8 := [layer.name for layer in graph if is_int8(layer)]:
        raise QuantizeError(f"{param} has the int8 layer {int8[0]!r}. Give the float model first.")
    return graph


class NcnnFrontend:
    """The `Frontend` of a float ncnn model.

    Attributes:
        given: The model as we read it, before any rewrite.
    """

    onnx = upstream = None

    def __init__(
        self,
        engine: WorkerPool,
        param: Path,
        shape: ShapeOption | None,
        folder: Path,
        cut_at: Sequence[str] = (),
    ) -> None:
        """`cut_at` names the blobs to give as outputs, in place of the model's own."""
        self._engine, self._sizes = engine, set[object]()
        self.title, self.files = str(param), [param, param.with_suffix(".bin")]
        read, self.metadata = load_float_graph(param), metadata_beside(param)
        self.files += [param.with_name(FILE_NAME)] if self.metadata else []
        shape = shape or (self.metadata.shape if self.metadata else None)
        self.metadata = self.metadata and (
            self.metadata.without_outputs() if cut_at else self.metadata
        )
        if any(map(has_own_cache, read)):
            raise QuantizeError(
                f"{param} keeps a cache, and does not say what its inputs are for. Give the ONNX "
                "model of this decoder."
            )
        stock = without_custom_layers(read)
        ends, box_layers = _outputs(stock, cut_at, param)
        # The hints hold for one size and one graph, and ncnn would believe them.
        graph = uniquely_named(tidy((x.without_params("shape_hints") for x in stock), ends))
        sources = [layer for layer in graph if layer.type == "Input"]
        if not sources or not ends:
            raise QuantizeError(f"{param} has no Input layer or no output. Give a whole model.")
        sizes = shapes_by_index([layer.outputs[0] for layer in sources], shape)
        self.inputs = [_input(graph, x, sizes.get(index)) for index, x in enumerate(sources)]
        ports = [Port(blob=x.name, batch_axis=0, dtype=x.dtype) for x in self.inputs]
        self.outputs: dict[str, Shape | None] = dict.fromkeys(ends)
        outputs = [Port(blob=blob, batch_axis=0) for blob in ends]
        origins: dict[str, list[Origin]] = {x.name: [] for x in graph if x.type in w.WEIGHTED}
        require_known_types(engine, graph, f"{param} has layers that ncnn lacks")
        copy = write_graph(graph, folder / "given.param")
        self.given = FloatModel(graph, copy, ports, outputs, origins, box_layers=box_layers)
        self._net = self.given.load(engine)
        if stock is read:
            self._as_given = load_as_given(engine, param, read, folder / "theirs.param", exact=True)
        else:  # Stock ncnn cannot load the user's own file.
            self._as_given = self.given.load(engine)

    def simulation(self) -> None:
        return None

    def convert(
        self, samples: Sequence[Sample], param: Path, options: Options, events: Events
    ) -> Conversion:
        names = safe_names([layer.name for layer in self.given.graph])
        pairs = list(zip(self.given.graph, names, strict=True))
        # A layer that needs another name for the table keeps its old one for options and report.
        origins = {
            name: [Origin(layer.name)] if name != layer.name else []
            for layer, name in pairs
            if layer.type in w.WEIGHTED
        }
        graph = Graph(replace(layer, name=name) for layer, name in pairs)
        self._run(samples[0])  # It refuses a sample on which ncnn might crash.
        with self._net:
            model = self.given.measured(self._net, samples[0])
        model = replace(model, graph=graph, param=param, origins=origins)
        is_fixed = not any(None in spec.shape for spec in self.inputs)
        # Of a picture, only the channels are known to keep their number.
        axes = {blob: range(len(x) == 4, len(x) - 1) for blob, x in model.shapes.items()}
        return self._prove(optimize(model, options, {} if is_fixed else axes), samples)

    def as_read(self, samples: Sequence[Sample]) -> Conversion:
        """The model without any rewrite, so that its layers are the user's."""
        return self._prove(self.given, samples)

    def _prove(self, model: FloatModel, samples: Sequence[Sample]) -> Conversion:
        reference = Reference(
            title="the given model",
            inputs=[spec.name for spec in self.inputs],
            outputs=[port.blob for port in model.outputs],
            run=self._run,
            unload=self._as_given.unload,
            blame=f"We read {self.title} otherwise than ncnn does",
            advice=lambda _: "Check the params, and that no layer reads memory that nothing wrote.",
        )
        return prove(self._engine, model, reference, [x.shape for x in self.inputs], samples)

    def _run(self, sample: Sample) -> list[Array]:
        if sample.shapes not in self._sizes:
            with self._net:
                self._require_fit(sample)
            self._sizes.add(sample.shapes)
        blobs = self.given.run(self._as_given, sample)
        return [blobs[port.blob] for port in self.given.outputs]

    def _require_fit(self, sample: Sample) -> None:
        """ncnn would read past the end of the weights, or of the blob, without a word."""
        model = self.given
        blobs: dict[str, Array] = dict(model.feed(sample))
        for layer in (x for x in model.graph if x.type in w.STATIC_INT8 and "weight" in x.arrays):
            blob, wanted = layer.inputs[0], w.input_channels(layer)
            if blob not in blobs:  # From the last layer on, so that each runs only on a good input.
                needed = model.graph.in_order(model.cut(layer))
                fresh = [x for x in needed if x not in blobs]
                blobs |= self._net.run(blobs, fresh, sample.name)
                blobs = {x: blobs[x] for x in needed}
            x = blobs[blob]
            if layer.type == "InnerProduct":
                fits = x[0].size == wanted or (x.ndim == 3 and x.shape[-1] == wanted)
            else:
                fits = (1 if x.ndim == 3 else x.shape[1]) == wanted
            if not fits:
                raise QuantizeError(
                    f"{self.title} cannot take {format_shapes(sample.shapes)}, as in "
                    f"{sample.name}: its layer {model.describe(layer)} needs {wanted} inputs and "
                    f"gets {list(x.shape[1:])}. Give the size that it was made for, with --shape."
                )


def load_as_given(engine: WorkerPool, param: Path, graph: Graph, copy: Path, exact: bool) -> Net:
    """The user's own .bin, and the very words of the .param. `graph` is what we read in them."""
    copy.write_bytes(plain_text(read_text(param)).encode())
    reads = [blob for layer in graph for blob in layer.inputs]
    return engine.load_ncnn(
        copy,
        str(param),
        weights=param.with_suffix(".bin"),
        exact=exact,
        light=len(reads) == len(set(reads)),  # Without a Split, a blob must outlast its reader.
        dirty=not exact,
    )


def _outputs(graph: Graph, cut_at: Sequence[str], param: Path) -> tuple[list[str], list[Layer]]:
    """The output blobs, and the detection layers that follow them.

    By default, the outputs are the blobs that nothing reads and those that are named as outputs.
    """
    made = [blob for blob, layer in graph.producer.items() if layer.inputs]
    for name in (x for x in cut_at if x not in made):
        raise QuantizeError(
            f"--outputs names {name!r}, which no layer of {param} makes. The nearest blobs are "
            f"{difflib.get_close_matches(name, made, cutoff=0)}."
        )
    unread = graph.producer.keys() - graph.consumer.keys()
    ends = set(cut_at or unread.union(numbered_outputs(graph)))
    # A list of boxes has no fixed length, so the work is done on what such a layer reads.
    box_layers = [x for x in graph if x.type in BOX_LAYERS and x.outputs[0] in ends]
    for layer in box_layers:
        ends = ends.difference(layer.outputs).union(layer.inputs)
    return [blob for blob in made if blob in ends], box_layers


def _input(graph: Graph, source: Layer, given: tuple[int, ...] | None) -> Input:
    blob = source.outputs[0]
    indexes = any(reader.type == "Embed" for reader in readers(graph, blob))
    sizes = _sizes(graph, source, given)
    return Input(name=blob, shape=sizes, dtype="int32" if indexes else "float32", batch_axis=0)


def _sizes(graph: Graph, source: Layer, given: tuple[int, ...] | None) -> Shape:
    """The shape of an input, with a batch axis of 1 in front."""
    if given:
        return given if given[0] == 1 and len(given) not in (1, 3) else (1, *given)
    if stated := stated_sizes(source):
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
