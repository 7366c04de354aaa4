"""Runs a decoder as an application does: step by step, with its caches kept in ncnn."""

from pathlib import Path
from typing import Self

from .._data.fitting import Sample
from .._ncnn.graph import Array
from .._runtime.engine import WorkerPool
from .float_model import FloatModel


class Stepper:
    """The file `param`, which is any variant of the decoder `model`, loaded as it ships.

    Attributes:
        blob: The output that is its result.
    """

    def __init__(
        self, engine: WorkerPool, model: FloatModel, param: Path, title: str, exact: bool = False
    ) -> None:
        assert model.decoder is not None
        self._model, self._decoder = model, model.decoder
        self._net = engine.load_ncnn(param, title, exact=exact, dirty=False, own_caches=True)
        blobs = dict(zip(self._decoder.outputs, (x.blob for x in model.outputs), strict=True))
        self.blob = next(x for name, x in blobs.items() if name not in self._decoder.side_outputs)
        self._growing, self._fixed = (
            {model.inputs[i].blob: blobs[name] for i, name in some.items() if model.inputs[i].blob}
            for some in (self._decoder.caches, self._decoder.cross)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._net.__exit__(*details)

    def run(self, sample: Sample, start: int, stop: int) -> tuple[Array, float]:
        """The result for these of the sample's tokens, and the seconds that it took.

        Unless `start` is 0, the last call must have stopped there.
        """
        feed = self._model.feed(self._decoder.part(sample, start, stop))
        fixed = {} if start else self._fixed
        return self._net.step(feed, self.blob, sample.name, self._growing, fixed, start > 0)
