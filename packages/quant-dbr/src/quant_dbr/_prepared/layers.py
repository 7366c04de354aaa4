"""The stock layers, which are swapped whole for those of quant-qat-modules."""

from typing import Any

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

import quant_qat_modules as qat
from quant_observers import QConfig

from .._computed import computed_names, stock_class
from .._modules import become
from .._watch.scope import PLACE, enclose, original_class, release
from .quantizers import for_products

_CONVOLUTIONS = [f"Conv{kind}{dims}d" for kind in ("", "Transpose") for dims in "123"]
_PRODUCTS = ["Linear", "LSTM", "GRU", "MultiheadAttention"]
QUANTIZED: dict[type, Any] = {
    getattr(nn, name): getattr(qat, name)
    for name in (*_CONVOLUTIONS, *_PRODUCTS, "Embedding", "EmbeddingBag")
}
QUANTIZED[NonDynamicallyQuantizableLinear] = qat.Linear
NO_INT8_FORM = (nn.RNN, nn.RNNCell, nn.LSTMCell, nn.GRUCell, nn.Bilinear)


def class_of(layer: nn.Module) -> type[nn.Module]:
    """The module's class from before it was watched or parametrized."""
    kind = original_class(layer)
    return kind.__bases__[0] if stock_class(layer) is not type(layer) else kind


def is_layer(module: nn.Module) -> bool:
    """False where code that cannot be folded has been put between the layer and its weights."""
    kind, names = stock_class(module), [name for name, _ in module.named_parameters()]
    is_computed = any(name.endswith(("_orig", "_v")) for name in names)
    plain = "forward" not in vars(module) and (not is_computed or bool(computed_names(module)))
    return plain and (kind in QUANTIZED or kind in NO_INT8_FORM)


def quantized_form(layer: nn.Module, qconfig: QConfig) -> nn.Module:
    """A new layer that shares the parameters."""
    place, kind = vars(layer).get(PLACE), QUANTIZED[class_of(layer)]
    release(layer)
    try:
        is_product = kind.__name__ in _PRODUCTS
        return kind.from_float(layer, for_products(qconfig) if is_product else qconfig)  # type: ignore[no-any-return]
    finally:
        if place is not None:
            enclose(layer, place)


def swap(layer: nn.Module, quantized: nn.Module) -> None:
    place = vars(layer).get(PLACE)
    become(layer, quantized)
    if place is not None:  # The layer is the whole model.
        enclose(layer, place)
