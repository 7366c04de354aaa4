"""Each form of batch reaches the model as it should, or says what to do."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from weakref import WeakSet

import pytest
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset

from nets import Net, batches, counted, scales
from quant_calib_runner import CalibrationError, CalibrationWarning, calibrate, collect_stats
from quant_observers import MinMaxObserver

A, B, LABEL = torch.full((5, 3), 1.0), torch.full((5, 3), 2.0), torch.full((5,), 9)
Pair = namedtuple("Pair", "image label")


@dataclass(frozen=True)
class Fields:
    a: Tensor
    b: Tensor
    label: Tensor = LABEL


class Recorder(nn.Module):
    def __init__(self):
        super().__init__()
        self.observer = MinMaxObserver()

    def record(self, *arguments):
        self.observer(A)
        self.got = arguments


class One(Recorder):
    def forward(self, x):
        self.record(x)


class Two(Recorder):
    def forward(self, a, b):
        self.record(a, b)


class Optional(Recorder):
    def forward(self, a=None, b=None, **kwargs):
        self.record(a, b, kwargs)


class Whole(Recorder):
    def forward(self, batch):
        self.record(batch)


class Detector(Recorder):
    def forward(self, images: list[Tensor], targets=None):
        self.record(images, targets)


IMAGES = [torch.ones(3, 4, 4), torch.ones(3, 6, 2)]
FORMS = {
    "tensor": (One, A, (A,), 5),
    "array": (One, A.numpy(), (A,), 5),
    "pair": (One, (A, LABEL), (A,), 5),
    "pair as a list": (One, [A, B], (A,), 5),
    "named pair": (One, Pair(A, LABEL), (A,), 5),
    "label and path": (One, (A, LABEL, ["a.jpg"] * 5), (A,), 5),
    "image and label by name": (One, {"label": LABEL, "image": A, "file": ["a"] * 5}, (A,), 5),
    "two inputs": (Two, (A, B), (A, B), 5),
    "two inputs and a label": (Two, (A, B, LABEL), (A, B), 5),
    "nested inputs": (Two, ((A, B), LABEL), (A, B), 5),
    "dict": (Two, {"b": B, "a": A, "label": LABEL}, (A, B), 5),
    "dict and label": (Two, ({"b": B, "a": A}, LABEL), (A, B), 5),
    "dataclass": (Two, Fields(A, B), (A, B), 5),
    "label is no optional input": (Optional, (A, LABEL), (A, None, {}), 5),
    "keywords": (Optional, UserDict(a=A, c=B, label=LABEL), (A, None, {"c": B}), 5),
    "whole dict": (Whole, {"a": {"b": [A]}, "y": B}, ({"a": {"b": [A]}, "y": B},), 5),
    "whole list": (Whole, [A, B, A], ([A, B, A],), 5),
    "images": (Detector, IMAGES, (IMAGES, None), 2),
    "images and targets": (Detector, (IMAGES, [{}, {}]), (IMAGES, None), 2),
}


@pytest.mark.filterwarnings("error::quant_calib_runner.CalibrationWarning")
@pytest.mark.parametrize("form", FORMS)
def test_a_batch_reaches_the_model(form):
    kind, batch, expected, samples = FORMS[form]
    model = kind()
    assert calibrate(model, [batch]).samples == samples
    torch.testing.assert_close(model.got, expected)


@pytest.mark.parametrize(
    ("kind", "batch", "message"),
    [
        (Optional, (A, B, LABEL), "3 items and Optional.forward needs 1"),
        (Two, (A,), "1 items and Two.forward needs 2"),
        (Two, {"a": A, "c": B}, "needs 'b', but the batch has 'a', 'c'"),
    ],
)
def test_an_unclear_batch_asks_for_forward(kind, batch, message):
    with pytest.raises(CalibrationError, match=f"{message}.*forward=lambda"):
        calibrate(kind(), [batch])


def test_a_tensor_that_the_model_does_not_get_is_named_once():
    with pytest.warns(CalibrationWarning, match="no argument for 'masks'") as caught:
        calibrate(Two(), [{"a": A, "b": B, "masks": A}] * 3)
    assert len(caught) == 1


def test_the_models_own_error_says_how_it_was_called():
    with pytest.raises(RuntimeError, match=r"(?s)shapes.*batch 0.*model\(batch\[0\]\).*forward="):
        calibrate(Net(), [(A, LABEL)])


def test_every_tensor_moves_to_the_models_device_and_the_batch_is_untouched(monkeypatch):
    monkeypatch.setattr("quant_calib_runner._loop.devices_of", lambda _: [torch.device("meta")])
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: None)
    monkeypatch.setattr("quant_calib_runner._loop.is_blank", lambda _: False)
    batch = UserDict(x=Pair([A.numpy()], Fields(A, B)), words=pack_sequence([A]), name="n")
    collect_stats(model := Whole(), [batch], forward=lambda model, batch: model(batch))
    (moved,) = model.got
    assert all(t.is_meta for t in (moved["x"].image[0], moved["x"].label.b, moved["words"].data))
    assert (type(moved), moved["name"], moved["words"].batch_sizes.is_cpu) == (UserDict, "n", True)
    assert batch["x"].label.b is B


def test_batch_size_and_order_change_no_scale():
    x = torch.cat(batches())
    loader = DataLoader(TensorDataset(x, torch.arange(96)), batch_size=7, shuffle=True)
    first, second = (scales(calibrate(Net().first, data).ranges) for data in (loader, [x]))
    assert first == second


def test_samples_may_differ_in_size():
    report = calibrate(layer := Net().first, [torch.ones(2, n, 4) for n in (1, 7, 3)])
    assert (report.samples, counted(layer.input_q)) == (6, 88)


def test_a_thousand_batches_leave_nothing_behind():
    alive, most = WeakSet(), []

    def stream():
        for _ in range(1000):
            alive.add(batch := torch.ones(1, 4))
            yield batch

    calibrate(Net(method="max").first, stream(), callback=lambda _: most.append(len(alive)))
    assert (len(most), max(most)) == (1000, 1)
