"""What a model's makers say of its task, its classes and its input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from .._options import PhotoOptions, TaskName


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """What Ultralytics, timm or Hugging Face record of a model.

    Attributes:
        task: None for one that we have no measure for, or that the outputs must show.
        photos: The preprocessing of the makers' own code.
        shape: That of the input, if it takes only one.
        ultralytics: All of the metadata, if it is theirs.
        has_outputs: Whether the model still ends as its `task` says.
    """

    task: TaskName | None
    names: Sequence[str]
    photos: PhotoOptions
    shape: tuple[int, ...] | None
    kpt_shape: tuple[int, int] | None = None
    ultralytics: Mapping[str, Any] = field(default_factory=dict)
    has_outputs: bool = True

    @property
    def is_oriented(self) -> bool:
        return bool(self.ultralytics.get("task") == "obb")

    def without_outputs(self) -> Self:
        return replace(self, has_outputs=False)
