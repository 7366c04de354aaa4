"""OpenCV's geometry on ``[height, width, channels]`` arrays, to within a grey level.

OpenCV itself is not imported: the wheel that mmengine brings needs libGL, which servers lack.
"""

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from .._ncnn.graph import Array
from .._support import limits

Size = tuple[int, int]  # Width first, as in the configs.
INTERPOLATIONS = {
    "cv2": ("nearest", "bilinear", "bicubic"),
    "pillow": ("nearest", "bilinear", "bicubic", "box", "lanczos", "hamming"),
}


def size_of(pixels: Array) -> Size:
    return pixels.shape[1], pixels.shape[0]


def _require_sane(size: Size) -> None:
    if min(size) < 1 or size[0] * size[1] > limits.SAMPLE_VALUES:
        raise ValueError(f"the photo would become {size[0]} x {size[1]}")


def resize(pixels: Array, size: Size, interpolation: str, backend: str) -> Array:
    _require_sane(size)
    if backend == "pillow":
        filter_ = Image.Resampling[interpolation.upper()]
        planes = [Image.fromarray(x).resize(size, filter_) for x in pixels.transpose(2, 0, 1)]
        return np.stack([np.asarray(plane) for plane in planes], -1)
    return _as_pixels(
        functional.interpolate(_as_tensor(pixels), size[::-1], mode=interpolation), pixels
    )


def pad(pixels: Array, size: Size, value: float | Array) -> Array:
    """Pad at the right and the bottom, to at least `size`."""
    width, height = size_of(pixels)
    _require_sane(size)
    padded = np.empty((max(height, size[1]), max(width, size[0]), pixels.shape[2]), pixels.dtype)
    padded[:] = value
    padded[:height, :width] = pixels
    return padded


def sample(pixels: Array, columns: Array, rows: Array) -> Array:
    """Bilinear, at these places, with black beyond the edges."""
    _require_sane((len(columns), len(rows)))
    width, height = size_of(pixels)
    places = np.meshgrid((2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1)
    grid = torch.tensor(np.stack(places, -1)[None], dtype=torch.float32)
    return _as_pixels(functional.grid_sample(_as_tensor(pixels), grid, align_corners=False), pixels)


def _as_tensor(pixels: Array) -> torch.Tensor:
    return torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1)[None]


def _as_pixels(tensor: torch.Tensor, like: Array) -> Array:
    if like.dtype == np.uint8:
        tensor = (tensor + 0.5).clamp(0, 255)
    return tensor[0].permute(1, 2, 0).numpy().astype(like.dtype)
