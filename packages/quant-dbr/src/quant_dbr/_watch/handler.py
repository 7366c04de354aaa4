"""The one module that a model gains. It is shown each call, and holds the functional sites."""

from collections.abc import Collection, Container, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import DbrError
from .._modules import is_within, unwrapped
from .._structure import map_tensors, tensors
from .identify import Stored
from .keys import Key
from .origin import LAYER
from .scope import PLACE, SITES, Place, Run, enclose, original_class, release

_HOLDERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
# They make their classes anew whenever they are copied.
GRAPHS = (torch.fx.GraphModule, getattr(torch.jit, "ScriptModule", torch.fx.GraphModule))


class Handler(nn.Module):
    """Each child is a site, under the text of its key.

    Attributes:
        requested: Which of add, mul and cat are looked at.
        output_dtypes: What the model's outputs are cast to: none, one for all, or one each.
        floats: Why each of the calls seen so far that stay float does.
        only: The functions that it wants to be shown, if not all.
    """

    root: nn.Module
    only: Container[Any] | None = None
    is_converted = False

    def __init__(
        self, root: nn.Module, requested: Collection[str], output_dtypes: Sequence[torch.dtype]
    ) -> None:
        super().__init__()
        vars(self)["root"] = root  # Not as a child.
        self.requested, self.output_dtypes = frozenset(requested), tuple(output_dtypes)
        self.floats: dict[Key, str] = {}
        self.training = root.training

    def forward(self, x: Any) -> Any:
        """Pass the input on, for code that chains all the modules in `_modules`."""
        return x

    def handle(self, run: Run, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def context(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def finish(self, result: Any, inputs: Any, is_output: bool) -> Any:
        """The last word on what a call from outside returns."""
        if not is_output or not self.output_dtypes:
            return result
        if len(self.output_dtypes) == 1:
            dtype = self.output_dtypes[0]
            return map_tensors(result, lambda x: x.to(dtype) if x.is_floating_point() else x)
        if (count := len(list(tensors(result)))) != len(self.output_dtypes):
            raise DbrError(
                f"output_dtypes has {len(self.output_dtypes)} entries, and the model returned "
                f"{count} tensors. Give one for each, or one for all that are float."
            )
        dtypes = iter(self.output_dtypes)
        return map_tensors(result, lambda x: x.to(next(dtypes)))

    def find(self, run: Run, x: Tensor) -> Stored | None:
        """Looked up anew in each run: tying, loading and exporting all replace parameters."""
        if self not in run.notes:
            run.notes[self] = self.stored_tensors()
        known: dict[int, Stored] = run.notes[self]
        return known.get(id(x)) or known.get(id(x._base))

    def stored_tensors(self) -> dict[int, Stored]:
        known: dict[int, Any] = {}
        for path, module in self.root.named_modules(remove_duplicate=False):
            for own, is_parameter in ((module._parameters, True), (module._buffers, False)):
                for name, tensor in own.items():
                    if tensor is not None:
                        stored = known.setdefault(id(tensor), Stored([], tensor, is_parameter))
                        stored.names.append(f"{path}.{name}" if path else name)
        return known

    def install(self, layers: Collection[str], closed: Collection[str], eager: bool) -> None:
        """Start watching, except inside the `layers` and the `closed` modules."""
        hosts = []
        for path, module in list(outside_of(self.root, {*layers, *closed})):
            if path in layers:
                vars(module)[LAYER] = path
            if isinstance(module, GRAPHS):
                continue
            if not path or path in closed or (path not in layers and _has_code(module)):
                is_eager = eager or (not path and bool(self.output_dtypes))
                enclose(module, Place(self, path, path in closed, is_eager))
            if not isinstance(module, (nn.Sequential, *_HOLDERS)) and path not in closed:
                hosts.append(module)
        # Not in a container, whose length and last item must stay as they are.
        (hosts or [self.root])[0].add_module(SITES, self)

    def uninstall(self) -> None:
        for module in list(self.root.modules()):
            release(module)
            vars(module).pop(LAYER, None)
            if module._modules.get(SITES) is self:
                del module._modules[SITES]


def handler_of(model: nn.Module, function: str) -> Handler:
    model = unwrapped(model)
    place: Place | None = vars(model).get(PLACE)
    if place is None or not isinstance(place.handler, Handler) or place.handler.root is not model:
        raise DbrError(
            f"{function}() needs the model that prepare() or convert() returned, whole; got a "
            f"{'part of one' if place else type(model).__name__ + ' that is neither'}."
        )
    return place.handler


def outside_of(model: nn.Module, ends: Collection[str]) -> Iterator[tuple[str, nn.Module]]:
    """The named modules, down to those at the paths in `ends`."""
    end = None
    for path, module in model.named_modules():
        if end is None or not is_within(path, end):
            end = path if path in ends else None
            yield path, module


def _has_code(module: nn.Module) -> bool:
    kind = original_class(module)
    if kind in _HOLDERS:
        return False
    if not kind.__module__.startswith(("torch.nn.", "quant_dbr.")) or "forward" in vars(module):
        return True
    return bool(module._modules) or "weight" in vars(module)  # As pruning leaves it.
