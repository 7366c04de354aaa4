"""The user's model in ONNX Runtime: the truth that the float conversion is held to."""

from pathlib import Path

from ..._data.fitting import Sample
from ..._errors import QuantizeError
from ..._ncnn.graph import Array
from ..._ncnn.ports import format_shapes
from ..._runtime.child import RefusedError
from ..._runtime.engine import Runtime
from .source import Source


class Reference:
    def __init__(self, runtime: Runtime, source: Source, copy: Path | None = None) -> None:
        """It runs `copy`, or else the float one."""
        self._source = source
        self._session = runtime.load_onnx(copy or source.copy, str(source.path))
        try:
            self._session.load()
        except RefusedError as error:
            raise QuantizeError(
                f"{source.restore_names(str(error))} Export a valid model of standard ONNX ops."
            ) from None

    def unload(self) -> None:
        self._session.unload()

    def accepts(self, sample: Sample) -> bool:
        try:
            self._session.run(self._source.feed(sample), sample.name)
        except RefusedError:
            return False
        return True

    def run(self, sample: Sample) -> list[Array]:
        try:
            outputs = self._session.run(self._source.feed(sample), sample.name)
        except RefusedError as error:
            shapes = format_shapes(sample.shapes)
            raise QuantizeError(
                f"{self._source.restore_names(str(error))} The sample is {shapes}; give data, "
                "--crop or --shape that the model accepts."
            ) from None
        return [array[:1] if self._source.signature.batch > 1 else array for array in outputs]
