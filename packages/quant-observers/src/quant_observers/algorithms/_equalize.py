"""What each channel of an input held, and the zero point and channel scales that suit that."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# A channel's extremes on few samples are too narrow for others, most of all where they are small.
_MARGIN, _FLOOR, _USUAL = 1.25, 1 / 64, 0.75
_POWERS = (0.25, 0.5, 0.75, 1)  # From leaving channels as they are to filling the grid with each.
_LEFT_OVER = 0.5  # Of the weights' rounding error, once they make up for each other.
_LEAST_BENEFIT = 1.15  # For less, a layer that applies it is not worth its time.
_LEAST_SPAN = 1.8  # Between the widest range that is tried and the narrowest.


@dataclass(frozen=True, eq=False)
class InputQParams:
    """``q = round(x * channel_scale / scale) + zero_point``, from ``-qmax`` to ``qmax``.

    Attributes:
        channel_scale: float32 ``[channels]``, at least 1, on the CPU. None stands for 1.
    """

    scale: float
    zero_point: int = 0
    channel_scale: Tensor | None = None


class ChannelStats:
    """The extremes and the power of each channel of one input, sample by sample.

    Attributes:
        amax: The greatest magnitude in each sample.
    """

    def __init__(self) -> None:
        self.amax: list[float] = []
        self._extents: list[Tensor] = []  # How far each channel went below and above zero.
        self._power = torch.zeros((), device="cpu")
        self._summary: Tensor | None = None

    def update(self, x: Tensor) -> None:
        """`x` is ``[samples, channels, values]``."""
        x = x.detach().float()
        extents = torch.stack([-x.amin(2), x.amax(2)], 1).clamp_(min=0).cpu()
        self._extents.append(extents)
        self._power = (
            self._power + (torch.linalg.vector_norm(x, dim=2) ** 2 / x.shape[2]).sum(0).cpu()
        )
        self.amax += extents.amax((1, 2)).tolist()
        self._summary = None

    def qparams(
        self,
        clip: float,
        readers: Sequence[Tensor] = (),
        *,
        asymmetric: bool = False,
        cross_layer: bool = False,
        smoothquant: bool = False,
        qmax: int = 127,
    ) -> InputQParams:
        """Those that clip nothing of a magnitude up to `clip`.

        Args:
            readers: The filters of each layer that reads the input, as ``[groups, outputs per
                group, channels per group, kernel]``. Without any, channels are not scaled.
            asymmetric: Whether a range that is mostly on one side of zero gets all the steps.
            cross_layer: Whether each channel that only depthwise layers read fills the grid.
            smoothquant: Whether other inputs are equalized as far as their weights can bear.
        """
        if not any(self.amax):
            return InputQParams(clip / qmax)
        most, usual = self._quantiles()
        is_positive = bool(most[1].max() >= most[0].max())
        # A channel whose greatest value is far above its usual ones will have greater ones yet.
        bounds = most * _MARGIN * (most / usual.clamp(min=1e-30)).clamp(max=1 / _FLOOR)
        long, short = bounds.flip(0) if is_positive else bounds
        shift = 0
        if asymmetric:
            other = min(clip, _MARGIN * float(most[int(not is_positive)].max()))
            shift = int((clip - other) / (clip + other) * qmax)  # Dividing first keeps 1 exact.
            shift = shift if qmax + shift >= qmax * _LEAST_BENEFIT else 0
        scale = clip / (qmax + shift)
        needed = torch.maximum(long / (qmax + shift), short / max(qmax - shift, 0.5)) / scale
        full = 1 / (needed + _FLOOR).clamp(max=1).where(most.any(0), 1)
        is_depthwise = all(len(x) > 1 and x.shape[2] == 1 for x in readers)
        powers = (1,) * cross_layer if is_depthwise else _POWERS * smoothquant
        channel_scale = None
        if powers and readers:
            tried = [(full**power).float() for power in (0, *powers)]
            noises = [sum(self._noise(x, factors, scale) for x in readers) for factors in tried]
            if min(noises) * _LEAST_BENEFIT**2 < noises[0]:
                channel_scale = tried[noises.index(min(noises))]
        return InputQParams(scale, -shift if is_positive else shift, channel_scale)

    def _quantiles(self) -> Tensor:
        if self._summary is None:
            ranked = torch.cat(self._extents).double().sort(0).values
            index, part = divmod(_USUAL * (len(ranked) - 1), 1)
            below, above = ranked[int(index)], ranked[min(int(index) + 1, len(ranked) - 1)]
            self._summary = torch.stack([ranked[-1], below.lerp(above, part)])
        return self._summary

    def _noise(self, filters: Tensor, factors: Tensor, scale: float) -> float:
        """What rounding the input and the weights would add to the outputs, up to a constant."""
        groups = len(filters)
        power = (self._power / len(self.amax) * (factors / scale) ** 2).view(groups, -1).sum(1)
        filters = filters / factors.to(filters).view(groups, 1, -1, 1)
        by_weights = (filters.abs().amax((2, 3)) / 127).square().sum(1) @ power.to(filters)
        return float(filters.square().sum() + _LEFT_OVER * filters.shape[3] * by_weights)


def tap_scales(channel_scale: Tensor, groups: int, taps: int) -> Tensor:
    """The channel scale that each weight meets, as ``[groups, 1, taps]``."""
    by_group = channel_scale.reshape(groups, 1, -1)
    return by_group.repeat_interleave(taps // by_group.shape[2], 2)


def candidate_clips(amax: float, start: float, count: int) -> list[float]:
    """Ranges to try against the model's output, from one that clips nothing down to `start`."""
    ratio = min(start / amax, 1 / _LEAST_SPAN)
    return [amax * ratio ** (index / (count - 1)) for index in range(count)]
