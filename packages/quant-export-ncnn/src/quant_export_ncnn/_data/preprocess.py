"""From a decoded photo to the tensor that the model takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from .._errors import QuantizeError, require_sizes
from .._ncnn.graph import Array
from .._ncnn.ports import Input, format_shape
from .._options import PhotoOptions, Resample
from .._support import limits

LETTERBOX_GREY = 114  # What the YOLO family is trained with.


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """The whole recipe, as report.json records it.

    Attributes:
        fit: How a photo gets to `width` x `height`. "crop" takes the centre, after `resize` has
            set the short side. "letterbox" shrinks and pads. "stretch" keeps the aspect ratio
            only where a side is None, and with both None leaves just `resize`.
        mean, std: On the 0..255 scale, in the order of `channels`.
        resample: Pillow's bilinear and its bicubic smooth a photo as they shrink it. ncnn does not.
    """

    channels: str  # "RGB", "BGR" or "GRAY"
    layout: str  # "CHW" or "HWC"
    resize: int | None
    fit: str
    width: int | None
    height: int | None
    mean: Sequence[float]
    std: Sequence[float]
    resample: Resample = "pillow"

    def apply(self, image: Image.Image, name: str) -> Array:
        """Take an RGB image, and return float32 in `layout`, without a batch axis."""
        # Channels first, since numpy is slow along an axis of three.
        planes = np.atleast_3d(np.asarray(self._reshape(image, name))).transpose(2, 0, 1)
        values = (planes[::-1] if self.channels == "BGR" else planes).astype(np.float32, order="C")
        values -= np.array(self.mean, np.float32)[:, None, None]
        values /= np.array(self.std, np.float32)[:, None, None]
        return values if self.layout == "CHW" else values.transpose(1, 2, 0)

    def photo(self, array: Array) -> Image.Image:
        """What `apply` made, in RGB."""
        values = array.reshape(array.shape[-3:])
        pixels = (
            values if self.layout == "HWC" else values.transpose(1, 2, 0)
        ) * self.std + self.mean
        pixels = np.rint(pixels[..., ::-1] if self.channels == "BGR" else pixels).clip(0, 255)
        return Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(np.uint8))

    def placement(self, size: tuple[int, int]) -> tuple[tuple[float, float], tuple[int, int]]:
        """The scale and the offset that a photo of this size gets."""
        scaled, final = self._sizes(Size(*size))
        margin = [b - a for a, b in zip(scaled, final, strict=True)]
        left, top = (x // 2 if self.fit == "letterbox" else -(-x // 2) for x in margin)
        return (scaled.width / size[0], scaled.height / size[1]), (left, top)

    def _sizes(self, size: Size) -> tuple[Size, Size]:
        """Once scaled, and at the end."""
        scaled = self._scaled(size)
        return scaled, Size(self.width or scaled.width, self.height or scaled.height)

    def _resized(self, image: Image.Image, size: Size) -> Image.Image:
        is_grey = self.channels == "GRAY"
        if self.resample != "ncnn":
            kind = Image.Resampling["BICUBIC" if self.resample == "bicubic" else "BILINEAR"]
            image = image.convert("L") if is_grey else image
            # Along the rows first, as a bundle does. Pillow's own order depends on its release.
            return image.resize((size.width, image.height), kind).resize(size, kind)
        import ncnn  # Its own code, so that the tensor is the application's to the last bit.

        # It reads two pixels along each side, whether they are there or not.
        pixels = np.pad(
            np.asarray(image), [(0, int(x == 1)) for x in (*image.size[::-1], 3)], "edge"
        )
        form = ncnn.Mat.PixelType.PIXEL_RGB2GRAY if is_grey else ncnn.Mat.PixelType.PIXEL_RGB
        planes = np.array(ncnn.Mat.from_pixels_resize(pixels, form, *pixels.shape[1::-1], *size))
        planes = planes.astype(np.uint8)
        return Image.fromarray(planes[0] if is_grey else planes.transpose(1, 2, 0))

    def _reshape(self, image: Image.Image, name: str) -> Image.Image:
        scaled, final = self._sizes(Size(*image.size))
        too_large = math.prod(final) * len(self.mean) > limits.SAMPLE_VALUES
        if too_large or math.prod(scaled) > limits.PHOTO_PIXELS:
            width, height = final if too_large else scaled
            raise QuantizeError(
                f"{name} would become {width} x {height} pixels, which is past the limit of "
                f"{limits.SAMPLE_VALUES:,} values a sample. Give a smaller --resize or --shape."
            )
        image = self._resized(image, scaled)
        if self.fit == "letterbox":
            canvas = Image.new(image.mode, final, (LETTERBOX_GREY,) * len(self.mean))
            canvas.paste(
                image, ((final.width - image.width) // 2, (final.height - image.height) // 2)
            )
            return canvas
        left, top = (scaled.width - final.width) // 2, (scaled.height - final.height) // 2
        if min(left, top) < 0:
            raise QuantizeError(
                f"{name} is {scaled.width} x {scaled.height}, too small for a crop of "
                f"{final.width} x {final.height}. Give --resize {max(final)} or more."
            )
        return image.crop((left, top, left + final.width, top + final.height))

    def _scaled(self, size: Size) -> Size:
        if self.resize:
            ratio = self.resize / min(size)
        elif self.fit == "crop":
            ratio = 1.0
        elif self.fit == "stretch" and self.width and self.height:
            return Size(self.width, self.height)
        else:
            sides = zip((self.width, self.height), size, strict=True)
            ratio = min((wanted / side for wanted, side in sides if wanted), default=1.0)
        return Size(*(max(round(side * ratio), 1) for side in size))


def as_planes(array: Array) -> Array | None:
    """``[channels, height, width]``, if it is one image of 1 or 3 channels."""
    if array.ndim in (3, 4) and array.size == math.prod(array.shape[-3:]):
        image = array.reshape(array.shape[-3:])
        planes = image if len(image) in (1, 3) else image.transpose(2, 0, 1)
        return planes if len(planes) in (1, 3) else None
    return None


def input_size(array: Array) -> tuple[int, int]:
    """The height and the width of an input."""
    planes = as_planes(array)
    height, width = (1, 1, *(array if planes is None else planes).shape)[-2:]
    return height, width


def plan_preprocess(
    options: PhotoOptions, inputs: Sequence[Input], warn: Callable[[str], None]
) -> Preprocess:
    """Check the options against each other and the model, and fill in what they leave open."""
    layout, count, height, width = _image_axes(inputs)
    resize = None if options.resize is None else require_sizes("--resize", [options.resize])[0]
    if options.bgr and count == 1:
        raise QuantizeError("--bgr does not apply, since the model takes grey photos. Drop it.")
    if options.letterbox and (options.resize or options.crop is not None):
        raise QuantizeError(
            "--letterbox cannot go with --resize or --crop. Its size is the model's, or --shape's."
        )
    if options.letterbox and not (height and width):
        raise QuantizeError(
            "--letterbox needs a size, and the model's is dynamic. Add --shape 1,3,640,640."
        )
    if options.crop is not None:
        height, width = _crop_size(options.crop, height, width)
    crops = bool(options.crop is not None or (options.resize and (height or width)))
    mean, std = _normalization(options, count)
    if inputs[0].dtype != "float32" and (options.mean is not None or options.std is not None):
        raise QuantizeError(
            f"The input {inputs[0].name!r} takes {inputs[0].dtype} pixels, so the model "
            "normalizes them itself. Drop --mean and --std."
        )
    if inputs[0].dtype == "float32" and options.mean is None and options.std is None:
        raise QuantizeError(
            "The model does not say what range of pixels it takes. Give the --mean and --std that "
            "it was trained with, on the 0..255 scale: --std 255 for 0..1, or --std 1 for 0..255."
        )
    if inputs[0].dtype == "float32" and (warning := _scale_warning(mean, std)):
        warn(warning)
    return Preprocess(
        channels="GRAY" if count == 1 else "BGR" if options.bgr else "RGB",
        layout=layout,
        resize=resize,
        fit="letterbox" if options.letterbox else "crop" if crops else "stretch",
        width=width,
        height=height,
        mean=mean,
        std=std,
        resample=options.resample or "pillow",
    )


def _image_axes(inputs: Sequence[Input]) -> tuple[str, int, int | None, int | None]:
    """The layout, channels, height and width of the model's one input."""
    shape = inputs[0].shape
    if len(inputs) == 1 and (len(shape) == 3 or (len(shape) == 4 and shape[0] == 1)):
        first, middle, last = shape[-3:]
        if first in (1, 3):
            return "CHW", first or 3, middle, last
        if last in (1, 3):
            return "HWC", last or 3, first, middle
        if first is None:
            return "CHW", 3, middle, last
    takes = ", ".join(f"{spec.name!r} {format_shape(spec.shape)}" for spec in inputs)
    raise QuantizeError(
        f"Photos fit a model with one input of 1 or 3 channels, and this one takes {takes}. "
        "Give --data an .npz file keyed by input name."
    )


