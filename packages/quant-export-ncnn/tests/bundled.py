"""A toy for each kind of result that a bundle gives, and what `run` makes of the same input."""

import functools
import importlib.util
import sys
import warnings

import numpy as np
import pytest
from onnx import TensorProto
from PIL import Image

import toy_decoders
import toy_detector
import toys
from quant_export_ncnn import bundle, quantize, run
from quant_export_ncnn._data.preprocess import input_size
from quant_export_ncnn._pipeline.run import WrittenModel
from quant_export_ncnn._tasks.decoders import masks_of
from toys import Toy, noise

PHOTOS = [toys.picture(seed, (90 + seed, 70)) for seed in range(8)]
SCENES = [toy_detector.scene(seed)[0] for seed in range(12)]
LEVELS = {"mean": 128, "std": 64}
NAMES = ['a "b" \\', "%s ??/ \\0", "*/ $(x) {y}", "猫 é 😀", *"efghij"]
CELLS = {8: 96, 16: 24, 32: 6}  # Of 64 x 96.


def _nearly_constant(path, outputs):
    toy = Toy((1, 3, 64, 96))
    nudge = toy.op("ReduceMean", toy.op("Sigmoid", toy.conv(toy.x, 3, 4)), axes=[1, 2, 3])
    nudge = toy.op("Reshape", toy.op("Mul", nudge, [0.01]), [1, 1, 1])
    toy.save(path, *(toy.op("Add", nudge, x[None], name=name) for name, x in outputs.items()))
    return PHOTOS, LEVELS


def _scores(count, classes, seed=1):
    return np.random.default_rng(seed).random((count, classes)) ** 12 * 0.9 + 0.01


def _yolox(path):
    rows = np.hstack([noise(126, 4) / 3 + 0.5, _scores(126, 1), _scores(126, 3, 2) ** 0.1])
    return _nearly_constant(path, {"y": rows})


def _detr(path):
    logits = noise(20, 4) * 2 + [0, 0, 0, 3]
    return _nearly_constant(path, {"logits": logits, "boxes": 0.5 + noise(20, 4) / 9})


def _heads(widths, anchors, path):
    outputs = {}
    for stride, cells in CELLS.items():
        for name, width in widths.items():
            x = noise(cells * anchors, width, seed=stride)
            x = np.abs(x) + 0.1 if anchors == 2 else x / 3 + 0.3
            outputs[f"{name}{stride}"] = _scores(*x.shape) if name in ("cls", "obj") else x
    return _nearly_constant(path, outputs)


def _own_layer(path):
    lines = ["Input x 0 1 x 0=16 1=16 2=3", "Convolution head 1 1 x cells 0=7 1=4 3=4 6=336"]
    anchors = "-23304=2,4.0,4.0 -23305=1,0.0 -23306=1,4.0"
    lines.append(f"Yolov3DetectionOutput d 1 1 cells boxes 0=2 1=1 2=0.5 3=0.45 {anchors}")
    path.with_suffix(".param").write_text("\n".join(["7767517", "3 3", *lines, ""]))
    path.with_suffix(".bin").write_bytes(bytes(4) + (noise(336) / 5).tobytes())
    return PHOTOS, LEVELS


def _maps(channels, task, path):
    toy = Toy((1, 3, 24, 32))
    toy.save(path, toy.op("Sigmoid", toy.conv(toy.conv(toy.x, 3, 8), 8, channels)))
    return PHOTOS, LEVELS | {"task": task}


def _vector(task, path):
    toys.classifier(path)
    (file := path.with_name("names.txt")).write_text("\n".join(NAMES), encoding="utf-8")
    names = {"names": file} if task == "classify" else {}
    return PHOTOS, LEVELS | names | {"task": task, "resize": 20, "crop": 16}


def _yolo(task, path):
    toy_detector.model(path, task)
    return SCENES, {}


def _stream(path):
    toy = Toy((1, 8))
    turn = np.linalg.qr(noise(8, 8))[0] * 0.9
    new = toy.op("Add", toy.op("Gemm", toy.input("s", (1, 8)), turn), toy.x, name="next")
    toy.save(path, toy.linear(new, 8, 4, name="y"), new)
    return [{"x": x} for x in noise(64, 1, 8)], {}


