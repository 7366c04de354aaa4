"""What a prepared model would become: its int8 ops, and all that would stay float."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quant_observers import FakeQuantize, NotObservedError, ObserverError

from .._computed import computed_names
from .._errors import DbrError
from .._modules import is_within, joined, parent_of
from .._watch.keys import Key, View
from .handler import Prepared
from .quantizers import quantizers_of

UNREACHED = "calibration never reached it"
UNUSED = "no run has used it"
SWITCHED_OFF = "its quantizers are switched off"
_LEFT_FLOAT = "calibration never reached it, and left it float"


@dataclass
class Candidate:
    """A layer or site that has quantizers.

    Attributes:
        key: None for a layer.
        weights: By the name of its quantizer: the parameter's full name, and the view of it.
    """

    name: str
    key: Key | None
    module: nn.Module
    weights: dict[str, tuple[str, View]]

    @property
    def label(self) -> str:
        return self.key.label if self.key else self.name or type(self.module).__name__


class Survey:
    """The ops of a prepared model, sorted into those that can be int8 and the others.

    Attributes:
        int8: The ops that are ready.
        float_layers: By path, the reason for each.
        floats: By key, the reason for each functional call.
        float_weights: By name, the reason for each weight that those two do not explain.
        replaced: For each parameter that int8 replaces: all its names, and those that lose it.
        computed: The paths of the int8 layers whose weights have yet to be folded.
    """

    def __init__(self, handler: Prepared) -> None:
        self._handler = handler
        self.int8: list[Candidate] = []
        self.float_layers = {path: why for path, why in handler.layers.items() if why}
        self.floats = {
            **handler.floats,
            **dict.fromkeys(sorted(handler.missed, key=str), UNREACHED),
        }
        for candidate in self._candidates():
            if not (why := _why_float(candidate)):
                self.int8.append(candidate)
            elif candidate.key:
                self.floats[candidate.key] = why
            elif not any(is_within(candidate.name, path) for path in self.float_layers):
                self.float_layers[candidate.name] = why
        layers = (op for op in self.int8 if op.key is None)
        self.computed = [op.name for op in layers if computed_names(op.module)]
        self.float_weights: dict[str, str] = {}
        self.replaced: list[tuple[list[str], list[str]]] = []
        for stored in handler.stored_tensors().values():
            if stored.is_parameter and any(is_within(stored.names[0], x) for x in self.computed):
                self.replaced.append(([*stored.names], [*stored.names]))
            elif stored.is_parameter and stored.whole.is_floating_point():
                self._place(list(stored.names), stored.whole)

    def with_reason(self, *reasons: str) -> list[str]:
        calls = {key.label: why for key, why in self.floats.items()}
        everything = {**self.float_layers, **calls, **self.float_weights}
        return [name for name, why in everything.items() if why in reasons]

    def _candidates(self) -> Iterator[Candidate]:
        root = self._handler.root
        paths = {path for path, _ in root.named_modules(remove_duplicate=False)}
        for start in (path for path, why in self._handler.layers.items() if not why):
            layer: Any = root.get_submodule(start) if start in paths else None
            if layer is None or not quantizers_of(layer):
                raise DbrError(
                    f"The layer {start!r} was replaced or removed after prepare(). Change the "
                    "float model, and prepare that."
                )
            inner = isinstance(layer, nn.MultiheadAttention)
            for path in (start, joined(start, "out_proj"))[: 1 + inner]:
                layer = root.get_submodule(path)
                view = View(getattr(layer, "transposed", False), getattr(layer, "groups", 1))
                names = [name for name in quantizers_of(layer) if name in layer._parameters]
                yield Candidate(path, None, layer, {n: (joined(path, n), view) for n in names})
        for key, site in self._handler.sites():
            weights = {"weight": (key.weight, key.view)} if key.weight else {}
            yield Candidate(str(key), key, site, weights)

    def _place(self, names: list[str], parameter: Tensor) -> None:
        handler, name = self._handler, names[0]
        views = [view for op in self.int8 for used, view in op.weights.values() if used in names]
        kept_by = [*self.float_layers, *handler.closed]
        kept = [n for n in names if any(is_within(parent_of(n), path) for path in kept_by)]
        in_float_call = any(key.weight in names for key in self.floats)
        if views:
            if in_float_call or name in handler.usage.read:
                self.float_weights[name] = "other code reads it, so it is stored as floats too"
            elif not _covers(views, parameter):
                self.float_weights[name] = "only parts are int8, so it is stored as floats too"
            else:
                self.replaced.append((names, [n for n in names if n not in kept]))
                if kept:
                    self.float_weights[kept[0]] = "it is tied to a float layer's"
        elif is_matrix(parameter) and not in_float_call:
            closed = (
                why for path, why in handler.closed.items() if is_within(parent_of(name), path)
            )
            if why := next(closed, "" if kept else self._why_left(name)):
                self.float_weights[name] = why

    def _why_left(self, name: str) -> str:
        handler = self._handler
        if name in handler.usage.used:
            return "no int8 op takes it as its weight"
        target = handler.target(parent_of(name), ("", "", 0))
        return handler.rules.resolve(target)[1] or UNUSED


def is_matrix(parameter: Tensor) -> bool:
    return sum(size > 1 for size in parameter.shape) >= 2


def _covers(views: list[View], parameter: Tensor) -> bool:
    if not all(view.window for view in views):
        return True
    seen = torch.zeros(parameter.shape, dtype=torch.bool, device="cpu")
    for view in views:
        view.part(seen).fill_(True)
    return bool(seen.all())


def _why_float(candidate: Candidate) -> str:
    quantizers = quantizers_of(candidate.module)
    reached = all(_has_scale(q, f"{name} of {candidate.label!r}") for name, q in quantizers.items())
    off = [name for name, quantizer in quantizers.items() if not quantizer.fake_quant_enabled]
    if not off:
        return "" if reached else UNREACHED
    if not reached:
        return _LEFT_FLOAT
    if len(off) < len(quantizers):
        raise DbrError(
            f"The {off[0]} of {candidate.label!r} is not rounded, while the rest of that op is: "
            "no kernel computes that. Switch all of its quantizers on, or all off."
        )
    return SWITCHED_OFF


def _has_scale(quantizer: Any, what: str) -> bool:
    if not isinstance(quantizer, FakeQuantize):
        raise DbrError(
            f"The quantizer of the {what} is a {type(quantizer).__name__}, whose grid is unknown. "
            "Have the config make a FakeQuantize, or a bare observer."
        )
    try:
        copy.deepcopy(quantizer).calculate_qparams()  # Which would end a learnable one's observing.
    except NotObservedError:
        return False
    except ObserverError as error:
        raise DbrError(f"The {what} has no scale: {error}") from error
    return True
