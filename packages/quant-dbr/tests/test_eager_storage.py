"""Copying, saving and moving prepared and converted models."""

import copy
import json
import pickle

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from eager_nets import X86, Mixed, decibels, images, mixed
from quant_dbr import DbrError, convert, load, prepare, save, summary
from quant_dbr._watch.keys import Key, View


def same(a, b):
    return all(torch.equal(a(images(), rare), b(images(), rare)) for rare in (False, True))


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_computes_the_same_by_itself(converted, clone):
    model = convert(mixed()) if converted else mixed()
    model(images())
    twin = clone(model)
    assert same(model, twin)
    assert summary(model) == summary(twin)
    for name, tensor in model.state_dict().items():
        if name.endswith(("weight", "values")):
            tensor.zero_()
    assert same(twin, convert(mixed()) if converted else mixed())


def test_a_prepared_state_dict_brings_the_sites_that_calibration_found():
    fresh = prepare(Mixed(), {"": X86}, (images(),))
    fresh.load_state_dict(mixed().state_dict())
    assert same(convert(fresh), convert(mixed()))


def test_a_converted_state_dict_replaces_the_packed_weights():
    other = mixed()
    for parameter in other.parameters():
        parameter.data.mul_(0.7)
    int8, other = convert(mixed()), convert(other)
    assert not same(int8, other)
    int8.load_state_dict(other.state_dict())
    assert same(int8, other)


def test_a_saved_model_loads_into_any_float_one(tmp_path):
    int8 = convert(mixed())
    save(int8, tmp_path / "new folder/model")
    with torch.inference_mode():
        loaded = load(Mixed(), tmp_path / "new folder/model")
    assert same(int8, loaded)
    assert summary(int8) == summary(loaded)


def version_1(path, version=1):
    """Written out here, so that the format cannot drift with the code."""
    grid = {"scale": 0.5, "zero_point": 3, "qmin": 0, "qmax": 255}
    grid |= {"half_away": False, "per_token": False}
    unit = {"name": "0", "is_layer": True, "inputs": {"input": grid}, "weights": {"weight": 0}}
    manifest = {
        **{name: [] for name in ("requested", "output_dtypes", "closed", "norms")},
        **{name: {} for name in ("float_layers", "floats", "float_weights")},
        "weights": [[1, 2]],
        "units": [unit | {"fused": None, "hands_on": False}],
        "replaced": [{"names": ["0.weight"], "replaced": ["0.weight"], "parts": [[0, ""]]}],
    }
    tensors = {
        "0.bias": torch.tensor([1.0]),
        "0.input_quantizer._extra_state": torch.tensor([0.5, 3, 0, 255, 0, 0]),
        "0.weight_int8.values": torch.tensor([[10, -20]], dtype=torch.int8),
        "0.weight_int8.scale": torch.tensor([0.25]),
        "0.quant_sites._extra_state": torch.tensor([1]),
    }
    header = {"version": version, "manifest": manifest, "aliases": {}}
    safetensors.torch.save_file(tensors, path, {"quant-dbr": json.dumps(header)})
    return path


def test_a_file_of_version_1_opens(tmp_path):
    int8 = load(nn.Sequential(nn.Linear(2, 1)), version_1(tmp_path / "model"))
    assert int8(torch.tensor([[2.1, -9.0]])).item() == 2 * 2.5 + -1.5 * -5 + 1


def test_a_bad_file_is_named(tmp_path):
    good = version_1(tmp_path / "good")
    (tmp_path / "cut").write_bytes(good.read_bytes()[:-9])
    for path, inputs, message in (
        (tmp_path / "absent", 2, "no file .*absent"),
        (tmp_path / "cut", 2, "cut is damaged"),
        (version_1(tmp_path / "newer", 4), 2, "newer has version 4"),
        (good, 3, "good is for another model"),
    ):
        with pytest.raises(DbrError, match=message):
            load(nn.Sequential(nn.Linear(inputs, 1)), path)
    with pytest.raises(DbrError, match="good is for another model"):
        load(Mixed(), good)
    with pytest.raises(DbrError, match="Cannot write"):
        save(convert(mixed()), good / "below")
    with pytest.raises(DbrError, match="takes a converted model"):
        save(mixed(), good)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_converted_model_changes_its_float_type(dtype):
    expected, int8 = convert(mixed())(images(), True), convert(mixed()).to(dtype)
    actual = int8(images().to(dtype), True)
    assert actual.dtype == dtype
    assert decibels(expected, actual) > 25


def test_code_that_reads_a_weight_gets_its_values_and_may_not_write():
    prepared = mixed()
    weight = convert(prepared).head.weight
    assert 35 < decibels(prepared.head.weight.T, weight.T + 0) < 70
    with pytest.raises(DbrError, match=r"'head\.weight' is stored as int8"):
        weight.mul_(2)


names = st.lists(st.text(min_size=1).filter(lambda x: "." not in x), min_size=1).map(".".join)


@given(names, names, st.booleans(), st.integers(1, 9), st.lists(st.integers(0, 99)).map(tuple))
def test_any_name_survives_in_a_key(path, weight, swapped, groups, window):
    key = Key(path, "linear", weight=weight, view=View(swapped, groups, window))
    if weight != path:
        assert Key.parse(str(key)) == key
    assert "." not in str(key)


class WithTable(Mixed):
    def __init__(self):
        super().__init__()
        self.register_buffer("gains", torch.linspace(1, 2, 3).view(3, 1, 1), persistent=False)

    def forward(self, x, *others):
        return super().forward(x * self.gains, *others)


def test_a_saved_model_loads_into_one_on_the_meta_device(tmp_path):
    prepared = prepare(WithTable(), {"": X86}, (images(),))
    for rare in (False, True):
        prepared(images(), rare)
    save(int8 := convert(prepared, unreached="float"), tmp_path / "model")
    with torch.device("meta"):
        empty = WithTable()
    loaded = load(empty, tmp_path / "model")
    assert same(int8, loaded)
    assert all(x.is_meta for x in empty.parameters())
    assert not any(x.is_meta for x in (*loaded.parameters(), *loaded.buffers()))


def test_a_tensor_that_no_file_holds_cannot_stay_on_the_meta_device(tmp_path):
    save(convert(mixed()), tmp_path / "model")
    with torch.device("meta"):
        empty = Mixed()
        empty.anchors = torch.ones(3)
    with pytest.raises(DbrError, match=r"anchors.* on the meta device.*init_empty_weights"):
        load(empty, tmp_path / "model")


@pytest.mark.parametrize("outlier", [1, 500])
def test_an_input_that_its_outliers_would_drown_stays_float(outlier):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(128, 16)), torch.randn(64, 128)
    x[:, 5], model[0].weight.data[:, 5] = outlier, 0
    prepared = prepare(model, {"": X86}, (x,))
    prepared(x)
    again = prepare(model, {"": X86}, (x,))
    again.load_state_dict(prepared.state_dict())
    for version in (prepared, convert(prepared), convert(again)):
        assert decibels(model(x), version(x)) > 35
        assert ("input stays float" in summary(version).rows[0].detail) == (outlier > 1)
