"""Models that come out quantized as they are built."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import Conv2d as ImportedEarlier

import quant_qat_modules as qat
from comparing import COARSE, MAX
from quant_observers import HistogramObserver, MinMaxObserver
from quant_qat_modules import switch_on_quantization

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def _torch_nn_ends_as_it_was():
    def constructors():
        return [vars(kind).get("__init__") for kind in vars(nn).values() if isinstance(kind, type)]

    before = constructors()
    yield
    qat.deactivate()
    assert constructors() == before


def bits():
    """Of the weights of a layer built now."""
    layer = nn.Linear(2, 2)
    return layer.weight_quantizer.spec.bits if type(layer) is qat.Linear else None


def test_every_kind_of_layer_comes_out_quantized_with_the_same_weights():
    def build():
        torch.manual_seed(0)
        convs = [f"Conv{kind}{dims}d" for kind in ("", "Transpose") for dims in "123"]
        others = ["Linear", "Embedding", "EmbeddingBag", "LSTM", "GRU", "MultiheadAttention"]
        layers = [getattr(nn, n)(2, 2, 1) for n in convs] + [getattr(nn, n)(4, 2) for n in others]
        return nn.ModuleList([*layers, nn.AdaptiveAvgPool2d(1), ImportedEarlier(2, 2, 1)])

    with pytest.warns(UserWarning, match="stays float") as caught, switch_on_quantization():
        model = build()
    off = [
        type(x).__name__
        for x in model
        if not any(q.fake_quant_enabled for q in x.children() if hasattr(q, "spec"))
    ]
    warned = ["Conv3d", "ConvTranspose3d", "Embedding", "EmbeddingBag", "LSTM", "GRU"]
    assert [str(warning.message).split()[0] for warning in caught] == warned
    assert off == [*warned, "AdaptiveAvgPool2d"]
    plain = build()
    assert list(map(type, model)) == [getattr(qat, type(layer).__name__) for layer in plain]
    torch.testing.assert_close(list(model.parameters()), list(plain.parameters()))


def test_blocks_nest_and_restore_after_an_error():
    with switch_on_quantization(qconfig=COARSE):
        with switch_on_quantization(False):
            assert bits() is None
            with switch_on_quantization():
                assert bits() == 3
        with pytest.raises(TypeError), switch_on_quantization(qconfig=MAX):
            nn.Linear(bits(), "wide")
        assert bits() == 3
    assert bits() is None


def test_a_block_gives_its_config_to_quantized_layers_that_have_none():
    with switch_on_quantization(qconfig=COARSE):
        assert qat.Linear(2, 2).weight_quantizer.spec.bits == 3
        assert qat.MultiheadAttention(2, 1, qconfig=MAX).out_proj.weight_quantizer.spec.bits == 8


def test_a_block_leaves_existing_layers_copies_and_other_threads_alone():
    earlier = nn.Linear(2, 2)
    with switch_on_quantization(), ThreadPoolExecutor() as pool:
        copies = [earlier, copy.deepcopy(earlier), pickle.loads(pickle.dumps(earlier))]
        assert [type(layer) for layer in copies] == [nn.Linear] * 3
        assert pool.submit(bits).result() is None


def test_skip_init_works_in_a_block():
    with switch_on_quantization():
        layer = nn.utils.skip_init(nn.Linear, 2, 1, bias=False)
    nn.init.ones_(layer.weight)
    assert layer(torch.full((2,), 3.0)).item() == pytest.approx(6)


class Same(nn.Conv2d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (0, 1, 0, 1)))


@pytest.mark.parametrize(
    ("kind", "arguments"), [(Same, (2, 2, 2)), (nn.LSTMCell, (2, 2)), (nn.LazyLinear, (2,))]
)
def test_a_layer_that_stays_float_is_named(kind, arguments):
    with (
        switch_on_quantization(),
        pytest.warns(UserWarning, match=f"{kind.__name__} .*stays float"),
    ):
        layer = kind(*arguments)
    assert type(layer) is kind


def test_initialize_and_deactivate_need_no_block():
    qat.initialize(COARSE)
    qat.initialize()
    with switch_on_quantization(False):
        assert bits() is None
    with ThreadPoolExecutor() as pool:
        assert bits() == pool.submit(bits).result() == 3
    with switch_on_quantization():
        qat.deactivate()
        assert bits() == 8
    assert bits() is None


@pytest.mark.parametrize(
    ("method", "kind"), [("histogram", HistogramObserver), ("max", MinMaxObserver)]
)
def test_the_default_calibration_method(method, kind):
    qat.select_default_calib_method(method)
    assert bits() is None
    assert type(qat.Linear(2, 2).input_quantizer.observer) is kind
    qat.deactivate()
    qat.quantization_setup(calib_method=method)
    assert type(nn.Linear(2, 2).input_quantizer.observer) is kind


def test_bad_arguments_switch_nothing_on():
    with pytest.raises(ValueError, match="'entropy' must be 'histogram' or 'max'"):
        qat.quantization_setup("entropy")
    with pytest.raises(TypeError, match="get_qconfig"):
        qat.initialize("x86")
    with pytest.raises(TypeError, match="qconfig="), switch_on_quantization(MAX):
        pass
    assert bits() is None
