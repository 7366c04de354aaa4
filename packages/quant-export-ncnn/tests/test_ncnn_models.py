"""A float ncnn model in place of ONNX. The files are written here without the product's help."""

import re
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quant_export_ncnn import QuantizeError, run
from quant_export_ncnn._frontends.ncnn import load_graph
from quant_export_ncnn._ncnn.files import read_graph, write_graph
from quant_export_ncnn._ncnn.graph import Graph, Layer
from toys import contents, in_ncnn, noise, quantize, sqnr, table_rows

PARAM = """7767517
6 6
Input         data         0 1 data 0=8 1=8 2=3
Convolution   conv_param_1 1 1 data a -23330=4,3,8,8,4 0=4 1=3 4=1 5=1 6=108
ReLU          same         1 1 a b
Convolution   same         1 1 b c 0=4 1=1 6=16
BinaryOp      add          2 1 b c d
InnerProduct  fc           1 1 d prob 0=5 1=1 2=1280
"""
# Small whole multiples, which float16 and a palette hold exactly.
WEIGHTS = [np.rint(noise(count, seed=count) * 16) / 64 for count in (108, 4, 16, 1280, 5)]


def save(folder, text=PARAM, form="float32"):
    def tagged(values):
        if form == "palette":
            levels = (np.arange(256, dtype="<f4") - 128) / 64
            return b"\1\0\0\0" + levels.tobytes() + (values * 64 + 128).astype("u1").tobytes()
        return struct.pack("<I", 0x01306B47 * (form == "float16")) + values.astype(form).tobytes()

    a, bias, b, fc, fc_bias = WEIGHTS
    (folder / "net.bin").write_bytes(
        tagged(a) + bias.tobytes() + tagged(b) + tagged(fc) + fc_bias.tobytes()
    )
    (folder / "net.param").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / "net.param"


def summary(graph):
    return [
        (x.name, x.inputs, x.params, {k: v.tolist() for k, v in x.arrays.items()}) for x in graph
    ]


def test_it_keeps_its_blob_names_and_its_result(tmp_path, out):
    data = noise(16, 3, 8, 8)
    report = quantize(save(tmp_path, form="float16"), data, out)
    assert [x["precision"] for x in report["layers"]] == ["int8"] * 3
    assert (report["inputs"][0]["ncnn_name"], report["float_check"]["against"]) == (
        "data",
        "the given model",
    )
    a, bias, b, fc, fc_bias = WEIGHTS
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(data[0], [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2)
    )
    y = np.maximum(
        np.einsum("chwij,ocij->ohw", windows, a.reshape(4, 3, 3, 3)) + bias[:, None, None], 0
    )
    expected = (
        fc.reshape(5, -1) @ (y + np.einsum("oc,chw->ohw", b.reshape(4, 4), y)).ravel() + fc_bias
    )
    assert sqnr(expected, in_ncnn(out / "model.param", data[0], "prob", "data")) > 25
    assert sqnr(expected, run(out, data[:1], use_float=True)[0]["prob"]) > 100
    assert sum("_param_" in key for key in table_rows(out)) == len(table_rows(out)) / 2 == 3


def test_a_renamed_layer_still_answers_to_its_name(tmp_path, out):
    report = quantize(save(tmp_path), noise(4, 3, 8, 8), out, keep_float="conv_param_1")
    assert [x["precision"] for x in report["layers"]] == ["float", "int8", "int8"]


def test_our_float_model_gives_what_its_onnx_did(baseline, samples, out):
    quantize(baseline / "float.param", samples, out)
    assert contents(out) == contents(baseline)


