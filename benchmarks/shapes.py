"""A dataset of drawn shapes in Ultralytics' layout, and YOLO11n models trained on it, offline."""

import os
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

NAMES = ["circle", "square", "triangle"]
SUFFIXES = {"detect": "", "segment": "-seg", "pose": "-pose", "classify": "-cls"}
_CORNERS = (24, 4, 3)


def ultralytics(settings: Path) -> Any:
    """Its `YOLO` class, with downloads, installs and analytics off."""
    (folder := settings / "Ultralytics").mkdir(parents=True, exist_ok=True)
    (folder / "Arial.ttf").touch()  # Or it would fetch that, for plots that we do not make.
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")
    os.environ["YOLO_CONFIG_DIR"] = str(settings)
    from ultralytics import YOLO  # type: ignore[attr-defined]
    from ultralytics.utils import SETTINGS

    SETTINGS.update({"sync": False})  # type: ignore[no-untyped-call]
    return YOLO


def draw(seed: int, size: int, most: int = 4) -> tuple[Image.Image, list[tuple[int, Any]]]:
    """A picture with a long side near `size`, and each shape's class and corners in 0..1."""
    random = np.random.default_rng(seed)
    sides = np.array([size * 1.25, size * random.uniform(0.9, 1.25)]).astype(int)
    sides = sides[:: random.choice([1, -1])]
    ground = Image.fromarray(random.integers(0, 130, (4, 4, 3), np.uint8))
    image = ground.resize(tuple(sides), Image.Resampling.BICUBIC)
    shapes, placed = [], list[tuple[Any, float]]()
    for _ in range(random.integers(1, most + 1)):
        kind, radius = int(random.integers(3)), size * random.uniform(0.1, 0.25)
        centre = random.uniform(radius, sides - radius)
        if all(np.hypot(*(centre - other)) > radius + reach for other, reach in placed):
            angles = (np.arange(_CORNERS[kind]) + 0.5) * 2 * np.pi / _CORNERS[kind]
            corners = centre + radius * np.stack([np.sin(angles), np.cos(angles)], 1)
            colour = tuple(random.integers(110, 256, 3).tolist())
            ImageDraw.Draw(image).polygon(corners.ravel().tolist(), colour)
            placed.append((centre, radius))
            shapes.append((kind, corners / sides))
    noisy = np.asarray(image) + random.normal(0, 6, (sides[1], sides[0], 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), shapes


def _label(task: str, kind: int, corners: Any) -> str:
    low, high = corners.min(0), corners.max(0)
    values = corners.ravel() if task == "segment" else [*(low + high) / 2, *(high - low)]
    if task == "pose":  # The top and the bottom of the box.
        values += [(low[0] + high[0]) / 2, low[1], 2, (low[0] + high[0]) / 2, high[1], 2]
    return f"{kind} {' '.join(f'{x:.6g}' for x in values)}\n"


def write_dataset(folder: Path, task: str, size: int, train: int, val: int) -> Path:
    """Returns what Ultralytics takes as `data`."""
    for split, seeds in {"train": range(train), "val": range(train, train + val)}.items():
        for seed in seeds:
            image, shapes = draw(seed, size, 1 if task == "classify" else 4)
            photo = folder / "images" / split / f"{seed}.jpg"
            if task == "classify":
                photo = folder / split / NAMES[shapes[0][0]] / photo.name
            else:
                (labels := folder / "labels" / split).mkdir(parents=True, exist_ok=True)
                (labels / f"{seed}.txt").write_text("".join(_label(task, *x) for x in shapes))
            photo.parent.mkdir(parents=True, exist_ok=True)
            image.save(photo, quality=92)
    if task == "classify":
        return folder
    points = "kpt_shape: [2, 3]\n" * (task == "pose")
    (folder / "data.yaml").write_text(
        f"train: images/train\nval: images/val\nnames: {NAMES}\n{points}"
    )
    return folder / "data.yaml"


def train(task: str, data: Path, size: int, epochs: int, folder: Path, start: Path | None) -> Path:
    """Returns the ONNX file. The checkpoint lies beside it, and can be the `start` of another."""
    model = ultralytics(folder)(f"yolo11n{SUFFIXES[task]}.yaml")
    if start:
        model.load(start)
    settings = {"optimizer": "AdamW", "lr0": 0.003, "warmup_epochs": 0, "warmup_bias_lr": 0.0}
    settings |= {"batch": 16, "nbs": 16, "workers": 0, "amp": False, "cache": "ram", "val": False}
    settings |= {"mosaic": 0, "fliplr": 0, "scale": 0.2, "plots": False, "exist_ok": True}
    settings |= {"erasing": 0, "auto_augment": None}
    with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):  # For its bars.
        model.train(
            data=str(data), imgsz=size, epochs=epochs, project=folder, name=task, **settings
        )
        return Path(model.export(format="onnx", imgsz=size, simplify=False))
