"""Linear, pooling, embedding, recurrent and attention layers, over randomly drawn arguments."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

import quant_qat_modules as qat
from comparing import COARSE, MAX, behaviour, off, on_grid, quantizers, switched
from quant_observers import get_qconfig

flags = st.booleans()


def both(name, *args, qconfig=COARSE, **kwargs):
    """The quantized layer and the float one, with the same weights."""
    torch.manual_seed(0)
    plain = getattr(nn, name)(*args, **kwargs)
    for parameter in plain.parameters():
        parameter.data.normal_(std=0.5)
    layer = getattr(qat, name)(*args, **kwargs, qconfig=qconfig)
    layer.load_state_dict(plain.state_dict())
    return layer, plain


def with_rounded_weights(plain):
    for name, parameter in plain.named_parameters():
        if "weight" in name:
            parameter.data = on_grid(parameter.data, 3, dims=(1,))
    return plain


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@given(bias=flags, shape=st.lists(st.integers(0, 3), max_size=3))
def test_linear(bias, shape):
    (layer, plain), x = both("Linear", 5, 3, bias), noise(*shape, 5)
    assert_close(behaviour(off(copy.deepcopy(layer)), x), behaviour(plain, x))
    assert_close(layer(x), with_rounded_weights(plain)(on_grid(x, 7) if x.numel() else x))


@pytest.mark.parametrize("size", [1, (2, None)])
def test_pooling_averages_the_quantized_input(size):
    (layer, plain), x = both("AdaptiveAvgPool2d", size), noise(2, 3, 5, 5)
    assert_close(layer(x), plain(on_grid(x, 7)))
    assert_close(behaviour(off(layer), x), behaviour(plain, x))


tables = st.fixed_dictionaries(
    {
        "padding_idx": st.sampled_from([None, 0, -1]),
        "max_norm": st.sampled_from([None, 0.7]),
        "norm_type": st.sampled_from([1.0, 2.0]),
    }
)
gradient_modes = st.sampled_from([{}, {"sparse": True}, {"scale_grad_by_freq": True}])
INDICES = torch.tensor([[0, 2, 2], [6, 1, 2]])


def check_table(layer, plain, *call):
    assert_close(behaviour(off(copy.deepcopy(layer)), *call), behaviour(plain, *call))
    actual = behaviour(layer, *call)
    assert_close(layer.weight, plain.weight)  # With what max_norm did to it.
    plain.max_norm = None
    assert_close(actual, behaviour(with_rounded_weights(plain), *call))


@given(tables, gradient_modes)
def test_embedding(options, gradient):
    check_table(*both("Embedding", 7, 4, **options, **gradient), INDICES)


@given(tables, gradient_modes, st.sampled_from(["sum", "mean", "max"]), flags, flags)
def test_embedding_bag(options, gradient, mode, last_offset, ragged):
    options = {**options, **({} if mode == "max" else gradient)}
    pair = both("EmbeddingBag", 7, 4, mode=mode, include_last_offset=last_offset, **options)
    call = (INDICES.flatten(), torch.tensor([0, 1, 6])) if ragged else (INDICES, None)
    check_table(*pair, *call, noise(*call[0].shape) if mode == "sum" else None)


def test_a_sparse_embedding_keeps_its_sparse_gradient_and_can_learn_its_scales():
    layer = qat.Embedding(7, 4, sparse=True, qconfig=get_qconfig("x86", learnable=True))
    layer(INDICES).square().sum().backward()
    assert layer.weight.grad.is_sparse
    assert layer.weight_quantizer.log2_gain.grad.nonzero().flatten().tolist() == [0, 1, 2, 6]


def test_from_pretrained_gives_a_quantized_embedding():
    table = torch.randn(7, 4)
    assert_close(qat.Embedding.from_pretrained(table)(INDICES), on_grid(table, 127, (1,))[INDICES])


@pytest.mark.filterwarnings("ignore:(dropout option|LSTM with projections)")
@given(
    name=st.sampled_from(["LSTM", "GRU"]),
    options=st.fixed_dictionaries(
        {
            "num_layers": st.integers(1, 3),
            "bias": flags,
            "batch_first": flags,
            "bidirectional": flags,
            "dropout": st.sampled_from([0, 0.4]),
        }
    ),
    projected=flags,
    form=st.sampled_from(["batched", "unbatched", "packed", "packed unsorted"]),
    with_state=flags,
    training=flags,
)
@settings(max_examples=100)
def test_with_quantization_off_a_recurrent_layer_is_the_float_one(
    name, options, projected, form, with_state, training
):
    if projected and name == "LSTM":
        options = {**options, "proj_size": 2}
    layer, plain = (module.train(training) for module in both(name, 3, 4, **options))
    if form.startswith("packed"):
        lengths = [4, 2, 1] if form == "packed" else [2, 1, 4]
        x = pack_sequence([noise(n, 3) for n in lengths], enforce_sorted=form == "packed")
    else:
        x = noise(5, 2, 3) if form == "batched" else noise(5, 3)
    state = None
    if with_state:
        final = plain(x)[1]
        state = tuple(noise(*s.shape) for s in final) if name == "LSTM" else noise(*final.shape)
    assert_close(behaviour(off(layer), x, state), behaviour(plain, x, state), atol=1e-4, rtol=1e-4)
    if form == "packed unsorted":
        assert_close(layer(x)[0][1:], plain(x)[0][1:])


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_every_weight_and_the_input_of_every_recurrent_layer_is_quantized(name):
    layer, plain = both(name, 8, 4, num_layers=2, bidirectional=True)
    weights, expected = with_rounded_weights(plain).state_dict(), (x := noise(5, 2, 8))
    for suffix in ("_l0", "_l1"):
        single = getattr(nn, name)(8, 4, bidirectional=True)
        single.load_state_dict(
            {k.replace(suffix, "_l0"): v for k, v in weights.items() if suffix in k}
        )
        expected = single(on_grid(expected, 7))[0]
    assert_close(layer(x)[0], expected)


def test_a_state_of_the_wrong_shape_is_refused():
    with pytest.raises(RuntimeError, match=r"\(2, 3, 4\).*\(1, 3, 4\)"):
        qat.GRU(2, 4, num_layers=2)(noise(5, 3, 2), noise(1, 3, 4))


@given(
    options=st.fixed_dictionaries(
        {
            "num_heads": st.sampled_from([1, 2, 3]),
            "dropout": st.sampled_from([0, 0.3]),
            "bias": flags,
            "add_bias_kv": flags,
            "add_zero_attn": flags,
            "kdim": st.sampled_from([None, 5]),
            "vdim": st.sampled_from([None, 2]),
            "batch_first": flags,
        }
    ),
    call=st.fixed_dictionaries({"need_weights": flags, "average_attn_weights": flags}),
    batched=flags,
    mask=st.sampled_from([None, "2d", "3d"]),
    padded=flags,
    as_bool=flags,
    training=flags,
)
@settings(max_examples=150)
def test_with_quantization_off_attention_is_the_float_one(
    options, call, batched, mask, padded, as_bool, training
):
    layer, plain = (m.train(training) for m in both("MultiheadAttention", 6, **options))

    def tokens(count, features):
        batch = (2, count) if options["batch_first"] else (count, 2)
        return noise(*(batch if batched else (count,)), features)

    def hiding(*shape):
        hidden = (torch.rand(shape) < 0.4).index_fill(-1, torch.tensor(0), False)
        return hidden if as_bool else torch.randn(shape).masked_fill(hidden, -math.inf)

    inputs = tokens(3, 6), tokens(4, plain.kdim), tokens(4, plain.vdim)
    if mask:
        heads = [(1 + batched) * plain.num_heads] * (mask == "3d")
        call = {**call, "attn_mask": hiding(*heads, 3, 4)}
    if padded:
        call = {**call, "key_padding_mask": hiding(*[2] * batched, 4)}
    actual, expected = behaviour(off(layer), *inputs, **call), behaviour(plain, *inputs, **call)
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kdim", [None, 5])
def test_all_four_projections_of_attention_are_quantized(kdim):
    layer, plain = both("MultiheadAttention", 6, 2, kdim=kdim)
    inputs = noise(3, 2, 6), noise(4, 2, plain.kdim) * 9, noise(4, 2, 6) / 9
    out_proj = copy.deepcopy(with_rounded_weights(plain).out_proj)
    plain.out_proj.weight.data, plain.out_proj.bias.data = torch.eye(6), torch.zeros(6)
    mixed = plain(*(on_grid(x, 7) for x in inputs))[0]
    assert_close(layer(*inputs)[0], out_proj(on_grid(mixed, 7)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"attn_mask": torch.zeros(1, 3)}, r"attn_mask must have shape \(3, 3\)"),
        ({"key_padding_mask": torch.zeros(3, 2)}, r"key_padding_mask must have shape \(2, 3\)"),
        ({"attn_mask": torch.zeros(3, 3, dtype=torch.int64)}, "bool or float"),
        ({"is_causal": True}, "Pass attn_mask"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(call, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        qat.MultiheadAttention(4, 2)(*[noise(3, 2, 4)] * 3, **call)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("padding", [None, torch.arange(5) >= torch.tensor([[5], [2]])])
def test_the_fast_paths_of_a_transformer_do_not_skip_quantization(padding):
    def encoder():
        torch.manual_seed(0)
        return nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
        ).eval()

    with qat.switch_on_quantization(qconfig=MAX):
        model = encoder()
    x = torch.randn(2, 5, 8)
    with torch.no_grad():
        expected, actual = (m(x, src_key_padding_mask=padding) for m in (encoder(), model))
        assert 1e-4 < (actual - expected).abs().max() < 0.1
        assert all(q.observer.max_val.isfinite().all() for q in quantizers(model).values())
        assert_close(off(model)(x, src_key_padding_mask=padding), expected)
    real = slice(None) if padding is None else ~padding
    slow = switched(model)(x, src_key_padding_mask=padding)  # With gradients, nothing is nested.
    assert_close(slow[real], actual[real])
