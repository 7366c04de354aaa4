"""What the user's labels say of each photo, in the model's classes and the pixels of its input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from .._data.fitting import Sample
from .._errors import QuantizeError, listed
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

    def for_model(self, count: int, names: Sequence[str]) -> "ClassLabels":
        indices = model_indices(self.title, self.names, count, names)
        return replace(self, by_photo={path: indices[x] for path, x in self.by_photo.items()})


@dataclass(frozen=True)
class ObjectLabels:
    """The objects in each photo.

    Attributes:
        names: As above, or none where the labels' indices are the model's.
    """

    title: str
    by_photo: Mapping[Path, Sequence[Instance]]
    names: Sequence[str]
    in_pixels: bool

    def of(self, sample: Sample) -> list[Instance] | None:
        photo = sample.photo
        if not photo or not photo.path or (found := self.by_photo.get(photo.path)) is None:
            return None
        scale = np.multiply(photo.scale, 1 if self.in_pixels else photo.size)
        return [instance.moved(scale, np.array(photo.offset)) for instance in found]

    def for_model(self, count: int | None, names: Sequence[str]) -> "ObjectLabels":
        """The labels with the model's indices.

        `count` is None where only the user's decoder knows the classes.
        """
        known, whose = (len(self.names), "the dataset's") if self.names else (count, "the model's")
        for instance in (x for found in self.by_photo.values() for x in found):
            if known is not None and instance.index >= known:
                raise QuantizeError(
                    f"{instance.where} has the class {instance.index}, but {whose} classes are 0 "
                    f"to {known - 1}. Give the labels that the model was trained on."
                )
        if self.names:
            indices = model_indices(self.title, self.names, count or len(self.names), names)
            by_photo = {
                path: [replace(x, index=indices[x.index]) for x in found]
                for path, found in self.by_photo.items()
            }
            return replace(self, by_photo=by_photo)
        return self


def model_indices(title: str, given: Sequence[str], count: int, names: Sequence[str]) -> list[int]:
    """The model's class for each of the labels': by name, by number, or else by order."""
    by_name = {name.casefold(): index for index, name in enumerate(names)}
    unknown = [name for name in given if name.casefold() not in by_name]
    if not unknown:
        return [by_name[name.casefold()] for name in given]
    if all(name.isdecimal() and int(name) < count for name in given):
        return [*map(int, given)]
    # Where no name matches, they are other words for the same classes, as ImageNet's synsets are.
    if len(given) == count and len(unknown) == len(given):
        return [*range(count)]
    if names:
        raise QuantizeError(
            f"{title} has the classes {listed([*map(repr, unknown)])}, which the model lacks. Its "
            f"own are {listed([*map(repr, names)])}. Rename or remove them."
        )
    raise QuantizeError(
        f"{title} has {len(given)} classes, and the model has {count} without names, so they "
        "cannot be paired. Give all of them, in the model's order, or name each by its index."
    )
