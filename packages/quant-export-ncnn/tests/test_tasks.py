"""The measures of each task, against independent implementations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

import toys
from quant_export_ncnn import QuantizeError, run
from quant_export_ncnn._tasks import boxes, coco
from quant_export_ncnn._tasks.statistics import jackknife, percentage
from toy_detector import measures
from toys import Toy, noise, quantize

SEEDS = st.integers(0, 2**32 - 1)


def detections(seed, count=30):
    random = np.random.default_rng(seed)
    found = boxes.from_centres(random.uniform([0, 0, 5, 5], [40, 40, 30, 30], (count, 4)))
    return boxes.Detections(found, random.random(count), random.integers(3, size=count), found)


@given(SEEDS, st.floats(0.05, 0.95))
def test_overlap_and_suppression_are_torchvisions(seed, most):
    found = detections(seed)
    corners, scores, classes = map(torch.from_numpy, (found.boxes, found.scores, found.classes))
    assert np.allclose(boxes.iou(found.boxes, found.boxes), ops.box_iou(corners, corners).numpy())
    expected = scores[ops.batched_nms(corners, scores, classes, most)]
    assert boxes.suppress(found, most).scores.tolist() == expected.tolist()


@given(SEEDS)
def test_a_box_matches_only_one_of_its_class(seed):
    a, b = detections(seed), detections(seed + 1, 60)
    pairs = boxes.match(a, b)
    assert len({i for i, _ in pairs}) == len({j for _, j in pairs}) == len(pairs)
    assert all(a.classes[i] == b.classes[j] for i, j in pairs)
    assert sorted(boxes.match(a, a)) == [(i, i) for i in range(len(a))]


def test_map_over_some_photos_is_that_of_those_alone():
    truth = [coco.objects(detections(seed, 5)) for seed in range(6)]
    found = [[*x[:3], *coco.objects(detections(99 + i, 4))] for i, x in enumerate(truth)]
    alone = coco.MeanAveragePrecision(truth[2:], found[2:], "bbox").over(range(4))
    assert 10 < alone < 90
    assert coco.MeanAveragePrecision(truth, found, "bbox").over(range(2, 6)) == pytest.approx(alone)


def test_intervals_hold_the_truth_as_often_as_they_say():
    draws = np.random.default_rng(0).random((500, 50))
    shares = [percentage(int((x < 0.9).sum()), 50) for x in draws]
    means = [jackknife(x.tolist(), np.mean) for x in draws]
    assert 0.92 < np.mean([x.low <= 90 <= x.high for x in shares]) < 0.99
    assert 0.92 < np.mean([x.low <= 0.5 <= x.high for x in means]) < 0.99


def both(out, samples):
    sides = (run(out, samples, use_float=x) for x in (True, False))
    return (np.concatenate([next(iter(x.values())) for x in side]) for side in sides)


def convolutions(path, channels):
    toy = Toy()
    return toy.save(path, toy.op("Sigmoid", toy.conv(toy.conv(toy.x, 3, 8), 8, channels)))


def test_class_folders_give_top_1_of_both_models(classifier, out, tmp_path):
    photos = toys.photo_folder(tmp_path / "photos", 30)
    quantize(classifier, photos, out, mean=128, std=20)
    files = sorted(photos.iterdir())
    expected, actual = (x.argmax(1) for x in both(out, files))
    labels = np.where(np.arange(30) % 3, expected, (expected + 1) % 10)
    for file, label in zip(files, labels, strict=True):
        (folder := tmp_path / "val" / str(label)).mkdir(parents=True, exist_ok=True)
        (folder / file.name).write_bytes(file.read_bytes())
    given = {"eval_data": tmp_path / "val", "labels": tmp_path / "val", "mean": 128, "std": 20}
    report = quantize(classifier, photos, out, **given)
    actual = [*both(out, files)][1].argmax(1)
    first = report["task"]["measures"][0]
    assert first["float_value"] == pytest.approx(200 / 3, abs=0.01)
    assert first["value"] == pytest.approx(100 * np.mean(actual == labels), abs=0.01)


def test_an_embedding_is_judged_by_its_cosine(classifier, samples, out):
    others = noise(8, 3, 16, 16, seed=5)
    report = quantize(classifier, samples, out, eval_data=others, task="embed")
    cosines = torch.cosine_similarity(*map(torch.from_numpy, both(out, others)))
    assert report["task"]["assumed"] is None
    assert measures(report)["cosine similarity"]["value"] == pytest.approx(
        100 * cosines.mean().item(), abs=0.001
    )


def test_an_image_is_judged_by_its_psnr(path, samples, out):
    others = noise(8, 3, 16, 16, seed=5)
    report = quantize(convolutions(path, 3), samples, out, eval_data=others, task="image")
    expected, actual = both(out, others)
    psnr = -10 * np.log10(np.square(expected - actual).mean())
    assert report["task"]["name"] == "image"
    assert measures(report)["PSNR"]["value"] == pytest.approx(psnr, abs=0.01)


def test_a_mask_is_judged_by_its_iou(path, samples, out):
    others = noise(8, 3, 16, 16, seed=5)
    report = quantize(convolutions(path, 1), samples, out, eval_data=others, task="segment")
    expected, actual = (x > 0.5 for x in both(out, others))
    iou = 100 * (expected & actual).sum() / (expected | actual).sum()
    assert iou < 100
    assert measures(report)["mask IoU"]["value"] == pytest.approx(iou, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "detect"}, r"--task detect needs .* The outputs are .*10"),
        ({"task": "pose"}, "--task pose needs"),
        ({"task": "image"}, "--task image needs an image"),
        ({"task": "guess"}, "--task"),
        ({"labels": "."}, "paired with photos by file name"),
        ({"max_drop": -1}, "--max-drop"),
        ({"min_score": 2}, "--min-score"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(options, message, classifier, samples, out):
    with pytest.raises(QuantizeError, match=message):
        quantize(classifier, samples, out, **options)
