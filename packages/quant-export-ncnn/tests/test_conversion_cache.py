"""A run with other options does not convert again."""

import pytest

from quant_export_ncnn import quantize
from quant_export_ncnn._frontends.onnx import cache, pnnx
from toys import Toy, noise


@pytest.fixture
def convert(tmp_path, monkeypatch):
    """Quantizes a toy, and returns whether it was converted, and the written files."""
    monkeypatch.setenv("QUANT_NCNN_CACHE", str(tmp_path / "cache"))
    real, calls = pnnx.convert, []
    monkeypatch.setattr(pnnx, "convert", lambda *given: calls.append(1) or real(*given))

    def run(factor=1, **options):
        toy, out = Toy(), tmp_path / "out"
        y = toy.conv(toy.x, 3, 8, weight=toy.random(8, 3, 3, 3) * factor)
        model = toy.save(tmp_path / "m.onnx", toy.conv(toy.op("Relu", y), 8, 4))
        calls.clear()
        report = quantize(model, noise(4, 3, 16, 16), out, effort="fast", **options)
        files = [(out / x).read_bytes() for x in ("float.param", "float.bin", "model.bin")]
        return bool(calls), (files, [x["onnx_nodes"] for x in report["layers"]])

    return run


def test_only_another_model_is_converted_again(convert):
    converted, first = convert()
    assert converted
    assert convert(jobs=1) == (False, first)
    converted, other = convert(factor=2)
    assert converted
    assert other != first


def test_a_damaged_or_unusable_cache_changes_nothing(convert, tmp_path, monkeypatch):
    expected = convert()
    [entry] = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert convert() == expected
    monkeypatch.setenv("QUANT_NCNN_CACHE", str(entry))  # A file, where a folder should be.
    assert convert() == expected


def test_the_oldest_entry_makes_room_and_other_files_stay(convert, tmp_path, monkeypatch):
    convert()
    [old] = (tmp_path / "cache").iterdir()
    (mine := old.with_name("notes.txt")).write_bytes(bytes(10**6))
    monkeypatch.setattr(cache, "_MOST_BYTES", old.stat().st_size * 3 // 2)
    convert(factor=2)
    assert (old.exists(), mine.exists(), len([*old.parent.iterdir()])) == (False, True, 2)
