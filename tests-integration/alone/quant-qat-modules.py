"""Run by `nox -s wheels`, where only quant-qat-modules and what it declares are installed."""

from importlib.resources import files

import torch

from quant_qat_modules import switch_on_quantization

assert (files("quant_qat_modules") / "py.typed").is_file()
with switch_on_quantization():
    layer = torch.nn.ConvTranspose1d(2, 6, 3, groups=2)
layer(torch.randn(4, 2, 5)).sum().backward()
assert layer.get_submodule("weight_quantizer").state_dict()["observed_scale"].shape == (6,)
print("quant-qat-modules works alone")
