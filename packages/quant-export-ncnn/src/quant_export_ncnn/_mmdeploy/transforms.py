"""The test-time transforms of mmcv and the libraries on it. Each takes the config's arguments."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._ncnn.graph import Array
from . import pixels as px
from .pixels import Size, size_of


@dataclass
class Photo:
    """A photo on its way through a config's pipeline.

    Attributes:
        pixels: BGR, as OpenCV reads them.
        box: What a pose model is to look at: left, top, right, bottom.
    """

    pixels: Array
    box: Array


def _pair(value: Any) -> tuple[Any, Any]:
    first, second = value if isinstance(value, Sequence) else (value, value)
    return first, second


def round_up(size: Size, divisor: int) -> Size:
    return -(-size[0] // divisor) * divisor, -(-size[1] // divisor) * divisor


def _rescale(photo: Photo, size: Size, interpolation: str, backend: str = "cv2") -> None:
    if interpolation not in px.INTERPOLATIONS.get(backend, ()):
        raise ValueError(f"we have no {interpolation!r} interpolation for the backend {backend!r}")
    photo.pixels = px.resize(photo.pixels, size, interpolation, backend)


def _load(photo: Photo, to_float32: bool = False, color_type: str = "color", **more: Any) -> None:
    if more.get("to_y_channel"):
        raise ValueError("we cannot load only the luma of photos")
    if color_type == "grayscale":
        grey = photo.pixels @ np.array([0.114, 0.587, 0.299])
        photo.pixels = np.rint(grey[..., None]).astype(np.uint8)
    elif color_type not in ("color", "color_ignore_orientation", "unchanged"):
        raise ValueError(f"we cannot load photos as {color_type!r}")
    if more.get("channel_order") == "rgb":
        photo.pixels = photo.pixels[..., ::-1]
    if to_float32:
        photo.pixels = photo.pixels.astype(np.float32)


def _resize(
    photo: Photo,
    scale: Any = None,
    scale_factor: Any = None,
    keep_ratio: bool = False,
    clip_object_border: bool = True,
    backend: str = "cv2",
    interpolation: str = "bilinear",
    *,
    _rounding: float = 0.5,
) -> None:
    width, height = size_of(photo.pixels)
    if scale is None:
        across, down = _pair(scale_factor)
        scale = int(width * across + 0.5), int(height * down + 0.5)
    size = _pair(scale)
    if keep_ratio:  # The two numbers then bound the long and the short side, in any order.
        ratio = min(max(size) / max(width, height), min(size) / min(width, height))
        size = int(width * ratio + _rounding), int(height * ratio + _rounding)
    _rescale(photo, size, interpolation, backend)


def _fix_scale_resize(photo: Photo, **options: Any) -> None:
    _resize(photo, **options, _rounding=0)


def _resize_edge(
    photo: Photo,
    scale: int,
    edge: str = "short",
    backend: str = "cv2",
    interpolation: str = "bilinear",
) -> None:
    width, height = size_of(photo.pixels)
    by_width = {"short": width < height, "long": width > height, "width": True, "height": False}
    size = (
        (scale, int(scale * height / width))
        if by_width[edge]
        else (int(scale * width / height), scale)
    )
    _rescale(photo, size, interpolation, backend)


def _resize_to_multiple(
    photo: Photo, size_divisor: int = 32, interpolation: str | None = None
) -> None:
    _rescale(photo, round_up(size_of(photo.pixels), size_divisor), interpolation or "bilinear")


def _rescale_to_height(
    photo: Photo,
    height: int,
    min_width: int | None = None,
    max_width: int | None = None,
    width_divisor: int = 1,
    **options: Any,
) -> None:
    across, down = size_of(photo.pixels)
    width = min(max(math.ceil(height / down * across), min_width or 0), max_width or math.inf)
    options.pop("resize_type", None)
    _resize(photo, (round(width / width_divisor) * width_divisor, height), **options)


def _short_scale(
    photo: Photo,
    short_size: int = 736,
    ratio_range: Any = (0.7, 1.3),
    aspect_ratio_range: Any = (0.9, 1.1),
    scale_divisor: int = 1,
) -> None:
    """Test pipelines give ranges of one value."""
    if np.ptp(ratio_range) or set(aspect_ratio_range) != {1}:
        raise ValueError("it draws the size at random")
    width, height = size_of(photo.pixels)
    scale = ratio_range[0] * short_size / min(width, height)
    _resize(photo, round_up((round(width * scale), round(height * scale)), scale_divisor))


def _pad_to_width(photo: Photo, width: int, pad_cfg: Mapping[str, Any] | None = None) -> None:
    options = {key: x for key, x in (pad_cfg or {}).items() if key != "type"}
    _pad(photo, (width, size_of(photo.pixels)[1]), **options)


def _pad(
    photo: Photo,
    size: Any = None,
    size_divisor: int | None = None,
    pad_to_square: bool = False,
    pad_val: Any = 0,
    padding_mode: str = "constant",
) -> None:
    if padding_mode != "constant":
        raise ValueError(f"we pad only with a constant, not by {padding_mode!r}")
    wanted = _pair(max(size_of(photo.pixels))) if pad_to_square else size_of(photo.pixels)
    wanted = round_up(wanted, size_divisor) if size_divisor else _pair(size or wanted)
    value = pad_val.get("img", 0) if isinstance(pad_val, Mapping) else pad_val
    photo.pixels = px.pad(photo.pixels, wanted, value)


def _cut_centre(photo: Photo, width: float, height: float) -> None:
    sides = zip(size_of(photo.pixels), (width, height), strict=True)
    left, top = (max(round((side - wanted) / 2), 0) for side, wanted in sides)
    photo.pixels = photo.pixels[top : int(top + height), left : int(left + width)]


def _center_crop(
    photo: Photo,
    crop_size: Any,
    auto_pad: bool = False,
    pad_cfg: Mapping[str, Any] | None = None,
    clip_object_border: bool = True,
) -> None:
    if auto_pad:
        options = {key: x for key, x in (pad_cfg or {}).items() if key != "type"}
        _pad(photo, **options | {"size": crop_size})
    _cut_centre(photo, *_pair(crop_size))


def _efficientnet_crop(
    photo: Photo,
    crop_size: int,
    crop_padding: int = 32,
    interpolation: str = "bicubic",
    backend: str = "cv2",
) -> None:
    side = crop_size / (crop_size + crop_padding) * min(size_of(photo.pixels))
    _cut_centre(photo, side, side)
    _rescale(photo, (crop_size, crop_size), interpolation, backend)


def normalize(photo: Photo, mean: Any, std: Any, to_rgb: bool = True) -> None:
    pixels = photo.pixels[..., ::-1] if to_rgb else photo.pixels
    photo.pixels = (pixels - np.array(mean, np.float32)) / np.array(std, np.float32)


def _widen_box(photo: Photo, padding: float = 1.25) -> None:
    centre, half = (photo.box[2:] + photo.box[:2]) / 2, (photo.box[2:] - photo.box[:2]) / 2
    photo.box = np.concatenate([centre - half * padding, centre + half * padding])


def _topdown_affine(photo: Photo, input_size: Any, use_udp: bool = False) -> None:
    size = np.array(_pair(input_size))
    centre, step = (
        (photo.box[2:] + photo.box[:2]) / 2,
        ((photo.box[2:] - photo.box[:2]) / size).max(),
    )
    # With unbiased data processing, the last pixel lies on the box's edge, not one step before.
    columns, rows = (
        middle + (np.linspace(0, count, count, endpoint=use_udp) - count / 2) * step
        for middle, count in zip(centre, size, strict=True)
    )
    photo.pixels = px.sample(photo.pixels, columns, rows)


TRANSFORMS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("LoadImageFromFile", "LoadImageFromNDArray", "LoadImage"), _load),
    "Resize": _resize,
    "FixScaleResize": _fix_scale_resize,
    "ResizeEdge": _resize_edge,
    "ResizeToMultiple": _resize_to_multiple,
    "RescaleToHeight": _rescale_to_height,
    "ShortScaleAspectJitter": _short_scale,
    "Pad": _pad,
    "PadToWidth": _pad_to_width,
    "CenterCrop": _center_crop,
    "EfficientNetCenterCrop": _efficientnet_crop,
    "Normalize": normalize,
    "GetBBoxCenterScale": _widen_box,
    "TopdownAffine": _topdown_affine,
}
# They handle labels, or put the pixels into another container.
WITHOUT_EFFECT = {
    *("PackInputs", "PackClsInputs", "PackDetInputs", "PackSegInputs", "PackPoseInputs"),
    *("LoadAnnotations", "LoadPanopticAnnotations", "LoadDepthAnnotation", "GenerateTarget"),
    *("PackTextDetInputs", "PackTextRecogInputs", "LoadOCRAnnotations", "PackEditInputs"),
    *("ImageToTensor", "Collect"),
}
