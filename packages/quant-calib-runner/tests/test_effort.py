"""The search, the ranking of layers, and the warning of a ruined result."""

import copy

import pytest
import torch
from torch import nn

from nets import Net, batches, state
from quant_calib_runner import CalibrationError, CalibrationWarning, calibrate, sensitivity
from quant_calib_runner._kept import Kept
from quant_observers import SqnrMeter, get_qconfig

pytestmark = pytest.mark.filterwarnings("error::quant_calib_runner.CalibrationWarning")
_needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
DEVICES = ["cpu", pytest.param("cuda", marks=_needs_cuda)]
NCNN = get_qconfig("ncnn")


class Layer(nn.Linear):
    """Not of quant-qat-modules: the names of its quantizers are all that the search needs."""

    def __init__(self, inputs, outputs, qconfig):
        super().__init__(inputs, outputs)
        self.input_quantizer, self.weight_quantizer = qconfig.activation(), qconfig.weight()

    def forward(self, x):
        weight = self.weight_quantizer(self.weight)
        return nn.functional.linear(self.input_quantizer(x), weight, self.bias)


def outlying(qconfig=NCNN, size=300):
    """Two channels of the second layer's input are far above the rest, and matter no more."""
    torch.manual_seed(0)
    model = nn.Sequential(Layer(16, 32, qconfig), nn.ReLU(), Layer(32, 8, qconfig))
    with torch.no_grad():
        model[0].weight[:2] *= size
        model[2].weight[:, :2] /= size
        model[2].bias.zero_()
    return model


