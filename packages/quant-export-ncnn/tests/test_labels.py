"""Labels and dataset files, as people save them, and as they get them wrong."""

import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toy_detector
from quant_export_ncnn import QuantizeError
from quant_export_ncnn._data.yolo import read_dataset
from quant_export_ncnn._tasks.label_files import read_labels
from quant_export_ncnn._tasks.pairing import pair_classes, pairings
from toys import photo_folder, quantize


def ignore(*_):
    pass


@pytest.fixture
def data(tmp_path):
    return toy_detector.dataset(tmp_path / "tiles", train=4, val=3)


def boxes(labels, data):
    photos = sorted((data.parent / "images/val").iterdir())
    found = read_labels(data.parent / labels, photos, None, ignore, pytest.fail).by_photo
    return [[(x.index, x.box.tolist()) for x in found[photo]] for photo in photos]


def test_the_annotations_of_other_photos_take_no_memory(data):
    clean, coco = boxes("val.json", data), json.loads((data.parent / "val.json").read_text())
    other = {"image_id": 7, "category_id": 9, "bbox": [1, 2, 3, 4], "segmentation": [[1.5] * 40]}
    coco = {"annotations": [other] * 20_000 + coco.pop("annotations"), **coco}
    size = (data.parent / "val.json").write_text(json.dumps(coco))
    tracemalloc.start()
    found, (_, peak) = boxes("val.json", data), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found == clean
    assert peak < 2.5 * size  # Its bytes and its text.


SAVED_AS = {
    "a byte order mark": lambda text: text.encode("utf-8-sig"),
    "Windows' line ends": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines and no last line end": lambda text: ("\n" + text.rstrip()).encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_how_a_file_was_saved_changes_nothing(how, data):
    def everything():
        dataset = read_dataset(data, True, ignore, pytest.fail)
        return dataset, boxes("labels/val", data), boxes("val.json", data)

    clean = everything()
    for file in (data, data.parent / "val.json", *data.parent.rglob("*.txt")):
        file.write_bytes(SAVED_AS[how](file.read_text()))
    assert everything() == clean


@pytest.mark.parametrize(
    "text",
    [
        "path: .\ntrain: images/train\nval: [images/val]\nnames: [red, green]",
        "path: tiles\ntrain: images/train\nval: images/val\nnames: {1: green, 0: red}",
        "train: ../images/train\nval: ../images/val\nnc: 2\nnames: ['red', 'green']",
        "train: images\\train\nval: images\\val\nnames: [red, green]\ndownload: raise SystemExit",
    ],
)
def test_the_usual_dataset_files_name_the_same_photos(text, data):
    data.write_text(text)
    found = read_dataset(data, True, ignore, pytest.fail)
    assert [x.resolve() for x in found.val.files] == sorted((data.parent / "images/val").iterdir())
    assert (len(found.train.files), found.names) == (4, ["red", "green"])


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("data.yaml", "train: [", r"data\.yaml is not valid YAML"),
        ("data.yaml", "train: images/train", r"needs `val:`"),
        ("data.yaml", "train: gone\nval: gone", r"gone, which does not exist"),
        ("data.yaml", "train: images\nval: images\nnames: {0: a, 2: b}", "without a gap"),
        (
            "data.yaml",
            "train: images/train\nval: images/val\nnames: [red, blue]",
            "'blue', which the model lacks",
        ),
        ("labels/val/100.txt", "7 0.5 0.5 0.1 0.1", r"100\.txt, line 1, has the class 7"),
        ("labels/val/100.txt", "\n0 0,5 0,5 0,1 0,1", r"line 2, is no YOLO label.*decimal points"),
        ("labels/val/100.txt", "0 40 40 16 16", "not between 0 and 1"),
        ("labels/val/100.txt", "0 0.5 0.5 0.1", "3 values after its class"),
        ("labels/val/100.txt", "0 0.5 nan 0.1 0.1", "not finite"),
    ],
)
def test_a_faulty_dataset_names_the_cause(file, text, message, data, path, out):
    (data.parent / file).write_text(text)
    with pytest.raises(QuantizeError, match=message):
        quantize(toy_detector.model(path), data, out)
    assert not out.exists()


