"""The photos beside the checkout, and how the tests score a result."""

import functools
from pathlib import Path

import pytest
import torch
from PIL import Image
from torchvision import transforms

from quant_observers import SqnrMeter

SHARED = Path(__file__).resolve().parents[2] / "shared"
needs_photos = pytest.mark.skipif(not (SHARED / "photos").is_dir(), reason="no ../shared/photos")


@functools.cache
def photos(folder):
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalize]
    paths = sorted((SHARED / "photos" / folder).iterdir())
    return torch.stack([transforms.Compose(steps)(Image.open(p).convert("RGB")) for p in paths])


def decibels(reference, actual):
    meter = SqnrMeter()
    meter.update(torch.as_tensor(reference).detach().cpu(), torch.as_tensor(actual).detach().cpu())
    return meter.db
