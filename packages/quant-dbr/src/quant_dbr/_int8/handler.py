"""What a converted model does with each call."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._errors import warn
from .._modules import owner_of
from .._structure import map_tensors, tensors
from .._watch.handler import Handler
from .._watch.identify import Identity, Stored, identify
from .._watch.keys import Key
from .._watch.ops import OPS, Call
from .._watch.origin import origin
from .._watch.rounding import run_rounded
from .._watch.scope import Run
from .compute import UNTRACKED, conv_form, convolve, linear, look_up, look_up_bags
from .manifest import VERSION, Manifest, check_version
from .pending import as_tensor, resolved
from .stand_in import Source, StandIn

_VIEWS = {Tensor.view, Tensor.view_as, torch.view_as_complex}
_DATA: Any = Tensor.data
_ALIASES = {_DATA.__get__, _DATA.__set__, Tensor.numpy, Tensor.__array__}
_BAG_OPTIONS = ("offsets", "mode", "per_sample_weights", "include_last_offset", "padding_idx")


class Converted(Handler):
    only = frozenset({*OPS, *_VIEWS, *_ALIASES})
    is_converted = True

    def __init__(self, root: nn.Module, manifest: Manifest) -> None:
        dtypes = [getattr(torch, name) for name in manifest.output_dtypes]
        super().__init__(root, manifest.requested, dtypes)
        self.manifest = manifest
        self.sources: list[Source] = []
        self.floats = {Key.parse(text): why for text, why in manifest.floats.items()}  # type: ignore[misc]
        self.by_key: dict[Key, nn.Module] = {}
        self._reorders = any(unit.fused is not None for unit in manifest.units)

    def handle(self, run: Run, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (op := OPS.get(func)) is None:
            if func in _ALIASES:
                run.notes[UNTRACKED] = True
            elif self._reorders:
                return _view(func, args, kwargs)
            return func(*args, **kwargs)
        place = run.places[-1]
        if place.closed or (op.on_request and op.name not in self.requested):
            return func(*args, **kwargs)
        layer, position = origin()
        call = Call(op, func, args, kwargs)
        if layer is None and (
            it := identify(call, place.path, position, lambda x: self.find(run, x))
        ):
            if not it.why_float and (site := self.by_key.get(it.key)) is not None:
                return _compute(call, site, it) if it.key.weight else run_rounded(call, site)
            if it.key not in self.floats:
                self._note_float(it)
        return func(*args, **kwargs)

    def context(self) -> AbstractContextManager[Any]:
        return torch.no_grad()  # A gradient that skipped the int8 layers would be wrong.

    def finish(self, result: Any, inputs: Any, is_output: bool) -> Any:
        if self._reorders:
            result = map_tensors(result, resolved)
            if not any(map(_is_channels_last, tensors(inputs))):
                given = {id(x) for x in tensors(inputs)}
                result = map_tensors(result, lambda x: x if id(x) in given else _contiguous(x))
        return super().finish(result, inputs, is_output)

    def find(self, run: Run, x: Tensor) -> Stored | None:
        if type(x) is StandIn:
            return Stored(x.source.names, x.source.stand_in().outline, True)
        return super().find(run, x)

    def place_stand_ins(self) -> None:
        for source in self.sources:
            stand_in = source.stand_in()
            for name in source.replaced:
                owner, attribute = owner_of(self.root, name)
                owner._parameters.pop(attribute, None)
                vars(owner)[attribute] = stand_in
                if isinstance(owner, nn.RNNBase):
                    setattr(owner, attribute, stand_in)  # It keeps a list of its weights.

    def get_extra_state(self) -> Tensor:
        return torch.tensor([VERSION], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        check_version(int(state[0]), "This state dict")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for source in self.sources:
            for weight, _ in source.parts:  # Their layers may come later in the model.
                weight._apply(fn)
            source.dtype = fn(source.parts[0][0].scale.new_empty(0, dtype=source.dtype)).dtype
        self.place_stand_ins()
        return self

    def _note_float(self, identity: Identity) -> None:
        key = identity.key
        self.floats[key] = identity.why_float or "calibration never reached it"
        if not identity.why_float:
            warn(
                f"The {key.op} of {key.label!r} runs in float: calibration never reached it. "
                "Calibrate with data that does, and convert again."
            )


def _compute(call: Call, site: Any, identity: Identity) -> Tensor:
    (x, other), weight, kind = call.operands(), site.weight_int8, call.op.kind
    if call.op.name == "embedding":
        return look_up(x, weight, other.dtype)
    if kind == "table":
        options = {name: call.kwargs[name] for name in _BAG_OPTIONS if name in call.kwargs}
        return look_up_bags(x, weight, other.dtype, **options)
    grid = site.input_quantizer.grid
    bias = None if kind == "matmul" else call.get("bias")
    if (correction := site._buffers.get("bias_correction")) is not None:
        bias = correction if bias is None else bias + correction
    if kind == "linear":
        return linear(x, grid, weight, bias)
    if kind != "matmul":
        defaults = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
        defaults |= {"output_padding": 0} if kind == "transposed" else {}
        form, extra = conv_form(weight, {name: call.get(name, x) for name, x in defaults.items()})
        return as_tensor(convolve(x, grid, weight, bias, form, site.fusion, extra))

    added = call.get("input") if call.op.name == "addmm" else None
    beta, alpha = call.kwargs.get("beta", 1), call.kwargs.get("alpha", 1)
    if identity.weight_first:
        y = linear(other.mT if other.ndim > 1 else other, grid, weight, None)
        y = y.mT.contiguous() if other.ndim > 1 else y
    elif added is not None and added.shape == weight.scale.shape and beta == alpha == 1:
        return linear(x, grid, weight, added)
    else:
        y = linear(x, grid, weight, None)
    y = y if alpha == 1 else y.mul_(alpha)
    return y if added is None or beta == 0 else y.add_(added, alpha=beta)


def _view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The float model's tensor had a layout that allowed this view. Ours may be channels-last."""
    try:
        return func(*args, **kwargs)
    except RuntimeError:
        return func(args[0].contiguous(), *args[1:], **kwargs)


def _is_channels_last(x: Tensor) -> bool:
    return x.ndim >= 4 and x.layout == torch.strided and x.stride(1) == 1 and not x.is_contiguous()


def _contiguous(x: Tensor) -> Tensor:
    is_plain = type(x) is Tensor and x.layout == torch.strided and not x.is_nested
    return x.contiguous() if is_plain and 0 not in x.stride() else x
