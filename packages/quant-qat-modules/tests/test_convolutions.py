"""Convolutions, plain and with BatchNorm folded in, over randomly drawn arguments."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import quant_qat_modules as qat
from comparing import COARSE, MAX, behaviour, off, on_grid, randomize, switched
from quant_observers import MinMaxObserver, get_qconfig

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
PER_TENSOR = SimpleNamespace(activation=MinMaxObserver, weight=MinMaxObserver)


@dataclass
class Case:
    stem: str
    dims: int
    arguments: dict
    norm: dict
    sized: bool

    def conv(self, source=nn, **extra):
        torch.manual_seed(0)
        return getattr(source, f"{self.stem}{self.dims}d")(**self.arguments, **extra)

    def pair(self, **extra):
        conv = self.conv(**extra)
        bn = getattr(nn, f"BatchNorm{self.dims}d")(conv.out_channels, **self.norm, **extra)
        return Pair(conv, randomize(bn))

    @property
    def folding(self):
        return getattr(qat, f"{self.stem}Bn{self.dims}d")

    def call(self, dtype=torch.float32):
        """Arguments for forward: an input, and perhaps the greatest output size."""
        x = torch.randn(3, self.arguments["in_channels"], *[6] * self.dims, dtype=dtype)
        if not self.sized:
            return (x.requires_grad_(),)
        conv = self.conv()
        sizes = zip(conv(x.float()).shape[2:], conv.output_padding, conv.stride, strict=True)
        return x.requires_grad_(), [size - extra + stride - 1 for size, extra, stride in sizes]


class Pair(nn.Sequential):
    def forward(self, *args):
        return self[1](self[0](*args))


@st.composite
def cases(draw):
    transposed, dims, groups = draw(st.booleans()), draw(st.integers(1, 3)), draw(st.integers(1, 3))

    def per_axis(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(dims))

    arguments = {
        "in_channels": groups * draw(st.integers(1, 3)),
        "out_channels": groups * draw(st.integers(1, 3)),
        "kernel_size": per_axis(1, 3),
        "stride": per_axis(1, 3),
        "padding": per_axis(0, 2),
        "dilation": per_axis(1, 2),
        "groups": groups,
        "bias": draw(st.booleans()),
    }
    if transposed:
        arguments["output_padding"] = tuple(
            draw(st.integers(0, s - 1)) for s in arguments["stride"]
        )
    else:
        modes = ["zeros", "reflect", "replicate", "circular"]
        arguments["padding_mode"] = draw(st.sampled_from(modes))
        if named := draw(st.sampled_from([None, "same", "valid"])):
            arguments.update(padding=named, stride=1)
    norm = {
        "eps": draw(st.sampled_from([1e-5, 1e-3, 0.5])),
        "momentum": draw(st.sampled_from([0.1, 0.9, None])),
        "affine": draw(st.booleans()),
    }
    stem = "ConvTranspose" if transposed else "Conv"
    return Case(stem, dims, arguments, norm, sized=transposed and draw(st.booleans()))


def rounded_per_output_channel(conv, qmax):
    """One output channel at a time, from torch's documented weight layout."""
    weight, per_group = conv.weight.detach().clone(), conv.out_channels // conv.groups
    for channel in range(conv.out_channels):
        group, index = divmod(channel, per_group)
        taps = weight.chunk(conv.groups)[group][:, index] if conv.transposed else weight[channel]
        taps.copy_(on_grid(taps, qmax))
    return weight


@given(cases())
def test_with_quantization_off_a_convolution_is_the_float_one(case):
    call = case.call()
    assert_close(behaviour(off(case.conv(qat)), *call), behaviour(case.conv(), *call))


@given(cases())
def test_the_input_has_one_scale_and_each_output_channel_its_own(case):
    layer, expected, (x, *size) = case.conv(qat, qconfig=COARSE), case.conv(), case.call()
    expected.weight.data = rounded_per_output_channel(expected, 3)
    rounded = on_grid(x.detach(), 7).requires_grad_()
    assert_close(
        behaviour(layer, x, *size), behaviour(expected, rounded, *size), atol=1e-4, rtol=1e-4
    )
    assert len(layer.weight_quantizer.scale) == expected.out_channels


@given(cases(), st.sampled_from(["train", "eval", "frozen"]), st.booleans())
@settings(max_examples=100)
def test_with_quantization_off_a_folding_layer_is_the_float_pair(case, mode, zero_gamma):
    pair = case.pair(dtype=torch.float64)
    if zero_gamma and case.norm["affine"]:
        pair[1].weight.data[0] = 0
    layer = off(case.folding(**case.arguments, **case.norm, dtype=torch.float64))
    layer.load_state_dict(pair.state_dict())
    if mode != "train":
        pair.eval()
        layer.eval() if mode == "eval" else layer.freeze_bn_stats().train()
    for _ in range(2):
        call = case.call(torch.float64)
        assert_close(behaviour(layer, *call), behaviour(pair, *call))
    assert_close(layer.bn.state_dict(), pair[1].state_dict())


