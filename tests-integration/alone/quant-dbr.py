"""Run by `nox -s wheels`, where only quant-dbr and what it declares are installed."""

from importlib.resources import files

import torch

from quant_dbr import convert, load, prepare, save
from quant_observers import get_qconfig

assert (files("quant_dbr") / "py.typed").is_file()
model, x = torch.nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8)
prepared = prepare(model, {"": get_qconfig("x86")}, (x,))
expected = prepared(x)
save(convert(prepared), "conv.safetensors")
assert torch.allclose(load(model, "conv.safetensors")(x), expected, atol=1e-4)
print("quant-dbr works alone")
