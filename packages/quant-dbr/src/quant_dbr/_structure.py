"""The tensors in arguments and results, however they are nested."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


def tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    else:
        for _, part in _parts(value):
            yield from tensors(part)


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Apply `change` to each tensor. Only the containers in which one changed are copied."""
    if isinstance(value, Tensor):
        return change(value)
    changed = {
        key: new for key, part in _parts(value) if (new := map_tensors(part, change)) is not part
    }
    if not changed:
        return value
    if isinstance(value, tuple):
        items = [changed.get(index, part) for index, part in enumerate(value)]
        return getattr(value, "_make", type(value))(items)
    value = copy.copy(value)
    for key, new in changed.items():
        if isinstance(value, list | dict | UserDict):
            value[key] = new
        else:
            object.__setattr__(value, key, new)  # A dataclass may be frozen.
    return value


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, dict | UserDict):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return []
