"""No file that was read is written over, and no path or text is taken for what it is not."""

import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import toys
from quant_export_ncnn import QuantizeError, QuantizeWarning, compare, run
from quant_export_ncnn._support import limits
from toys import noise, quantize

OVER = "would be written over"

needs_links = pytest.mark.skipif(os.name == "nt", reason="Windows lets few users make links")


def with_external_data(path, location):
    options = {"save_as_external_data": True, "location": location, "size_threshold": 0}
    return toys.classifier(path, **options)


@pytest.mark.parametrize("name", ["model.bin", "float.bin", "report.json"])
def test_external_data_is_not_written_over(name, path, samples):
    weights = with_external_data(path, name).with_name(name)
    before = weights.read_bytes()
    with pytest.raises(QuantizeError, match=f"{name} {OVER}. Choose another --out"):
        quantize(path, samples, path.parent)
    assert weights.read_bytes() == before


@pytest.mark.parametrize("option", ["data", "eval_data"])
def test_a_list_file_is_not_written_over(option, classifier, samples, out):
    out.mkdir()
    np.save(out / "x.npy", samples)
    (listing := out / "model.table").write_text("x.npy\n")
    with pytest.raises(QuantizeError, match=OVER):
        quantize(classifier, out=out, **{"data": samples, option: listing})
    assert listing.read_text() == "x.npy\n"


def test_a_file_that_an_iterable_names_late_is_not_written_over(classifier, out, tmp_path):
    photos = sorted(toys.photo_folder(tmp_path / "photos", 6).iterdir())
    out.mkdir()
    last = shutil.copy(photos[0], out / "model.bin")
    with pytest.raises(QuantizeError, match=OVER):
        quantize(classifier, iter([*photos, last]), out, std=255)


def test_compare_spares_its_data(baseline, samples, out):
    out.mkdir()
    np.save(out / "x.npy", samples)
    (out / "report.html").write_text("x.npy\n")
    with pytest.raises(QuantizeError, match=OVER):
        compare(baseline / "float.param", baseline / "model.param", out / "report.html", out)


@pytest.mark.parametrize("save", ["data/in.npz", "link.npz", "build/model.bin", "build/float.bin"])
@pytest.mark.parametrize("data", ["data", "data/in.npz"])
def test_run_saves_over_nothing_of_its_own(save, data, baseline, samples, out, tmp_path, command):
    shutil.copytree(baseline, out)
    (tmp_path / "data").mkdir()
    np.savez(tmp_path / "data/in.npz", x=samples)
    os.link(tmp_path / "data/in.npz", tmp_path / "link.npz")
    before = (tmp_path / save).read_bytes()
    code, printed, errors = command("run", out, tmp_path / data, "--save", tmp_path / save)
    assert (code, printed, f"{OVER}. Choose another --save" in errors) == (1, "", True)
    assert (tmp_path / save).read_bytes() == before


