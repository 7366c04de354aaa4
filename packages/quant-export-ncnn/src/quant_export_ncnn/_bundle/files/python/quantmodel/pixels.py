"""From a picture to the tensor that the model was calibrated and judged on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import ncnn
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_MOST_PIXELS = 2**28
_GREY = 114  # Around a letterbox.
_ONE = 2**22  # Of the weights, in fixed point.


class Placement(NamedTuple):
    """Where a picture lies in the model's input, which is `width` x `height`."""

    width: int
    height: int
    scaled_width: int
    scaled_height: int
    corner: tuple[int, int] = (0, 0)
    scale: tuple[float, float] = (1, 1)

    def in_picture(self, places: Any) -> Array:
        """Places in the input, with x and y in turn along their last axis."""
        pairs = np.reshape(places, (-1, 2))
        return np.reshape((pairs - self.corner) / self.scale, np.shape(places))


def place(photos: Mapping[str, Any], width: int, height: int) -> Placement:
    wanted, ratio = (photos["width"], photos["height"]), 1.0
    if photos["resize"]:
        ratio = photos["resize"] / min(width, height)
    elif photos["fit"] != "crop" and any(wanted):
        ratio = min(x for x in (wanted[0] / width, wanted[1] / height) if x)
    stretches = not photos["resize"] and photos["fit"] == "stretch" and all(wanted)
    x, y = wanted if stretches else (max(round(side * ratio), 1) for side in (width, height))
    across, down = wanted[0] or x, wanted[1] or y
    corner = int((across - x) / 2), int((down - y) / 2)
    return Placement(across, down, x, y, corner, (x / width, y / height))


def as_rgb(pixels: Any, nv21: bool) -> Array:
    pixels = np.asarray(pixels)
    if not pixels.size:
        raise ValueError("The picture is empty.")
    if nv21:
        fits = pixels.ndim == 2 and not pixels.shape[0] % 3 and not pixels.shape[1] % 2
    else:
        fits = pixels.ndim == 3 and pixels.shape[2] in (3, 4)
    if pixels.dtype != np.uint8 or not fits:
        wanted = "[height * 3 / 2, width] with even sides" if nv21 else "[height, width, 3 or 4]"
        raise ValueError(
            f"The picture is {pixels.dtype} {list(pixels.shape)}. Give uint8 {wanted}."
        )
    if not nv21:
        return pixels[..., :3]  # type: ignore[no-any-return]
    luma, chroma = np.split(pixels.astype(np.int32), [len(pixels) * 2 // 3])
    v, u = (chroma[:, i::2].repeat(2, 0).repeat(2, 1) - 128 for i in (0, 1))
    rgb = luma[..., None] * 64 + np.dstack([90 * v, -46 * v - 22 * u, 113 * u])
    return (rgb >> 6).clip(0, 255).astype(np.uint8)  # type: ignore[no-any-return]


def _weights(size: int, scaled: int, kept: range, is_cubic: bool) -> Array:
    """For each place that is kept. The kernel widens as the picture shrinks, which antialiases."""
    step = size / scaled
    centres = (np.array(kept)[:, None] + 0.5) * step
    x = np.abs(np.arange(size) - centres + 0.5) / max(step, 1)
    weights = np.maximum(1 - x, 0)
    if is_cubic:
        far = np.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0)
        weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, far)
    return np.rint(weights / weights.sum(1, keepdims=True) * _ONE)  # type: ignore[no-any-return]


def _antialiased(planes: Array, across: Array, down: Array) -> Array:
    """Along the rows first, and to whole levels after each pass."""
    for weights in (across, down):
        planes = np.floor(planes @ weights.T / _ONE + 0.5).clip(0, 255).swapaxes(1, 2)
    return planes


def _resized_by_ncnn(rgb: Array, width: int, height: int, is_grey: bool) -> Array:
    # It reads two pixels along each side, whether they are there or not.
    pixels = np.ascontiguousarray(np.pad(rgb, [(0, int(x == 1)) for x in rgb.shape], "edge"))
    kind = ncnn.Mat.PixelType.PIXEL_RGB2GRAY if is_grey else ncnn.Mat.PixelType.PIXEL_RGB
    return np.array(ncnn.Mat.from_pixels_resize(pixels, kind, *pixels.shape[1::-1], width, height))


def prepare(photos: Mapping[str, Any], rgb: Array) -> Array:
    at, is_grey = place(photos, rgb.shape[1], rgb.shape[0]), photos["channels"] == "GRAY"
    start = f"The picture becomes {at.scaled_width} x {at.scaled_height}"
    if at.scaled_width * at.scaled_height > _MOST_PIXELS:
        raise ValueError(f"{start}, which is past the limit of 268 million pixels.")
    width, height = min(at.width, at.scaled_width), min(at.height, at.scaled_height)
    if photos["fit"] != "letterbox" and (width, height) != at[:2]:
        raise ValueError(f"{start}, which is too small for a crop of {at.width} x {at.height}.")
    left, top = (max(-x, 0) for x in at.corner)
    if photos["resample"] == "ncnn":
        planes = _resized_by_ncnn(rgb, at.scaled_width, at.scaled_height, is_grey)
        planes = planes[:, top : top + height, left : left + width]
    else:
        planes, is_cubic = rgb.transpose(2, 0, 1), photos["resample"] == "bicubic"
        planes = (rgb @ np.array([19595, 38470, 7471]) + 2**15)[None] >> 16 if is_grey else planes
        across = _weights(rgb.shape[1], at.scaled_width, range(left, left + width), is_cubic)
        down = _weights(rgb.shape[0], at.scaled_height, range(top, top + height), is_cubic)
        planes = _antialiased(planes.astype(np.float64, order="C"), across, down)
    tensor, (left, top) = (
        np.full((len(planes), at.height, at.width), _GREY, "f"),
        np.maximum(at.corner, 0),
    )
    tensor[:, top : top + height, left : left + width] = (
        planes[::-1] if photos["channels"] == "BGR" else planes
    )
    tensor -= np.array(photos["mean"], "f")[:, None, None]
    tensor /= np.array(photos["std"], "f")[:, None, None]
    return tensor if photos["layout"] == "CHW" else tensor.transpose(1, 2, 0)
