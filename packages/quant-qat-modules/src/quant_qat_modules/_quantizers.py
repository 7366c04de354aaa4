"""From whatever a config makes to a quantizer that a layer can use."""

import torch
from torch import Tensor

from quant_observers import FakeQuantize, Observer, QConfig, Quantizer


def check_qconfig(qconfig: object) -> None:
    makers = (getattr(qconfig, role, None) for role in ("activation", "weight"))
    if isinstance(qconfig, type) or not all(callable(maker) for maker in makers):
        raise TypeError(
            f"qconfig={qconfig!r} must be an object with activation() and weight(), such as "
            "quant_observers.get_qconfig('ncnn')."
        )


def input_quantizer(qconfig: QConfig, device: torch.device | None) -> Quantizer:
    return _as_quantizer(qconfig.activation(), device)


def weight_quantizer(qconfig: QConfig, weight: Tensor) -> Quantizer:
    """A quantizer for a `weight` with its output channels first, whose values may be unset."""
    quantizer = _as_quantizer(qconfig.weight(), weight.device)
    if isinstance(quantizer, FakeQuantize):
        if quantizer.spec.axis not in (None, 0):
            raise ValueError(
                f"qconfig.weight() has axis={quantizer.spec.axis}. Use axis=0 or None: every "
                "layer, transposed ones too, gives it the weight with output channels first."
            )
        quantizer.for_weight = True
        # DDP and torch.compile need its tensors at their final size before the first call.
        quantizer.follow(torch.ones(len(weight), 1, device=weight.device))
        quantizer.reset()
    return quantizer


def _as_quantizer(made: Observer, device: torch.device | None) -> Quantizer:
    # Of torch.ao's quantizers only the observer is kept: they do not export at -127..127, and
    # observe twice under checkpointing.
    made = getattr(made, "activation_post_process", made)
    quantizer = made if isinstance(made, Quantizer) else FakeQuantize(made)
    if isinstance(quantizer, torch.nn.Module) and device is not None:
        is_meta = any(buffer.is_meta for buffer in quantizer.buffers())
        quantizer.to_empty(device=device) if is_meta else quantizer.to(device)
    return quantizer
