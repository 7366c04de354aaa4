"""All that it takes to turn a float model into a converted one, except the tensors. It is JSON."""

from dataclasses import dataclass, field
from typing import Any, Self

from .._errors import DbrError
from .grid import Grid

# Of this and of a converted model's state dict. Version 1 has no float inputs, and none of
# `Manifest`'s fields from `computed` on. Files before version 3 lack the buffers that are not in
# the state dict.
VERSION = 3


@dataclass
class Unit:
    """An int8 layer or site.

    Attributes:
        name: A layer's path, or the text of a site's key.
        inputs: The grid of each.
        weights: The number of each in `Manifest.weights`.
        fused: For a convolution, the steps after it that its kernel takes on. With None, it
            returns an ordinary tensor.
        hands_on: Whether it writes the integers of the next convolution.
    """

    name: str
    is_layer: bool
    inputs: dict[str, Grid]
    weights: dict[str, int]
    fused: list[str] | None = None
    hands_on: bool = False


@dataclass
class Replaced:
    """A parameter that a `Source` takes the place of. Each part is a weight's number and a view."""

    names: list[str]
    replaced: list[str]
    parts: list[tuple[int, str]]


@dataclass
class Manifest:
    """Which ops of a converted model are int8, and why the others are not.

    Attributes:
        weights: The shape of each int8 weight. Tied weights are one.
        float_layers: By path, why each stays float.
        closed: The paths of the modules that are left alone.
        floats: By key, why each call stays float.
        float_weights: By name, why each weight that is in no other list is stored as floats.
        norms: The paths of the BatchNorms that are folded.
        computed: The paths of the layers whose computed weights are folded.
        corrected: The names of the units whose biases are corrected.
        equalized: The numbers of the weights that have channel scales, each with how many.
        shifted: The numbers of those that have channel shifts too.
    """

    requested: list[str]
    output_dtypes: list[str]
    float_layers: dict[str, str]
    closed: list[str]
    floats: dict[str, str]
    float_weights: dict[str, str]
    weights: list[list[int]] = field(default_factory=list)
    units: list[Unit] = field(default_factory=list)
    replaced: list[Replaced] = field(default_factory=list)
    norms: list[str] = field(default_factory=list)
    computed: list[str] = field(default_factory=list)
    corrected: list[str] = field(default_factory=list)
    equalized: list[tuple[int, int]] = field(default_factory=list)
    shifted: list[int] = field(default_factory=list)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        manifest = cls(**data)
        manifest.replaced = [Replaced(**entry) for entry in data["replaced"]]
        manifest.units = [
            Unit(**{**unit, "inputs": {name: Grid(**x) for name, x in unit["inputs"].items()}})
            for unit in data["units"]
        ]
        return manifest


def check_version(version: int, what: str) -> None:
    if version > VERSION:
        raise DbrError(
            f"{what} has version {version}, and this quant-dbr reads up to {VERSION}. Upgrade it."
        )
