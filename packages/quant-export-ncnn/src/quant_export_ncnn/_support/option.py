"""How an option is stated: as an annotated field of a dataclass.

The Python signature, its docstring, the command line and the config file all come from that field.
"""

import dataclasses
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar, get_args, get_origin

from .._errors import QuantizeError

P = ParamSpec("P")
A = TypeVar("A")
R = TypeVar("R")
# How the command line spells a value. "plain" is as its type says, and "python" is not at all.
Form = Literal["plain", "text", "path", "integers", "numbers", "names", "shapes", "python"]


class About(NamedTuple):
    """What a field's annotation says of an option beside its type.

    Attributes:
        in_python: What the docstring adds to `help`.
    """

    help: str
    metavar: str | None = None
    form: Form = "plain"
    in_python: str = ""


class Option(NamedTuple):
    """One field, with the heading under which `--help` lists it."""

    name: str
    type: Any
    default: Any
    about: About
    panel: str | None

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def is_repeatable(self) -> bool:
        return self.about.form in ("names", "shapes")


def options_of(group: Any) -> dict[str, Option]:
    """The fields of a dataclass of options, in the order of its signature."""
    fields = {field.name: field for field in dataclasses.fields(group)}
    options = {}
    for name, parameter in inspect.signature(group).parameters.items():
        kind, about = get_args(fields[name].type)
        home = next(x for x in group.__mro__ if name in inspect.get_annotations(x))
        options[name] = Option(name, kind, parameter.default, about, vars(home).get("PANEL"))
    return options


def _choices(kind: Any) -> Iterator[Any]:
    for part in get_args(kind):
        yield from [part] if get_origin(kind) is Literal else _choices(part)


def require_choices(group: Any) -> None:
    """Refuse a value that the `Literal` of its field does not list."""
    for option in options_of(type(group)).values():
        value, choices = getattr(group, option.name), list(_choices(option.type))
        if choices and value != option.default and value not in choices:
            raise QuantizeError(
                f"{option.flag} must be one of {', '.join(choices)}; got {value!r}."
            )


def takes_fields_of(group: Callable[P, A]) -> Callable[[Callable[[A], R]], Callable[P, R]]:
    """Turn a function of one dataclass into a function of its fields, with those documented."""

    def decorate(function: Callable[[A], R]) -> Callable[P, R]:
        own = inspect.signature(function)
        signature = inspect.signature(group).replace(return_annotation=own.return_annotation)

        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return function(group(*args, **kwargs))

        lines = [inspect.getdoc(function) or "", "", "Args:"]
        for name, option in options_of(group).items():
            text = f"{name}: {option.about.help} {option.about.in_python}"
            lines += textwrap.wrap(text, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        call.__doc__, call.__module__ = "\n".join(lines), function.__module__
        call.__name__ = call.__qualname__ = function.__name__
        vars(call)["__signature__"] = signature
        return call

    return decorate
