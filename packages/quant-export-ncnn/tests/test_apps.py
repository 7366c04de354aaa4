"""A bundle's C++ and Java: toys under the sanitizers, and trained models as CMake builds them."""

import functools
import os
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bundled
import compiled
from bundled import DECODERS, PHOTOS, TOYS, Bundled
from compiled import APPS, QEMU, drive
from quant_export_ncnn import QuantizeError, quantize, run, verify
from quant_export_ncnn._tasks.boxes import iou
from toys import ALL_INT8, picture, sqnr

pytestmark = pytest.mark.apps
SHARED = Path(__file__).parents[4] / "shared"
TRAINED = ("MobileNetV3", "YOLO11n at 320", "YOLOX-nano", "Selfie segmenter", "DTLN")


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return functools.cache(lambda name, **x: Bundled.toy(tmp_path_factory.mktemp(name), name, **x))


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    cache = tmp_path_factory.mktemp("objects")

    @functools.cache
    def build(made, *sources, release="x86"):
        return compiled.sanitized(made.app, sources or [APPS / "drive.cpp"], cache, release)

    return build


@pytest.fixture(scope="module")
def check(toy, program):
    made = toy("classify")
    return program(made, made.app / "cpp/check.cpp", made.app / "cpp/serve.cpp")


def assert_prepared(made, photos, results):
    recipe = made.written.recipe
    for photo, result in zip(photos, results, strict=True):
        difference = np.abs(recipe.apply(photo, "").ravel() - result.input).max()
        assert difference * min(recipe.std) <= 1.001  # One pixel level.


@pytest.mark.parametrize("name", TOYS)
def test_the_class_gives_the_results_of_run(toy, program, name, tmp_path):
    made, inputs = toy(name), toy(name).data[:5]
    results = drive([program(made)], made.app, inputs, tmp_path, "memory")
    made.assert_as_run(inputs, results, 35)
    assert any(map(bundled.has_result, results)) == (name in list(TOYS)[:-4])


@pytest.mark.parametrize("name", DECODERS)
def test_it_carries_a_decoders_cache(toy, program, name, tmp_path):
    feeds, logits = zip(*bundled.decoder_steps(toy(name).model, [4, 5, 6, 7]), strict=True)
    results = drive([program(toy(name))], toy(name).app, [*feeds, None, *feeds], tmp_path)
    for expected, result in zip(logits * 2, results, strict=True):
        assert sqnr(expected, result.tensors["logits"]) > 25


@pytest.mark.parametrize("resample", ["pillow", "bicubic", "ncnn"])
@pytest.mark.parametrize("name", ["classify", "yolo-detect", "mask"])
def test_any_picture_gives_the_tensor_that_was_judged(toy, program, name, resample, tmp_path):
    made, random = toy(name, resample=resample), np.random.default_rng(0)
    sizes = [(1, 1), (1, 300), (300, 1), (64, 64), (1500, 900), *random.integers(2, 200, (60, 2))]
    photos = [Image.fromarray(random.integers(0, 256, (*x, 3), np.uint8)) for x in sizes]
    assert_prepared(made, photos, drive([program(made)], made.app, photos, tmp_path))


@pytest.mark.parametrize("resample", ["pillow", "ncnn"])
@pytest.mark.parametrize("name", ["classify", "yolo-detect"])
def test_nv21_of_any_size_gives_the_tensor_of_its_photo(toy, program, name, resample, tmp_path):
    made, random = toy(name, resample=resample), np.random.default_rng(0)
    sizes = [(2, 2), (2, 600), (192, 192), (1080, 1920), *random.integers(1, 200, (60, 2)) * 2]
    noise = (Image.fromarray(random.integers(0, 256, (*x, 3), np.uint8)) for x in sizes)
    frames, photos = zip(*map(bundled.nv21_of, noise), strict=True)
    requests = [("picture", x.ravel(), *y.size, 2, 0) for x, y in zip(frames, photos, strict=True)]
    assert_prepared(made, photos, drive([program(made)], made.app, requests, tmp_path))


