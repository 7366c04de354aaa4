"""Results drawn on a photo."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .._ncnn.graph import Array
from .boxes import Detections

_LONG_SIDE, _GAP, _CAPTION = 480, 8, 22


def class_name(names: Sequence[str], index: int) -> str:
    return names[index] if index < len(names) else f"class {index}"


def _colour(index: int) -> tuple[int, ...]:
    """Neighbouring classes get far hues."""
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb((0.3 + index * 0.618) % 1, 0.8, 1))


def _zoomed(photo: Image.Image) -> tuple[Image.Image, float]:
    zoom = _LONG_SIDE / max(photo.size)
    size = max(round(photo.width * zoom), 1), max(round(photo.height * zoom), 1)
    return photo.resize(size, Image.Resampling.BICUBIC), zoom


def with_masks(photo: Image.Image, masks: Sequence[Array], classes: Sequence[int]) -> Image.Image:
    photo = photo.copy()
    for mask, index in zip(masks, classes, strict=True):
        alpha = Image.fromarray(mask.astype(np.uint8) * np.uint8(128)).resize(photo.size)
        photo.paste(_colour(index), mask=alpha)
    return photo


def with_boxes(
    photo: Image.Image, found: Detections, names: Sequence[str]
) -> tuple[Image.Image, float]:
    """A copy at the size that is shown, and by how much it was scaled."""
    photo, zoom = _zoomed(photo)
    draw, font = ImageDraw.Draw(photo), ImageFont.load_default(12)
    boxes = (found.boxes * zoom).clip(0, np.tile(photo.size, 2) - 1).tolist()
    rows = zip(boxes, found.corners() * zoom, found.scores, found.classes.tolist(), strict=True)
    for box, corners, score, index in [*rows][::-1]:
        if found.angles is None:
            draw.rectangle(box, outline=_colour(index), width=2)
        else:
            draw.polygon(corners.clip(-1e4, 1e4).ravel().tolist(), outline=_colour(index), width=2)
        text, corner = f"{class_name(names, index)} {score:.2f}", (box[0], max(box[1] - 14, 0))
        draw.rectangle(draw.textbbox(corner, text, font), _colour(index))
        draw.text(corner, text, "black", font)
    return photo, zoom


def mark_lost(photo: Image.Image, lost: Detections, names: Sequence[str], zoom: float) -> None:
    """Cross out where these boxes were, in a colour that no class has."""
    draw, font = ImageDraw.Draw(photo), ImageFont.load_default(12)
    places = (lost.corners() * zoom).clip(0, np.array(photo.size) - 1).tolist()
    for (a, b, c, d), index in zip(places, lost.classes.tolist(), strict=True):
        path = [tuple(x) for x in (a, b, c, d, a, c, b, d)]
        draw.line(path, "white", 4)
        draw.line(path, "red", 2)
        text, corner = f"lost: {class_name(names, index)}", (a[0], max(a[1] - 14, 0))
        draw.rectangle(draw.textbbox(corner, text, font), "red")
        draw.text(corner, text, "white", font)


def with_keypoints(photo: Image.Image, points: Array, zoom: float) -> None:
    draw = ImageDraw.Draw(photo)
    for instance in points.tolist():
        for index, (x, y, *visible) in enumerate(instance):
            if min(visible, default=1) > 0.5:
                draw.circle((x * zoom, y * zoom), 3, _colour(index), "black")


def side_by_side(rows: Sequence[Sequence[tuple[Image.Image, str]]]) -> Image.Image:
    """Each row has the float model's picture and the int8 one's, with their captions."""
    heights = [_zoomed(row[0][0])[0].height + _CAPTION for row in rows]
    width = max(_zoomed(row[0][0])[0].width for row in rows)
    sheet = Image.new("RGB", (2 * width + _GAP, sum(heights)), "white")
    draw, font, top = ImageDraw.Draw(sheet), ImageFont.load_default(14), 0
    for row, height in zip(rows, heights, strict=True):
        for left, title, (picture, caption) in zip(
            (0, width + _GAP), ("float", "int8"), row, strict=True
        ):
            draw.rectangle((left - _GAP, top, sheet.width, top + _CAPTION), "white")
            draw.text((left + 2, top + 3), ": ".join(filter(None, (title, caption))), "black", font)
            sheet.paste(_zoomed(picture)[0], (left, top + _CAPTION))
        top += height
    return sheet