def _tokens(path):
    toy = Toy((1, "length"), "ids", TensorProto.INT64)
    rows = toy.op("Transpose", toy.op("Gather", noise(9, 4), toy.x), perm=[0, 2, 1])
    toy.save(path, toy.op("Conv", rows, toy.random(8, 4, 3)))
    return [{"ids": np.random.default_rng(n).integers(-9, 9, (1, n))} for n in range(4, 12)], {}


def _clip(path):
    toy = Toy((1, 4, 3, 8, 8))
    toy.save(path, toy.conv(toy.op("Reshape", toy.x, [4, 3, 8, 8]), 3, 5))
    return [{"x": x} for x in noise(5, 1, 4, 3, 8, 8)], {}


def _any_size(path):
    toy = Toy((1, 3, "height", "width"))
    half = toy.conv(toy.x, 3, 3, strides=[2, 2])
    toy.save(path, toy.op("Add", toy.x, toy.op("Resize", half, "", [1.0, 1, 2, 2])))
    return [toys.picture(n, (20 + 4 * n, 16)) for n in range(6)], LEVELS


def _decoder(kind, path):
    toy_decoders.merged(path) if kind == "t5" else toy_decoders.decoder(toy_decoders.Llama, path)
    return toy_decoders.sequences(12, kind == "t5"), {"prefer": "balanced"}


# Each writes a model, and returns its data and options.
TOYS = {
    **{x: functools.partial(_vector, x) for x in ("classify", "embed")},
    **{f"yolo-{x}": functools.partial(_yolo, x) for x in ("detect", "segment", "pose", "obb")},
    "mask": functools.partial(_maps, 1, "segment"),
    "class-mask": functools.partial(_maps, 4, "segment"),
    "matte": functools.partial(_maps, 1, "matte"),
    "yolox": _yolox,
    "detr": _detr,
    "nanodet": functools.partial(_heads, {"cls": 3, "box": 32}, 1),
    "yunet": functools.partial(_heads, {"cls": 1, "obj": 1, "box": 4, "kps": 10}, 1),
    "scrfd": functools.partial(_heads, {"cls": 1, "box": 4, "kps": 10}, 2),
    "own-layer": _own_layer,
    "stream": _stream,
    "tokens": _tokens,
    "clip": _clip,
    "any-size": _any_size,
}
DECODERS = {x: functools.partial(_decoder, x) for x in ("llama", "t5")}


