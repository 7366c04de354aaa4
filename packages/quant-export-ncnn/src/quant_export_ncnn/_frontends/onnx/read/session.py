"""The user's model in ONNX Runtime."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ...._data.fitting import Sample
from ...._errors import QuantizeError, SampleError
from ...._model.conversion import Reference
from ...._ncnn.graph import Array
from ...._ncnn.ports import Input, format_shapes
from ...._runtime.child import RefusedError
from ...._runtime.engine import WorkerPool
from .source import OnnxSource, write_plain_copy

_RUNTIME = "ONNX Runtime"
_PROBED_SIZES, _PROBED_ROWS = (64, 224, 48), 3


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
            inputs=[spec.name for spec in self.source.signature.inputs],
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

    def treats_rows_apart(self) -> bool:
        """Whether what looks like a batch is one, so that a row's result is the same alone."""
        try:
            for size in _PROBED_SIZES:
                with contextlib.suppress(RefusedError):
                    return self._treats_rows_apart(size)
        finally:
            self._session.unload()
        return True  # It takes one row at most, or the data will tell.

    def _treats_rows_apart(self, size: int) -> bool:
        random, signature = np.random.default_rng(0), self.source.signature
        specs, count = signature.inputs, signature.batch if signature.batch > 1 else _PROBED_ROWS

        def draw(spec: Input) -> Array:
            values = random.random([n or size for n in spec.shape])
            return np.asarray(
                values if np.dtype(spec.dtype).kind == "f" else values > 0.3, spec.dtype
            )

        columns = [[draw(x) for _ in range(1 if x.batch_axis is None else count)] for x in specs]
        feed = [
            rows[0] if spec.batch_axis is None else np.concatenate(rows, spec.batch_axis)
            for spec, rows in zip(specs, columns, strict=True)
        ]
        together = self._session.run(feed, "a probe")
        for index in (0, count - 1):
            row = Sample("a probe", tuple(rows[index % len(rows)] for rows in columns))
            alone = self._session.run(self.source.feed(row), row.name)
            for whole, part in zip(together, alone, strict=True):
                part = part[:1] if signature.batch > 1 and part.ndim else part
                if not _is_row(part, whole, index, count):
                    return False
        return True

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


def _is_row(part: Array, whole: Array, index: int, count: int) -> bool:
    """Whether `part` is the whole, or this one of its `count` pieces along some axis."""
    axes = (axis for axis, size in enumerate(whole.shape) if size % count == 0)
    pieces = [whole, *(np.split(whole, count, axis)[index] for axis in axes)]
    tolerance = 1e-3 * float(np.abs(part[np.isfinite(part)].astype(float)).max(initial=0))
    return any(
        x.size == part.size and np.allclose(x.ravel(), part.ravel(), 0, tolerance, equal_nan=True)
        for x in pieces
    )


def load_with_true_batch(engine: WorkerPool, load: Callable[..., OnnxSource]) -> OnnxSource:
    """Call `load`, a `load_source` with its arguments, and probe what it took for a batch."""
    source = load()
    if source.signature.guesses_batch and not Session(engine, source, False).treats_rows_apart():
        return load(may_batch=False)
    return source


def _as_given(source: OnnxSource) -> Iterator[tuple[Path, str]]:
    """The file itself, unless it rounds too coarsely to judge by or ONNX Runtime refuses it."""
    if source.is_float32 and not source.cut:
        yield source.files[0], _RUNTIME
    why = "on a plain copy of the file" if source.is_float32 else "in float32"
    yield write_plain_copy(source), f"{_RUNTIME}, {why}"