def tokens(count, seed=0):
    return torch.randn(count, 12, 16, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def lost(model):
    floats, meter, x = copy.deepcopy(model), SqnrMeter(), tokens(64, 1).to(model[0].weight)
    for layer in (floats[0], floats[2]):
        layer.input_quantizer.disable_fake_quant()
        layer.weight_quantizer.disable_fake_quant()
    meter.update(floats(x), model(x))
    return meter.db


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("effort", ["default", "best"])
def test_the_search_rescues_what_plain_calibration_warns_of(effort, device):
    model, data = outlying().to(device).train(), tokens(64).split(32)
    weights = [x.clone() for x in model.parameters()]
    with pytest.warns(CalibrationWarning, match=r"SQNR of only \d\.\d dB.*effort='default'"):
        plain = calibrate(model, data)
    assert lost(model) == pytest.approx(plain.sqnr_db, abs=1)
    before, report = state(model), calibrate(model, data, effort=effort)
    assert lost(model) > 30
    assert lost(model) == pytest.approx(report.sqnr_db, abs=3)  # From 16 samples.
    kept = [step for step in report.steps if step.kept]
    assert {"asymmetric activations", "range search with equalization"} <= {x.name for x in kept}
    assert kept[-1].sqnr_db > max(step.sqnr_db for step in kept) - 1  # For headroom.
    assert report.ranges["2.input_quantizer"].zero_point == -127
    assert "equalization" in str(report)
    assert all(map(torch.equal, weights, model.parameters()))
    assert (model.training, model[0].weight_quantizer.observer_enabled) == (True, True)
    calibrate(model, data, check=False)
    assert state(model) == before


def test_the_layer_at_fault_comes_first():
    calibrate(model := outlying(size=30), [tokens(64)])
    before, ranked = state(model), sensitivity(model, tokens(64).split(8))
    assert list(ranked) == ["2", "0"]
    assert ranked["2"] == pytest.approx(lost(model), abs=1)
    assert ranked["0"] > ranked["2"] + 10
    assert state(model) == before
    with pytest.raises(CalibrationError, match=r"'0' has no scale"):
        sensitivity(outlying(), [tokens(4)])
    with pytest.raises(CalibrationError, match="no float tensor"):
        sensitivity(model, [tokens(4)], forward=lambda model, x: model(x).argmax(-1))


def test_a_rare_peak_that_carries_the_output_is_not_clipped_and_one_that_does_not_is():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.needed, self.idle = NCNN.activation(), NCNN.activation()

        def forward(self, x):
            return self.needed(x + 0).amax(1), self.idle(x + 0).tanh()

    x = torch.randn(64, 20000, generator=torch.Generator().manual_seed(0))
    x[:, 0] = 60
    ranges = calibrate(Two(), [x], effort="default").ranges
    assert ranges["needed"].amax > 58
    assert ranges["idle"].amax < 35


def test_a_method_that_is_given_keeps_its_ranges():
    report = calibrate(outlying(size=1), [tokens(32)], effort="default", method="kl")
    assert not [step for step in report.steps[1:] if "range" in step.name]


def test_a_symmetric_grid_that_is_not_ncnns_stays_symmetric():
    class Config:
        weight = NCNN.weight

        def activation(self):
            return type(NCNN.activation())()

    report = calibrate(outlying(Config(), size=1), [tokens(32)], effort="default")
    assert not any(x.zero_point.any() for x in report.ranges.values())


def test_batches_that_cannot_be_cut_are_used_whole():
    def time_first(model, x):
        return model(x).cumsum(0).flip(0)

    data = tokens(64).split(16)
    assert calibrate(outlying(), data, effort="default", forward=time_first).sqnr_db > 25
    with pytest.warns(CalibrationWarning, match="two batches or more"):
        calibrate(outlying(size=1), data[:1], effort="default", forward=time_first)


def test_without_gradients_the_rest_is_still_searched():
    with pytest.warns(CalibrationWarning, match="Only the min-max ranges were tried"):
        calibrate(
            model := outlying(),
            [tokens(64)],
            effort="default",
            forward=torch.no_grad()(lambda m, x: m(x)),
        )
    assert lost(model) > 30


def test_in_inference_mode_the_result_can_still_be_trained():
    model = outlying()
    with torch.inference_mode():
        calibrate(model, [tokens(64)], effort="default")
    model(tokens(2)).sum().backward()
    assert model[0].weight.grad.any()


def test_a_failure_in_the_search_leaves_the_calibrated_ranges():
    def failing(model, x):
        if model[2].input_quantizer.channel_scale is not None:
            raise KeyboardInterrupt
        return model(x)

    model, plain = outlying(), outlying()
    calibrate(plain, [tokens(64)], check=False)
    with pytest.raises(KeyboardInterrupt):
        calibrate(model, [tokens(64)], effort="default", forward=failing)
    assert state(model) == state(plain)


def test_chance_and_state_are_not_taken_for_ruin():
    calls = []

    def counting(model, x):
        calls.append(x)
        return model(x) * len(calls)

    assert calibrate(Net(), batches(), forward=lambda m, x: m(x) + 9 * torch.randn(4)).sqnr_db > 30
    assert calibrate(Net(), batches(1), forward=counting).sqnr_db is None
    calibrate(Net(), batches(2), forward=counting, check=False)
    assert len(calls) == 4 + 2
    with pytest.raises(CalibrationError, match="effort='high'"):
        calibrate(Net(), batches(), effort="high")


def test_the_kept_batches_come_from_all_of_the_data_and_fit_their_room():
    by_count, by_room = Kept(32, 2**20), Kept(32, 100)
    for number in range(1000):
        for kept in (by_count, by_room):
            kept.add(torch.full((4, 2), float(number)))
    numbers = [int(batch[0, 0]) for batch in by_count.batches]
    assert (len(numbers), len(by_room.batches)) == (8, 3)
    assert max(numbers) - min(numbers) > 500


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.memory = outlying(), nn.GRU(8, 8, batch_first=True)

    def forward(self, x):
        return self.memory(self.layers(x))[0]


def test_a_recurrent_model_is_searched_whatever_the_precision_of_cudnn():
    def scales():
        calibrate(model := Recurrent(), tokens(64).split(32), effort="default")
        return [model.layers[i].input_quantizer.scale for i in (0, 2)]

    usual, cudnn = scales(), torch.backends.cudnn
    before, cudnn.conv.fp32_precision = cudnn.conv.fp32_precision, "ieee"
    try:
        assert scales() == usual
    finally:
        cudnn.conv.fp32_precision = before
    assert cudnn.enabled
    assert cudnn.allow_tf32  # It raises if the two settings are left apart, as torch.export does.
