"""From collected statistics to the scales in use."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from quant_observers import FakeQuantize, HistogramObserver, NotObservedError

from ._compat import Default
from ._errors import CalibrationError, listed, warn
from ._report import QuantizerRange
from ._sites import Site, Sites, undone_on_error

Method = Literal["mse", "percentile", "kl", "entropy", "max"]
Unreached = Literal["error", "float"]
DEFAULT_PERCENTILE = Default(99.99)


@dataclass(frozen=True)
class Choice:
    """The arguments of `compute_amax`, checked before any data is read."""

    sites: Sites
    method: Method | None
    percentile: float
    unreached: Unreached

    def __post_init__(self) -> None:
        # Without a histogram, the usual percentile is only NVIDIA's default, spelled out.
        is_meant = self.percentile != DEFAULT_PERCENTILE or bool(self._histograms())
        if self.method is None and self.percentile is not DEFAULT_PERCENTILE and is_meant:
            object.__setattr__(self, "method", "percentile")
        elif self.method == "entropy":
            object.__setattr__(self, "method", "kl")
        try:
            HistogramObserver(method=self.method or "mse", percentile=self.percentile)  # type: ignore[arg-type]
        except ValueError as error:
            raise CalibrationError(str(error)) from None
        if self.unreached not in ("error", "float"):
            raise CalibrationError(f"unreached={self.unreached!r} must be 'error' or 'float'")
        if self.method not in (None, "max") and not self._histograms():
            raise CalibrationError(
                f"method={self.method!r} needs a histogram, and none of "
                f"{listed(site.name for site in self.sites)} keeps one. Build the quantizers with "
                "HistogramObserver, or leave the method out."
            )

    def apply(self, never_called: Collection[str] = ()) -> dict[str, QuantizerRange]:
        """Set every scale, or none. `never_called` stands in where an observer does not tell."""
        previous = [(h, h.method, h.percentile) for h in self._histograms()]
        try:
            with undone_on_error(self.sites):
                for histogram in self._histograms():
                    histogram.method = self.method or histogram.method  # type: ignore[assignment]
                    if self.method == "percentile":
                        histogram.percentile = float(self.percentile)
                ranges = {s.name: _choose(s, s.name in never_called) for s in self.sites}
                return self._settle_unreached(ranges)
        except BaseException:
            for histogram, method, percentile in previous:
                histogram.method, histogram.percentile = method, percentile
            raise

    def _histograms(self) -> list[HistogramObserver]:
        return [s.observer for s in self.sites if isinstance(s.observer, HistogramObserver)]

    def _settle_unreached(self, ranges: dict[str, QuantizerRange]) -> dict[str, QuantizerRange]:
        empty = [site for site in self.sites if ranges[site.name].scale is None]
        if len(empty) == len(self.sites):
            raise CalibrationError(
                f"No quantizer saw any data: {listed(ranges)}. Run collect_stats() or load_stats() "
                "first, and check that the forward pass calls them."
            )
        needed = [site.name for site in empty if ranges[site.name].float_reason is None]
        if needed and self.unreached == "error":
            raise CalibrationError(
                f"{listed(needed)} saw no data during calibration. Add a batch that reaches them, "
                "or leave them in float with unreached='float'. The statistics are kept, so "
                "compute_amax() can do that without another pass."
            )
        for site in empty:
            ranges[site.name] = replace(ranges[site.name], float_reason="it saw no data")
            if site.quantizer is not None:
                site.quantizer.enable_fake_quant(False)
        activations = (site.name for site in self.sites if not site.for_weight)
        if dead := [name for name in activations if ranges[name].observed_amax == 0]:
            warn(
                f"{listed(dead)} saw nothing but zeros, so their scales are arbitrary. If they can "
                "be given other values, add data that does so."
            )
        return ranges


def _choose(site: Site, never_called: bool) -> QuantizerRange:
    observer, quantizer = site.observer, site.quantizer
    method = observer.method if isinstance(observer, HistogramObserver) else type(observer).__name__
    off = quantizer is not None and not quantizer.fake_quant_enabled
    entry = QuantizerRange(
        method=method, masked=site.masked, float_reason="it is switched off" if off else None
    )
    # NaN that an accelerator could not raise at once leaves an observer empty, but is not that.
    empty = never_called if site.is_empty is None else site.is_empty
    if empty and not getattr(observer, "non_finite", 0):
        return entry
    try:
        scale, zero_point = (t.detach().cpu().flatten().clone() for t in _update(site))
    except NotObservedError:
        return entry
    except Exception as error:
        raise CalibrationError(f"{site.name!r} gave no scale: {error}") from error
    if not ((scale > 0) & scale.isfinite()).all():
        raise CalibrationError(
            f"{site.name!r} gave the scale {scale}, which is not finite and positive. Check the "
            "values that reach it, and its observer."
        )
    observed = None
    if site.extremes is not None:
        observed = float(torch.maximum(-site.extremes[0], site.extremes[1]).max())
    amax = _amax(site.member, scale, zero_point)
    return replace(entry, scale=scale, zero_point=zero_point, amax=amax, observed_amax=observed)


def as_fitted(sites: Sites, ranges: dict[str, QuantizerRange]) -> dict[str, QuantizerRange]:
    """`ranges` with the scales that a search has left."""
    found = dict(ranges)
    for site in sites:
        if isinstance(site.member, FakeQuantize) and site.name in ranges and ranges[site.name].amax:
            scale, zero_point = (t.cpu() for t in site.member.calculate_qparams())
            amax = _amax(site.member, scale, zero_point)
            found[site.name] = replace(
                ranges[site.name], scale=scale, zero_point=zero_point, amax=amax
            )
    return found


def _update(site: Site) -> tuple[Tensor, Tensor]:
    member = site.member
    if isinstance(member, FakeQuantize):
        member.update_qparams()
    scale, zero_point = map(torch.as_tensor, member.calculate_qparams())
    if site.observer is getattr(member, "activation_post_process", None):
        # torch.ao's quantizers take in a new scale only while they observe.
        member.scale.resize_(scale.shape).copy_(scale)
        member.zero_point.resize_(zero_point.shape).copy_(zero_point)
    return scale, zero_point


def _amax(member: Any, scale: Tensor, zero_point: Tensor) -> float | None:
    if (spec := getattr(member, "spec", None)) is not None:
        ends = getattr(spec, "qmin", None), getattr(spec, "qmax", None)
    else:
        ends = getattr(member, "quant_min", None), getattr(member, "quant_max", None)
    reaches = (((end - zero_point.long()) * scale).abs().max() for end in ends if end is not None)
    return max(map(float, reaches), default=None)