def test_rgba_and_nv21_with_a_stride(toy, program, tmp_path):
    made, (frame, photo) = toy("classify"), bundled.nv21_of(PHOTOS[0])
    rows = [np.asarray(photo.convert(x)).reshape(photo.height, -1) for x in ("RGB", "RGBA")]
    requests = [
        # The last row has no gap after it, as in Android's buffers.
        ("picture", np.pad(x, [(0, 0), (0, gap)]).ravel()[: -gap or None], *photo.size, kind, step)
        for kind, x in enumerate([*rows, frame])
        for gap, step in ((0, 0), (6, x.shape[1] + 6))
    ]
    assert_prepared(made, [photo] * 6, drive([program(made)], made.app, requests, tmp_path))


BYTES = np.zeros(300, np.uint8)


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("classify", ("picture", BYTES[:0], 0, 0, 0, 0), "is empty"),
        ("classify", ("picture", BYTES, -5, 5, 0, 0), "is empty"),
        ("classify", ("picture", BYTES, 10, 11, 0, 0), "bytes"),
        ("classify", ("picture", BYTES, 2**31 - 1, 2**31 - 1, 1, 0), "picture"),
        ("classify", ("picture", BYTES, 10, 5, 0, 20), "stride"),
        ("classify", ("picture", BYTES, 9, 9, 2, 0), "even"),
        ("any-size", picture(0, (21, 16)), "right only where"),
        ("stream", PHOTOS[0], "no pictures"),
        ("stream", {"x": np.zeros((1, 9))}, "[1, 9], and the model takes [1, 8]"),
        ("stream", {}, "'x' is missing"),
        ("tokens", {"ids": np.full((1, 5), 9)}, "right only where"),
        ("tokens", {"ids": np.full((1, 5), np.nan)}, "ids"),
    ],
)
def test_a_wrong_input_is_refused_and_harms_nothing(toy, program, name, wrong, message, tmp_path):
    made = toy(name)
    error, result = drive([program(made)], made.app, [wrong, made.data[0]], tmp_path)
    assert message in error
    made.assert_as_run(made.data[:1], [result], 35)


@pytest.mark.parametrize("loading", ["files", "memory"])
@pytest.mark.parametrize("file", ["model.param", "model.bin"])
def test_a_wrong_model_file_is_refused(toy, program, check, file, loading, tmp_path):
    app = shutil.copytree(toy("classify").app, tmp_path / "app")
    for contents in (b"", (app / file).read_bytes()[:-9], (toy("stream").app / file).read_bytes()):
        (app / file).write_bytes(contents)
        [error] = drive([program(toy("classify"))], app, PHOTOS[:1], tmp_path, loading)
        ended = subprocess.run([check, app], capture_output=True, text=True)
        assert (ended.returncode, f"{file} is damaged" in ended.stderr) == (1, True)
        assert file in error


@pytest.mark.parametrize(
    "name", ["classify", "yolo-segment", "own-layer", "stream", "tokens", "t5"]
)
def test_check_passes_and_can_fail(toy, program, name, tmp_path):
    made = toy(name)
    sources = made.app / "cpp/check.cpp", made.app / "cpp/serve.cpp"
    assert "ms on 1 thread" in subprocess.check_output(
        [program(made, *sources), made.app], text=True
    )
    # An ncnn that gives zeros, as one with a faulty kernel might.
    (fault := tmp_path / "fault.cpp").write_text(
        sources[0].read_text().replace("    bool is_right = true;\n", _ZEROS)
    )
    ended = subprocess.run([program(made, fault, sources[1]), made.app], capture_output=True)
    assert (ended.returncode, b"WRONG" in ended.stdout) == (3, True)


_ZEROS = "bool is_right = true; for (auto& x : result.tensors) for (float& y : x.values) y = 0;\n"


