"""Making torch.nn's constructors give quantized layers.

The ``__init__`` of each class is wrapped, rather than its name in `torch.nn` replaced. So it does
not matter how a model imported the class, and `isinstance` and pickle work as they always do.
"""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from . import _conv
from ._attention import MultiheadAttention
from ._embedding import Embedding, EmbeddingBag
from ._layer import QuantLayer
from ._recurrent import GRU, LSTM
from ._settings import default_qconfig, is_enabled
from ._simple import AdaptiveAvgPool2d, Linear

_LAYERS: tuple[type[QuantLayer], ...] = (
    *(_conv.Conv1d, _conv.Conv2d, _conv.Conv3d),
    *(_conv.ConvTranspose1d, _conv.ConvTranspose2d, _conv.ConvTranspose3d),
    *(Linear, AdaptiveAvgPool2d, Embedding, EmbeddingBag, LSTM, GRU, MultiheadAttention),
)
_QUANTIZED = {layer._float_class(): layer for layer in _LAYERS}
_STAY_FLOAT = (nn.RNN, nn.RNNCell, nn.LSTMCell, nn.GRUCell, nn.Bilinear)
# Attention's own output projection, which is converted with it.
_HANDLED = (QuantLayer, nn.modules.linear.NonDynamicallyQuantizableLinear)

_lock = threading.Lock()
_holders: set[object] = set()
_originals: dict[Any, Callable[..., None] | None] = {}


def hold(holder: object) -> None:
    """Keep the constructors wrapped until every holder has let go."""
    with _lock:
        if not _holders:
            kinds: list[Any] = [*_QUANTIZED, *_STAY_FLOAT]
            for kind in kinds:
                _originals[kind] = vars(kind).get("__init__")
                kind.__init__ = _converting(kind.__init__)
        _holders.add(holder)


def release(holder: object) -> None:
    with _lock:
        _holders.discard(holder)
        while _originals and not _holders:
            kind, original = _originals.popitem()
            if original is None:  # It was inherited.
                del kind.__init__
            else:
                kind.__init__ = original


def _converting(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not is_enabled() or isinstance(self, _HANDLED):
            return
        kind = type(self)
        if kind in _QUANTIZED:
            self.__class__ = _QUANTIZED[kind]
            self._attach(default_qconfig())
        else:
            warnings.warn(
                f"{kind.__module__}.{kind.__qualname__} has no quantized form, and stays float. If "
                "that is intended, build it under switch_on_quantization(False).",
                stacklevel=2,
            )

    return init
