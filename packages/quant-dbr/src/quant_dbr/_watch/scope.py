"""Knowing whose code is running. Each module gets a subclass whose methods announce themselves.

Unlike hooks, that also covers methods such as `generate`, and leaves nothing behind on an error.
"""

import copyreg
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .guards import guarded, refuse_tracing

PLACE = "_quant_place"
SITES = "quant_sites"
_ORIGINAL = "_quant_original_class"


class Listener(Protocol):
    """What a run needs of the `Handler` that it shows each call to."""

    only: Container[Any] | None
    is_converted: bool

    def handle(self, run: "Run", func: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def context(self) -> AbstractContextManager[Any]: ...

    def finish(self, result: Any, inputs: Any, is_output: bool) -> Any: ...


@dataclass(eq=False)
class Place:
    """A module that has code of its own.

    Attributes:
        closed: Whether that code is left alone.
        eager: Whether it has sites, which the compiler must not trace past.
    """

    handler: Listener
    path: str
    closed: bool = False
    eager: bool = False


class Run(TorchFunctionMode):
    """One call from outside into a model.

    Attributes:
        forwards: How many `forward` methods are running.
        notes: What handlers have worked out that holds for this call.
    """

    def __init__(self) -> None:
        super().__init__()
        self.places: list[Place] = []
        self.forwards = 0
        self.notes: dict[Any, Any] = {}
        self.listening = True

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        handler = self.places[-1].handler
        if handler.only is not None and func not in handler.only:
            return func(*args, **kwargs) if kwargs else func(*args)
        # torch lifts a mode during its call. A backward pass in there may run the model again.
        self.listening = False
        try:
            return handler.handle(self, func, args, kwargs or {})
        finally:
            self.listening = True

    def within(self, place: Place, function: Any, is_forward: bool, args: Any, kwargs: Any) -> Any:
        self.places.append(place)
        self.forwards += is_forward
        try:
            return function(*args, **kwargs)
        finally:
            self.forwards -= is_forward
            self.places.pop()


class _Current(threading.local):
    run: Run | None = None


CURRENT = _Current()


def enclose(module: nn.Module, place: Place) -> None:
    vars(module)[PLACE] = place
    base: Any = original_class(module)
    module.__class__ = _subclass(base)
    if (own := vars(module).get("forward")) is not None:  # It hides that of the class.
        vars(module)["forward"] = functools.update_wrapper(
            functools.partial(_own_forward, module, own), own
        )


def release(module: nn.Module) -> None:
    """Undo `enclose`."""
    if vars(module).pop(PLACE, None) is not None:
        module.__class__ = original_class(module)
        if getattr(own := vars(module).get("forward"), "func", None) is _own_forward:
            vars(module)["forward"] = own.args[1]  # type: ignore[union-attr]


def original_class(module: nn.Module) -> type[nn.Module]:
    return vars(type(module)).get(_ORIGINAL, type(module))  # type: ignore[no-any-return]


@functools.cache
def _subclass(base: Any) -> type[nn.Module]:
    def reduce(self: nn.Module, protocol: Any) -> Any:
        # pickle finds classes by name, and this one has the name of its base.
        make, arguments, *state = base.__reduce_ex__(self, max(protocol, 2))
        if make is copyreg.__newobj__:  # type: ignore[attr-defined]
            make, arguments = _revive, (base,)
        return make, arguments, *state

    def named_children(self: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        # Code that runs each of its children must not meet ours.
        hidden = SITES if CURRENT.run and CURRENT.run.forwards else None
        return (child for child in base.named_children(self) if child[0] != hidden)

    namespace: dict[str, Any] = {
        **{name: _announcing(getattr(base, name), name) for name in _methods(base)},
        **{name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")},
        "__reduce_ex__": reduce,
        "named_children": named_children,
        _ORIGINAL: base,
    }
    return type(base)(base.__name__, (base,), namespace)  # type: ignore[no-any-return]


def _revive(base: Any) -> Any:
    return base.__new__(_subclass(base))


def _methods(base: type[nn.Module]) -> Iterator[str]:
    yield "forward"
    own = (kind for kind in base.__mro__ if not kind.__module__.startswith("torch."))
    for name in {name for kind in own for name in vars(kind)}:
        is_new = not name.startswith("_") and not hasattr(nn.Module, name)
        if is_new and inspect.isfunction(inspect.getattr_static(base, name)):
            yield name


def _announcing(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    is_forward, guard = name == "forward", guarded(function, name)

    @functools.wraps(function)
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        place = self.__dict__.get(PLACE)  # A slice of a Sequential has the class, and no place.
        if place is not None and guard and guard(self, place.handler.is_converted) is not None:
            return self
        if place is None or (not place.eager and torch.compiler.is_dynamo_compiling()):
            return function(self, *args, **kwargs)
        return _enter(place, function, is_forward, (self, *args), kwargs)

    # The compiler limits its work per code object.
    method.__code__ = method.__code__.replace()  # type: ignore[attr-defined]
    return method


def _own_forward(module: nn.Module, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _enter(vars(module)[PLACE], function, True, args, kwargs)


def _enter(place: Place, *call: Any) -> Any:
    in_dynamo = torch.compiler.is_dynamo_compiling()
    if not in_dynamo and (run := CURRENT.run) is not None and run.listening:
        return run.within(place, *call)
    if place.handler.is_converted:
        refuse_tracing(not in_dynamo and any(isinstance(x, torch.fx.Proxy) for x in call[2]))
    if not in_dynamo and ("torch._dynamo" not in sys.modules or torch.compiler.is_compiling()):
        return _start(place, *call)
    return torch.compiler.disable(_start)(place, *call)  # type: ignore[no-untyped-call]


def _start(place: Place, function: Any, is_forward: bool, args: Any, kwargs: Any) -> Any:
    outer, CURRENT.run = CURRENT.run, (run := Run())
    try:
        with place.handler.context(), run:
            result = run.within(place, function, is_forward, args, kwargs)
    finally:
        CURRENT.run = outer
    return place.handler.finish(result, (args, kwargs), is_forward and not place.path)
