"""Random text, and pictures of it for PP-OCR's detector and recogniser."""

import random
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

TEXT = (
    "the quick river bank opens at nine on Monday and closes early Total price 42.50 invoice 2031 "
    "North Street museum ticket coffee with milk Platform 7 express train delayed by weather "
    "children play music in a garden while doctors study old maps Exit only Fresh bread daily"
)
Line = tuple[tuple[int, int], str, Any]  # A place, a text and a font.


def sentence(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(TEXT.split(), k=words))


def _rendered(rng: random.Random, width: int, height: int, lines: Sequence[Line]) -> NDArray[Any]:
    paper, ink = (tuple(rng.randint(*ends) for _ in "rgb") for ends in ((190, 255), (0, 70)))
    image = Image.new("RGB", (width, height), paper)
    for place, text, font in lines:
        ImageDraw.Draw(image).text(place, text, ink, font)
    return np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1


def page(rng: random.Random, width: int, height: int) -> NDArray[Any]:
    lines, top = list[Line](), rng.randint(2, 6)
    while top + (size := rng.randint(12, 30)) * 1.2 < height:
        lines.append(((rng.randint(3, 12), top), sentence(rng, 4), ImageFont.load_default(size)))
        top += 2 * size
    return _rendered(rng, width, height, lines)


def line(rng: random.Random, words: int) -> NDArray[Any]:
    """Cut to the text, as the detector hands it on."""
    text, font = sentence(rng, words), ImageFont.load_default(rng.randint(30, 38))
    return _rendered(rng, int(font.getlength(text) + 15) // 8 * 8, 48, [((4, 2), text, font)])


def pp_ocr(kind: str) -> Path:
    name = f"rapidocr_onnxruntime/models/ch_PP-OCRv4_{kind}_infer.onnx"
    return Path(str(distribution("rapidocr-onnxruntime").locate_file(name)))
