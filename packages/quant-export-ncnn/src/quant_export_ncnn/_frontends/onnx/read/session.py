"""The user's model in ONNX Runtime."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...._data.fitting import Sample
from ...._errors import QuantizeError, SampleError
from ...._model.conversion import Reference
from ...._ncnn.graph import Array
from ...._ncnn.ports import format_shapes
from ...._runtime.child import RefusedError
from ...._runtime.engine import WorkerPool
from .source import OnnxSource, write_plain_copy

_RUNTIME = "ONNX Runtime"


class Session:
    def __init__(self, engine: WorkerPool, source: OnnxSource, as_given: bool) -> None:
        """It runs the user's own file, or else the copy that is converted."""
        self.engine, self.source = engine, source
        for path, self._title in _as_given(source) if as_given else [(source.copy, _RUNTIME)]:
            self._session = engine.load_onnx(path, source.title)
            try:
                self._session.load()
                return
            except RefusedError as error:
                refusal = str(error).replace(str(path), source.title)
        raise QuantizeError(f"{refusal} Export a valid model of standard ONNX ops.")

    @property
    def reference(self) -> Reference:
        return Reference(
            title=self._title,
            outputs=self.source.signature.outputs,
            run=self.run,
            unload=self._session.unload,
            blame=f"{self.source.title} does not convert exactly",
            advice=lambda _: "",
        )

    def accepts(self, sample: Sample) -> bool:
        try:
            self._session.run(self.source.feed(sample), sample.name)
        except RefusedError:
            return False
        return True

    def treats_rows_alike(self) -> bool:
        """Whether a fixed first axis is a batch indeed, so that equal rows give equal results."""
        random, specs = np.random.default_rng(0), self.source.signature.inputs
        arrays = (random.random([n or 64 for n in x.shape]).astype(x.dtype) for x in specs)
        try:
            outputs = self._session.run(self.source.feed(Sample("", tuple(arrays))), "a probe")
        except RefusedError:
            return True  # The data will tell.
        finally:
            self._session.unload()
        limits = ((x.astype(float), 1e-3 * np.abs(x).max(initial=0)) for x in outputs)
        return all(not (np.abs(x - x[:1]) > limit).any() for x, limit in limits if x.ndim)

    def run(self, sample: Sample) -> list[Array]:
        try:
            outputs = self._session.run(self.source.feed(sample), sample.name)
        except RefusedError as error:
            shapes = format_shapes(sample.shapes)
            raise SampleError(
                f"{error} The sample is {shapes}; give data, "
                "--crop or --shape that the model accepts."
            ) from None
        return [array[:1] if self.source.signature.batch > 1 else array for array in outputs]


def _as_given(source: OnnxSource) -> Iterator[tuple[Path, str]]:
    """The file itself, unless it rounds too coarsely to judge by or ONNX Runtime refuses it."""
    if source.is_float32 and not source.cut:
        yield source.files[0], _RUNTIME
    why = "on a plain copy of the file" if source.is_float32 else "in float32"
    yield write_plain_copy(source), f"{_RUNTIME}, {why}"
