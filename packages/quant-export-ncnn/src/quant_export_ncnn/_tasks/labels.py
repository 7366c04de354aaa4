"""What the user's labels say of each photo, in the model's classes and the pixels of its input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from .._data.fitting import Sample
from .._errors import QuantizeError
from .._ncnn.graph import Array


@dataclass(frozen=True, kw_only=True)
class Instance:
    """An object. Its coordinates are in pixels, or else in shares of the photo's sides.

    Attributes:
        where: The place in the label file.
        box: Left, top, right, bottom.
        polygons: Each ``[corners, 2]``.
        keypoints: ``[points, 3]``: x, y, and 0 where the point is not labelled.
    """

    where: str
    index: int
    box: Array
    polygons: Sequence[Array] = ()
    keypoints: Array | None = None
    is_crowd: bool = False

    def moved(self, scale: Array, offset: Array) -> "Instance":
        points = self.keypoints
        return replace(
            self,
            box=self.box * np.tile(scale, 2) + np.tile(offset, 2),
            polygons=[corners * scale + offset for corners in self.polygons],
            keypoints=None if points is None else points * [*scale, 1] + [*offset, 0],
        )


@dataclass(frozen=True)
class ClassLabels:
    """The class of each photo.

    Attributes:
        names: Those that the labels give their classes, in the order of their indices.
    """

    title: str
    by_photo: Mapping[Path, int]
    names: Sequence[str]

    def of(self, sample: Sample) -> int | None:
        return self.by_photo.get(sample.photo.path) if sample.photo and sample.photo.path else None

    def renumbered(self, indices: Sequence[int]) -> "ClassLabels":
        return replace(self, by_photo={path: indices[x] for path, x in self.by_photo.items()})


@dataclass(frozen=True)
class ObjectLabels:
    """The objects in each photo.

    Attributes:
        names: As above, or none where the labels' indices are the model's.
        sizes: The width and height that the labels state for a photo, if they are in pixels.
    """

    title: str
    by_photo: Mapping[Path, Sequence[Instance]]
    names: Sequence[str]
    in_pixels: bool
    sizes: Mapping[Path, tuple[float, float]] = field(default_factory=dict)

    def of(self, sample: Sample) -> list[Instance] | None:
        photo = sample.photo
        if not photo or not photo.path or (found := self.by_photo.get(photo.path)) is None:
            return None
        stated = self.sizes.get(photo.path, photo.size) if self.in_pixels else (1, 1)
        zoom = np.divide(photo.size, stated)
        if self.in_pixels and abs(zoom[0] / zoom[1] - 1) > 0.03:
            raise QuantizeError(
                "{} has {} as {:g} x {:g}, but it is {} x {} once upright. Label the photo as it "
                "is shown, or remove its EXIF rotation.".format(
                    self.title, photo.path, *stated, *photo.size
                )
            )
        scale = zoom * photo.scale
        return [instance.moved(scale, np.array(photo.offset)) for instance in found]

    def require_classes_below(self, count: int | None) -> None:
        """Refuse an unknown class. `count` is None where only the user's decoder knows them."""
        known, whose = (len(self.names), "the dataset's") if self.names else (count, "the model's")
        for instance in (x for found in self.by_photo.values() for x in found):
            if known is not None and instance.index >= known:
                raise QuantizeError(
                    f"{instance.where} has the class {instance.index}, but {whose} classes are 0 "
                    f"to {known - 1}. Give the labels that the model was trained on."
                )

    def renumbered(self, indices: Sequence[int]) -> "ObjectLabels":
        by_photo = {
            path: [replace(x, index=indices[x.index]) for x in found]
            for path, found in self.by_photo.items()
        }
        return replace(self, by_photo=by_photo)
