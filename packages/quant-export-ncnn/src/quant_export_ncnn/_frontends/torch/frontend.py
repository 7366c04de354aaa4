"""A PyTorch model as two ONNX graphs: with its quantizers to ship, and without to judge by."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..._data.fitting import Sample
from ..._model.conversion import Conversion
from ..._ncnn.graph import Array
from ..._options import Options
from ..._runtime.engine import WorkerPool
from ..._support.events import Events
from ..frontend import Run
from ..metadata import Metadata
from ..onnx.frontend import OnnxFrontend, convert_onnx
from ..onnx.read.session import Session, load_with_true_batch
from ..onnx.read.source import OnnxSource, load_source
from .tracing import Traced, trace


class TorchModel:
    """A PyTorch model with quantizers, exported to ONNX.

    Attributes:
        example: The example inputs, as data.
    """

    def __init__(self, model: nn.Module, example: Any, dynamic_shapes: Any, folder: Path) -> None:
        self._traced = trace(model, example, dynamic_shapes, folder)
        self.example = self._traced.example

    def open(self, engine: WorkerPool, folder: Path) -> "TorchFrontend":
        traced = self._traced
        engine.warm_up(for_onnx=True)
        return TorchFrontend(engine, _load(engine, traced.qdq_path, folder, traced.title), traced)


def _load(engine: WorkerPool, path: Path, folder: Path, title: str) -> OnnxSource:
    return load_with_true_batch(engine, partial(load_source, path, None, folder, title))


def open_float(
    export: Callable[[Path], Traced],
    title: str,
    metadata: Metadata | None,
    files: Sequence[Path],
    engine: WorkerPool,
    folder: Path,
) -> "FloatFrontend":
    """`export` writes a float model to a folder. It was read from `files`, if from any."""
    engine.warm_up(for_onnx=True)
    source = _load(engine, (traced := export(folder)).float_path, folder, title)
    source = replace(source, metadata=metadata, files=[*source.files, *files])
    return FloatFrontend(engine, source, traced)


@dataclass(frozen=True)
class FloatFrontend(OnnxFrontend):
    """The `Frontend` of a float module.

    It is held to PyTorch itself, so that a fault of torch's exporter shows too.
    """

    traced: Traced

    def convert(
        self, samples: Sequence[Sample], param: Path, options: Options, events: Events
    ) -> Conversion:
        return self._convert_float(self.onnx, samples, param, options, events)

    def _convert_float(
        self,
        source: OnnxSource,
        samples: Sequence[Sample],
        param: Path,
        options: Options,
        events: Events,
    ) -> Conversion:
        session = Session(self.engine, source, as_given=False)
        run = partial(self._run, self.traced.floats, threading.Lock())
        reference = replace(session.reference, title="PyTorch", run=run)
        return convert_onnx(session, reference, samples, param, options, events)

    def _run(self, model: nn.Module, lock: threading.Lock, sample: Sample) -> list[Array]:
        with lock, torch.no_grad():
            result = self.traced.call(model, [torch.tensor(x) for x in self.onnx.feed(sample)])
        outputs = [
            x.numpy() for x in torch.utils._pytree.tree_leaves(result) if isinstance(x, Tensor)
        ]
        return [x[:1] if self.onnx.signature.batch > 1 else x for x in outputs]


@dataclass(frozen=True)
class TorchFrontend(FloatFrontend):
    def convert(
        self, samples: Sequence[Sample], param: Path, options: Options, events: Events
    ) -> Conversion:
        shipping = OnnxFrontend.convert(self, samples, param, options, events)
        (folder := param.with_name("unrounded")).mkdir()
        source = _load(self.engine, self.traced.float_path, folder, self.title)
        baseline = self._convert_float(source, samples, folder / param.name, options, Events())
        return replace(shipping, baseline=baseline)

    def simulation(self) -> Run:
        return partial(self._run, self.traced.rounding, threading.Lock())
