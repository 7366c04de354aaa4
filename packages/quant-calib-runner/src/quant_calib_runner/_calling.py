"""Turning a batch into the arguments of a model's `forward`, without guessing where it matters."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ._batches import fields_of, is_dataclass
from ._errors import CalibrationError, listed

FIX = "Say how to call the model with forward=lambda model, batch: ..."
_LABEL = re.compile(r"(.*_)?(labels?|targets?)|y|cls|class|id|idx|index|path|name")
_KIND = inspect.Parameter


class Call(NamedTuple):
    """The arguments for one batch.

    Attributes:
        spelled: The arguments as the user would write them.
        unused: The keys of the batch that the model does not get, other than labels.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    spelled: str
    unused: tuple[str, ...] = ()

    @property
    def inputs(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]


def likely_inputs(batch: Any) -> list[Any]:
    """The batch less its labels, for when the user calls the model."""
    if isinstance(batch, Mapping):
        return [value for key, value in batch.items() if not _is_label(key)]
    if isinstance(batch, tuple | list) and len(batch) == 2 and not isinstance(batch[0], str):
        return [batch[0]]
    return [batch]


class Caller:
    def __init__(self, model: nn.Module) -> None:
        self._name = f"{type(model).__name__}.forward"
        try:
            parameters = list(inspect.signature(model.forward).parameters.values())
        except ValueError:  # Compiled code may have no signature.
            parameters = [_KIND("args", _KIND.VAR_POSITIONAL)]
        named = [p for p in parameters if p.kind not in (_KIND.VAR_POSITIONAL, _KIND.VAR_KEYWORD)]
        positional = [p for p in named if p.kind != _KIND.KEYWORD_ONLY]
        kinds = {p.kind for p in parameters}
        self._keywords = {p.name for p in named if p.kind != _KIND.POSITIONAL_ONLY}
        self._any_keyword = _KIND.VAR_KEYWORD in kinds
        self._required = {p.name for p in named if p.default is p.empty}
        self._needed = max(1, sum(p.default is p.empty for p in positional))
        self._takes_more = len(positional) > self._needed or _KIND.VAR_POSITIONAL in kinds
        first = positional[0] if positional else None
        annotation = str(first.annotation) if first else ""
        self._wants_list = bool(re.search(r"(list|sequence|tuple)\[", annotation, re.IGNORECASE))
        self._wants_tensor = bool(first) and (
            re.fullmatch(r"(<class ')?(torch\.)?Tensor('>)?", annotation) is not None
            or (positional[0].annotation is _KIND.empty and positional[0].name in ("x", "input"))
        )

    def arguments(self, batch: Any, spelled: str = "batch") -> Call:
        if isinstance(batch, Mapping):
            return self._by_name(batch, batch, spelled)
        if is_dataclass(batch):
            return self._by_name(fields_of(batch), batch, spelled)
        if isinstance(batch, tuple | list) and batch and not hasattr(batch, "to"):
            return self._by_position(batch, spelled)
        return Call((batch,), {}, spelled)

    def _by_name(self, entries: Mapping[Any, Any], batch: Any, spelled: str) -> Call:
        inputs = [key for key in entries if not _is_label(key)]
        matches = self._keywords & entries.keys()
        if self._required <= matches and (matches or (self._any_keyword and not self._keywords)):
            # Labels go only to a parameter of their name: `**kwargs` may hand them on anywhere.
            used = matches | set(inputs if self._any_keyword else ())
            kwargs = {key: value for key, value in entries.items() if key in used}
            unused = tuple(k for k in inputs if k not in used and isinstance(entries[k], Tensor))
            return Call((), kwargs, ", ".join(f"{key}=..." for key in kwargs), unused)
        if len(self._required) > 1:
            raise CalibrationError(
                f"{self._name} needs {listed(sorted(self._required - matches))}, but the batch "
                f"has {listed(entries)}. {FIX}"
            )
        candidates = [key for key in inputs if isinstance(entries[key], Tensor)]
        if self._wants_tensor and len(candidates) == 1:
            return Call((entries[candidates[0]],), {}, f"{spelled}[{candidates[0]!r}]")
        return Call((batch,), {}, spelled)

    def _by_position(self, items: Sequence[Any], spelled: str) -> Call:
        first, needed = items[0], self._needed
        if needed == 1 and self._is_one_argument(items):
            return Call((items,), {}, spelled)
        if len(items) == 2 and spelled == "batch":  # An input and its label, or two inputs?
            if needed == 1 and (isinstance(first, Mapping) or is_dataclass(first)):
                return self.arguments(first, "batch[0]")
            if needed > 1 and isinstance(first, Mapping) and self._required <= first.keys():
                return self.arguments(first, "batch[0]")
            several = needed > 1 and not self._wants_list
            if several and isinstance(first, tuple | list) and len(first) >= needed:
                return Call(tuple(first), {}, "*batch[0]")
        # One more item than is needed is the label. Of more, some may be optional inputs.
        if len(items) < needed or (len(items) > needed + 1 and self._takes_more):
            raise CalibrationError(
                f"A batch has {len(items)} items and {self._name} needs {needed}, so it is not "
                f"clear which to pass. {FIX}"
            )
        spelled = ", ".join(f"{spelled}[{index}]" for index in range(needed))
        return Call(tuple(items[:needed]), {}, spelled)

    def _is_one_argument(self, items: Sequence[Any]) -> bool:
        """Whether this is a list of inputs, and not an input with its label."""
        if self._wants_tensor:
            return False
        if all(isinstance(item, str) for item in items):
            return True
        if not all(isinstance(item, Tensor) for item in items):
            return False
        alike = len({(item.ndim, item.dtype) for item in items}) == 1
        return self._wants_list or (alike and len(items) > 2 and items[0].is_floating_point())


def _is_label(key: object) -> bool:
    return _LABEL.fullmatch(str(key).lower()) is not None