def test_labels_of_other_photos_are_refused(data, path, out):
    with pytest.raises(QuantizeError, match="match none of the 3 photos"):
        quantize(toy_detector.model(path), data, out, labels=data.parent / "labels/train")
    with pytest.raises(QuantizeError, match="match none of the 4 photos"):
        quantize(path, data.parent / "images/train", out, labels=data.parent / "val.json")


def test_a_faulty_coco_file_names_the_cause(data):
    file = data.parent / "val.json"
    whole = json.loads(file.read_text())
    file.write_text(json.dumps(whole | {"categories": whole["categories"][:1]}))
    with pytest.raises(QuantizeError, match=r"annotations\[\d+\], has the category 8"):
        boxes(file, data)
    del whole["annotations"][1]["bbox"]
    file.write_text(json.dumps(whole))
    with pytest.raises(QuantizeError, match=r"not in COCO's format: .*bbox"):
        boxes(file, data)


def test_boxes_cannot_score_masks(data, path, out):
    with pytest.raises(QuantizeError, match=r"100\.txt, line 1, lacks a polygon"):
        quantize(toy_detector.model(path, "segment"), data, out)


@pytest.mark.parametrize(
    ("given", "names", "expected"),
    [
        (["Dog", "cat"], ["cat", "dog"], [1, 0]),
        (["1", "0"], [], [1, 0]),
        (["n01", "n02"], ["cat", "dog"], [0, 1]),
    ],
)
def test_classes_are_paired_by_name_then_number_then_order(given, names, expected):
    assert pairings("labels", given, 2, names)[0][0] == expected


