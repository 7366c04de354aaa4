"""Helpers that the layers' tests share."""

import torch
from torch.nn.utils.rnn import PackedSequence

from quant_observers import FakeQuantize, get_qconfig

MAX = get_qconfig("ncnn", method="max", every_layer=True)
COARSE = get_qconfig("ncnn", method="max", activation_bits=4, weight_bits=3, every_layer=True)


def quantizers(model):
    return {n: module for n, module in model.named_modules() if isinstance(module, FakeQuantize)}


def switched(model, *, observing=False, quantizing=True):
    for quantizer in quantizers(model).values():
        quantizer.enable_observer(observing)
        quantizer.enable_fake_quant(quantizing)
    return model


def off(model):
    return switched(model, quantizing=False)


def flat(result):
    if isinstance(result, PackedSequence):
        return [result.data]
    if isinstance(result, tuple | list):
        return [tensor for part in result for tensor in flat(part)]
    return [] if result is None else [result]


def behaviour(model, *args, **kwargs):
    """The outputs, and the gradients of the inputs and parameters, under a fixed seed."""
    torch.manual_seed(1)
    outputs = flat(model(*args, **kwargs))
    inputs = [x for x in flat([*args, *kwargs.values()]) if getattr(x, "requires_grad", False)]
    weights = [p for name, p in model.named_parameters() if "quantizer" not in name]
    loss = sum((y * torch.arange(y.numel()).view(y.shape).cos()).sum() for y in outputs)
    gradients = torch.autograd.grad(
        loss, inputs + weights, retain_graph=isinstance(args[0], PackedSequence)
    )
    return outputs, [gradient.to_dense() for gradient in gradients]


def on_grid(x, qmax, dims=None):
    """Min-max quantization, written plainly: one scale over `dims`, for each other index."""
    scale = x.abs().amax(dims or tuple(range(x.ndim)), keepdim=True) / qmax
    return (x / scale).nan_to_num().round() * scale


def randomize(bn):
    for tensor in (bn.weight, bn.bias, bn.running_mean):
        if tensor is not None:
            tensor.data.normal_()
    bn.running_var.uniform_(0.2, 3)
    return bn
