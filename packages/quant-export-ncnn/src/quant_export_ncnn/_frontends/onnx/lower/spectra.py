"""Rules for Fourier transforms. Each is a product with a constant, which never becomes int8."""

import numpy as np

from ...._ncnn.graph import Array
from .indexing import MOST_SELECTOR_VALUES, concat, crop, pad
from .op import Op, rule
from .tensor import Tensor, UnsupportedError, Value, matmul


def _basis(window: Array, parts: int, is_onesided: bool) -> Array:
    """The matrix from a frame's real and any imaginary values to both parts of each frequency."""
    length = len(window)
    if 2 * parts * length**2 > 2 * MOST_SELECTOR_VALUES:
        raise UnsupportedError(f"has frames of {length:,} values, too long for a plain product")
    transform = np.fft.fft(np.diag(window.astype(float)))[
        :, : length // 2 + 1 if is_onesided else None
    ]
    rows = np.stack([transform, transform * 1j][:parts], 1)
    return np.stack([rows.real, rows.imag], -1).reshape(length * parts, -1).astype(np.float32)


def _frames(x: Tensor, length: int, step: int) -> Value:
    """``[batch, time, parts]`` as ``[batch, frames, length * parts]``."""
    batch, size, parts = x.shape
    count, spans = (size - length) // step + 1, -(-length // step)
    if count < 1:
        raise ValueError("the signal is shorter than a frame")
    # A frame is some neighbouring rows of `step` values.
    rows = count + spans - 1
    whole = crop(pad(x, [0, 0, 0], [0, spans * step - length, 0], "constant"), 1, 0, rows * step)
    whole = whole.reshape([batch, rows, step * parts])
    frames = concat([crop(whole, 1, first, first + count) for first in range(spans)], 2)
    return crop(frames, 2, 0, length * parts)


@rule("STFT")
def _stft(op: Op) -> Value:
    x = op.x.reshape([*op.x.shape[:2], -1])
    window = op.constant(2)
    window = np.ones(int(op.constant(3))) if window is None else window
    basis = _basis(window, int(x.shape[2]), bool(op.get("onesided", 1)))
    frames = _frames(x, len(window), int(op.constant(1)))
    return matmul(frames, basis).reshape([*frames.shape[:2], -1, 2])