def _crop_size(crop: int | Sequence[int], height: int | None, width: int | None) -> tuple[int, int]:
    sides = require_sizes("--crop", crop)
    if len(sides) > 2:
        raise QuantizeError(f"--crop needs one size, or a height and a width; got {crop!r}.")
    if height not in (None, sides[0]) or width not in (None, sides[-1]):
        raise QuantizeError(
            f"--crop gives photos {sides[0]} high and {sides[-1]} wide, but the model takes "
            f"{format_shape((height, width))}. Change --crop to match, or drop it."
        )
    return sides[0], sides[-1]


def _normalization(options: PhotoOptions, count: int) -> tuple[list[float], list[float]]:
    def per_channel(
        option: str, given: float | Sequence[float] | None, default: float
    ) -> list[float]:
        values = np.ravel(default if given is None else given)
        if (
            values.dtype.kind not in "fiu"
            or len(values) not in (1, count)
            or not np.isfinite(values).all()
        ):
            wanted = "one number, for a grey model" if count == 1 else "one or three numbers"
            raise QuantizeError(f"{option} needs {wanted}; got {given!r}.")
        return [float(value) for value in np.broadcast_to(values, count)]

    mean, std = per_channel("--mean", options.mean, 0), per_channel("--std", options.std, 1)
    if min(std) <= 0:
        raise QuantizeError(f"--std must be above 0, since pixels are divided by it; got {std}.")
    return mean, std


