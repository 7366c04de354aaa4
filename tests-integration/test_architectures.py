"""Whole networks as torch exports them. Their weights are random, so they need no download."""

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional

from quant_export_ncnn import quantize, run
from shipping import ALL_INT8

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def sqnr(expected, actual):
    assert expected.shape == actual.shape
    expected = expected.detach().numpy()
    return 10 * np.log10(np.sum(expected**2) / np.sum((expected - actual) ** 2))


def settled(model, data):
    """Give each BatchNorm real statistics, and a gain that keeps a random network from chaos."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            nn.init.uniform_(module.weight, 0.3, 0.6)
            nn.init.uniform_(module.bias, 0.3, 0.6)
    model.train()(data)
    return model.eval()


@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "tf_efficientnet_lite0", "regnety_002"])
def test_classifiers_become_all_int8_under_their_own_names(name, tmp_path):
    torch.manual_seed(0)
    data = torch.randn(16, 3, 96, 96)
    model = settled(timm.create_model(name), data)
    torch.onnx.export(model, (data[:1],), tmp_path / "m.onnx", output_names=["y"], verbose=False)
    report = quantize(tmp_path / "m.onnx", data, tmp_path, **ALL_INT8)
    steps = report["calibration"]["steps"]
    assert report["outputs"][0]["sqnr_db"] >= steps[0]["sqnr_db"]
    weighted = [n for n, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    assert {x["onnx_weights"][0]: x["precision"] for x in report["layers"]} == {
        f"{name}.weight": "int8" for name in weighted
    }
    assert sqnr(model(data[:1]), run(tmp_path, data[:1])[0]["y"]) > 15


class Detector(nn.Module):
    """Two heads over a small feature pyramid, for any size that is a multiple of 4."""

    def __init__(self):
        super().__init__()
        self.fine, self.coarse, self.merge = (
            nn.Sequential(nn.Conv2d(a, b, 3, stride, 1, bias=False), nn.BatchNorm2d(b), nn.SiLU())
            for a, b, stride in ((3, 16, 2), (16, 32, 2), (48, 16, 1))
        )
        self.boxes, self.grid = nn.Conv2d(16, 8, 1), nn.Conv2d(32, 12, 1)

    def forward(self, x):
        fine = self.fine(x)
        coarse = self.coarse(fine)
        merged = self.merge(torch.cat([functional.interpolate(coarse, scale_factor=2), fine], 1))
        batch, _, height, width = fine.shape
        boxes = self.boxes(merged).reshape(batch, 8, height * width)
        return boxes, self.grid(coarse).permute(0, 2, 3, 1).reshape(batch, -1, 4)


class Segmenter(nn.Module):
    """Resizes to the sizes of other feature maps, so it takes any size at all."""

    def __init__(self):
        super().__init__()
        self.down, self.bottom = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 2, 1)
        self.side, self.head = nn.Conv2d(8, 8, 1), nn.Conv2d(24, 4, 3, padding=1)

    def forward(self, x):
        skip = self.down(x).relu()
        deep = self.bottom(skip).relu()
        size = skip.shape[2:]
        smooth = functional.interpolate(deep, size, mode="bilinear")
        exact = functional.interpolate(self.side(deep), size, mode="bilinear", align_corners=True)
        scores = self.head(torch.cat([smooth, exact, skip], 1))
        return (functional.interpolate(scores, x.shape[2:], mode="nearest"),)


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize(("kind", "size"), [(Detector, (20, 76)), (Segmenter, (21, 75))])
def test_dynamic_networks_are_right_at_sizes_that_calibration_did_not_see(
    kind, size, dynamo, tmp_path
):
    torch.manual_seed(0)
    data = torch.randn(8, 3, 32, 32)
    model = settled(kind(), data)
    axes = {0: "batch", 2: "height", 3: "width"}
    dynamic = {"dynamic_shapes": [axes]} if dynamo else {"dynamic_axes": {"x": axes}}
    torch.onnx.export(
        model,
        (data[:2],),
        tmp_path / "m.onnx",
        input_names=["x"],
        dynamo=dynamo,
        verbose=False,
        **dynamic,
    )
    report = quantize(tmp_path / "m.onnx", data, tmp_path, **ALL_INT8)
    assert {layer["precision"] for layer in report["layers"]} == {"int8"}
    unseen = torch.randn(1, 3, *size)
    for expected, actual in zip(model(unseen), run(tmp_path, unseen)[0].values(), strict=True):
        assert sqnr(expected, actual) > 25


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(50, 8), nn.LSTM(8, 16, batch_first=True)
        self.head = nn.Linear(16, 20)

    def forward(self, tokens, h, c):
        steps, (h, c) = self.lstm(self.embed(tokens), (h, c))
        return self.head(steps[:, -1]), h, c


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_tokens_and_recurrent_state_come_from_a_python_iterable(tmp_path):
    torch.manual_seed(0)
    model = Tagger().eval()
    data = [(torch.randint(50, (1, 6)), *torch.randn(2, 1, 1, 16)) for _ in range(20)]
    torch.onnx.export(model, data[0], tmp_path / "m.onnx", verbose=False)
    report = quantize(tmp_path / "m.onnx", iter(data), tmp_path, **ALL_INT8)
    assert {x["type"]: x["precision"] for x in report["layers"]} == {
        "Embed": "int8",
        "LSTM": "int8",
        "InnerProduct": "int8",
    }
    for expected, actual in zip(model(*data[3]), run(tmp_path, data)[3].values(), strict=True):
        assert sqnr(expected, actual) > 30
