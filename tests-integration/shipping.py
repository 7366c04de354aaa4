"""The PyTorch half of each way to an int8 model. It needs neither ncnn nor ONNX Runtime."""

import pytest
import torch
from torch import nn

import quant_qat_modules as qat
from quant_calib_runner import calibrate
from quant_dbr import prepare
from quant_observers import get_qconfig

NCNN = get_qconfig("ncnn", learnable=True)
_no_gpu = not torch.cuda.is_available()
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(_no_gpu, reason="needs CUDA"))]

ALL_INT8 = {"target": "cpu", "prefer": "size"}


def plain_block(inputs, outputs, size, **options):
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def folding_block(inputs, outputs, size, **options):
    return qat.ConvBn2d.from_float(plain_block(inputs, outputs, size, **options), NCNN)


class Small(nn.Module):
    """BatchNorm, a residual, a concat, a depthwise and a grouped layer."""

    def __init__(self, block=plain_block):
        super().__init__()
        self.stem, self.body = block(3, 16, 3, stride=2), block(16, 16, 3)
        self.depthwise, self.grouped = block(16, 16, 3, groups=16), block(32, 16, 1, groups=2)
        self.pool, self.head = nn.AdaptiveAvgPool2d(1), nn.Linear(16, 4)

    def forward(self, x):
        x = self.stem(x).relu()
        x = (self.body(x) + x).relu()
        x = torch.cat([x, nn.functional.relu6(self.depthwise(x))], 1)
        return self.head(self.pool(self.grouped(x).relu()).flatten(1))


def stripes(count, seed):
    """Noise, with a bright line in the quarter that is the label."""
    random = torch.Generator().manual_seed(seed)
    images, labels = torch.randn(count, 3, 16, 16, generator=random), torch.arange(count) % 4
    for image, label in zip(images, labels, strict=True):
        image[label % 3, :, 4 * label] += 3 if label < 3 else -3
    return images, labels


def by_dbr():
    return prepare(Small(), {"": NCNN}, (stripes(2, 0)[0],), qat=True)


def by_switch():
    with qat.switch_on_quantization(qconfig=NCNN):
        return Small()


def by_hand():
    model = Small(folding_block)
    model.head = qat.Linear.from_float(model.head, NCNN)
    return model


WAYS = {"dbr": by_dbr, "switch": by_switch, "by hand": by_hand}


def trained(way, device):
    """Trained, calibrated again for the ranges that it has by then, and trained on."""
    torch.manual_seed(0)
    model, (images, labels) = WAYS[way]().to(device), stripes(64, 1)
    images, labels = images.to(device), labels.to(device)
    for rate in (0.03, 0.003):
        calibrate(model, images.split(32), progress=False)
        optimizer = torch.optim.Adam(model.train().parameters(), rate)
        for _ in range(40):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    return model.eval()


@torch.no_grad()
def simulated(model, x):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return model(x.to(next(model.parameters()).device)).cpu()
