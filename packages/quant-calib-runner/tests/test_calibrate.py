"""What calibration does to a model, and what it leaves alone."""

import itertools
import math
import re
import sys
import time
from functools import partial

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao

import quant_calib_runner
from nets import Net, batches, counted, scales, state
from quant_calib_runner import (
    CalibrationError,
    CalibrationWarning,
    calibrate,
    collect_stats,
    compute_amax,
    disable_calibration,
)
from quant_observers import FakeQuantize, HistogramObserver, MinMaxObserver, get_qconfig

pytestmark = pytest.mark.filterwarnings("error::quant_calib_runner.CalibrationWarning")


def modes(model):
    names = ("training", "observer_enabled", "fake_quant_enabled")
    return [[getattr(module, name, None) for name in names] for module in model.modules()]


def test_the_public_names():
    assert quant_calib_runner.__all__ == [
        "CalibrationError",
        "CalibrationReport",
        "CalibrationWarning",
        "Progress",
        "QuantizerRange",
        "SearchStep",
        "calibrate",
        "collect_stats",
        "compute_amax",
        "disable_calibration",
        "load_stats",
        "save_stats",
        "sensitivity",
    ]


def test_ranges_are_those_of_the_float_model_in_eval_mode():
    model, data = Net(), batches()
    report = calibrate(model, data)
    assert model.norm.num_batches_tracked == 0
    expected = get_qconfig("x86").activation().observer
    for x in data:
        expected(model.norm.eval()(nn.Linear.forward(model.first, x)).relu())
    assert state(model.last.input_q.observer) == state(expected)
    entry = report.ranges["last.input_q"]
    assert entry.scale == model.last.input_q.scale == expected.calculate_qparams()[0]
    assert (entry.observed_amax, entry.amax) == (expected.max_val, 255 * entry.scale)


def test_calibrate_is_its_three_steps():
    whole, stepwise = Net(), Net()
    calibrate(whole, batches(), method="percentile", percentile=99)
    collect_stats(stepwise, batches())
    compute_amax(stepwise, "percentile", percentile=99)
    disable_calibration(stepwise)
    assert state(whole) == state(stepwise)


@pytest.mark.parametrize("learnable", [False, True])
def test_afterwards_the_model_quantizes_trains_and_keeps_its_scales(learnable):
    model, x = Net(learnable=learnable), batches()[0]
    with torch.inference_mode():
        calibrate(model, batches())
    before = state(model)
    assert not torch.equal(model.first(x), nn.Linear.forward(model.first, x))
    model.eval()(x * 100).sum().backward()
    assert state(model) == before
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_the_scale_of_a_weight_goes_on_following_it():
    model = Net()
    before = calibrate(model, batches()).ranges["last.weight_q"].scale
    model.last.weight.data /= 2
    model(batches()[0])
    assert torch.equal(model.last.weight_q.scale, before / 2)


def test_another_method_needs_no_data():
    model, data = Net(), batches(size=2000)
    calibrate(model, data)
    seen = set()
    for method in ("kl", "max", "percentile", "mse"):
        ranges = compute_amax(model, method)
        assert scales(ranges) == scales(calibrate(Net(), data, method=method).ranges)
        assert ranges["first.input_q"].method == method
        seen.add(model.first.input_q.scale.item())
    assert len(seen) == 4


def test_collecting_adds_up_and_calibrating_starts_afresh():
    model, data = Net(), batches()
    collect_stats(model, data[:2])
    collect_stats(model, data[2:4])
    calibrate(model, data[4:], reset=False)
    assert counted(model.first.input_q) == 6 * 64
    calibrate(model, data[:1])
    assert counted(model.first.input_q) == 64


def test_dropping_unused_statistics_gets_a_warning_at_the_callers_line():
    collect_stats(model := Net(), batches())
    with pytest.warns(CalibrationWarning, match="reset=False") as caught:
        calibrate(model, batches())
    assert caught[0].filename == __file__


def test_exactly_num_batches_are_drawn_and_used():
    model, drawn = Net(), itertools.count()
    report = calibrate(model, (batches()[0] for _ in drawn), num_batches=3)
    assert (report.batches, report.samples, next(drawn)) == (3, 48, 3)
    assert counted(model.first.input_q) == 3 * 64


