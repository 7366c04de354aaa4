"""A detector in Ultralytics' layout whose right answers are known: it finds red and green tiles."""

import json

import numpy as np
import onnx
from PIL import Image, ImageDraw

from toys import Toy

SIZE, CELL, NAMES = 64, 16, ["red", "green"]
WIDTH, HEIGHT, TILE = 128, 64, 32  # Of the photos, which are halved and then padded by one cell.


def model(path, task="detect", metadata=True, outlier=0.0):
    """With an `outlier`, the layer "scores" reads so large a constant that int8 ruins it."""
    toy = Toy((1, 3, SIZE, SIZE), "images")
    mix = np.concatenate([np.eye(3), toy.random(5, 3)]).reshape(8, 3, 1, 1)
    features = toy.op("Relu", toy.conv(toy.x, 3, 8, 1, weight=mix, bias=None, name="stem"))
    colours = np.zeros((2, 8, 1, 1))
    colours[:, :3, 0, 0] = [[1, -1, 0], [-1, 1, 0]]
    levels = []
    for stride in (8, 16, 32):
        cells = toy.op("AveragePool", features, kernel_shape=[stride] * 2, strides=[stride] * 2)
        centres = (np.indices((SIZE // stride,) * 2)[::-1] + 0.5) * stride
        anchors = np.concatenate([centres, np.full_like(centres, stride)])[None]
        parts = [
            toy.op("Add", toy.conv(cells, 8, 4, 1, weight=toy.random(4, 8, 1, 1) / 8), anchors)
        ]
        is_live = stride == CELL
        read = (
            toy.op("Add", cells, np.eye(8)[7].reshape(1, 8, 1, 1) * outlier) if outlier else cells
        )
        logits = toy.conv(
            *(read if is_live else cells, 8, 2, 1),
            weight=colours * 10,
            bias=np.full(2, -4.0 if is_live else -30.0),
            name="scores" if is_live else None,
        )
        parts.append(toy.op("Sigmoid", logits))
        if task == "segment":
            parts.append(toy.op("Sigmoid", toy.conv(cells, 8, 2, 1)))
        if task == "obb":  # A quarter turn, which leaves a square as it is.
            parts.append(
                toy.conv(cells, 8, 1, 1, weight=toy.random(1, 8, 1, 1) / 99, bias=[np.pi / 2])
            )
        if task == "pose":  # The top and the bottom of the box.
            ends = [
                [*centres + np.array([0, y])[:, None, None], centres[0] * 0 + 1] for y in (-8, 8)
            ]
            moves = toy.conv(cells, 8, 6, 1, weight=toy.random(6, 8, 1, 1) / 8)
            parts.append(toy.op("Add", moves, np.concatenate(ends)[None]))
        rows = 6 + {"segment": 2, "pose": 6, "obb": 1}.get(task, 0)
        levels.append(toy.op("Reshape", toy.op("Concat", *parts, axis=1), [1, rows, -1]))
    outputs = [toy.op("Concat", *levels, axis=2, name="output0")]
    if task == "segment":
        cells = toy.op("AveragePool", features, kernel_shape=[4, 4], strides=[4, 4])
        outputs.append(toy.conv(cells, 8, 2, 1, weight=np.abs(colours) * 8, bias=np.full(2, -4.0)))
    toy.save(path, *outputs)
    if metadata:
        fields = {"task": task, "imgsz": [SIZE] * 2, "names": dict(enumerate(NAMES))}
        fields |= {"stride": 32, "batch": 1} | ({"kpt_shape": [2, 3]} if task == "pose" else {})
        onnx.helper.set_model_props(
            saved := onnx.load(path), {k: str(x) for k, x in fields.items()}
        )
        onnx.save(saved, path)
    return path


def scene(seed, brightness=1.0):
    """A photo, and each tile's class, left and top."""
    random = np.random.default_rng(seed)
    ground = random.integers(0, 40 * brightness, (HEIGHT, WIDTH, 3), np.uint8)
    image, tiles = Image.fromarray(ground), []
    for place in random.permutation(8)[:3].tolist():
        kind, left, top = int(random.integers(2)), place % 4 * TILE, place // 4 * TILE
        colour = np.eye(3)[kind] * random.uniform(170, 255) * brightness
        box = [left, top, left + TILE - 1, top + TILE - 1]
        ImageDraw.Draw(image).rectangle(box, tuple(colour.astype(int).tolist()))
        tiles.append((kind, left, top))
    return image, tiles


def _line(task, kind, left, top):
    x, y, w, h = left / WIDTH, top / HEIGHT, TILE / WIDTH, TILE / HEIGHT
    values = [x + w / 2, y + h / 2, w, h] + [x + w / 2, y, 2, x + w / 2, y + h, 2] * (
        task == "pose"
    )
    values = [x, y, x + w, y, x + w, y + h, x, y + h] if task == "segment" else values
    return " ".join(map(str, [kind, *values])) + "\n"


def dataset(folder, task="detect", train=12, val=40, brightness=1.0):
    """Returns the data.yaml. val.json has the same boxes, in COCO's format."""
    coco = {"images": [], "annotations": []}
    for split, seeds in {"train": range(train), "val": range(100, 100 + val)}.items():
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for seed in seeds:
            image, tiles = scene(seed, brightness if split == "train" else 1)
            image.save(folder / "images" / split / f"{seed}.png")
            lines = "".join(_line(task, *tile) for tile in tiles)
            (folder / "labels" / split / f"{seed}.txt").write_text(lines)
            if split == "val":
                coco["images"].append({"id": seed, "file_name": f"{seed}.png"})
                coco["annotations"] += [
                    {"image_id": seed, "category_id": 9 - kind, "bbox": [left, top, TILE, TILE]}
                    for kind, left, top in tiles
                ]
    coco["categories"] = [{"id": 9 - index, "name": name} for index, name in enumerate(NAMES)]
    (folder / "val.json").write_text(json.dumps(coco))
    points = "kpt_shape: [2, 3]\n" * (task == "pose")
    text = f"train: images/train\nval: images/val\nnames:\n  0: red\n  1: green\n{points}"
    (folder / "data.yaml").write_text(text)
    return folder / "data.yaml"


def measures(report):
    return {x["name"]: x for x in report["task"]["measures"]}
