"""The float model in torch, for the gradients of its outputs at what int8 layers read."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quant_observers.search import NoGradientError

from .._data.fitting import Sample
from .._measure.evaluator import Evaluator
from .._ncnn.graph import Layer
from .._ncnn.schema import Sizes
from .mirror import PICKING, Mirror

_LEAST_DB = 40  # Of the mirror against ncnn.
_EXACT_INTEGERS = 2**24
# From a blob and its values, to what is to be called with their gradient.
Watch = Callable[[str, Tensor], Callable[[Tensor], None]]


@dataclass(frozen=True)
class _Layout:
    """What ncnn does with inputs of one size.

    Attributes:
        picks: For a layer that only picks values, the position of each from 1, and what it adds.
    """

    shapes: Mapping[str, Sizes]
    picks: Mapping[str, tuple[Tensor, Tensor]]


class Differentiable:
    """The float model with a backward pass.

    It raises `NoGradientError` for a layer that the mirror lacks, or computes otherwise than ncnn.

    Args:
        readers: The layers whose input is watched, each with the blob that it shares with others.
        writers: The layers whose output is watched.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        readers: Mapping[str, str],
        sample: Sample,
        writers: Collection[str] = (),
    ) -> None:
        self._writers = writers
        self._evaluator, self._model, self._readers = evaluator, evaluator.conversion.model, readers
        self._layers: list[Layer] = []
        made: set[str] = set()
        for layer in self._model.graph:
            if layer.name in readers or layer.name in writers or made.intersection(layer.inputs):
                self._layers.append(layer)
                made.update(layer.outputs)
        self._given = self._model.graph.in_order({x for y in self._layers for x in y.inputs} - made)
        self._outputs = [blob for blob in self._model.output_blobs if blob in made]
        self._layouts: dict[object, _Layout] = {}
        expected = self._model.run(evaluator.conversion.net, sample)
        try:
            self._mirrors = {x.name: Mirror(x) for x in self._layers if x.type not in PICKING}
            found = self._run(sample, lambda _, x: x)
        except (RuntimeError, LookupError, TypeError, ValueError, StopIteration) as error:
            raise NoGradientError from error
        actual = expected | {blob: x.numpy()[None] for blob, x in found.items()}
        if evaluator.judge.meter(sample, expected, actual).db < _LEAST_DB:
            raise NoGradientError

    @property
    def extra_bytes(self) -> int:
        """Autograd keeps about every blob of a sample."""
        made = (blob for x in self._layers if x.type != "Split" for blob in x.outputs)
        return 6 * sum(math.prod(self._model.shapes[blob]) for blob in made)

    def backward(self, sample: Sample, watch: Watch) -> None:
        """Differentiate a random projection of the outputs, in which each part counts alike."""
        anchor, tapped = torch.zeros((), requires_grad=True), dict[str, Tensor]()

        def tap(blob: str, x: Tensor) -> Tensor:
            if blob not in tapped:  # A tensor of its own, without the float readers' gradients.
                tapped[blob] = x.view_as(x) if x.requires_grad else x + anchor
                tapped[blob].register_hook(watch(blob, x.detach()))  # type: ignore[no-untyped-call]
            return tapped[blob]

        with torch.enable_grad():
            outputs = self._run(sample, tap)
        tapped.clear()
        feed = {blob: x.detach().numpy()[None] for blob, x in outputs.items()}
        if len(feed) < len(self._model.output_blobs):  # No int8 layer reaches the others.
            feed = self._model.run(self._evaluator.conversion.net, sample) | feed
        weights = self._evaluator.projection(sample, feed)
        signs = [torch.from_numpy(weights[blob][0]) for blob in outputs]
        torch.autograd.grad([*outputs.values()], anchor, signs, allow_unused=True)

    def _run(self, sample: Sample, tap: Callable[[str, Tensor], Tensor]) -> dict[str, Tensor]:
        model, net, layout = self._model, self._evaluator.conversion.net, self._layout(sample)
        [given] = model.states(net, sample, [self._given])
        blobs = {blob: torch.tensor(x[0]).float() for blob, x in given.items()}
        for layer in self._layers:
            inputs = [blobs.pop(blob) for blob in layer.inputs]
            shapes = [layout.shapes[blob] for blob in layer.outputs]
            if layer.name in self._readers:
                inputs = [tap(self._readers[layer.name], inputs[0])]
            if layer.type in PICKING:
                positions, added = layout.picks[layer.name]
                values = torch.nn.functional.pad(inputs[0].flatten(), (1, 0))
                made = [values.index_select(0, positions).view(shapes[0]) + added]
            else:
                made = self._mirrors[layer.name](inputs, shapes)
            if layer.name in self._writers:
                made = [tap(layer.outputs[0], made[0])]
            blobs.update(zip(layer.outputs, made, strict=True))
        return {blob: blobs[blob] for blob in self._outputs}

    def _layout(self, sample: Sample) -> _Layout:
        if found := self._layouts.get(sample.shapes):
            return found
        model, net = self._model, self._evaluator.conversion.net
        shapes, picks = model.measured(net, sample).shapes, {}
        if any(shape[0] > 1 for shape in shapes.values()):
            raise NoGradientError
        for layer in (x for x in self._layers if x.type in PICKING):
            feed = {blob: np.zeros(shapes[blob], np.float32) for blob in layer.inputs}
            [added], first = model.run_alone(net, layer, feed, sample), feed[layer.inputs[0]]
            if first.size >= _EXACT_INTEGERS:
                raise NoGradientError
            first += np.arange(1, first.size + 1, dtype=np.float32).reshape(first.shape)
            positions = torch.tensor(model.run_alone(net, layer, feed, sample)[0] - added).int()
            picks[layer.name] = positions.flatten(), torch.tensor(added[0] if added.any() else 0.0)
        found = _Layout({blob: shape[1:] for blob, shape in shapes.items()}, picks)
        self._layouts = {sample.shapes: found}  # Only the last, since samples may have any size.
        return found
