"""What a pass may know beside the graph."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from .._ncnn.schema import Sizes


@dataclass(frozen=True, kw_only=True)
class Context:
    """The facts about a model that its files do not state.

    Attributes:
        outputs: The blobs that the user reads.
        shapes: Of the blobs on one sample, with the batch first. A blob that a pass adds has none.
        is_fixed: Whether the inputs have one size only, so that `shapes` always hold.
        must_be_int8: The layers with given scales, which are rewritten even where that is slower.
    """

    outputs: Collection[str]
    shapes: Mapping[str, Sizes]
    is_fixed: bool = False
    must_be_int8: Collection[str] = ()
