"""The part of a model before `--inputs`, which computes those tensors from the model's own data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ...._data.fitting import Sample
from ...._data.random_inputs import probe
from ...._errors import QuantizeError
from ...._ncnn.graph import Array
from ...._ncnn.ports import Input
from ...._runtime.engine import WorkerPool
from .cutting import Cut
from .session import Session, load_with_true_batch
from .source import NotOnnxError, load_source

_PROBED_SIZES = (64, 96, 224, 160, 32)  # Until the model has taken two.


@dataclass(frozen=True)
class Upstream:
    """A model whose outputs are the inputs of the part that is kept, in their order."""

    session: Session

    @property
    def inputs(self) -> Sequence[Input]:
        return self.session.source.signature.inputs

    def compute(self, sample: Sample) -> Sample:
        return Sample(sample.name, tuple(self.session.run(sample)))

    def types(self) -> dict[str, tuple[str, Sequence[int | str]]]:
        """The `types` of a cut, since a file seldom declares those of its inner tensors."""
        runs: list[tuple[Sample, Sequence[Array]]] = []
        for size in _PROBED_SIZES:
            if len(runs) < 2 and self.session.accepts(sample := probe(self.inputs, size)):
                runs.append((sample, self.session.run(sample)))
        if len(runs) < 2:
            return {}
        (_, first), (_, second) = runs
        found: dict[str, tuple[str, Sequence[int | str]]] = {}
        for name, a, b in zip(self.session.source.signature.outputs, first, second, strict=True):
            sizes = zip(a.shape, b.shape, strict=False)
            found[name] = a.dtype.name, [x if x == y else f"length {x} or {y}" for x, y in sizes]
        return found


def load_upstream(engine: WorkerPool, path: Path, cut: Cut, folder: Path) -> Upstream | None:
    """None if that part cannot run, which may be why it is cut off."""
    folder.mkdir()
    try:
        load = partial(load_source, path, None, folder, None, replace(cut, is_turned=True))
        return Upstream(Session(engine, load_with_true_batch(engine, load), as_given=False))
    except NotOnnxError:
        raise
    except QuantizeError:
        return None
