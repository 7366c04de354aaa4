"""What each channel of an input held, and the zero point and channel scales that suit that."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._qparams import InputQParams

# A channel's extremes on few samples are too narrow for others, most of all where they are small.
_MARGIN, _FLOOR, _USUAL = 1.25, 1 / 64, 0.75
_POWERS = (0.25, 0.5, 0.75, 1)  # From leaving channels as they are to filling the grid with each.
# After GELU or SiLU, all channels reach equally far below zero. Scaling them up needs room there.
_SHIFT_SHARES = (0.9, 0.75, 0.5)
_LEFT_OVER = 0.5  # Of the weights' rounding error, once they make up for each other.
_LEAST_BENEFIT = 1.15  # For less, a layer that applies it is not worth its time.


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
        """Take in ``[samples, channels, values]``."""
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
        tight: bool = False,
        qmax: int = 127,
    ) -> InputQParams:
        """The qparams that clip nothing of a magnitude up to `clip`.

        Args:
            readers: The filters of each layer that reads the input, as ``[groups, outputs per
                group, channels per group, kernel]``. Without any, channels are not scaled.
            asymmetric: Whether a range that is mostly on one side of zero gets all the steps.
            cross_layer: Whether each channel that only depthwise layers read fills the grid.
            smoothquant: Whether other inputs are equalized as far as their weights can bear.
            tight: Whether each channel gets only a fixed margin over the extremes that it showed.
        """
        if not any(self.amax):
            return InputQParams(clip / qmax, qmin=-qmax, qmax=qmax)
        most, usual = self._quantiles()
        is_positive = bool(most[1].max() >= most[0].max())
        bounds = most * _MARGIN
        if not tight:  # A channel whose greatest value is far above its usual ones has greater yet.
            bounds = bounds * (most / usual.clamp(min=1e-30)).clamp(max=1 / _FLOOR)
        long, short = bounds.flip(0) if is_positive else bounds
        shift, sign = 0, -1 if is_positive else 1
        if asymmetric:
            other = min(clip, _MARGIN * float(most[int(not is_positive)].max()))
            shift = int((clip - other) / (clip + other) * qmax)  # Dividing first keeps 1 exact.
            shift = shift if qmax + shift >= qmax * _LEAST_BENEFIT else 0
        plain = InputQParams(clip / (qmax + shift), sign * shift, None, -qmax, qmax)
        is_depthwise = all(len(x) > 1 and x.shape[2] == 1 for x in readers)
        powers = (1,) if is_depthwise else _POWERS
        if not readers or not (cross_layer if is_depthwise else smoothquant):
            return plain
        shares = _SHIFT_SHARES if 0 < shift < qmax and not is_depthwise else ()
        tried = []
        for less in (shift, *(int(shift * share) for share in shares)):
            scale = clip / (qmax + less)
            needed = torch.maximum(long / (qmax + less), short / max(qmax - less, 0.5)) / scale
            full = 1 / (needed + _FLOOR).clamp(max=1).where(most.any(0), 1)
            tried += [
                InputQParams(scale, sign * less, (full**power).float(), -qmax, qmax)
                for power in powers
            ]
        each = (self._noises(filters, [plain, *tried]) for filters in readers)
        before, *noises = map(sum, zip(*each, strict=True))
        return (
            tried[noises.index(min(noises))] if min(noises) * _LEAST_BENEFIT**2 < before else plain
        )

    def _quantiles(self) -> Tensor:
        if self._summary is None:
            ranked = torch.cat(self._extents).double().sort(0).values
            index, part = divmod(_USUAL * (len(ranked) - 1), 1)
            below, above = ranked[int(index)], ranked[min(int(index) + 1, len(ranked) - 1)]
            self._summary = torch.stack([ranked[-1], below.lerp(above, part)])
        return self._summary

    def _noises(self, filters: Tensor, tried: Sequence[InputQParams]) -> list[float]:
        """What rounding the input and the weights would add to the outputs, up to a constant."""
        energy, peaks = filters.square().sum((1, 3)), filters.abs().amax(3) / 127
        power, found = (self._power / len(self.amax)).to(energy).view_as(energy), []
        for each in tried:
            given = each.channel_scale
            factors = torch.ones_like(energy) if given is None else given.to(energy).view_as(energy)
            steps = (peaks / factors[:, None]).amax(2)
            by_weights = steps.square().sum(1) @ (power * factors**2).sum(1) * filters.shape[3]
            by_input = (energy / factors**2).sum()
            found.append(float(by_input) * each.scale**2 + _LEFT_OVER * float(by_weights))
        return found


def tap_scales(channel_scale: Tensor, groups: int, taps: int) -> Tensor:
    """The channel scale that each weight meets, as ``[groups, 1, taps]``."""
    by_group = channel_scale.reshape(groups, 1, -1)
    return by_group.repeat_interleave(taps // by_group.shape[2], 2)
