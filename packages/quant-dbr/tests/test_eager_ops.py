"""Each kind of op: the simulation is near float, and the converted model is the simulation."""

import pytest
import torch
from torch import nn, randn
from torch.nn import functional

from eager_nets import DEVICES, X86, Code, both, decibels, norm, precisions
from quant_dbr import DbrWarning, summary
from quant_observers import get_qconfig

pytestmark = pytest.mark.filterwarnings("ignore:int8 is emulated")
IDS = torch.tensor([[1, 0, 7], [3, 3, 9]])


def first(layer, *inputs):
    return Code(lambda self, *x: self.layer(*x)[0], layer=layer), *inputs


def tied():
    table, head = nn.Embedding(10, 8), nn.Linear(8, 10)
    head.weight = table.weight
    return nn.Sequential(table, nn.Tanh(), head), IDS


def on(function, shape, *inputs):
    return Code(lambda self, *x: function(self.w, *x), w=randn(shape)), *inputs


CASES = {
    "linear": lambda: (nn.Linear(9, 5), randn(2, 3, 9)),
    "linear of a vector": lambda: (nn.Linear(9, 5, bias=False), randn(9)),
    "conv1d": lambda: (nn.Conv1d(4, 6, 3, 2, 1), randn(2, 4, 9)),
    "conv2d unbatched": lambda: (nn.Conv2d(4, 6, 3, groups=2), randn(4, 7, 7)),
    "conv2d same": lambda: (nn.Conv2d(3, 6, (2, 4), padding="same"), randn(2, 3, 7, 7)),
    "conv2d reflect": lambda: (nn.Conv2d(3, 4, 3, 1, 1, padding_mode="reflect"), randn(2, 3, 5, 5)),
    "conv3d": lambda: (nn.Conv3d(2, 4, 3, padding=1), randn(2, 2, 4, 4, 4)),
    "transposed": lambda: (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), randn(2, 4, 5, 5)),
    "embedding": lambda: (nn.Embedding(10, 8, padding_idx=0), IDS),
    "embedding max_norm": lambda: (nn.Embedding(10, 8, max_norm=1), IDS),
    "bag": lambda: (nn.EmbeddingBag(10, 8, padding_idx=3), IDS),
    "bag offsets": lambda: (
        nn.EmbeddingBag(10, 8, mode="sum"),
        *(IDS.flatten(), torch.tensor([0, 2, 2]), randn(6)),
    ),
    "lstm": lambda: first(nn.LSTM(6, 8, 2, proj_size=4, bidirectional=True), randn(5, 2, 6)),
    "gru": lambda: first(nn.GRU(6, 8, batch_first=True), randn(2, 5, 6)),
    "attention": lambda: first(nn.MultiheadAttention(8, 2), *[randn(5, 2, 8)] * 3),
    "cross attention": lambda: first(
        nn.MultiheadAttention(8, 2, kdim=4, vdim=6), randn(5, 2, 8), randn(3, 2, 4), randn(3, 2, 6)
    ),
    "encoder": lambda: (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2),
        *(randn(2, 4, 8), None, torch.tensor([[False] * 4, [False, False, True, True]])),
    ),
    "tied": tied,
    "shared": lambda: (nn.Sequential(*[nn.Linear(8, 8), nn.Tanh()] * 2), randn(4, 8)),
    "F.linear": lambda: on(lambda w, x: functional.linear(x, weight=w), (5, 9), randn(3, 9)),
    "x @ w": lambda: on(lambda w, x: x @ w, (9, 5), randn(2, 3, 9)),
    "x @ w.T": lambda: on(lambda w, x: x @ w.T, (5, 9), randn(3, 9)),
    "w @ x": lambda: on(lambda w, x: w @ x, (5, 9), randn(2, 9, 3)),
    "addmm": lambda: on(
        lambda w, b, x: torch.addmm(b, x, w, beta=2, alpha=3), (9, 5), randn(3, 5), randn(3, 9)
    ),
    "chunks": lambda: on(
        lambda w, x: sum(functional.linear(x, part) for part in w.chunk(2)), (8, 9), randn(3, 9)
    ),
    "F.conv2d": lambda: on(
        lambda w, x: functional.conv2d(x, w, padding=1), (4, 3, 3, 3), randn(2, 3, 5, 5)
    ),
    "F.conv_transpose1d": lambda: on(
        lambda w, x: functional.conv_transpose1d(x, w, stride=2), (3, 4, 3), randn(2, 3, 5)
    ),
    "F.embedding": lambda: on(lambda w, x: functional.embedding(x, w), (10, 8), IDS),
    "F.embedding_bag": lambda: on(lambda w, x: functional.embedding_bag(x, w), (10, 8), IDS),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("target", ["x86", "ncnn"])
