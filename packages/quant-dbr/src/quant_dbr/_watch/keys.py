"""Names for functional calls that do not depend on the order in which a run makes them."""

import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, unquote

from torch import Tensor

from .._modules import is_within, joined

_KEY = re.compile(r"([^:]*):(\w+)(?:@(.+)|=(~?)([^;]+);?(.*))")


@dataclass(frozen=True, slots=True)
class View:
    """How a call's filters, with their output channels first, are made of a parameter.

    Attributes:
        swapped: Whether the first two axes change places, within each of the `groups`.
        window: For a part of the parameter: the offset, the shape and the strides, in a row.
    """

    swapped: bool = False
    groups: int = 1
    window: tuple[int, ...] = ()

    def of(self, parameter: Tensor) -> Tensor:
        return self.swap(self.part(parameter))

    def part(self, parameter: Tensor) -> Tensor:
        if not self.window:
            return parameter
        parameter, (offset, *sizes) = parameter.contiguous(), self.window
        dims = len(sizes) // 2
        return parameter.as_strided(sizes[:dims], sizes[dims:], parameter.storage_offset() + offset)

    def swap(self, weight: Tensor) -> Tensor:
        """Turn a weight from the call's layout to filters, or back."""
        if not self.swapped:
            return weight
        if self.groups == 1:
            return weight.transpose(0, 1)
        return weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)  # type: ignore[no-untyped-call,no-any-return]

    def __str__(self) -> str:
        parts = ["T"] if self.swapped else []
        if self.groups != 1:
            parts.append(f"g{self.groups}")
        return ",".join([*parts, *map(str, self.window)])

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = text.split(",")
        groups = next((int(part[1:]) for part in parts if part.startswith("g")), 1)
        return cls("T" in parts, groups, tuple(int(part) for part in parts if part.isdigit()))


@dataclass(frozen=True, slots=True)
class Key:
    """A call in the code of the module at `path`: on a `weight`, or else at a `position`.

    Its text is the name of a submodule, so it has slashes for dots: ``h/0/fc:addmm=weight;T``,
    ``h/0/attn:matmul@Attention/forward+7,41``. A weight outside the module starts with ``~``.
    """

    path: str
    op: str
    position: str = ""
    weight: str = ""
    view: View = View()

    def __str__(self) -> str:
        start = f"{_escaped(self.path)}:{self.op}"
        if not self.weight:
            return f"{start}@{self.position.replace('.', '/')}"
        own = is_within(self.weight, self.path)
        name = _escaped(self.weight.removeprefix(joined(self.path, "")) if own else self.weight)
        return f"{start}={'' if own else '~'}{name};{self.view}".removesuffix(";")

    @property
    def label(self) -> str:
        """The key in words."""
        if not self.weight:
            return f"{self.path} at {self.position}".lstrip()
        part = f"[from {self.view.window[0]}]" if self.view.window else ""
        user = "" if is_within(self.weight, self.path) else f" in {self.path}"
        return self.weight + part + user

    @classmethod
    def parse(cls, text: str) -> Self | None:
        if not (match := _KEY.fullmatch(text)):
            return None
        path, op, position, is_elsewhere, weight, view = match.groups()
        path = _unescaped(path)
        if position:
            return cls(path, op, position.replace("/", "."))
        weight = joined("" if is_elsewhere else path, _unescaped(weight))
        return cls(path, op, weight=weight, view=View.parse(view))


def _escaped(name: str) -> str:
    return quote(name, safe="").replace("~", "%7E").replace(".", "/")


def _unescaped(text: str) -> str:
    return unquote(text.replace("/", "."))