@pytest.mark.parametrize("name", ["classify", "yolo-detect", "mask", "embed", "tokens"])
def test_the_reports_lines_run_on_the_oldest_release(toy, program, name, tmp_path):
    made = toy(name, min_ncnn=20240102)
    assert made.report["needs_ncnn"]["release"] == 20240102
    if isinstance(first := made.data[0], dict):
        start = f"std::vector<int> shape0{{1, 4}}; std::vector<float> x0{{{str(first['ids'][0].tolist())[1:-1]}}};"  # noqa: E501
    else:
        start = f"int width = {first.width}, height = {first.height};"
        start += f"std::vector<uint8_t> rgb{{{','.join(map(str, first.tobytes()))}}};"
    lines = ["#include <iostream>", '#include "model.h"', "int main() {", start]
    (source := tmp_path / "lines.cpp").write_text(
        "\n".join([*lines, *made.report["ncnn_usage"]["cpp"], "}"])
    )
    printed = subprocess.check_output(program(made, source, release="oldest"), cwd=made.app.parent)
    x = made.package().Model().run(first if isinstance(first, dict) else np.asarray(first))
    values = x.mask.values if x.mask else x.embedding
    names = [y.name for y in x.classes + x.boxes] if values is None else [str(values.size)]
    for line, expected in zip(printed.decode().splitlines(), names or x.tensors, strict=True):
        assert line.startswith(expected)


def test_check_serves_quantize_and_verify(toy, check, tmp_path):
    made = toy("classify")
    options = {"effort": "fast", **bundled.LEVELS, **ALL_INT8}
    report = quantize(made.model, PHOTOS, tmp_path, on=str(check), **options)
    assert [x["matches"] for x in report["devices"]] == [True]
    assert verify(tmp_path, PHOTOS, str(check))["ncnn"] == 20261020


@pytest.mark.parametrize(
    ("pipe", "message"),
    [
        ('{check} "$0" | dd bs=1 count=420 status=none', "connection dropped"),
        ('dd bs=1 count=9000 status=none | {check} "$0"', "connection was cut"),
        ('{check} "$0" | stdbuf -o0 tr -d "\\r"', "carry bytes both ways"),
    ],
)
def test_a_bad_connection_is_explained(toy, check, pipe, message, tmp_path):
    folder = shutil.copytree(toy("classify").out, tmp_path / "build")
    with pytest.raises(QuantizeError, match=f"{message}|no answer"):
        verify(folder, PHOTOS, shlex.join(["sh", "-c", pipe.format(check=check)]), timeout=3)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """With default options but the effort. $KEEP may name a folder of benchmarks/phones.py."""
    import phones
    import verdicts

    work = Path(os.environ.get("KEEP") or tmp_path_factory.mktemp("work"))

    @functools.cache
    def make(name):
        case = {x.name: x for x in phones.cases(SHARED, work)}.get(name)
        if name == "DTLN":
            model, options = SHARED / "zoo/dtln_1.onnx", {}
            seen, unseen = (
                [{"input_2": x} for [x] in some]
                for some in verdicts.sound_frames(SHARED / "zoo", "dtln_1")
            )
        else:
            model, options = (
                (case.model(), case.options)
                if case
                else ("timm/mobilenetv3_small_100.lamb_in1k", {})
            )
            photos = (case or next(phones.cases(SHARED, work))).photos()
            seen, unseen = photos[0][:32], [Image.open(x).convert("RGB") for x in photos[1][:8]]
        made = Bundled(tmp_path_factory.mktemp("trained"), model, seen, effort="fast", **options)
        return made, unseen[:40]

    return make


def command_of(made, where):
    folder = compiled.with_cmake(made.app, "arm64" if where == "arm64" else "x86")
    java = ["java", "-Xcheck:jni", f"-Djava.library.path={folder / 'app'}", "-cp", folder, "Drive"]
    return {"x86": [folder / "drive"], "arm64": [*QEMU, folder / "drive"], "java": java}[where]


