"""A bundle's files and its Python class. test_apps.py has the C++ and the Java."""

import functools
import json
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import bundled
from bundled import DECODERS, PHOTOS, TOYS, Bundled
from quant_export_ncnn import QuantizeError, bundle
from quant_export_ncnn._data.preprocess import PhotoOptions, plan_preprocess
from quant_export_ncnn._ncnn.ports import Input
from toys import noise, sqnr

RELEASES = Path(__file__).parents[3] / "tests-integration/releases"


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return functools.cache(lambda name, **x: Bundled.toy(tmp_path_factory.mktemp(name), name, **x))


def tree(folder):
    files = (x for x in folder.rglob("*") if x.is_file() and x.suffix != ".pyc")
    return {x.relative_to(folder).as_posix(): x.read_bytes() for x in files}


@pytest.mark.parametrize("name", TOYS)
def test_the_python_class_gives_the_results_of_run(toy, name):
    made = toy(name)
    model, inputs = made.package().Model(threads=1), made.data[:5]
    results = [model.run(x if isinstance(x, dict) else np.asarray(x)) for x in inputs]
    made.assert_as_run(inputs, results)
    assert any(map(bundled.has_result, results)) == (name in list(TOYS)[:-4])


@pytest.mark.parametrize("name", DECODERS)
def test_it_carries_a_decoders_cache(toy, name):
    model = toy(name).package().Model(threads=1)
    for _ in range(2):
        for feed, logits in bundled.decoder_steps(toy(name).model, [4, 5, 6, 7]):
            assert sqnr(logits, model.run(feed).tensors["logits"]) > 25
        model.reset()


@given(
    options=st.sampled_from([{}, {"letterbox": True}, {"resize": 37, "crop": 32}, {"bgr": True}]),
    shape=st.sampled_from([(1, 3, 32, 32), (1, 32, 32, 3), (1, 3, 32, None), (1, 1, 32, 32)]),
    resample=st.sampled_from(["pillow", "bicubic", "ncnn"]),
    size=st.tuples(st.integers(1, 150), st.integers(1, 150)),
)
def test_the_preprocessing_gives_the_tensor_that_was_judged(toy, options, shape, resample, size):
    options = {} if (shape[1] == 1 and "bgr" in options) or None in shape else options
    spec = Input(name="x", shape=shape, dtype="float32", batch_axis=0)
    asked = PhotoOptions(mean=100, std=57, resample=resample, **options)
    recipe = plan_preprocess(asked, [spec], print)
    pixels = np.random.default_rng(size).integers(0, 256, (size[1], size[0], 3), np.uint8)
    settings = {name: x or 0 for name, x in asdict(recipe).items()}
    found = toy("classify").package().pixels.prepare(settings, pixels)
    np.testing.assert_allclose(found, recipe.apply(Image.fromarray(pixels), ""), atol=1e-6)


def test_an_array_may_lie_in_any_order(toy):
    made, inputs = toy("any-size"), [{"x": np.asfortranarray(noise(1, 3, n, n))} for n in (8, 512)]
    made.assert_as_run(inputs, [made.package().Model().run(x) for x in inputs])


def test_rgba_and_nv21_give_what_rgb_does(toy):
    model, (frame, photo) = toy("classify").package().Model(), bundled.nv21_of(PHOTOS[0])
    expected = model.prepare(np.asarray(photo))
    assert np.array_equal(model.prepare(np.asarray(photo.convert("RGBA"))), expected)
    assert np.array_equal(model.prepare(frame, nv21=True), expected)


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("classify", np.zeros((0, 9, 3), np.uint8), "is empty"),
        ("classify", np.zeros((9, 9, 3)), "float64 .* Give uint8"),
        ("any-size", np.zeros((16, 21, 3), np.uint8), r"right only where .*\[1, 3, 16, 21\]"),
        ("stream", np.zeros((9, 9, 3), np.uint8), "takes no pictures"),
        ("stream", {"x": np.zeros((1, 9))}, r"\[1, 9\], and the model takes \[1, 8\]"),
        ("stream", {}, "'x' is missing"),
        ("tokens", {"ids": np.full((1, 5), 9)}, "right only where"),
    ],
)
def test_an_input_that_the_model_cannot_take_is_refused(toy, name, wrong, message):
    with pytest.raises(ValueError, match=message):
        toy(name).package().Model().run(wrong)