def _scale_warning(mean: list[float], std: list[float]) -> str | None:
    """Wrong preprocessing verifies perfectly well, so its usual forms are pointed out."""

    def joined(values: Sequence[float]) -> str:
        return ",".join(f"{value:g}" for value in values)

    if 0 < max(mean) <= 1:
        likely_std = [value * 255 for value in std] if max(std) <= 1 else std
        return (
            f"--mean {joined(mean)} looks like the 0..1 scale, but pixels are 0..255 here. You "
            f"probably want --mean {joined([value * 255 for value in mean])} "
            f"--std {joined(likely_std)}."
        )
    if max(std) < 1:
        likely_std = [1 / value if max(std) < 0.1 else value * 255 for value in std]
        return (
            f"--std {joined(std)} makes pixels larger than 0..255: they are divided by it. "
            f"You probably want --std {joined(likely_std)}."
        )
    return None


class Recipe:
    """The preprocessing, planned when the first photo needs it."""

    def __init__(
        self,
        options: PhotoOptions,
        usual: PhotoOptions | None,
        inputs: Sequence[Input],
        warn: Callable[[str], None],
    ) -> None:
        """`usual` are the options that the model's metadata implies."""
        self._given = [f"--{name}" for name in options.photo_options()]
        self._arguments = options.over(usual) if usual else options, inputs, warn
        self.planned: Preprocess | None = None

    def __call__(self) -> Preprocess:
        self.planned = self.planned or plan_preprocess(*self._arguments)
        return self.planned

    def require_used(self, title: str) -> None:
        if not self.planned and (unused := self._given):
            raise QuantizeError(
                f"{title} holds arrays, which go to the model as they are, and "
                f"{', '.join(unused)} would apply only to photos. Drop that, or give photos."
            )
