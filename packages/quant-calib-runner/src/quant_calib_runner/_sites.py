"""Finding a model's quantizers and observers, whoever wrote them."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quant_observers import FakeQuantize, Quantizer, QuantizerTraits

from ._errors import CalibrationError

# Not `isinstance`: from Python 3.12 on, a protocol does not see attributes that are buffers.
_SWITCHES = ("observer_enabled", "fake_quant_enabled", "enable_observer", "enable_fake_quant")


@dataclass(frozen=True)
class Site:
    """One quantizer, or one bare observer.

    Attributes:
        member: What the model calls.
        observer: What holds the statistics: a part of `member`, or `member` itself.
    """

    name: str
    member: Any
    observer: Any

    @property
    def quantizer(self) -> Quantizer | None:
        return self.member if all(hasattr(self.member, name) for name in _SWITCHES) else None

    @property
    def for_weight(self) -> bool:
        return bool(QuantizerTraits.of(self.member).for_weight)

    @property
    def masked(self) -> int:
        return int(getattr(self.observer, "masked", 0))

    @property
    def extremes(self) -> tuple[Tensor, Tensor] | None:
        """`min_val` and `max_val`, as our observers and torch.ao's keep them."""
        low, high = (getattr(self.observer, name, None) for name in ("min_val", "max_val"))
        return (low, high) if isinstance(low, Tensor) and isinstance(high, Tensor) else None

    @property
    def is_empty(self) -> bool | None:
        """Whether it has seen no values, or None if it does not tell."""
        return None if self.extremes is None else bool(torch.gt(*self.extremes).all())

    @property
    def awaits_scale(self) -> bool:
        """Whether it holds statistics that have never been turned into a scale."""
        ours = isinstance(self.member, FakeQuantize)
        return ours and self.is_empty is False and not self.member.observed_scale.any()

    def reset(self) -> None:
        if self.for_weight and isinstance(self.member, FakeQuantize):
            self.member.clear_fit()  # Or it would observe the weight with its channel scales.
        for name in ("reset", "reset_min_max_vals"):  # Ours, and torch.ao's.
            if hasattr(self.observer, name):
                getattr(self.observer, name)()
                return


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DDP, DataParallel and torch.compile.

    DDP would overwrite each process's statistics with the first one's, and DataParallel would
    collect into copies that it throws away.
    """
    if not isinstance(model, nn.Module):
        raise CalibrationError(f"The model must be a torch.nn.Module; got {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else unwrap(compiled)


def _find_sites(model: nn.Module) -> list[Site]:
    """Each site once, under its first name."""
    sites: dict[int, Site] = {}
    for name, member in _members(unwrap(model), "", set()):
        # torch.ao's quantizers keep their observer under the second name.
        parts = (getattr(member, part, None) for part in ("observer", "activation_post_process"))
        observer = next(filter(_observes, parts), member)
        sites.setdefault(id(member), Site(name or type(member).__name__, member, observer))
    if not sites:
        raise CalibrationError(
            f"{type(unwrap(model)).__name__} holds no quantizers or observers, so there is nothing "
            "to calibrate. Put them in first, such as quant_observers.FakeQuantize."
        )
    return list(sites.values())


class Sites(Sequence[Site]):
    """The sites of a model, which may gain more as its data takes new branches."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._sites = unwrap(model), _find_sites(model)

    def __getitem__(self, index: Any) -> Any:
        return self._sites[index]

    def __len__(self) -> int:
        return len(self._sites)

    def refresh(self) -> None:
        self._sites = _find_sites(self._model)

    def ask_for(self, names: Iterable[str]) -> None:
        """Have the model make the sites that it made in another run or process, if it can."""
        for name in sorted(set(names) - {site.name for site in self}):
            module: nn.Module | None = self._model
            while module is not None and not hasattr(module, "make_quantizer"):
                first, _, name = name.partition(".")
                module = module._modules.get(first)
            if module is not None:
                module.make_quantizer(name)  # type: ignore[operator]
        self.refresh()


@contextmanager
def undone_on_error(sites: Sites) -> Iterator[None]:
    """Put back the statistics and scales, so that a failure leaves the model as it was."""
    known = {site.name for site in sites}
    modules = [site.member for site in sites if isinstance(site.member, nn.Module)]
    states = [copy.deepcopy(module.state_dict()) for module in modules]
    try:
        yield
    except BaseException:
        for module, state in zip(modules, states, strict=True):
            module.load_state_dict(state)
        sites.refresh()
        for site in sites:
            if site.name not in known:
                site.reset()
        raise


@contextmanager
def only_observing(model: nn.Module, sites: Sites) -> Iterator[None]:
    """Eval mode, no gradients and no quantization; each module's own state comes back after."""
    modes = [(module, module.training) for module in model.modules()]
    quantizers = [site.quantizer for site in sites if site.quantizer is not None]
    switches = {id(q): (bool(q.observer_enabled), bool(q.fake_quant_enabled)) for q in quantizers}
    any_observed = any(
        s.quantizer.observer_enabled for s in sites if s.quantizer is not None and not s.for_weight
    )
    try:
        model.eval()
        for quantizer in quantizers:
            quantizer.enable_observer(True)
            quantizer.enable_fake_quant(False)
        # Not inference mode: a cache that the model fills in it could not be used in training.
        with torch.no_grad():
            yield
    finally:
        sites.refresh()
        any_rounded = any(quantizing for _, quantizing in switches.values())
        for site in sites:
            if site.quantizer is not None:
                usual = (any_observed or site.for_weight, any_rounded)  # For one that is new.
                observing, quantizing = switches.get(id(site.quantizer), usual)
                site.quantizer.enable_observer(observing)
                site.quantizer.enable_fake_quant(quantizing)
        for module, training in modes:  # Parents come first.
            if module.training != training:
                module.train(training)
                module.training = training


def _observes(thing: object) -> bool:
    return not isinstance(thing, type) and callable(getattr(thing, "calculate_qparams", None))


def _members(module: nn.Module, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if _observes(module):
        yield name, module
        return
    seen.add(id(module))
    prefix = name and name + "."
    for key, value in vars(module).items():
        if not isinstance(value, nn.Module) and _observes(value):
            yield prefix + key, value
    for key, child in module.named_children():
        if id(child) not in seen:
            yield from _members(child, prefix + key, seen)
