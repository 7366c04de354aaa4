"""A task in report.json, from which `run` can show results."""

from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter

from .decoders import Layout, UserDecoder
from .detect import Detect
from .simple import Classify, Embed, Restore, SemanticMask
from .task import Task

_KINDS: dict[str, Any] = {
    "classes": Classify,
    "embedding": Embed,
    "image": Restore,
    "mask": SemanticMask,
    "boxes": Detect,
}


def settings_of(task: Any) -> dict[str, Any] | None:
    """The settings of a task without labels, or None if it holds the user's code."""
    if isinstance(getattr(task, "decoder", None), UserDecoder):
        return None
    fields = {name: value for name, value in asdict(task).items() if name != "labels"}
    kind = next(name for name, made in _KINDS.items() if isinstance(task, made))
    return TypeAdapter(dict[str, Any]).dump_python({"kind": kind, **fields}, mode="json")  # type: ignore[no-any-return]


def restore(settings: dict[str, Any]) -> Task:
    """Raises a ValueError, a KeyError or a TypeError for damaged ones."""
    fields = {name: value for name, value in settings.items() if name != "kind"}
    if "decoder" in fields:
        fields["decoder"] = TypeAdapter(Layout).validate_python(fields["decoder"])
    task: Task = _KINDS[settings["kind"]](**fields)
    return task
