"""Run by `nox -s wheels`, where only quant-calib-runner and what it declares are installed."""

from importlib.resources import files

import torch

from quant_calib_runner import calibrate, compute_amax, load_stats, save_stats
from quant_observers import get_qconfig

assert (files("quant_calib_runner") / "py.typed").is_file()
first, second = (torch.nn.Sequential(get_qconfig("ncnn").activation()) for _ in range(2))
calibrate(first, [torch.tensor([0.0, 254.0])])
save_stats(first, "stats.safetensors")
load_stats(second, "stats.safetensors")
assert compute_amax(second)["0"].scale == 2
print("quant-calib-runner works alone")
