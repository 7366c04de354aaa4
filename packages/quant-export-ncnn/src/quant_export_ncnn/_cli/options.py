"""The options of the Python functions as parameters of a command, and back."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import typer

from .._errors import QuantizeError
from .._support.option import Option

F = TypeVar("F", bound=Callable[..., None])
T = TypeVar("T")


def spelled_type(option: Option) -> Any:
    """The type that the command line gives for it."""
    if option.about.form == "plain":
        return option.type
    # Paths are text too, since as a `Path` an empty one could not be told from ".".
    return list[str] | None if option.is_repeatable else str | None


def with_options(
    *options: Option, arguments: Collection[str] = (), optional: Collection[str] = ()
) -> Callable[[F], F]:
    """Give a command these options, which it takes as keywords.

    Args:
        arguments: The names of those that go by position.
        optional: The names of those that Python needs and the command does not.
    """

    def parameter(option: Option) -> inspect.Parameter:
        about, default = option.about, option.default
        text = f"{about.help} Repeatable." if option.is_repeatable else about.help
        if option.name in arguments:
            info = typer.Argument(help=text)
        else:
            metavar = about.metavar or ("PATH" if about.form == "path" else None)
            info = typer.Option(
                option.flag, help=text, metavar=metavar, rich_help_panel=option.panel
            )
        if option.name in optional or default == ():
            default = None
        kind = inspect.Parameter.KEYWORD_ONLY
        annotation: Any = Annotated[spelled_type(option), info]
        return inspect.Parameter(option.name, kind, default=default, annotation=annotation)

    def decorate(command: F) -> F:
        own = inspect.signature(command)
        parameters = [x for x in own.parameters.values() if x.kind != x.VAR_KEYWORD]
        parameters += [parameter(x) for x in options if x.about.form != "python"]
        vars(command)["__signature__"] = own.replace(parameters=parameters)
        command.__annotations__ = {x.name: x.annotation for x in parameters}
        return command

    return decorate


def as_in_python(given: Mapping[str, Any], options: Mapping[str, Option]) -> dict[str, Any]:
    """Parse what the command line gave."""
    values = dict(given)
    for name, value in given.items():
        form, flag = options[name].about.form, options[name].flag
        if form == "shapes":
            values[name] = _shapes(value or [])
        elif form == "names":
            values[name] = value or []
        elif form in ("integers", "numbers") and value is not None:
            values[name] = _numbers(flag, value, int if form == "integers" else float)
    return values


def _numbers(option: str, text: str, kind: Callable[[str], T]) -> list[T]:
    try:
        return [kind(word) for word in re.split(r"\s*[,x]\s*|\s+", text.strip("[]() "))]
    except ValueError:
        wanted = "whole numbers" if kind is int else "numbers"
        raise QuantizeError(f"{option} needs {wanted} with commas between; got {text!r}.") from None


def _shapes(texts: Sequence[str]) -> list[int] | dict[str, list[int]] | None:
    parts = [text.rpartition("=") for text in texts]
    shapes = {name: _numbers("--shape", sizes, int) for name, _, sizes in parts}
    if len(shapes) < len(texts) or (len(texts) > 1 and "" in shapes):
        raise QuantizeError(
            "Each --shape must name another input, as in --shape image=1,3,224,224."
        )
    return shapes.get("", shapes) or None