@pytest.mark.parametrize(
    ("text", "form"),
    [
        (PARAM, "float16"),
        (PARAM, "palette"),
        (PARAM.replace("\n", "\r\n"), "float32"),
        (PARAM.replace("\n", "\n\n").replace(" ", "\t"), "float32"),
        (PARAM.rstrip().encode("utf-8-sig"), "float32"),
        (PARAM.encode("utf-16"), "float32"),
        (PARAM.replace("6 6", "6 9\n# Edited by hand"), "float32"),
    ],
)
def test_it_is_read_however_it_was_saved(tmp_path, text, form):
    assert summary(load_graph(save(tmp_path, text, form))) == summary(load_graph(save(tmp_path)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("6 6", "6 5", "line 2 announces 5 blobs and has 6"),
        ("6 6", "6", "does not begin"),
        (" 1 1 a b", "", "line 5: a layer needs a type"),
        ("1 1 a b", "1 1 a a", "line 5: the blob 'a' is made twice"),
        ("1 1 b c", "1 1 b", "line 6: layer 'same' lists fewer blobs"),
        ("0=5", "0=", "line 8: '0=' is not a param"),
        ("0=5", "40=5", "line 8: '40=5' is not a param"),
        ("0=5", "0=5_0", "line 8: '5_0' is not a number"),
        ("0=5", "0=5.0", "layer 'fc' needs a whole number for param 0"),
        ("2=1280", "2=128", "bytes that no layer reads"),
        ("2=1280", "2=2000000000", "ends within the weight of layer 'fc'"),
        ("1=3 4=1", "1=5 4=1", "'conv_param_1' has 108 weights, which do not fit"),
        ("1=3 4=1", "1=3 3=0", "'conv_param_1' has a size, stride or count below 1"),
        ("6=16", "6=16 9=3", "'same' lacks the arguments of its activation"),
        ("ReLU ", "MyLayer ", "has layers that ncnn lacks: MyLayer"),
        ("0=8 1=8", "0=9 1=9", r"'fc'.* needs 256 inputs.*--shape"),
        ("0=8", "0=8.5", r"net\.param.*'data' needs a whole number for param 0"),
        ("0=8", "0=80000000", "'data' states a size past the limit"),
        ("2=3", "2=4", r"needs 3 inputs and gets \[4, 8, 8\]"),
    ],
)
def test_an_inconsistent_model_is_refused_with_the_line_or_layer(tmp_path, out, old, new, message):
    (tmp_path / "t").write_text("fc 1.0\n")
    with pytest.raises(QuantizeError, match=message):
        quantize(save(tmp_path, PARAM.replace(old, new)), None, out, table=tmp_path / "t")
    assert not out.exists()


def test_the_wrong_files_are_refused(baseline, samples, tmp_path, out):
    with pytest.raises(QuantizeError, match=r"has the int8 layer"):
        quantize(baseline / "model.param", samples, out)
    with pytest.raises(QuantizeError, match=r"Give the \.param beside it"):
        quantize(baseline / "float.bin", samples, out)
    with pytest.raises(QuantizeError, match="ppq reads only ONNX"):
        quantize(baseline / "float.param", samples, out, engine="ppq")
    save(tmp_path).rename(tmp_path / "model.param")
    with pytest.raises(QuantizeError, match=r"There is no file .*model\.bin"):
        quantize(tmp_path / "model.param", samples, out)
    (tmp_path / "net.bin").rename(tmp_path / "model.bin")
    with pytest.raises(QuantizeError, match=r"model\.param would be written over"):
        quantize(tmp_path / "model.param", samples, tmp_path)


@given(
    st.lists(
        st.tuples(st.integers(1, 5), st.integers(1, 3), st.booleans(), st.booleans()), max_size=4
    )
)
def test_weights_round_trip_through_the_files(tmp_path_factory, sizes):
    layers = [Layer("Input", "0", (), ("0",))]
    for index, (outputs, taps, has_bias, is_int8) in enumerate(sizes, 1):
        weight = noise(outputs * taps, seed=index) * 20
        arrays = {"weight": weight.astype(np.int8) if is_int8 else weight}
        arrays |= {"bias": noise(outputs)} if has_bias else {}
        arrays |= (
            {"weight_inv_scales": noise(outputs), "input_inv_scale": noise(1)} if is_int8 else {}
        )
        params = {0: outputs, 1: int(has_bias), 2: weight.size, 8: 2 * is_int8}
        layers.append(
            Layer("InnerProduct", "fc", layers[-1].outputs, (str(index),), params, arrays)
        )
    param = write_graph(Graph(layers), tmp_path_factory.getbasetemp() / "round.param")
    assert summary(read_graph(param)) == summary(layers)


@given(st.integers(0, len(PARAM)), st.integers(0, 12), st.text('-=.,e019 \n"x', max_size=4))
def test_a_damaged_param_is_read_or_refused(tmp_path_factory, start, length, new):
    text = PARAM[:start] + new + PARAM[start + length :]
    try:
        graph = load_graph(save(tmp_path_factory.getbasetemp(), text))
    except QuantizeError as error:
        refusal = str(error)
    else:
        assert sum(x.size for layer in graph for x in layer.arrays.values()) == sum(
            map(len, WEIGHTS)
        )
        return
    assert re.search(r"line \d|layer |does not begin|no layer reads", refusal)
