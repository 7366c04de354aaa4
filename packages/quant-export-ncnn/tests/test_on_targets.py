"""Every form of layer in real ncnn: on emulated ARM, on Vulkan, and in old releases.

`nox -s targets` runs all of this, and the usual tests only what is not marked as long.
"""

import functools
import os
import shlex
from pathlib import Path

import pytest

from layer_forms import FORMS, PLANNED
from quant_export_ncnn import QuantizeError, quantize, verify
from quant_export_ncnn._options import NCNN_RELEASES as RELEASES
from quant_export_ncnn._runtime.remote import Remote
from toys import ALL_INT8, param_lines

OLDEST, CURRENT = RELEASES[0], RELEASES[-1]
QUICK = [("armv8.2", CURRENT, True), ("armv8.2", 20240410, True), ("armv7", CURRENT, True)]
QUICK += [("vulkan", CURRENT, True), ("x86", OLDEST, True)]
ALL = [
    (x, CURRENT, y)
    for x in ("armv7", "armv8", "armv8.2", "armv8.6", "vulkan")
    for y in (True, False)
]
ALL += [(x, y, True) for x in ("x86", "armv8.2") for y in RELEASES]
ALL += [("armv8", OLDEST, True), ("armv8.6", OLDEST, True), ("armv7", 20250428, True)]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(form, min_ncnn=None):
        folder = tmp_path_factory.mktemp(form)
        model, data = FORMS[form](folder / "toy.onnx")
        options = PLANNED.get(form, ALL_INT8)
        report = quantize(model, data, folder / "out", min_ncnn=min_ncnn, jobs=1, **options)
        return folder / "out", data[:4], report

    return write


def test_the_models_have_the_forms_that_went_wrong(written):
    lines = [x for form in FORMS for x in param_lines(written(form)[0] / "model.param")]
    assert any(kind == "BatchNorm" and params["0"] == "16" for kind, params in lines)
    assert any(float(params.get("18", 0)) and int(params.get("8", 0)) > 100 for _, params in lines)
    assert any(kind == "Quantize" and int(params["0"]) > 1 for kind, params in lines)
    assert any(kind == "Padding" and int(params.get("8", 0)) for kind, params in lines)
    assert any(kind == "GELU" and params.get("0") == "1" for kind, params in lines)
    assert any(
        kind == "Reshape" and (params["0"], params.get("1")) == ("1", "1") for kind, params in lines
    )
    dynamic = {kind for kind, params in lines if "2" in (params.get("18"), params.get("8"))}
    assert dynamic >= {"Gemm", "Embed", "MultiHeadAttention", "LSTM", "GRU", "RNN"}
    assert [written(form)[2]["warnings"] for form in FORMS] == [[]] * len(FORMS)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("target", "release", "fp16"),
    [pytest.param(*x, marks=() if x in QUICK else pytest.mark.long) for x in dict.fromkeys(ALL)],
)
def test_it_is_as_accurate_there_as_here(written, emulators, form, target, release, fp16):
    has_vulkan = any(Path("/usr/share/vulkan/icd.d").glob("lvp_*"))
    if not ((emulators.can_emulate() and has_vulkan) or target == "x86") and not os.environ.get(
        "NEEDS_TARGETS"
    ):
        pytest.skip("needs Debian 12 with qemu-user and mesa-vulkan-drivers")
    command, (out, data, report) = emulators.command(target, release), written(form)
    if report["needs_ncnn"]["release"] > release:
        if target == "x86":
            with pytest.raises(QuantizeError, match=f"quantize with --min-ncnn {release}"):
                verify(out, data, command)
        out, data, report = written(form, max(x for x in RELEASES[:3] if x <= release))
    found = verify(out, data, command, vulkan=target == "vulkan", fp16=fp16)
    assert found["ncnn"] == release
    assert found["sqnr_db"] > min(found["here_sqnr_db"] - 2, 35), found["outputs"]
    assert found["here_sqnr_db"] > 12


@pytest.mark.parametrize(
    "release",
    [
        pytest.param(x, marks=() if x in (OLDEST, 20240410, CURRENT) else pytest.mark.long)
        for x in RELEASES
    ],
)
def test_a_build_from_source_is_known_by_what_it_can_do(emulators, tmp_path, release):
    (tmp_path / "sitecustomize.py").write_text("import ncnn\nncnn.__version__ = '1.0.20261229'")
    env, path, python, _ = shlex.split(emulators.command("x86", release))
    with Remote(shlex.join([env, f"{path}{os.pathsep}{tmp_path}", python]), 60) as remote:
        assert remote.ncnn == {20240410: OLDEST, 20250503: 20250428}.get(release, release)