@pytest.mark.parametrize("case", CASES)
def test_an_op_with_a_weight(case, target, device):
    torch.manual_seed(0)
    model, *inputs = (x if x is None else x.to(device) for x in CASES[case]())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        prepared, int8 = both(model.eval(), *inputs, config=get_qconfig(target, every_layer=True))
        assert 25 < decibels(model(*inputs), prepared(*inputs)) < 70
        assert decibels(prepared(*inputs), int8(*inputs)) > 90
    assert set(precisions(int8).values()) == {"int8"}
    assert summary(int8).int8_share == summary(prepared).int8_share == 1
    assert not [name for name, p in int8.named_parameters() if p.ndim > 1]


@pytest.mark.parametrize(
    ("function", "asked"),
    [
        (lambda self, a, b: a @ b.mT, torch.matmul),
        (lambda self, a, b: a + b, torch.add),
        (lambda self, a, b: a.clone().add_(b, alpha=2), "add"),
        (lambda self, a, b: a * b, torch.mul),
        (lambda self, a, b: torch.cat([a, b], 1), torch.cat),
    ],
    ids=["matmul", "add", "add_", "mul", "cat"],
)
def test_an_op_without_a_weight(function, asked):
    torch.manual_seed(0)
    model, inputs = Code(function), randn(2, 30, 30).unbind()
    prepared, int8 = both(model, *inputs, rules={"object_type": [(asked, X86)]})
    assert 25 < decibels(model(*inputs), prepared(*inputs)) < 60
    assert decibels(prepared(*inputs), int8(*inputs)) > 100
    [row] = summary(int8).rows
    assert row.precision == "int8"
    assert "emulated in float" in row.detail


def test_sums_stay_float_unless_asked_for():
    model = Code(lambda self, x: self.fc(x) + x, fc=nn.Linear(4, 4))
    assert precisions(both(model, randn(3, 4))[1]) == {"fc": "int8"}


def test_scales_per_token_survive_an_outlier():
    torch.manual_seed(0)
    model, x = nn.Linear(32, 32, bias=False), randn(20, 32)
    x[0, 0] = 300
    each, one = (both(model, x, config=get_qconfig("x86", per_token=on))[1] for on in (True, False))
    assert decibels(model(x)[1:], each(x)[1:]) > 35 > 15 > decibels(model(x)[1:], one(x)[1:])


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU, nn.GELU])
def test_a_convolution_takes_on_what_follows_it(activation, fuse):
    torch.manual_seed(0)
    depthwise = nn.Conv2d(8, 8, 3, 1, 1, groups=8)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), norm(8), activation(), depthwise, norm(8)).eval()
    x = randn(4, 3, 9, 9)
    prepared, int8 = both(model, x, fuse_modules=fuse)
    assert decibels(prepared(x), int8(x)) > 60
    assert type(int8(x)) is torch.Tensor
    assert int8(x).is_contiguous()
    detail = summary(int8).rows[0].detail
    assert ("fused with batch_norm" in detail) == fuse
    assert ("int8 output" in detail) == (fuse and activation is not nn.GELU)
    assert len(int8) == len(model)