@pytest.mark.parametrize("where", ["x86", "java", "arm64"])
@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_model_gives_the_same_results(trained, name, where, tmp_path):
    made, inputs = trained(name)
    inputs = inputs[:3] if where == "arm64" and name != "DTLN" else inputs
    results = drive(command_of(made, where), made.app, inputs, tmp_path)
    made.assert_as_run(inputs, results, 22)  # Another CPU rounds otherwise.
    if name == "DTLN":
        return
    if where != "java":
        assert_prepared(made, inputs, results)
    assert any(map(bundled.has_result, results))
    for photo, result, outputs in zip(inputs, results, run(made.out, inputs), strict=True):
        if result.classes:
            assert result.classes[0].index == next(iter(outputs.values())).argmax()
        elif result.mask:
            assert np.mean(result.mask.values == made.written.task._classes(outputs)[0]) > 0.99
        else:
            sides = [made.boxes(photo, x)[:3] for x in (outputs, result.tensors)]
            for (classes, scores, boxes), (others, _, places) in (sides, sides[::-1]):
                is_same = (iou(boxes, places) > 0.5) & (classes[:, None] == others)
                assert is_same.any(1)[scores > made.written.task.min_score + 0.1].all()


@pytest.mark.parametrize("where", ["x86", "arm64"])
@pytest.mark.parametrize("name", TRAINED)
def test_check_passes_on_a_trained_model(trained, name, where):
    made, _ = trained(name)
    command = [
        *(QEMU if where == "arm64" else []),
        compiled.with_cmake(made.app, where) / "app/check",
    ]
    printed = subprocess.check_output(command, cwd=made.app, text=True)
    print(printed)
    assert "gives the results that were measured" in printed


def test_java_explains_wrong_files_and_inputs(trained, toy, tmp_path):
    made, [photo, *_] = trained(TRAINED[0])
    java, empty = command_of(made, "java"), ("picture", BYTES[:0], 0, 0, 0, 0)
    error, result = drive(java, made.app, [empty, photo], tmp_path, "memory")
    assert "is empty" in error
    made.assert_as_run([photo], [result], 15)
    assert "is damaged" in drive(java, toy("stream").app, [photo], tmp_path)[0]


def test_verify_through_check_agrees_with_python(trained, on_arm):
    made, photos = trained(TRAINED[0])
    check = shlex.join([*QEMU, str(compiled.with_cmake(made.app, "arm64") / "app/check")])
    with warnings.catch_warnings(action="ignore"):
        ours, theirs = (verify(made.out, photos[:4], x) for x in (check, on_arm("armv8.2")))
    print(f"check {ours['sqnr_db']} dB, Python {theirs['sqnr_db']} dB", file=sys.stderr)
    assert [ours[x] for x in ("machine", "ncnn", "matches")] == ["aarch64", theirs["ncnn"], True]
    assert ours["sqnr_db"] == pytest.approx(theirs["sqnr_db"], abs=1)


def test_the_share_of_time_around_the_network_is_printed(trained, tmp_path):
    """docs/benchmarks.md has the figures. A test on a noisy machine cannot hold them."""
    made, [photo, *_] = trained("YOLO11n at 320")
    for size in ((640, 480), (1280, 720), (1920, 1080)):
        frame, rgb = bundled.nv21_of(photo.resize(size))
        requests = [("time", rgb, *size, 0, 0), ("time", frame, *size, 2, 0)]
        times = drive(command_of(made, "x86"), made.app, requests, tmp_path)
        for kind, (whole, before, after) in zip(("RGB", "NV21"), np.median(times, 1), strict=True):
            print(size, kind, f"{before / whole:.1%} + {after / whole:.1%} of {whole:.4f} s")
            assert 0 < before + after < whole
