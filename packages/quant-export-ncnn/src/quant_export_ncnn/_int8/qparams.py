"""How a layer's input is mapped to integers.

ncnn has one scale per layer and no zero point. Multiplying each channel and adding a constant
beforehand, with the reverse in the weights and bias, gives both.
"""

from dataclasses import dataclass

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer
from .._ncnn.qspec import INT8


@dataclass(frozen=True, eq=False)
class InputGrid:
    """``q = round(x * gain * scale + zero)``.

    Attributes:
        gain: float32, per input channel, or None for 1. It is negative where that keeps `zero`
            from being so: ncnn's x86 kernels pad wrongly with a negative value.
        over_rows: Whether the blob is a matrix with a column for each channel.
        zeros: In place of `zero`, any number for each channel. The input is then padded in float.
    """

    scale: float
    gain: Array | None = None
    zero: int = 0
    over_rows: bool = False
    zeros: Array | None = None

    @property
    def is_shifted(self) -> bool:
        return bool(self.zero) or self.zeros is not None

    def factors(self, x: Array) -> Array:
        """From `x`, which has a batch axis, to steps."""
        if self.gain is None:
            return np.array(self.scale, np.float32)
        after = 0 if self.over_rows else x.ndim - 2
        return (self.gain * np.float32(self.scale)).reshape(-1, *[1] * after)

    def clipped(self, x: Array) -> Array:
        ends = [(end - self._zero()) / self.factors(x) for end in (INT8.qmin, INT8.qmax)]
        return np.clip(x, np.minimum(*ends), np.maximum(*ends))

    def rounded(self, x: Array) -> Array:
        """Halves go to the even step, which is as good for statistics."""
        factors, zero = self.factors(x), self._zero()
        steps = np.rint(x * factors + zero).clip(INT8.qmin, INT8.qmax)
        return (steps - zero) / factors  # type: ignore[no-any-return]

    def _zero(self) -> Array | int:
        return self.zero if self.zeros is None else self.zeros[:, None, None]

    @property
    def range(self) -> tuple[float, float]:
        """Over all channels."""
        factors = self.scale * (np.ones(1) if self.gain is None else self.gain)
        ends = [(end - np.ravel(self._zero())) / factors for end in (INT8.qmin, INT8.qmax)]
        return float(np.min(ends)), float(np.max(ends))

    def tap_gains(self, layer: Layer) -> Array:
        """The gain of the input that each of the layer's weights meets, as ``[outputs, taps]``."""
        return np.ones((1, 1), np.float32) if self.gain is None else _by_tap(self.gain, layer)

    def tap_zeros(self, layer: Layer) -> Array | int:
        return self.zero if self.zeros is None else _by_tap(self.zeros, layer)


def _by_tap(values: Array, layer: Layer) -> Array:
    outputs, taps = w.filters(layer).shape
    by_group = values.reshape(w.groups(layer), -1)
    by_tap = by_group.repeat(taps // by_group.shape[1], 1)
    return by_tap if len(by_tap) == 1 else by_tap.repeat(outputs // len(by_tap), 0)
