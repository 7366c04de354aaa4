"""Feed samples to a written model, as its report says they must be fed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from .._data.conditions import require_met
from .._data.dataset import Data, Dataset
from .._data.decoder import Decoder
from .._data.fitting import Sample
from .._data.preprocess import Preprocess
from .._data.states import State, with_states
from .._errors import QuantizeError, file_errors, one_line
from .._ncnn.files import read_graph
from .._ncnn.graph import Array, Graph
from .._ncnn.ports import Input, Port, make_feed
from .._report.schema import FILE_NAME, PAGE_NAME
from .._report.stored import read_report
from .._runtime.engine import WorkerPool
from .._tasks.stored import restore
from .._tasks.task import Task
from .folder import FLOAT_FOLDER, MODEL_FILES


class WrittenModel:
    """The model in an output folder. `decode` is for a detector whose layout we do not know."""

    def __init__(self, folder: Path, decode: Callable[..., Any] | None = None) -> None:
        self._decode = decode
        with file_errors():
            self.folder, self.report = folder, read_report(folder)
        self.need, stored = self.report.needs_ncnn, self.report.preprocessing
        self.estimates = self.report.estimates
        self.recipe = Preprocess(**stored.model_dump()) if stored else None
        self.inputs = [
            Port(
                blob=x.ncnn_name,
                batch_axis=x.ncnn_drops_axis,
                dtype=x.ncnn_dtype,
                rows=x.table_rows,
                if_empty=x.if_empty,
            )
            for x in self.report.inputs
        ]
        self.outputs = {
            x.onnx_name: Port(blob=x.ncnn_name, batch_axis=x.ncnn_drops_axis)
            for x in self.report.outputs
        }
        self.specs = [
            Input(
                name=x.onnx_name,
                shape=x.shape,
                dtype=x.dtype,
                batch_axis=x.batch_axis,
                default=0 if x.state_from else x.fixed_value,
                may_be_empty=x.if_empty is not None,
            )
            for x in self.report.inputs
        ]
        self.decoder = Decoder.of(self.specs, self.outputs)
        self.states = [
            State(index, list(self.outputs).index(x.state_from), x.state_from)
            for index, x in enumerate(self.report.inputs)
            if x.state_from is not None and x.state_from in self.outputs and not self.decoder
        ]

    @property
    def files(self) -> list[Path]:
        return [self.file(name) for name in (*MODEL_FILES, FILE_NAME, PAGE_NAME)]

    @cached_property
    def task(self) -> Task | None:
        settings = self.report.task.settings if self.report.task else None
        try:
            return restore(settings, self._decode)
        except (ValueError, KeyError, TypeError) as error:
            raise QuantizeError(
                f"The task in the report of {self.folder} is damaged: {one_line(error, 80)}. "
                "Quantize the model again."
            ) from error

    def run(
        self,
        data: Data,
        names: Sequence[str],
        warn: Callable[[str], None],
        reading: Callable[..., None] = lambda *_: None,
    ) -> Iterator[tuple[Sample, list[dict[str, Array]]]]:
        """Each sample, and its outputs by their ONNX names for each of these .param files."""
        with file_errors():
            samples, boxes = self.samples(data, warn, reading), self.report.box_outputs
            blobs = [*(x.blob for x in self.outputs.values()), *boxes]
            orders = {param: self.graph(param).in_order(blobs) for param in map(self.file, names)}
            with WorkerPool() as engine:
                nets = [
                    (engine.load_ncnn(x, str(x), dirty=False, boxes=boxes), orders[x])
                    for x in orders
                ]
                last: list[Mapping[str, Array] | None] = [None] * len(nets)
                for sample in self.checked(samples):
                    feeds = (make_feed(self.inputs, self.continued(sample, x).arrays) for x in last)
                    runs = zip(nets, feeds, strict=True)
                    found = [
                        self.as_in_onnx(net.run(x, order, sample.name)) for (net, order), x in runs
                    ]
                    last = [*found]
                    yield sample, found

    def continued(self, sample: Sample, last: Mapping[str, Array] | None) -> Sample:
        """The sample, with each state that it leaves out taken from the `last` outputs."""
        if last is None or sample.starts_sequence:
            return sample
        states = [state for state in self.states if state.input in sample.left_out]
        return with_states(sample, states, list(last.values()))

    def samples(
        self,
        data: Data,
        warn: Callable[[str], None],
        reading: Callable[..., None] = lambda *_: None,
    ) -> Dataset:
        inputs = self.decoder.inputs if self.decoder else self.specs
        return Dataset(data, inputs, self._require_recipe, warn, reading=reading)

    def checked(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """The samples, up to an error for one on which the model would be wrong."""
        for sample in map(self.decoder.completed, samples) if self.decoder else samples:
            try:
                require_met(
                    self.report.conditions, sample, [x.onnx_name for x in self.report.inputs]
                )
            except ValueError as error:
                raise QuantizeError(
                    f"The report of {self.folder} is damaged: {error}. Quantize the model again."
                ) from error
            yield sample

    def file(self, name: str) -> Path:
        is_aside = name.startswith("float.") and not (self.folder / name).exists()
        aside = self.folder / FLOAT_FOLDER / name
        return aside if is_aside and aside.exists() else self.folder / name

    def _require_recipe(self) -> Preprocess:
        if self.recipe is None:
            raise QuantizeError(
                f"The model in {self.folder} was calibrated on arrays, so no preprocessing for "
                "photos is recorded. Give an .npy or .npz file."
            )
        return self.recipe

    def graph(self, param: Path) -> Graph:
        """Read from the files themselves, since ncnn takes many a damaged one without a word."""
        report = self.report
        try:
            graph = read_graph(param)
            for entry in (*report.inputs, *report.outputs):
                if entry.ncnn_name and entry.ncnn_name not in graph.producer:
                    raise ValueError(f"it lacks the blob {entry.ncnn_name!r} of report.json")
        except ValueError as error:
            raise QuantizeError(
                f"{param} or its .bin is damaged: {one_line(error)}. Quantize the model again."
            ) from error
        return graph

    def as_in_onnx(self, blobs: Mapping[str, Array]) -> dict[str, Array]:
        outputs = {}
        for entry in self.report.outputs:
            port = self.outputs[entry.onnx_name]
            outputs[entry.onnx_name] = port.from_ncnn(blobs[port.blob], entry.shape)
        return outputs | {x: blobs[x][0] for x in self.report.box_outputs if x in blobs}