@pytest.mark.parametrize("failure", [None, RuntimeError, KeyboardInterrupt])
def test_modes_switches_and_hooks_are_restored_and_after_a_failure_the_statistics(failure):
    model = Net()
    calibrate(model, batches(1))
    model.norm.eval()
    model.first.input_q.enable_observer()
    model.last.weight_q.enable_fake_quant(False)
    before = modes(model), state(model)

    def forward(model, batch):
        model.first(batch)
        if failure:
            raise failure

    if failure:
        with pytest.raises(failure):
            calibrate(model, batches(), forward=forward)
    else:
        collect_stats(model, batches(), forward=forward)
    assert modes(model) == before[0]
    assert (state(model) == before[1]) == bool(failure)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_no_global_state_is_touched_and_no_other_model(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")

    def snapshot():
        hooks = len(nn.modules.module._global_forward_pre_hooks)
        return sys.stdout, sys.stderr, hooks, torch.get_rng_state().tolist(), state(other)

    other, during = Net(), []
    before = snapshot()
    calibrate(Net(), batches(2), callback=lambda _: during.append(snapshot()))
    assert [*during, snapshot()] == [before] * 3
    assert torch.is_grad_enabled()
    assert re.search(r"Calibrating.*2/2.*samples/s", capsys.readouterr().err)
    calibrate(Net(), batches(2), progress=False)
    assert capsys.readouterr() == ("", "")


def test_time_is_split_into_data_and_compute(monkeypatch):
    clock, seen = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def taking(seconds, result):
        clock[0] += seconds
        return result

    report = calibrate(
        Net(),
        (taking(3, batch) for batch in batches(2)),
        forward=lambda model, batch: taking(1, model(batch)),
        callback=lambda progress: taking(100, seen.append(progress)),
    )
    assert [(p.samples, p.data_seconds, p.compute_seconds) for p in seen] == [
        (16, 3, 1),
        (32, 6, 2),
    ]
    assert str(report).endswith(
        "32 samples in 2 batches, 4.0 samples/s (data 6.0 s, compute 2.0 s)"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": []}, "no batches"),
        ({"data": iter([])}, "no batches"),
        ({"data": torch.ones(8, 4)}, r"Pass \[data\]"),
        ({"data": {"x": torch.ones(8, 4)}}, r"Pass \[data\]"),
        ({"data": "photos/"}, "DataLoader"),
        ({"data": torch.utils.data.TensorDataset(torch.ones(8, 4))}, "DataLoader"),
        ({"data": [torch.zeros(8, 4)] * 2}, "All 16 samples are zeros"),
        ({"num_batches": 7}, "num_batches=7, but the data gave only 6"),
        ({"num_batches": 7, "data": iter(batches())}, "only 6"),
        ({"num_batches": 0}, "num_batches=0"),
        ({"method": "aciq"}, "'aciq'.*'kl'"),
        ({"percentile": 0.99}, "from 50 to 100"),
        ({"method": "percentile", "percentile": 0.999}, "such as 99.99"),
        ({"unreached": "skip"}, "'float'"),
        ({"forward": "generate"}, "must be a function"),
        ({"model": nn.Linear(4, 4)}, "Linear holds no quantizers"),
        ({"model": Net(method="max"), "method": "kl"}, "needs a histogram"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(arguments, message):
    arguments = {"model": Net(), "data": batches(), **arguments}
    before = state(arguments["model"])
    with pytest.raises(CalibrationError, match=message):
        calibrate(**arguments)
    assert state(arguments["model"]) == before


def test_black_images_are_refused_even_when_normalised():
    black = torch.tensor([-2.1, -2.0, -1.8]).view(1, 3, 1, 1).expand(2, 3, 8, 8)
    with pytest.raises(CalibrationError, match="black images"):
        calibrate(FakeQuantize(), [(black, torch.arange(2))])
    assert calibrate(FakeQuantize(), [black, torch.randn(2, 3, 8, 8)]).samples == 4


def test_a_layer_that_saw_only_zeros_is_named():
    model = Net()
    model.norm.weight.data.zero_()
    with pytest.warns(CalibrationWarning, match="'last.input_q' saw nothing but zeros"):
        calibrate(model, batches())


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("qconfig", [None, ao.QConfig(ao.MinMaxObserver, ao.MinMaxObserver)])
def test_nan_names_the_layer_and_the_sample(qconfig, bad):
    data = batches()
    data[2][5, 1] = bad
    with pytest.raises(
        CalibrationError, match=r"'first.input_q' was given NaN.*sample 5 of batch 2"
    ):
        calibrate(Net(qconfig=qconfig), data)


def test_nan_that_the_model_makes_is_blamed_where_it_first_shows():
    model = Net()
    model.norm.running_var[0] = -1
    with pytest.raises(CalibrationError, match=r"^'last.input_q' was given NaN"):
        calibrate(model, batches())
    model.first.weight.data[0, 0] = math.nan
    with pytest.raises(CalibrationError, match=r"weight at 'first.weight_q'"):
        calibrate(model, batches())


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min])
def test_an_attention_mask_sets_no_range_and_is_reported(mask):
    model = nn.Sequential(FakeQuantize(MinMaxObserver()), nn.Softmax(-1))
    report = calibrate(model, [torch.tensor([[127.0, mask, mask]])])
    assert (report.ranges["0"].scale, report.ranges["0"].masked) == (1, 2)
    assert re.search(r"0 +MinMaxObserver +127 +127 +2 masked values", str(report))


def test_minus_infinity_that_is_no_mask_is_an_error_all_the_same():
    data = batches()
    data[1][0, 0] = -math.inf
    for model in (Net(), Net().first):  # It shows at the next quantizer, or in the output.
        with pytest.raises(CalibrationError, match=r"batch 1.*input_q' had been given -inf"):
            calibrate(model, data)


def test_an_observers_own_complaint_gets_the_layers_name():
    model = nn.ModuleDict({"q": get_qconfig("ncnn").weight().observer})
    with pytest.raises(CalibrationError, match=r"batch 1.*'q' failed.*3 channels"):
        calibrate(model, [torch.ones(2), torch.ones(3)], forward=lambda m, x: m["q"](x))


def test_an_unreached_branch_is_an_error_or_float_on_request():
    model, x = Net(branch=True), batches()[0]
    with pytest.raises(CalibrationError, match=r"'rare.input_q', 'rare.weight_q' saw no data"):
        calibrate(model, batches(), method="max")
    assert not model.first.input_q.observed_scale.any()
    assert model.first.input_q.observer.method == "mse"
    ranges = compute_amax(model, unreached="float")
    assert [entry.float_reason for entry in ranges.values()] == [None] * 4 + ["it saw no data"] * 2
    assert torch.equal(model.rare(x), nn.Linear.forward(model.rare, x))


def test_having_no_statistics_at_all_is_an_error_even_if_float_is_allowed():
    with pytest.raises(CalibrationError, match="collect_stats"):
        compute_amax(Net(), unreached="float")


def test_a_quantizer_that_was_switched_off_stays_so_and_is_listed():
    model = Net()
    model.last.input_q.enable_fake_quant(False)
    assert re.search("last.input_q.*float: it is switched off", str(calibrate(model, batches())))
    assert not model.last.input_q.fake_quant_enabled


def test_a_shared_quantizer_is_one_entry():
    shared = FakeQuantize(HistogramObserver())
    assert list(calibrate(nn.Sequential(shared, nn.ReLU(), shared), batches()).ranges) == ["0"]
    assert counted(shared) == 2 * 6 * 64


@pytest.mark.parametrize("wrap", [nn.DataParallel, partial(torch.compile, backend="eager")])
def test_a_wrapped_model_calibrates_under_its_own_names(wrap):
    wrapped = calibrate(wrap(Net()), [{"x": x} for x in batches()])
    assert scales(wrapped.ranges) == scales(calibrate(Net(), batches()).ranges)


def test_torchs_own_quantizers_work_and_are_not_given_a_default_scale():
    make = partial(ao.FakeQuantize, ao.MinMaxObserver, quant_min=0, quant_max=255)
    model = Net(branch=True, qconfig=ao.QConfig(make, make))
    with pytest.raises(CalibrationError, match=r"'rare\.input_q'"):
        calibrate(model, batches())
    calibrate(model, [torch.tensor([[0.0, 1, 2, 5100]])])
    report = calibrate(model, [torch.tensor([[0.0, 1, 2, 510]])])
    assert report.ranges["first.input_q"].amax == 510
    assert model.first.input_q(torch.tensor([2.5, 999])).tolist() == [2, 510]


class Peak:
    """A quantizer with no base class."""

    observer_enabled, fake_quant_enabled, peak = False, True, 0.0

    def enable_observer(self, enabled):
        self.observer_enabled = enabled

    def enable_fake_quant(self, enabled):
        self.fake_quant_enabled = enabled

    def __call__(self, x):
        if self.observer_enabled:
            self.peak = max(self.peak, float(x.abs().max()))
        return x.round() if self.fake_quant_enabled else x

    def calculate_qparams(self):
        return torch.tensor(self.peak / 127), torch.tensor(0)


def test_a_users_own_quantizer_works_through_the_protocol():
    model = nn.Module()
    model.own = Peak()
    with pytest.raises(CalibrationError, match=r"'own' gave the scale.*not finite and positive"):
        compute_amax(model)
    report = calibrate(model, [torch.tensor([63.5])], forward=lambda m, x: m.own(m.own(x)))
    assert scales(report.ranges) == {"own": [0.5]}
    assert (model.own.observer_enabled, model.own.fake_quant_enabled) == (False, True)


def test_a_users_own_module_that_was_never_called_is_named():
    class Unity(nn.Identity):
        def calculate_qparams(self):
            return torch.ones(1), torch.zeros(1)

    model = Net()
    model.spare = Unity()
    with pytest.raises(CalibrationError, match="'spare' saw no data"):
        calibrate(model, batches())
