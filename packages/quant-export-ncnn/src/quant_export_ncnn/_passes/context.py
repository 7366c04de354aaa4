"""What a pass may know beside the graph."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from .._ncnn.graph import Graph
from .._ncnn.schema import Sizes
from .._targets.target import TARGETS, Target


@dataclass(frozen=True, kw_only=True)
class Context:
    """The facts about a model that its files do not state.

    Attributes:
        outputs: The blobs that the user reads.
        shapes: Of the blobs on one sample, with the batch first. A blob that a pass adds has none.
        dynamic_axes: The axes of each blob, without the batch, that may have other sizes.
        must_be_int8: The layers with given scales, which are rewritten even where that is slower.
        is_stepwise: Whether the model has a growing cache, so that even one row is a token.
        target: The kind of machine that will run it.
        has_release: Whether the files may use what came with a given release of ncnn.
    """

    outputs: Collection[str]
    shapes: Mapping[str, Sizes]
    dynamic_axes: Mapping[str, Collection[int]]
    must_be_int8: Collection[str] = ()
    is_stepwise: bool = False
    target: Target = TARGETS["cpu"]
    has_release: Callable[[int], bool] = lambda _: True

    @cached_property
    def is_fixed(self) -> bool:
        """Whether `shapes` always hold."""
        return not any(self.dynamic_axes.values())

    def knowing(self, graph: Graph) -> Self:
        """A copy in which all blobs of each `Split` have what is known of any of them."""
        shapes, axes = dict(self.shapes), dict(self.dynamic_axes)
        for blobs in ((*x.inputs, *x.outputs) for x in graph if x.type == "Split"):
            if known := next((blob for blob in blobs if blob in shapes), None):
                shapes |= dict.fromkeys(blobs, shapes[known])
                axes |= dict.fromkeys(blobs, max((axes.get(x, ()) for x in blobs), key=len))
        return replace(self, shapes=shapes, dynamic_axes=axes)
