"""The run on the example, which leaves no trace in the model's tensors or the random state."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import DbrError
from .._structure import map_tensors


class Example:
    def __init__(self, inputs: Any) -> None:
        if isinstance(inputs, Tensor):
            inputs = (inputs,)
        if isinstance(inputs, tuple):
            self._arguments: Any = (inputs, {})
        elif hasattr(inputs, "keys") and all(isinstance(key, str) for key in inputs.keys()):  # noqa: SIM118
            self._arguments = ((), dict(inputs))
        else:
            raise DbrError(
                "example_inputs must be a tuple of arguments or a dict of keyword arguments; got "
                f"{type(inputs).__name__}. For one argument, write (argument,)."
            )

    def run(self, model: nn.Module, training: bool = False) -> Any:
        # The model may write to its inputs, or fill a cache among them.
        arguments = map_tensors(self._arguments, lambda x: x.detach().clone())
        with suppress(TypeError, RuntimeError, copy.Error):
            arguments = copy.deepcopy(arguments)
        with _restored(model), torch.no_grad():
            model.train(training)
            for module in model.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()  # In training it refuses a batch of one.
            try:
                return model(*arguments[0], **arguments[1])
            except Exception as error:
                error.add_note("This happened as prepare() ran the model on example_inputs.")
                raise


@contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    devices = {p.device for p in model.parameters() if p.device.type == "cuda"}
    try:
        with torch.random.fork_rng(devices=list(devices)):
            yield
    finally:
        for module, training in modes:
            module.training = training
        for module, name, buffer, before in buffers:
            # One of another size is a cache that grew, and other attributes may say so.
            if getattr(getattr(module, name, None), "shape", None) == before.shape:
                if not buffer.is_inference() and not torch.equal(buffer, before):
                    buffer.detach().copy_(before)
                module._buffers[name] = buffer
