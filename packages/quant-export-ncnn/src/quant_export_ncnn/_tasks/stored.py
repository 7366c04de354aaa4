"""A task in report.json, from which `run` can show results and `verify` can measure them."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from pydantic import TypeAdapter

from .classify import Classify
from .decoders import Layout, UserDecoder
from .detect import Detect
from .generate import Generate
from .heads import Heads
from .images import Matte, Restore, SemanticMask
from .sequences import ReadText, Sound
from .task import Task
from .vectors import Embed, Regress

_KINDS: dict[str, Any] = {
    "classes": Classify,
    "embedding": Embed,
    "numbers": Regress,
    "image": Restore,
    "mask": SemanticMask,
    "matte": Matte,
    "text": ReadText,
    "sound": Sound,
    "tokens": Generate,
    "boxes": Detect,
}


def settings_of(task: Any) -> dict[str, Any]:
    """The settings of a task, without its labels and samples, and without the user's code."""
    kept = (x.name for x in fields(task) if x.name not in ("labels", "margins"))
    values = {name: getattr(task, name) for name in kept}
    if isinstance(values.get("decoder"), UserDecoder):
        values["decoder"] = None
    kind = next(name for name, made in _KINDS.items() if isinstance(task, made))
    return TypeAdapter(dict[str, Any]).dump_python({"kind": kind, **values}, mode="json")  # type: ignore[no-any-return]


def restore(settings: dict[str, Any] | None, decode: Callable[..., Any] | None) -> Task | None:
    """The task, or None if it needs a decoder that is not given.

    Damaged settings raise a ValueError, a KeyError or a TypeError.
    """
    values = {name: value for name, value in (settings or {}).items() if name != "kind"}
    if decode:
        usual = {"min_score": 0.25, "nms_iou": 0.45, "names": values.get("names", ())}
        given = values if "decoder" in values else usual
        return Detect(**{**given, "decoder": UserDecoder(decode)})
    if not settings or values.get("decoder", True) is None:
        return None
    if "decoder" in values:
        values["decoder"] = TypeAdapter(Layout | Heads).validate_python(values["decoder"])
    task: Task = _KINDS[settings["kind"]](**values)
    return task