def test_only_the_bundles_own_files_load(toy):
    made = toy("classify")
    param, weights = ((made.app / f"model.{x}").read_bytes() for x in ("param", "bin"))
    model = made.package().Model((param.replace(b"\n", b"\r\n"), weights))
    made.assert_as_run(PHOTOS[:1], [model.run(np.asarray(PHOTOS[0]))])
    with pytest.raises(ValueError, match=r"model\.bin is damaged"):
        made.package().Model((param, weights[:-4]))
    with pytest.raises(ValueError, match=r"model\.param is damaged"):
        made.package().Model(toy("stream").app)


@pytest.mark.parametrize("name", ["classify", "tokens"])
def test_the_reports_python_lines_run_on_the_oldest_release(toy, emulators, name):
    made = toy(name, min_ncnn=20240102)
    first = made.data[0]["ids"] if name == "tokens" else np.asarray(made.data[0])
    np.save(made.out / "x.npy", first)
    lines = [
        "import ncnn, numpy, quantmodel",
        f"rgb = x0 = numpy.load({str(made.out / 'x.npy')!r})",
    ]
    lines += [*made.report["ncnn_usage"]["python"], "print(ncnn.__version__)"]
    where = emulators.command("x86", made.report["needs_ncnn"]["release"]).split()[:2]
    command = [*where, sys.executable, "-X", "utf8", "-c", "\n".join(lines)]
    printed = subprocess.check_output(command, cwd=made.app / "python", encoding="utf-8")
    result = made.package().Model().run({"ids": first} if name == "tokens" else first)
    assert printed.startswith(
        result.classes[0].name if result.classes else next(iter(result.tensors))
    )
    assert printed.endswith("1.0.20240102\n")


def test_it_holds_what_ships_and_nothing_of_the_users(toy, tmp_path, command):
    made = toy("classify")
    assert command("bundle", made.out, "--out", tmp_path, "--name", "pets")[0] == 0
    files = tree(tmp_path)
    assert {x for x in files if "/" not in x} == {
        *("CMakeLists.txt", "bundle.json", "model.param", "model.bin")
    }
    assert {"java/pets/Model.java", "python/pets/model.py"} <= files.keys()
    assert not any(b"quantmodel" in x or bytes(made.out.parent) in x for x in files.values())
    assert files["cpp/settings.h"].isascii()
    assert b"$(x)" not in files["cpp/settings.h"]


def test_only_an_earlier_bundles_files_are_replaced(toy, tmp_path):
    bundle(toy("stream").out, tmp_path, name="old")
    (tmp_path / "cpp/main.cpp").write_text("mine")
    bundle(toy("classify").out, tmp_path)
    assert tree(tmp_path) == tree(toy("classify").app) | {"cpp/main.cpp": b"mine"}
    (tmp_path / "cpp/model.cpp").write_text("changed")
    before = tree(tmp_path)
    with pytest.raises(QuantizeError, match=r"model\.cpp would be written over"):
        bundle(toy("stream").out, tmp_path)
    assert tree(tmp_path) == before


def test_mistakes_are_explained(toy, tmp_path):
    folder = shutil.copytree(toy("classify").out, tmp_path / "build")
    before = tree(folder)
    for out, name, message in [
        (folder, "pets", "--out"),
        (tmp_path / "app", "../x", "--name needs"),
        (tmp_path / "app", "class", "is taken"),
    ]:
        with pytest.raises(QuantizeError, match=message):
            bundle(folder, out, name=name)
    assert tree(folder) == before
    report = json.loads(before["report.json"])
    (folder / "report.json").write_text(json.dumps(report | {"conditions": ["open('x')"]}))
    with pytest.raises(QuantizeError, match="is damaged"):
        bundle(folder, tmp_path / "app")
    assert not (tmp_path / "app").exists()


@pytest.mark.parametrize(
    "report", sorted(RELEASES.rglob("report.json")), ids=lambda x: str(x.relative_to(RELEASES))
)
def test_a_releases_folder_can_be_bundled(report, tmp_path):
    bundle(report.parent, tmp_path)
    assert (tmp_path / "model.bin").read_bytes() == report.with_name("model.bin").read_bytes()
