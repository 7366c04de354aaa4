"""No task is guessed, each has its own measure, and the general one is not fooled."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

import toy_detector
from quant_export_ncnn import QuantizeError
from quant_export_ncnn._data.fitting import Sample
from quant_export_ncnn._tasks.boxes import Detections
from quant_export_ncnn._tasks.classify import Classify, margins_of
from quant_export_ncnn._tasks.decoders import find_layout
from quant_export_ncnn._tasks.heads import find_heads
from quant_export_ncnn._tasks.sequences import ReadText, Sound, edit_distance
from quant_export_ncnn._tasks.statistics import sketch
from quant_export_ncnn._tasks.stored import restore, settings_of
from toys import Toy, noise, numbers, picture, quantize

pytestmark = pytest.mark.filterwarnings("ignore::quant_export_ncnn.QuantizeWarning")
ANY = Sample("a sample", ())


@pytest.mark.parametrize(
    ("outlier", "grade", "as_regression"),
    [(0, "good", "good"), (70, "not judged", "fair"), (1000, "poor", "poor")],
)
def test_an_error_counts_against_how_much_the_output_varies(
    path, out, outlier, grade, as_regression
):
    report = quantize(numbers(path, outlier), data := noise(160, 16), out)
    assert (report["task"], report["verdict"]) == (None, grade)
    assert report["outputs"][0]["sqnr_db"] > 50
    report = quantize(path, data, out, task="regress")
    assert [x["name"] for x in report["task"]["measures"]] == ["R²", "RMS error"]
    assert report["verdict"] == as_regression


def test_a_name_can_show_the_task(path, out):
    assert quantize(numbers(path, name="landmarks"), noise(8, 16), out)["task"]["name"] == "regress"


def test_a_drop_needs_a_task(path, out):
    with pytest.raises(QuantizeError, match="Give --task"):
        quantize(numbers(path), noise(8, 16), out, max_drop=1)


def test_a_rare_foreground_counts(path, out):
    toy, data = Toy((1, 3, 32, 32)), np.zeros((40, 3, 32, 32), "f")
    data[:, 0, 3:6, 3:9], data[:, 1] = noise(40, 3, 6) / 2 + 1, 300
    weight = np.float32([[0, 0, 0], [20, 0, 0]]).reshape(2, 3, 1, 1)
    y = toy.conv(toy.x, 3, 2, 1, weight=weight, bias=np.float32([0, -10]))
    report = quantize(toy.save(path, toy.op("Softmax", y, axis=1)), data, out, method="max")
    assert (report["task"]["name"], report["verdict"]) == ("segment", "poor")
    assert report["outputs"][0]["sqnr_db"] > 15


def test_time_is_no_channel(path, out):
    toy, time = Toy((1, 1, 4000)), np.arange(4000)
    toy.save(path, toy.op("Conv", toy.x, np.ones((1, 1, 3), "f") / 3, pads=[1, 1]))
    data = np.sin(time * (noise(40, 1, 1) / 99 + 0.1)) * np.exp(-time / 300)
    report = quantize(path, data, out)
    assert (report["task"]["name"], report["verdict"]) == ("audio", "good")
    assert len(report["outputs"][0]["parts"]) == 1


def test_sound_is_judged_by_its_spectrum_and_not_its_phase():
    task, time = Sound("y"), np.arange(8000)[None] * 0.3
    shifted, other = (
        task.measures([task.record(ANY, {"y": np.sin(time)}, {"y": y}, True)], True)[0]["value"]
        for y in (np.cos(time), np.sin(time * 1.2))
    )
    assert other < 3 < 25 < shifted


def test_tokens_are_pooled_without_their_padding(path, out):
    toy = Toy((1, 6), "ids", TensorProto.INT64)
    toy.input("attention_mask", (1, 6), TensorProto.INT64)
    rows = toy.op("Gather", noise(50, 16), toy.x)
    kept = toy.op("Unsqueeze", toy.op("Cast", "attention_mask", to=TensorProto.FLOAT), [2])
    toy.save(path, toy.op("MatMul", toy.op("Mul", rows, kept), toy.random(16, 16), name="hidden"))
    ids = np.random.default_rng(0).integers(0, 50, (40, 6))
    report = quantize(path, {"ids": ids, "attention_mask": np.int64(ids % 5 > 0)}, out)
    assert report["task"]["settings"] == {"kind": "embedding", "output": "hidden:0", "mask": 1}
    assert report["verdict"] == "good"


def test_text_is_read_and_run_prints_it(path, out, command, tmp_path):
    toy, steps = Toy((1, 12, 6)), np.random.default_rng(0).integers(-3, 6, (40, 12)).clip(0)
    toy.save(path, toy.op("Softmax", toy.op("MatMul", toy.x, np.eye(6) * 9 + noise(6, 6) / 9)))
    (names := tmp_path / "symbols.txt").write_text("a\nb\nc\nd\ne\n")
    report = quantize(path, np.eye(6)[steps], out, names=names)
    assert report["task"]["name"] == "text"
    assert report["task"]["measures"][0]["value"] == 100
    np.save(tmp_path / "line.npy", np.eye(6)[[3, 3, 0, 1, 2, 0, 2, 0, 0, 0, 0, 5]])
    assert "  cabbe\n" in command("run", out, tmp_path / "line.npy")[1]


@given(st.lists(st.integers(1, 4), max_size=8), st.integers(0, 8))
def test_one_more_symbol_is_one_edit(symbols, place):
    longer = [*symbols[:place], 9, *symbols[place:]]
    assert edit_distance(symbols, longer) == edit_distance(longer, symbols) == 1
    spelled = np.eye(10)[[x for symbol in longer for x in (symbol, symbol, 0)]]
    assert ReadText("y", 0).record(ANY, {"y": spelled}, {"y": spelled}, True) == (0, len(longer))


def test_an_upscaler_that_crops_its_border_and_a_matte(path, out):
    toy, photos = Toy(), [picture(seed) for seed in range(8)]
    y = toy.conv(toy.x, 3, 3, weight=np.eye(3)[..., None, None] * np.ones((3, 3)) / 9, pads=[0] * 4)
    toy.save(path, toy.op("Resize", y, "", [1.0, 1, 2, 2]))
    assert quantize(path, photos, out, std=255)["task"]["name"] == "image"
    toy.save(path, toy.op("Sigmoid", toy.conv(toy.x, 3, 1)))
    assert quantize(path, photos, out, std=255)["task"] is None
    [measure] = quantize(path, photos, out, std=255, task="matte")["task"]["measures"]
    assert (measure["name"], measure["value"] > 99) == ("soft IoU", True)


@given(st.integers(1, 20_000))
def test_sketches_lie_as_far_apart_as_their_arrays(size):
    a, b = noise(size) + 9, noise(size, seed=2) + 9
    assert np.linalg.norm(sketch(a) - sketch(b)) == pytest.approx(np.linalg.norm(a - b), rel=0.25)


@pytest.mark.parametrize("level", [0.03, 0.1, 0.4])
def test_a_dozen_samples_and_their_margins_bound_the_flips(level):
    random, covered, widths = np.random.default_rng(0), 0, []
    logits = random.standard_normal((20_000, 50)) + np.eye(50)[0] * random.exponential(
        3, (20_000, 1)
    )
    noisy = logits + level * random.standard_normal(logits.shape)
    truth = 100 * (logits.argmax(1) == noisy.argmax(1)).mean()
    for some in np.arange(6000).reshape(60, 100):
        task = Classify("y", (), margins=[margins_of(logits[i]) for i in some])
        records = [task.record(ANY, {"y": logits[i]}, {"y": noisy[i]}, True) for i in some[:12]]
        found = task.measures(records, True)[1]
        covered += found["low"] <= truth <= found["high"]
        widths.append(truth - found["low"])
    assert covered >= 54
    assert np.median(widths) < 1.5 * (100 - truth)


@pytest.mark.parametrize(("ties", "least", "most"), [(1, 99.9, 100), (4, 84, 84)])
def test_one_flipped_tie_does_not_overrule_the_margins_but_several_do(ties, least, most):
    logits = noise(25, 50) + 5 * np.eye(50)[0]
    logits[:ties, 1] = logits[:ties, 0] - 1e-4
    noisy, task = logits + 1e-3 * np.eye(50)[1], Classify("y", ())
    records = [
        task.record(ANY, {"y": a}, {"y": b}, True) for a, b in zip(logits, noisy, strict=True)
    ]
    counted, expected = task.measures(records, True)
    assert counted["value"] == 100 - 4 * ties
    assert least <= expected["value"] <= most


SIZE = 64, 96
CELLS = {stride: 64 * 96 // stride**2 for stride in (8, 16, 32)}
PLACE = 13  # At a stride of 8, the second cell of the second row.


def best(decoder, outputs):
    found = decoder.candidates(outputs, SIZE).above(0.5)
    return found.boxes.round(1).tolist(), found.classes.tolist()


def as_stored(decoder):
    task = restore(
        {"kind": "boxes", "decoder": None, "min_score": 0.2, "nms_iou": 0.5, "names": []}, len
    )
    return restore(settings_of(type(task)(**{**vars(task), "decoder": decoder})), None).decoder


def test_yolox_is_not_taken_for_ultralytics():
    cells = np.hstack([noise(126, 4) / 3, np.full((126, 1), 1e-3), np.full((126, 3), 0.3)])
    cells[PLACE] = [0.5, 0.25, np.log(2), np.log(3), 0.9, 0.1, 0.9, 0.1]
    outputs = {"y": cells[None]}
    assert best(as_stored(find_layout([outputs], SIZE, None)), outputs) == ([[4, -2, 20, 22]], [1])


@pytest.mark.parametrize("has_background", [True, False])
def test_detr(has_background):
    logits, boxes = np.full((1, 20, 4), -5.0) + noise(20, 4) / 9, np.full((1, 20, 4), 0.5)
    logits[..., 3] += 9 * has_background
    logits[0, 7, 2] = 9
    outputs = {"logits": logits, "boxes": boxes}
    assert best(find_layout([outputs], SIZE, None), outputs) == ([[24, 16, 72, 48]], [2])


@pytest.mark.parametrize(
    ("widths", "anchors", "values", "box"),
    [
        ({"cls": 3, "box": 32}, 1, np.eye(8)[[1, 1, 2, 3]].ravel() * 50, [4, 4, 28, 36]),
        ({"cls": 1, "obj": 1, "box": 4, "kps": 10}, 1, [0.5, 0, np.log(2), 0], [4, 4, 20, 12]),
        ({"cls": 1, "box": 4, "kps": 10}, 2, [1, 1, 2, 3], [0, 0, 24, 32]),
    ],
    ids=["NanoDet", "YuNet", "SCRFD"],
)
def test_heads_at_several_strides(widths, anchors, values, box):
    outputs = {}
    for stride, count in CELLS.items():
        for name, width in widths.items():
            x = noise(1, count * anchors, width) * 2
            x = np.abs(x) + 0.1 if anchors == 2 and name == "box" else x
            outputs[f"{name}{stride}"] = x * 0 + 0.01 if name in ("cls", "obj") else x
    for name in widths.keys() - {"kps"}:
        outputs[f"{name}8"][0, PLACE * anchors] = (
            values if name == "box" else np.eye(widths[name])[0]
        )
    assert best(as_stored(find_heads([outputs], SIZE)), outputs) == ([box], [0])


def test_oriented_boxes_overlap_by_their_angles():
    def turned(*angles):
        boxes, ones = np.tile([0.0, 45, 100, 55], (len(angles), 1)), np.ones(len(angles))
        return Detections(boxes, ones, ones, ones[:, None], np.array(angles))

    [[same, half_turn, crossing]] = turned(0.3).overlaps(turned(0.3, 0.3 + np.pi, 0.3 + np.pi / 2))
    assert (same, half_turn, crossing) == pytest.approx((1, 1, 0.1), abs=0.02)
    np.testing.assert_allclose(turned(np.pi / 2).corners()[0, 0], [55, 0], atol=1e-9)


def test_oriented_boxes_are_scored_by_their_labels_and_drawn(path, out, tmp_path, command):
    data = toy_detector.dataset(
        tmp_path / "tiles", "segment", val=8
    )  # Its polygons have 4 corners.
    report = quantize(toy_detector.model(path, "obb"), data, out)
    assert toy_detector.measures(report)["oriented mAP50"]["value"] > 95
    assert report["task"]["boxes"] == {"kept": 24, "lost": 0, "added": 0}
    photo = data.parent / "images/val/100.png"
    assert command("run", out, photo, "--draw", tmp_path / "x.png")[1].count("turned by 90°") == 3
