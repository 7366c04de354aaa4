"""The arguments of `prepare` and `convert`, and their errors."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import quant_dbr
from eager_nets import X86, Code, Mixed, both, decibels, images, mixed, observe, precisions
from quant_dbr import DbrError, DbrWarning, convert, prepare, summary


def test_the_public_names():
    assert sorted(quant_dbr.__all__) == [
        *("DbrError", "DbrWarning", "Summary"),
        *("convert", "load", "prepare", "save", "summary"),
    ]


def blocks():
    last = Code(lambda self, x: functional.linear(x, self.w), w=torch.eye(4))
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2)), last)


ORDER = "module_name_object_type_order"


@pytest.mark.parametrize(
    ("rules", "floats"),
    [
        ({"object_type": [(nn.Linear, None)]}, "0.0 0.1 1.0 1.1"),
        ({"object_type": [(functional.linear, None)]}, "2.w"),
        ({"object_type": [(nn.Linear, None)], "module_name_regex": [("1", X86)]}, "0.0 0.1"),
        ({"module_name_regex": [(r".\.0", None)], "module_name": [("1", X86)]}, "0.0"),
        ({"module_name": [("0.1", X86), ("0", None)]}, "0.0"),
        ({"module_name": [("1", None)], ORDER: [("1", nn.Linear, 1, X86)]}, "1.0"),
        ({ORDER: [("2", functional.linear, 0, None)]}, "2.w"),
    ],
)
def test_the_strongest_rule_wins(rules, floats):
    int8 = both(blocks(), torch.randn(3, 4), rules=rules)[1]
    assert [name for name, kind in precisions(int8).items() if kind == "float"] == floats.split()


def test_allow_list_and_untraceable_classes_leave_ops_float():
    x = torch.randn(3, 4)
    for options, why in (
        ({"allow_list": {nn.Linear}}, "allow_list"),
        ({"prepare_custom_config_dict": {"non_traceable_module_class": [Code]}}, "non_traceable"),
    ):
        [row] = [r for r in summary(both(blocks(), x, **options)[1]).rows if r.precision == "float"]
        assert row.name == "2.w"
        assert why in row.detail


def test_output_dtypes_and_keyword_examples():
    model = Code(lambda self, x: {"a": [self.fc(x)], "b": x.argmax()}, fc=nn.Linear(4, 4))
    custom = {"prepare_custom_config_dict": {"output_dtypes": [torch.float16]}}
    for version in both(model, torch.randn(3, 4), **custom):
        output = version(torch.randn(3, 4))
        assert (output["a"][0].dtype, output["b"].dtype) == (torch.float16, torch.int64)
    rows = summary(prepare(Mixed(), {"": X86}, {"x": images(), "rare": True})).rows
    assert [row.op for row in rows if row.name == "rare"] == ["matmul"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"module_names": []}, "unknown key 'module_names'. The nearest are 'module_name'"),
        ({"module_name": [("haed", None)]}, "no module 'haed'.*nearest are 'head'"),
        ({"module_name_regex": [("stme.*", None)]}, "no module's name. The nearest are 'stem"),
        ({"module_name_regex": [("(", None)]}, "is no pattern"),
        ({"object_type": [nn.Linear]}, "takes a list of"),
        ({"": "x86"}, "must have activation"),
    ],
)
def test_a_bad_rule_is_refused(rules, message):
    with pytest.raises(DbrError, match=message):
        prepare(Mixed(), rules, (images(),))


def test_a_rule_that_matches_no_op_is_reported():
    with pytest.warns(DbrWarning, match="Conv1d matches no op.*nearest are 'Conv2d'"):
        prepare(Mixed(), {"": X86, "object_type": [(nn.Conv1d, None)]}, (images(),))


@pytest.mark.parametrize("qat", [False, True])
def test_the_model_and_the_random_state_are_untouched(qat):
    model = Mixed().train()
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    prepared = prepare(model, {"": X86}, (images(),), qat=qat)
    assert torch.equal(torch.get_rng_state(), random)
    assert (type(model), type(model.head), model.training) == (Mixed, nn.Linear, True)
    assert isinstance(prepared, Mixed)
    assert prepared.training == qat
    for version in (model, prepared):
        assert all(torch.equal(version.state_dict()[name], x) for name, x in before.items())
    with pytest.raises(DbrError, match=r"never reached 'stem\.0', 'conv', 'head'"):
        convert(prepared)


def test_in_place_returns_the_same_model_and_a_failure_leaves_it_float():
    torch.manual_seed(0)
    model = Mixed().eval()
    expected = model(images())
    with pytest.raises(RuntimeError, match="channels"):
        prepare(model, {"": X86}, (torch.randn(1, 5, 6, 6),), inplace=True)
    assert type(model) is Mixed
    assert prepare(model, {"": X86}, (images(),), inplace=True) is model
    assert convert(observe(model, (images(),), (images(), True)), inplace=True) is model
    assert 25 < decibels(expected, model(images())) < 70


def test_a_branch_that_no_data_took_is_an_error_or_float_on_request():
    torch.manual_seed(0)
    model = Mixed().eval()
    prepared = observe(prepare(model, {"": X86}, (images(),)), (images(),))
    with pytest.raises(DbrError, match=r"never reached 'rare'.*unreached='float'"):
        convert(prepared)
    int8 = convert(prepared, unreached="float")
    assert precisions(int8)["rare"] == "float"
    with pytest.warns(DbrWarning, match="'rare' runs in float"):
        assert decibels(model(images(), True), int8(images(), True)) > 25


def test_the_wrong_kind_of_model_is_refused():
    prepared = mixed()
    for call, message in (
        (lambda: prepare(prepared, {"": X86}, (images(),)), "quantized already"),
        (lambda: prepare(Mixed(), {"": X86}, [images()]), "must be a tuple"),
        (lambda: convert(Mixed()), "that is neither"),
        (lambda: convert(prepared.stem), "part of one"),
        (lambda: convert(convert(prepared)), "converted already"),
    ):
        with pytest.raises(DbrError, match=message):
            call()


def test_the_summary_prints_a_total():
    assert str(summary(mixed())).endswith("7 of 7 ops and 100.0% of the weights are int8.")
