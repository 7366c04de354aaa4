"""Run by `nox -s wheels`, where only quant-observers and what it declares are installed."""

from importlib.resources import files

import torch

from quant_observers import get_qconfig

assert (files("quant_observers") / "py.typed").is_file()
observer = get_qconfig("ncnn").activation()
observer(torch.tensor([0.0, 254.0]))
assert observer.calculate_qparams()[0].item() == 2
print("quant-observers works alone")
