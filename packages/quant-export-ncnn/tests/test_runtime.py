"""The result depends neither on the number of cores nor on how arrays reach the children."""

import pytest

from toys import quantize


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("_support.machine.usable_cores", 1),
        ("_support.machine.usable_cores", 3),
        ("_runtime.child.new_shared_memory", None),
    ],
)
def test_other_machines_write_the_same_bytes(
    name, value, classifier, samples, baseline, out, monkeypatch
):
    monkeypatch.setattr(f"quant_export_ncnn.{name}", lambda: value)
    quantize(classifier, samples, out)
    for file in ("model.param", "model.bin", "model.table"):
        assert (out / file).read_bytes() == (baseline / file).read_bytes()