class Bundled:
    """A model's output folder, its bundle, and some inputs."""

    def __init__(self, home, model, data, **options):
        self.model, self.data, self.out, self.app = model, data, home / "build", home / "app"
        with warnings.catch_warnings(action="ignore"):
            self.report = quantize(model, data, self.out, **options)
            bundle(self.out, self.app)
        self.written = WrittenModel(self.out)

    @classmethod
    def toy(cls, home, name, **more):
        data, options = (TOYS | DECODERS)[name](path := home / "toy.onnx")
        path = path if path.exists() else path.with_suffix(".param")
        return cls(home, path, data, **toys.ALL_INT8 | options | more, effort="fast", jobs=1)

    def package(self):
        name, file = f"app{id(self)}", self.app / "python/quantmodel/__init__.py"
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, file)
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        return sys.modules[name]

    def assert_as_run(self, inputs, results, least_sqnr=60):
        """The tensors are `run`'s, and so is all that is decoded from them."""
        pairs = []
        for given, result, outputs in zip(inputs, results, run(self.out, inputs), strict=True):
            assert result.tensors
            for name, x in result.tensors.items():
                x = x.reshape(-1, 6) if name in self.report["box_outputs"] else x
                assert x.shape == outputs[name].shape
                pairs.append((outputs[name].ravel(), x.ravel()))
            if isinstance(given, Image.Image):
                self._assert_decoded(given, result)
        expected, actual = np.hstack(pairs).astype(float)
        assert np.square(expected - actual).sum() < np.square(expected).sum() / 10 ** (
            least_sqnr / 10
        )

    def _assert_decoded(self, photo, result):
        task, outputs = self.written.task, result.tensors
        kind = self.report["task"]["settings"]["kind"] if self.report["task"] else None
        first = next(iter(outputs.values()))
        if kind == "boxes":
            self._assert_boxes(photo, result)
        elif kind == "classes":
            chances = np.exp(first.ravel()) / np.exp(first).sum()
            best = np.argsort(-chances, kind="stable")[:5]
            assert [(x.index, x.name) for x in result.classes] == [(i, task.names[i]) for i in best]
            assert [x.score for x in result.classes] == pytest.approx(chances[best], abs=1e-4)
        elif kind == "embedding":
            assert result.embedding == pytest.approx(first[0] / np.linalg.norm(first), abs=1e-5)
        elif kind in ("mask", "matte"):
            values = task._classes(outputs)[0] if kind == "mask" else first.squeeze() * 255
            assert result.mask.values == pytest.approx(values, abs=0.51)
            assert result.mask.corners == pytest.approx([0, 0, *photo.size], abs=0.01)

    def boxes(self, photo, outputs):
        """What `run` finds in these outputs, and its corners in the photo."""
        size = input_size(self.written.recipe.apply(photo, ""))
        scale, offset = self.written.recipe.placement(photo.size)
        if names := self.report["box_outputs"]:  # Their rows are a label, a score and shares.
            rows = outputs[names[0]].reshape(-1, 6)
            return np.maximum(rows[:, 0] - 1, 0), rows[:, 1], rows[:, 2:] * (photo.size * 2), None
        found = self.written.task.detections(outputs, size)
        return found.classes, found.scores, (found.boxes - offset * 2) / (scale * 2), found

    def _assert_boxes(self, photo, result):
        classes, scores, corners, found = self.boxes(photo, result.tensors)
        assert len(result.boxes) == len(classes)
        layout = found and self.written.task.decoder
        scale, offset = self.written.recipe.placement(photo.size)
        for i in range(len(classes)):  # Equal scores may come in either order.
            box = min(result.boxes, key=lambda x: np.abs(x.corners - corners[i]).sum())
            assert (box.index, box.score) == pytest.approx((classes[i], scores[i]), abs=1e-4)
            assert box.corners == pytest.approx(corners[i], abs=0.02)
            if getattr(layout, "is_oriented", False):
                assert box.angle == pytest.approx(found.angles[i], abs=1e-5)
            if getattr(layout, "keypoints", None):
                points = found.extras[i].reshape(layout.keypoints)[:, :2]
                assert box.points[:, :2] == pytest.approx((points - offset) / scale, abs=0.02)
            if getattr(layout, "prototypes", None):
                masks = masks_of(found, result.tensors[layout.prototypes], (64, 64))
                assert box.mask.values.tolist() == masks[i].tolist()


def has_result(result):
    return bool(result.classes or result.boxes or result.mask) or result.embedding is not None


def decoder_steps(model, stops):
    """Each step's inputs without the caches, and ONNX Runtime's logits."""
    for feed, expected in toy_decoders.steps(model, stops):
        left_out = "past", "use_cache"
        yield {k: x for k, x in feed.items() if not k.startswith(left_out)}, expected["logits"]


def nv21_of(photo):
    """The frame, and its photo by the formula of ncnn's `yuv420sp2rgb`, which the wheel lacks."""
    luma, u, v = np.asarray(photo.convert("YCbCr")).transpose(2, 0, 1)
    frame = np.vstack([luma, np.dstack([v, u])[::2, ::2].reshape(len(luma) // 2, -1)])
    u, v = (np.kron(x[::2, ::2] - 128.0, np.ones((2, 2))) / 64 for x in (u, v))
    rgb = np.dstack([luma + 90 * v, luma - 46 * v - 22 * u, luma + 113 * u])
    return frame, Image.fromarray(rgb.clip(0, 255).astype(np.uint8))