@given(st.text("0123456789.-e #\n\t,nainf", max_size=40) | st.text(max_size=20))
def test_any_label_file_is_read_or_refused(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("labels")
    (folder / "a.txt").write_bytes(text.encode(errors="replace"))
    try:
        found = read_labels(folder, [folder / "a.png"], None, ignore, pytest.fail)
    except QuantizeError as error:
        found = str(error)
    if isinstance(found, str):
        assert "a.txt" in found
    else:
        assert all(np.abs(x.box).max() <= 1.5 for x in found.by_photo[folder / "a.png"])


NUMBERED = sorted(map(str, range(12)))  # As ImageFolder has them: "10" is its class 2.


@pytest.mark.parametrize(
    ("folders", "own", "how"),
    [
        (NUMBERED, [*map(int, NUMBERED)], "by number"),
        (NUMBERED, range(12), "in their order"),
        ([str(int(x) + 1) for x in NUMBERED], [*map(int, NUMBERED)], "by number, counted from 1"),
        ("abcdefghijkl", np.roll(range(12), 5), "as the float model plainly has them"),
    ],
)
def test_the_float_model_shows_how_classes_pair(folders, own, how):
    labels = np.arange(60) % 12
    chosen = np.take(own, np.where(np.arange(60) % 7, labels, 0))
    assert pair_classes("x", pairings("x", folders, 12, ()), labels, chosen) == ([*own], how)


@pytest.mark.parametrize(("spread", "cause"), [(12, "another order"), (1, "one class")])
def test_a_float_score_near_chance_is_an_error(spread, cause):
    chosen = np.random.default_rng(0).integers(0, spread, 60)
    with pytest.raises(QuantizeError, match=f"near chance.*{cause}"):
        pair_classes("x", pairings("x", NUMBERED, 12, ()), np.arange(60) % 12, chosen)


def test_names_that_differ_only_in_case_stay_apart():
    assert pairings("x", ["A", "a", "B"], 3, ["a", "A", "b"]) == [([1, 0, 2], "by name")]


def with_coco(data, change):
    change(coco := json.loads((data.parent / "val.json").read_text()))
    (data.parent / "val.json").write_text(json.dumps(coco))


def at_twice_the_size(coco):
    for image in coco["images"]:
        image.update(width=256, height=128)
    for entry in coco["annotations"]:
        entry["bbox"] = [2 * x for x in entry["bbox"]]


def in_shares(coco):
    for entry in coco["annotations"]:
        entry["bbox"] = np.divide(entry["bbox"], [128, 64] * 2).tolist()


def with_fractional_ids(coco):
    for entry in coco["annotations"]:
        entry["image_id"] = float(entry["image_id"])


def with_a_parent(coco):
    children = [{**x, "supercategory": "tiles"} for x in coco["categories"]]
    coco["categories"] = [{"id": 0, "name": "tiles", "supercategory": "none"}, *children]


@pytest.mark.parametrize(
    "change", [at_twice_the_size, in_shares, with_fractional_ids, with_a_parent]
)
def test_coco_as_other_tools_write_it(data, path, out, change):
    with_coco(data, change)
    report = quantize(toy_detector.model(path), data, out, labels=data.parent / "val.json")
    assert toy_detector.measures(report)["mAP50"]["float_value"] > 95
    assert report["task"]["pairing"] == "by name"


def test_coco_of_a_photo_that_is_turned(data, path, out):
    with_coco(data, lambda coco: coco["images"][0].update(width=64, height=128))
    with pytest.raises(QuantizeError, match="as 64 x 128, but it is 128 x 64"):
        quantize(toy_detector.model(path), data, out, labels=data.parent / "val.json")


def test_labels_with_their_classes_swapped_are_an_error(path, out, tmp_path):
    data = toy_detector.dataset(tmp_path / "tiles", train=4, val=10)
    for file in data.parent.glob("labels/val/*"):
        file.write_text("\n".join(f"{1 - int(x[0])}{x[1:]}" for x in file.read_text().splitlines()))
    with pytest.raises(QuantizeError, match=r"only 0 of 30 objects.*30 under other classes"):
        quantize(toy_detector.model(path), data, out)


def test_label_files_as_ultralytics_reads_them(tmp_path):
    photos = [tmp_path / name for name in ("a/0.png", "b/0.png", "b/1.png")]
    (tmp_path / "a").mkdir()
    (tmp_path / "a/0.txt").write_text("0 0.5 0.5 0.2 0.2 0.1 0.1 -1 -1\n" * 2)
    found = read_labels(tmp_path, photos, (2, 2), ignore, (warnings := []).append).by_photo
    assert [len(found[photo]) for photo in photos] == [1, 0, 0]
    assert found[photos[0]][0].keypoints[:, 2].tolist() == [1, 0]
    assert "only 1 of the 3 photos" in warnings[0]


def test_captions_in_class_folders_and_dots_in_the_path(tmp_path):
    photos = [photo_folder(tmp_path / "set" / name, 1) / "photo 0.png" for name in ("cat", "dog")]
    photos[0].with_suffix(".txt").write_text("A cat on a mat.")
    found = read_labels(tmp_path / "set/cat/..", photos, None, ignore, pytest.fail)
    assert (found.names, [*found.by_photo.values()]) == (["cat", "dog"], [0, 1])


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("names.txt", "red \r\ngreen\r\n   \r\n"),
        ("names.yaml", "names: [red, green]"),
        ("config.json", '{"id2label": {"1": "green", "0": "red"}}'),
    ],
)
def test_names_come_from_a_file(data, path, out, file, text):
    (names := data.parent / file).write_bytes(text.encode())
    model, photos = toy_detector.model(path, metadata=False), data.parent / "images/val"
    report = quantize(model, photos, out, std=255, names=names)
    assert report["task"]["settings"]["names"] == ["red", "green"]
    names.write_text("")
    with pytest.raises(QuantizeError, match=file):
        quantize(model, photos, out, std=255, names=names)
