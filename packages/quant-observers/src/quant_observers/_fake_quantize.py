"""The module that puts an observer's scale to work in a float model."""

import copy
import sys
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from ._arithmetic import along_axis, fake_quantize, quantize
from ._compat import TorchAoNames, is_per_channel, spec_from
from ._errors import NotObservedError, ObserverError
from ._minmax import MovingAverageMinMaxObserver, MovingAveragePerChannelMinMaxObserver
from ._onnx import export_format, quantize_clip_dequantize, quantize_dequantize
from ._protocols import Observer
from ._range import RangeObserver, check_dense
from ._readable import readable
from ._replay import Replay, recomputing, snapshot
from ._spec import LEAST_SCALE, QuantSpec, middle
from ._stateful import Stateful
from ._third_party import checked_qparams, spec_of

_FITTED = (
    "channel_scale",
    "channel_zero_point",
    "scale_factor",
    "rounding_offset",
    "bias_correction",
)


class FakeQuantize(TorchAoNames, Stateful):
    """Rounds values to the grid and returns them as floats, with a straight-through gradient.

    It starts with both switches on, so each call observes its input and then quantizes it. Once it
    has trained, it quantizes in eval mode without observing, so that evaluation changes nothing.

    Args:
        observer: Chooses the scale. By default, a moving average of the extremes.
        spec: The grid, for the default observer or for one that does not state its own.
        learnable: Train the scale by gradient (LSQ). Once the observer has given a scale, the
            quantizer switches it off; for a weight, it learns a multiple of the observed scale.
        for_weight: The input is a weight, which is whole in each call. The observer is reset
            before each, so that the scale follows the weight, and calibration leaves it on.
        older: torch.ao's `dtype`, `qscheme` and their kin. `observer` may then be a class.

    Attributes:
        observed_scale: float32 ``[1]`` or ``[channels]``. It is 0 until there is a scale.
        zero_point: int32, of the same shape.
        log2_gain: If learnable, the parameter: ``scale = observed_scale * 2 ** log2_gain``. So a
            scale stays positive, and one learning rate suits scales of any size.
        channel_scale: What values are multiplied by before they are rounded, and divided by after.
            This and the next four are None until `fit_input` or `fit_weight` sets them.
        channel_zero_point: The whole steps that each channel of an input adds to `zero_point`.
        scale_factor: A weight's scale over the observed one, so that it still follows the weight.
        rounding_offset: The steps that are added to each value before it is rounded.
        bias_correction: What a weight's layer adds to its bias, as long as this rounds.
    """

    per_token = weight_only = False  # As in `QuantizerTraits`.
    _version = 2  # Version 1 has nothing that is fitted.
    _shifted = False  # Whether the zero point of a symmetric grid is off its middle.
    _trained = False  # Whether it has observed and rounded in training mode, with gradients on.
    _lent: tuple[Tensor, list[int]] | None = None  # The switches, as in the latest state dict.

    observed_scale: Tensor
    zero_point: Tensor
    log2_gain: nn.Parameter | None
    channel_scale: Tensor | None
    channel_zero_point: Tensor | None
    scale_factor: Tensor | None
    rounding_offset: Tensor | None
    bias_correction: Tensor | None

    def __init__(
        self,
        observer: Observer | None = None,
        *,
        spec: QuantSpec | None = None,
        learnable: bool = False,
        for_weight: bool = False,
        **older: Any,
    ) -> None:
        super().__init__()
        if older and isinstance(observer, type | partial):
            observer = observer(**older)
        elif older:
            spec = spec_from("FakeQuantize", spec, older, is_per_channel(older))
        self.observer = _default_observer(spec) if observer is None else observer
        if isinstance(self.observer, type) or not isinstance(self.observer, Observer):
            raise TypeError(
                f"observer={observer!r} must be an object that is called on tensors and has "
                "calculate_qparams(), such as MinMaxObserver()."
            )
        self.spec = spec or spec_of(self.observer)
        if isinstance(self.observer, RangeObserver) and self.spec != self.observer.spec:
            raise ValueError(f"spec={spec} differs from the observer's. Give it to the observer.")
        self.for_weight = for_weight
        self.observer_enabled = True
        self.fake_quant_enabled = True
        channels = 1 if self.spec.axis is None else 0
        if not channels:
            self._per_channel = ("observed_scale", "zero_point", "log2_gain")
        self._add_buffer("observed_scale", channels)
        self._add_buffer("zero_point", channels, dtype=torch.int32)
        with torch.inference_mode(False):
            gain = nn.Parameter(torch.zeros_like(self.observed_scale)) if learnable else None
        self.register_parameter("log2_gain", gain)
        for name in _FITTED:
            self.register_buffer(name, None)
        # Python's own copies of what the buffers hold, which it can read without waiting.
        self._has_scale = False
        self._outdated = False  # The observer has seen values that the scale does not reflect.
        self._replay = Replay()
        self._unset = self.observed_scale.is_meta

    @property
    def scale(self) -> Tensor:
        """The scale in use. Like `calculate_qparams`, but differentiable."""
        self._ensure_scale()
        return self._with_gain(self.observed_scale.clone())

    @property
    def amax(self) -> Tensor:
        """The greatest magnitude on the grid. Code that folds a BatchNorm sets it to follow."""
        scale, zero_point = self.calculate_qparams()
        return scale * torch.maximum(self.spec.qmax - zero_point, zero_point - self.spec.qmin)

    @amax.setter
    def amax(self, amax: Tensor) -> None:
        if self.rounding_offset is not None or self.bias_correction is not None:
            raise ObserverError(
                "This weight's integers were fitted to it as it was. Fuse or rescale the model's "
                "layers first, and then call calibrate(..., effort=...)."
            )
        self.observed_scale.mul_(amax.detach().flatten() / self.amax).clamp_(min=LEAST_SCALE)

    def enable_observer(self, enabled: bool = True) -> None:
        self._take_switches()
        self.observer_enabled = bool(enabled)

    def enable_fake_quant(self, enabled: bool = True) -> None:
        self._take_switches()
        self.fake_quant_enabled = bool(enabled)

    def disable_observer(self) -> None:
        self.enable_observer(False)

    def disable_fake_quant(self) -> None:
        self.enable_fake_quant(False)

    def train(self, mode: bool = True) -> Self:
        self._clear_if_unset()
        self._take_switches()
        return super().train(mode)

    def forward(self, x: Tensor) -> Tensor:
        check_dense(x, self)
        self._clear_if_unset()
        self._take_switches()
        if not x.numel():
            return x
        exporting = export_format()
        is_training = self.training and self.fake_quant_enabled and torch.is_grad_enabled()
        keeps_observing = self.observer_enabled and self.log2_gain is None  # A learned scale stops.
        if is_training and keeps_observing and not self.for_weight and not exporting:
            self._trained = True
        observing = self._may_observe() and not exporting and not recomputing()
        if not self.fake_quant_enabled:
            if observing:
                self._observe(x)
            return x
        if not x.is_floating_point():
            raise ObserverError(f"FakeQuantize takes floats; got {x.dtype}. Pass x.float().")
        if not exporting:
            self._move_to(x.device)
        scale, zero_point = self._observed_qparams(x) if observing else self._fixed_qparams(x)
        scale, factors = self._with_gain(scale), self.channel_scale
        if exporting == "onnx" and not self.for_weight and (self._shifted or factors is not None):
            if self.rounding_offset is not None:
                x = x + (self.rounding_offset * scale / (1 if factors is None else factors)).to(
                    x.dtype
                )
            if self.channel_zero_point is not None:
                zero_point = zero_point + self.channel_zero_point.flatten()
            return quantize_clip_dequantize(x, scale, zero_point, self.spec, factors)
        moved = self._moved(x, scale)
        if exporting == "onnx":
            y = quantize_dequantize(moved, scale, zero_point, self.spec)
        else:
            y = fake_quantize(moved, scale, zero_point, self.spec, self._shifted)
        if self.channel_zero_point is not None:
            y = y - self.channel_zero_point * scale
        return (y if factors is None else y / factors).to(x.dtype)

    def integers(self, x: Tensor) -> Tensor:
        """What `x` is rounded to with the scale in use, as `spec.dtype`. Nothing is observed."""
        scale, zero_point = self.calculate_qparams()
        return quantize(self._moved(x, scale), scale, self.spec, zero_point)

    def fit_input(
        self,
        scale: float,
        zero_point: int,
        channel_scale: Tensor | None = None,
        channel_zero_point: Tensor | None = None,
        rounding_offset: Tensor | None = None,
    ) -> None:
        """Use this grid, and stop observing. Any zero point will do, on a symmetric grid too.

        `channel_scale` is positive and broadcasts from the right, as ``[channels, 1, 1]`` does.
        The other two have its shape. They are for the grid of pixels, whose scale is not learned.
        """
        if channel_scale is None and not channel_zero_point is rounding_offset is None:
            raise ObserverError("channel_zero_point and rounding_offset need a channel_scale.")
        if not (
            LEAST_SCALE <= scale < torch.inf and self.spec.qmin <= zero_point <= self.spec.qmax
        ):
            raise ObserverError(f"scale={scale} and zero_point={zero_point} do not fit {self.spec}")
        like = self.observed_scale
        self._set_qparams(like.new_tensor([scale]), like.new_tensor([zero_point]))
        self._set_fitted(
            channel_scale=channel_scale,
            channel_zero_point=channel_zero_point,
            rounding_offset=rounding_offset,
        )
        self._shifted = self.spec.symmetric and zero_point != middle(self.spec)
        self.disable_observer()

    def fit_weight(
        self,
        weight: Tensor,
        rounded: tuple[Tensor, Tensor] | None = None,
        channel_scale: Tensor | None = None,
        bias_correction: Tensor | None = None,
    ) -> None:
        """Round `weight` to these signed integers and scales from now on, and leave it as it is.

        Each weight is put in the middle of its integer's interval, from where training can move it.
        Without `rounded`, each gets the nearest integer.
        """
        self._set_fitted(channel_scale=channel_scale, bias_correction=bias_correction)
        self._follow(weight := weight.detach())
        if rounded is not None:
            integers, scale = rounded
            steps = self._scaled(weight).float() / along_axis(scale, weight, self.spec)
            self._set_fitted(
                channel_scale=channel_scale,
                bias_correction=bias_correction,
                scale_factor=scale / self._with_gain(self.observed_scale),
                rounding_offset=integers.reshape(weight.shape) - steps,
            )

    def clear_fit(self) -> None:
        """Undo `fit_weight`, or what `fit_input` set for each channel."""
        self._set_fitted()

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """Return the scale and zero point in use, first taking in any values observed since."""
        scale = self.scale.detach()
        if not self._holds_scale():  # An accelerator was given nothing but NaN.
            self._take_qparams()
            scale = self.scale.detach()
        if not scale.isfinite().all():
            raise ObserverError(
                "Training made the learned scale NaN or infinite. Lower the learning rate."
            )
        return scale, self.zero_point.clone()

    def update_qparams(self) -> None:
        """Take the scale from the observer anew, in place of any learned or fitted one."""
        self.clear_fit()
        self._take_qparams()
        if self.log2_gain is not None:
            self.log2_gain.detach().zero_()

    def follow(self, weight: Tensor) -> None:
        """Bring a `for_weight` scale up to date without a forward pass, as before an export.

        It does not count as having observed anything, and does nothing if observing is off.
        """
        self._take_switches()
        if self.for_weight and self.observer_enabled and weight.numel():
            self._follow(weight)

    def _follow(self, weight: Tensor) -> None:
        self._move_to(weight.device)
        observer = self.observer
        self.observer = copy.deepcopy(observer)
        try:
            self._observe(weight)
            self._update_without_waiting()
        finally:
            self.observer = observer
        if isinstance(observer, RangeObserver):
            observer._expect_channels(len(self.observed_scale))

    def reset(self) -> None:
        """Forget the scale and all that was observed. The switches stay as they are."""
        self._reset_observer()
        self.clear_fit()
        for tensor in (*self.buffers(recurse=False), *self.parameters(recurse=False)):
            tensor.detach().zero_()
        self._has_scale = self._outdated = self._shifted = self._trained = False
        self._unset = self.observed_scale.is_meta
        self._replay = Replay()

    def extra_repr(self) -> str:
        flags = ("observer_enabled", "fake_quant_enabled", "for_weight")
        return ", ".join(f"{name}={getattr(self, name)}" for name in flags)

    def _may_observe(self) -> bool:
        is_evaluating = not self.training and self.fake_quant_enabled and self._trained
        return self.observer_enabled and not is_evaluating

    def _clear_if_unset(self) -> None:
        """Loaders such as Hugging Face's build on the meta device, and fill gaps with garbage."""
        if self._unset and not self.observed_scale.is_meta:
            self.reset()

    def _take_switches(self) -> None:
        if not torch.compiler.is_compiling() and not export_format() and self._lent is not None:
            (switches, before), self._lent = self._lent, None
            if switches.tolist() != before:  # A weight average has copied its model's.
                self.set_extra_state(switches)
                self._has_scale = self._holds_scale()
                self._find_shift()

    def _find_shift(self) -> None:
        may_be = self.spec.symmetric and self._has_scale
        self._shifted = may_be and bool((self.zero_point != middle(self.spec)).any())

    def _is_fitted(self) -> bool:
        return any(self._buffers[name] is not None for name in _FITTED)

    def _set_fitted(self, **tensors: Tensor | None) -> None:
        """Set the fitted tensors. Those that are not given become None."""
        for name in _FITTED:
            old, new = self._buffers[name], tensors.get(name)
            if new is None:
                self._buffers[name] = None
            elif old is not None and old.shape == new.shape:
                old.copy_(new.detach())
            else:
                with torch.inference_mode(False):
                    self._buffers[name] = self.observed_scale.new_empty(new.shape).copy_(
                        new.detach()
                    )

    def _scaled(self, x: Tensor) -> Tensor:
        return x if self.channel_scale is None else x * self.channel_scale

    def _moved(self, x: Tensor, scale: Tensor) -> Tensor:
        """What is rounded in place of `x`."""
        x = self._scaled(x)
        for steps in (self.rounding_offset, self.channel_zero_point):
            if steps is not None:
                x = x + steps * along_axis(scale.detach(), x, self.spec)
        return x

    def _observe(self, x: Tensor) -> None:
        if self.for_weight:
            self._reset_observer()
            x = self._scaled(x)
        self.observer(x.detach())
        self._outdated = True

    def _reset_observer(self) -> None:
        for name in ("reset", "reset_min_max_vals"):  # Ours, and torch.ao's.
            if hasattr(self.observer, name):
                getattr(self.observer, name)()
                return

    def _observed_qparams(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # DDP gives every process the first one's statistics before each step. A scale taken from
        # those, ahead of each process's own batch, is the same everywhere without a message.
        lagging = self._has_scale and not self.for_weight and self.training and _distributed()
        if lagging and self.log2_gain is None:
            self._update_without_waiting()
            self._observe(x)
            self._outdated = False
        else:
            self._observe(x)
            self._update_without_waiting()
        qparams = snapshot(self.observed_scale), snapshot(self.zero_point)
        if self.observer_enabled and not torch.compiler.is_compiling():
            self._replay.note(x, *qparams)
        return qparams

    def _fixed_qparams(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self._may_observe() and recomputing() and self._replay:
            return self._replay.find(x)
        self._ensure_scale()
        if export_format():
            return self.observed_scale, self.zero_point
        # Copies, since the buffers may be written again before the backward pass.
        return self.observed_scale.clone(), self.zero_point.clone()

    def _update_without_waiting(self) -> None:
        observer = self.observer
        ours = type(observer).calculate_qparams is RangeObserver.calculate_qparams
        if ours and isinstance(observer, RangeObserver) and not readable(self.observed_scale):
            scale, zero_point = observer._qparams()
            # With no values there is no scale. NaN shows, where a default would go unnoticed.
            seen = (observer.min_val <= observer.max_val).any()
            self._set_qparams(scale.where(seen, torch.nan), zero_point)
        else:
            self._take_qparams()

    def _take_qparams(self) -> None:
        if isinstance(self.observer, RangeObserver):
            self._set_qparams(*self.observer.calculate_qparams())
        else:
            self._set_qparams(*checked_qparams(self.observer, self.spec))

    def _set_qparams(self, scale: Tensor, zero_point: Tensor) -> None:
        self._move_to(scale.device)
        self._resize(len(scale))
        self.observed_scale.copy_(scale)
        self.zero_point.copy_(zero_point)
        if not self.for_weight and (self._shifted or self.channel_scale is not None):
            self._shifted = False
            self.clear_fit()  # It belonged to the last scale.
        replaces, self._has_scale, self._outdated = self._has_scale, True, False
        # A weight stays observed: BatchNorm can move a folded one faster than a scale can learn.
        if self.log2_gain is not None and not self.for_weight:
            if replaces:  # Before its first scale, other processes may have trained the gain.
                self.log2_gain.detach().zero_()
            self.observer_enabled = False

    def _ensure_scale(self) -> None:
        self._take_switches()
        if self._has_scale and not self._outdated:
            return
        if export_format():
            raise NotObservedError(
                "A FakeQuantize has no scale to export. Calibrate the model, or call "
                "calculate_qparams() on each quantizer that has observed since it last quantized."
            )
        if not self._outdated and self._holds_scale():  # DDP or a weight average copied it in.
            self._has_scale = True
            self._find_shift()
        else:
            self._take_qparams()

    def _holds_scale(self) -> bool:
        scale = self.observed_scale
        return not scale.is_meta and len(scale) > 0 and bool((scale > 0).all())

    def _with_gain(self, scale: Tensor) -> Tensor:
        if self.scale_factor is not None:
            scale = scale * self.scale_factor
        if (gain := self.log2_gain) is None:
            return scale
        if self.channel_zero_point is not None:
            return scale + 0 * gain  # DDP wants a gradient for every parameter.
        octaves = gain.round().detach() + (gain - gain.detach()) if self.spec.power_of_two else gain
        return (scale * 2**octaves).clamp(min=LEAST_SCALE)

    def get_extra_state(self) -> Tensor:
        """A tensor, so that safetensors can hold it."""
        self._take_switches()
        switches = (
            self.observer_enabled,
            self.fake_quant_enabled,
            self._outdated + 2 * self._is_fitted() + 4 * self._trained,
        )
        state = [int(value) for value in (self._version, self.spec.qmin, self.spec.qmax, *switches)]
        with torch.inference_mode(False):
            tensor = torch.tensor(state, device="cpu")
        if type(tensor) is Tensor:  # Not an exporter's stand-in.
            self._lent = tensor, state
        return tensor

    def set_extra_state(self, state: Tensor) -> None:
        observing, rounding, flags = state[3:6].tolist()
        if int(flags) & 2 and not self._is_fitted():
            raise ObserverError(
                "This state is from calibrate(effort=...), and its fitted tensors did not "
                "arrive. Load it with load_state_dict(), and make any weight average after that."
            )
        self.observer_enabled, self.fake_quant_enabled = bool(observing), bool(rounding)
        self._outdated, self._trained = bool(int(flags) & 1), bool(int(flags) & 4)
        self._unset, self._lent = False, None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name in _FITTED:  # A pickle of version 1 lacks them.
            self._buffers.setdefault(name, None)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if (state := state_dict.get(prefix + "_extra_state")) is not None:
            version, qmin, qmax = state[:3].tolist()
            self._check_version(version, prefix)
            if (qmin, qmax) != (self.spec.qmin, self.spec.qmax):
                raise ObserverError(
                    f"The scale of {self._named(prefix)} was saved for the grid {qmin}..{qmax}, "
                    f"not {self.spec.qmin}..{self.spec.qmax}. Build the model with the config "
                    "that it was saved with."
                )
        learned = self._adapt_gain(state_dict, prefix)
        if prefix + "observed_scale" in state_dict:
            self._set_fitted(**{name: state_dict.get(prefix + name) for name in _FITTED})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if learned:  # The next observation would replace it.
            self.observer_enabled = False
        self._has_scale, self._replay = self._holds_scale(), Replay()
        self._find_shift()

    def _adapt_gain(self, state_dict: dict[str, Any], prefix: str) -> bool:
        """Let learnable and plain quantizers load each other's scale. True if a gain went in."""
        scale_key, gain_key = prefix + "observed_scale", prefix + "log2_gain"
        if (scale := state_dict.get(scale_key)) is None:
            return False
        if self.log2_gain is not None:
            state_dict.setdefault(gain_key, torch.zeros_like(scale))
        elif (gain := state_dict.pop(gain_key, None)) is not None:
            state_dict[scale_key] = scale * 2 ** (gain.round() if self.spec.power_of_two else gain)
            return bool(gain.any())
        return False


# Without this, the familiar `model.apply(torch.ao.quantization.disable_observer)` would silently do
# nothing. torch imports that module itself, for as long as it has it.
if _base := getattr(sys.modules.get("torch.ao.quantization"), "FakeQuantizeBase", None):
    _base.register(FakeQuantize)


def _default_observer(spec: QuantSpec | None) -> Observer:
    per_channel = getattr(spec, "axis", None) is not None
    kind = MovingAveragePerChannelMinMaxObserver if per_channel else MovingAverageMinMaxObserver
    return kind(spec)


def _distributed() -> bool:
    dist = torch.distributed
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