@given(cases(), st.sampled_from([COARSE, PER_TENSOR, get_qconfig("x86", learnable=True)]))
def test_in_eval_mode_a_folding_layer_is_its_fold_bit_for_bit(case, qconfig):
    layer, call = case.folding.from_float(case.pair(), qconfig), case.call()
    layer(*call)
    expected, folded = layer.eval()(*call), layer.fold()
    assert type(folded) is type(case.conv(qat))
    assert folded.input_quantizer is layer.input_quantizer
    assert folded.weight_quantizer is layer.weight_quantizer
    assert torch.equal(folded(*call), expected)


@given(cases())
def test_to_float_is_one_plain_convolution_whose_weight_is_the_one_that_was_rounded(case):
    pair, (x, *size) = case.pair().eval(), case.call()
    layer = case.folding.from_float(pair, COARSE)
    plain = layer.to_float()
    assert type(plain) is type(pair[0])
    assert list(plain.state_dict()) == ["weight", "bias"]
    assert_close(plain(x, *size), pair(x, *size), atol=1e-4, rtol=1e-4)
    plain.weight.data = rounded_per_output_channel(plain, 3)
    assert_close(layer(x, *size), plain(on_grid(x, 7), *size), atol=1e-4, rtol=1e-4)


@given(cases(), st.sampled_from([COARSE, PER_TENSOR]))
def test_training_rounds_the_weight_as_it_will_be_deployed(case, qconfig):
    pair, call = case.pair(), case.call()
    layer = case.folding.from_float(pair, qconfig)
    deployed, before_norm = copy.deepcopy(layer).eval()(*call), []
    statistics = copy.deepcopy(layer.bn).eval()
    layer.bn.register_forward_pre_hook(lambda _, args: before_norm.append(args[0]))
    layer(*call)
    assert_close(statistics(before_norm[0]), deployed, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("gamma", [0.0, 1e-42, 1e-25, 1e-12])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", [qat.ConvBn2d, qat.ConvTransposeBn1d])
@pytest.mark.parametrize("qconfig", [PER_TENSOR, get_qconfig("ncnn", learnable=True)])
def test_a_vanishing_gamma_gives_finite_outputs_and_gradients(qconfig, kind, frozen, gamma):
    torch.manual_seed(0)
    layer = kind(2, 3, 3, freeze_bn=frozen, qconfig=qconfig)
    layer.bn.weight.data[:2] = gamma
    layer.bn.bias.data[:] = 0.25
    x = torch.randn(4, 2, *[5] * len(layer.kernel_size), requires_grad=True)
    (y := layer(x)).mul(torch.randn_like(y) * 1e4).sum().backward()
    assert_close(y[:, :2], torch.full_like(y[:, :2], 0.25))
    assert all(tensor.grad.isfinite().all() for tensor in (x, *layer.parameters()))
    assert gamma or layer.bn.weight.grad.all()  # It can leave 0.


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("learnable", [False, True])
def test_a_zero_initialised_block_learns(learnable, frozen):
    torch.manual_seed(0)
    qconfig = get_qconfig("ncnn", method="max", learnable=learnable)
    layer = qat.ConvBn1d(2, 2, 1, freeze_bn=frozen, qconfig=qconfig)
    nn.init.zeros_(layer.bn.weight)
    x, optimizer = torch.randn(8, 2, 30), torch.optim.Adam(layer.parameters(), 0.02)
    for _ in range(100):
        optimizer.zero_grad()
        (error := (layer(x) * 10 - x).square().mean()).backward()
        optimizer.step()
    assert error < 0.01


def test_frozen_statistics_stay_frozen_through_train():
    model, x = nn.Sequential(layer := qat.ConvBn1d(2, 2, 1, qconfig=MAX)), torch.randn(4, 2, 9)
    model.apply(qat.freeze_bn_stats)
    model.eval().train()(x)
    layer.bn.train()  # As a loop over every BatchNorm would.
    assert torch.equal(model(x), layer.fold()(x))
    assert layer.bn.num_batches_tracked == 0
    qat.update_bn_stats(model.eval())
    model(x)
    assert layer.bn.num_batches_tracked == 0
    model.train()(x)
    assert layer.bn.num_batches_tracked == 1


def test_a_batch_norm_that_was_frozen_in_the_float_model_stays_frozen():
    pair = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2).eval())
    assert qat.ConvBn1d.from_float(pair, MAX).train().freeze_bn
    assert not qat.ConvBn1d.from_float(pair.eval(), MAX).train().freeze_bn
    assert not pair[1].training


def test_folding_leaves_the_layer_as_it_was():
    layer, x = qat.ConvTransposeBn2d(4, 6, 3, groups=2, bias=False).eval(), torch.randn(1, 4, 3, 3)
    expected = layer(x)
    switched(layer).fold().weight.data.zero_()
    assert layer.bias is None
    assert torch.equal(layer(x), expected)


def test_an_input_without_a_batch_axis_takes_an_output_size():
    layer = qat.ConvTranspose2d(2, 3, 3, stride=2, qconfig=MAX)
    assert layer(torch.randn(2, 4, 4), output_size=[10, 9]).shape == (3, 10, 9)
