"""The reader and writer of .param and .bin files, against ncnn."""

import ncnn
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quant_export_ncnn._ncnn.files import read_graph, write_graph
from quant_export_ncnn._ncnn.graph import Graph, Layer
from quant_export_ncnn._ncnn.param import format_param, parse_param
from toys import Toy, in_ncnn, noise, quantize

floats = st.floats(width=32, allow_nan=False, allow_infinity=False)
numbers = st.integers(-(2**31), 2**31 - 1) | floats
values = numbers | st.lists(numbers, max_size=4).map(tuple) | st.text("ab01,()*+ =", max_size=12)
INPUT = Layer("Input", "in0", (), ("in0",))


@given(st.dictionaries(st.integers(0, 31), values))
def test_params_round_trip_with_their_types(params):
    layers = [INPUT, Layer("Noop", "n", ("in0",), ("a", "b"), dict(sorted(params.items())))]
    assert repr(parse_param(format_param(layers))) == repr(layers)


@given(floats.filter(lambda x: abs(x) > 1e-37))
def test_ncnn_reads_back_the_very_float_that_was_written(value):
    scale = Layer("BinaryOp", "mul", ("in0",), ("out0",), {0: 2, 1: 1, 2: value})
    with ncnn.Net() as net:
        assert net.load_param_mem(format_param([INPUT, scale])) == 0
        net.load_model(ncnn.DataReaderFromEmpty())
        with net.create_extractor() as extractor:
            one = np.ones(1, np.float32)
            extractor.input("in0", ncnn.Mat(one).clone())
            assert np.array(extractor.extract("out0")[1])[0] == np.float32(value)


def test_infinity_becomes_a_number_that_ncnn_can_read():
    (layer,) = parse_param("7767517\n1 1\nClip c 0 1 a 0=-inf 1=inf\n")
    assert layer.params == {0: np.finfo("f").min, 1: np.finfo("f").max}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "does not begin"),
        ("7767517\n2 2\nInput a 0 1 a\n", "announces 2 layers and has 1"),
        ("7767517\n1 1\nReLU r 1 1 a b\n", "line 3: no earlier layer makes the blob 'a'"),
        ("7767517\n1 1\n\nInput a 0 2 a\n", "line 4: layer 'a' lists fewer"),
        ("7767517\n1 1\nInput a 0 1 a -23300=3,1,2\n", "line 3: the array"),
    ],
)
def test_a_damaged_param_names_the_line(text, message):
    with pytest.raises(ValueError, match=message):
        parse_param(text)


@pytest.mark.parametrize(("change", "message"), [(-1, "ends within"), (4, "4 bytes that no layer")])
def test_a_bin_must_end_with_its_last_layer(baseline, tmp_path, change, message):
    param = write_graph(read_graph(baseline / "model.param"), tmp_path / "m.param")
    data = param.with_suffix(".bin").read_bytes()
    assert data == (baseline / "model.bin").read_bytes()
    param.with_suffix(".bin").write_bytes((data + bytes(4))[: len(data) + change])
    with pytest.raises(ValueError, match=message):
        read_graph(param)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_int8_weights_of_any_length_are_padded_as_ncnn_expects(tmp_path, count):
    ones = np.ones(1, np.float32)
    arrays = {
        "weight": np.full(count, 2, np.int8),
        "bias": ones,
        "weight_inv_scales": ones,
        "input_inv_scale": ones,
    }
    layer = Layer("InnerProduct", "fc", ("in0",), ("out0",), {0: 1, 1: 1, 2: count, 8: 2}, arrays)
    param = write_graph(Graph([INPUT, layer]), tmp_path / "m.param")
    assert in_ncnn(param, np.full(count, 3, np.float32)) == 6 * count + 1


def test_float_layers_with_arrays_of_their_own_come_through(path, out):
    toy = Toy((1, 4, 6, 6))
    r = toy.random
    y = toy.op("PRelu", toy.conv(toy.x, 4, 6), r(6, 1, 1))
    y = toy.op("BatchNormalization", y, r(6), r(6), r(6), r(6) ** 2 + 1)
    y = toy.op("Mul", toy.op("InstanceNormalization", y, r(6), r(6)), r(1, 6, 6, 6))
    y = toy.op("Conv", toy.op("Reshape", y, [1, 6, 36]), r(5, 6, 3), r(5))
    y = toy.op("LayerNormalization", toy.op("Transpose", y, perm=[0, 2, 1]), r(5), r(5))
    y = toy.op("Transpose", toy.op("Add", toy.op("MatMul", y, r(5, 7)), r(7)), perm=[1, 0, 2])
    y = toy.op(
        "LSTM", y, r(2, 12, 7), r(2, 12, 3), r(2, 24), hidden_size=3, direction="bidirectional"
    )
    y = toy.op("Reshape", toy.op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])
    report = quantize(toy.save(path, y), noise(4, 4, 6, 6), out)
    assert report["float_check"]["worst_sqnr_db"] > 80
    kinds = {layer.type for layer in read_graph(out / "model.param") if layer.arrays}
    assert kinds >= {
        "PReLU",
        "BatchNorm",
        "MemoryData",
        "LayerNorm",
        "LSTM",
    }
