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
from quant_export_ncnn._tasks.labels import model_indices
from toys import quantize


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
    assert model_indices("labels", given, 2, names) == expected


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