@pytest.mark.parametrize("option", ["--data", "--out", "--eval-data", "--table"])
def test_an_empty_path_is_not_the_working_directory(
    option, classifier, samples, tmp_path, command, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", samples)
    options = {"--data": "x.npy", "--out": "build", option: ""}
    code, _, errors = command("quantize", classifier, *(x for kv in options.items() for x in kv))
    assert (code, f"{option} is empty" in errors) == (1, True)
    assert [file.name for file in tmp_path.iterdir()] == ["x.npy"]


def test_a_folder_may_be_called_random_inputs(baseline, samples, out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "random inputs").mkdir()
    np.save("random inputs/x.npy", samples)
    report = quantize(
        baseline / "float.param", "random inputs", out, table=baseline / "model.table"
    )
    assert report["inputs"][0]["range"] == [samples.min(), samples.max()]
    assert (report["verification"]["samples"], report["verification"]["random_inputs"]) == (
        8,
        False,
    )


@pytest.mark.parametrize("share", [0.99, 1])
def test_an_agreement_given_as_a_share_is_refused(share, classifier, samples, out):
    with pytest.raises(QuantizeError, match=f"give --min-agreement {100 * share:.0f}"):
        quantize(classifier, samples, out, min_agreement=share)


def test_several_arrays_in_one_npy_file_are_named(classifier, samples, out, tmp_path):
    with (tmp_path / "x.npy").open("wb") as file:
        for sample in samples:
            np.save(file, sample)
    with pytest.raises(QuantizeError, match=r"x\.npy goes on after its first array"):
        quantize(classifier, tmp_path / "x.npy", out)


def test_sixteen_bit_photos_that_use_fewer_are_named(classifier, out):
    def photos(most):
        values = np.random.default_rng(0).integers(0, most, (4, 16, 16), np.uint16)
        return [Image.fromarray(x) for x in values]

    with pytest.raises(QuantizeError, match="16 bits but no pixel above 255"):
        quantize(classifier, photos(256), out, std=255)
    with pytest.warns(QuantizeWarning, match="nearly black. If they hold 10 or 12 bits"):
        quantize(classifier, photos(4096), out, std=255)


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "IMG_1.jpg"])
def test_a_heic_photo_is_named(name, classifier, out, tmp_path):
    (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic" + bytes(100))
    with pytest.raises(QuantizeError, match=r"HEIC is not supported. Convert it to JPEG"):
        quantize(classifier, tmp_path / name, out, std=255)


@pytest.mark.parametrize("name", ["best.pt", "pytorch_model.bin"])
def test_a_pytorch_file_is_named(name, samples, out, tmp_path):
    import torch

    torch.save({"weight": torch.ones(3)}, tmp_path / name)
    with pytest.raises(QuantizeError, match=r"is a PyTorch file, not ONNX.*torch\.onnx\.export"):
        quantize(tmp_path / name, samples, out)


def test_a_list_past_the_limit_is_named(classifier, out, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNSTREAMED_BYTES", 10)
    (tmp_path / "list.txt").write_bytes(b"a.png\n" * 2)
    with pytest.raises(QuantizeError, match="12 bytes, and the limit for a text file is 1 GiB"):
        quantize(classifier, tmp_path / "list.txt", out)


@needs_links
def test_external_data_linked_as_in_hugging_faces_cache(samples, baseline, out, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main/onnx"
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    with_external_data(blobs / "model.onnx", "model.onnx_data")
    for name, blob in {"model.onnx": "12ab", "model.onnx_data": "34cd"}.items():
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    quantize(snapshot / "model.onnx", samples, out)
    assert toys.contents(out) == toys.contents(baseline)


@needs_links
def test_external_data_elsewhere_on_the_machine_is_refused(samples, out, tmp_path):
    (folder := tmp_path / "model").mkdir()
    path = with_external_data(folder / "m.onnx", "weights")
    (folder / "weights").rename(tmp_path / "private")
    (folder / "weights").symlink_to("../private")
    with pytest.raises(QuantizeError, match="lies outside the model's folder"):
        quantize(path, samples, out)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../private"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(QuantizeError, match="lies outside the model's folder"):
        quantize(path, samples, out)


def test_a_narrow_terminal_encoding_and_a_python_that_prints_as_it_starts(classifier, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; print('hello'); os.write(1, b'there')")
    np.save(data := tmp_path / "样本.npy", noise(4, 3, 16, 16))
    done = subprocess.run(
        [
            *(sys.executable, "-c", "from quant_export_ncnn._cli.main import main; main()"),
            *("quantize", classifier, "--data", data, "--out", tmp_path / "模型"),
        ],
        env=os.environ | {"PYTHONIOENCODING": "cp1252", "PYTHONPATH": str(tmp_path)},
        capture_output=True,
    )
    assert (done.returncode, rb"\u6a21\u578b" in done.stdout) == (0, True), done.stderr
    assert len(run(tmp_path / "模型", data)) == 4