def _detours(self, x, way):
    y = self.conv(x)
    z = self.bn(y)
    if way == "reads the convolution":
        return self.next(z.relu()) + y
    if way == "writes in between":
        z[:, 0] = 1
    if way == "writes to the convolution":
        y.mul_(2)
    if way == "views":
        return self.next(z.relu()).view(len(x), -1)
    if way == "keeps an alias":
        return self.next(functional.relu(z, inplace=True)) + z
    return self.next(z if way == "skips the activation" else z.relu())


@pytest.mark.parametrize(
    "way",
    [
        *("reads the convolution", "writes in between", "writes to the convolution"),
        *("views", "keeps an alias", "skips the activation"),
    ],
)
def test_fusion_stays_right_where_a_call_differs_from_the_example(way):
    torch.manual_seed(0)
    model = Code(_detours, conv=nn.Conv2d(3, 8, 3), bn=norm(8), next=nn.Conv2d(8, 8, 1)).eval()
    x = randn(2, 3, 7, 7)
    prepared, int8 = both(model, x, "as usual")
    assert "int8 output" in summary(int8).rows[0].detail
    assert decibels(prepared(x, way), int8(x, way)) > 60


@pytest.mark.parametrize(
    "write",
    [lambda x: x.mul_(0.5), lambda x: x.data.mul_(0.5), lambda x: x.numpy().fill(1)],
    ids=["in place", "data", "numpy"],
)
def test_an_input_that_is_written_to_between_two_layers_is_rounded_anew(write):
    def run(self, x):
        x = x.clone()
        before = self.fc(x)
        write(x)
        return before + self.fc(x)

    x = randn(4, 8)
    prepared, int8 = both(Code(run, fc=nn.Linear(8, 8)), x)
    assert decibels(prepared(x), int8(x)) > 90
    with torch.inference_mode():
        assert decibels(prepared(x), int8(x)) > 90


def test_hooks_see_what_the_layers_return():
    torch.manual_seed(0)
    model, x, seen = nn.Sequential(nn.Conv2d(3, 4, 3), norm(4), nn.ReLU()), randn(2, 3, 5, 5), []
    model[0].register_forward_hook(lambda layer, args, output: seen.append(output))
    prepared, int8 = both(model.eval(), x)
    seen.clear()
    assert decibels(prepared(x), int8(x)) > 90
    assert decibels(*seen) > 90


def test_what_stays_float_has_a_reason():
    def run(self, x):
        x = torch.einsum("bi,io->bo", functional.linear(self.fc(x), self.w.tanh()), self.w)
        return functional.scaled_dot_product_attention(*[self.cell(x)[None]] * 3)

    members = {"fc": nn.Linear(4, 4), "cell": nn.GRUCell(4, 4), "w": randn(4, 4)}
    rows = summary(both(Code(run, **members), randn(3, 4))[1]).rows
    reasons = {row.op: row.detail for row in rows if row.precision == "float"}
    assert "write it with matmul" in reasons["einsum"]
    assert "weight norm" in reasons["linear"]
    assert "no int8 form" in reasons["GRUCell"]
    assert "fused float" in reasons["scaled_dot_product_attention"]


def test_without_a_kernel_the_numbers_are_the_same_and_it_says_so():
    model, x = nn.Conv2d(3, 4, 3), randn(2, 3, 5, 5)
    prepared, int8 = both(model, x)
    with torch.backends.mkldnn.flags(enabled=False):
        with pytest.warns(DbrWarning, match="emulated in float"):
            assert decibels(prepared(x), int8(x)) > 90
        assert "emulated in float" in str(summary(int8))


def test_empty_and_misshapen_inputs_fare_as_in_float():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(4, 2))
    int8 = both(model, randn(2, 3, 3, 3))[1]
    assert int8(randn(0, 3, 3, 3)).shape == (0, 2)
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        int8(randn(2, 5, 3, 3))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        int8(randn(2, 3, 4, 4))
