"""Layers that train under quantization."""

from ._attention import MultiheadAttention
from ._conv import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from ._embedding import Embedding, EmbeddingBag
from ._folding import (
    ConvBn1d,
    ConvBn2d,
    ConvBn3d,
    ConvTransposeBn1d,
    ConvTransposeBn2d,
    ConvTransposeBn3d,
    freeze_bn_stats,
    update_bn_stats,
)
from ._recurrent import GRU, LSTM
from ._simple import AdaptiveAvgPool2d, Linear
from ._switch import (
    deactivate,
    initialize,
    quantization_setup,
    select_default_calib_method,
    switch_on_quantization,
)

__all__ = [
    "GRU",
    "LSTM",
    "AdaptiveAvgPool2d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvBn1d",
    "ConvBn2d",
    "ConvBn3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "ConvTransposeBn1d",
    "ConvTransposeBn2d",
    "ConvTransposeBn3d",
    "Embedding",
    "EmbeddingBag",
    "Linear",
    "MultiheadAttention",
    "deactivate",
    "freeze_bn_stats",
    "initialize",
    "quantization_setup",
    "select_default_calib_method",
    "switch_on_quantization",
    "update_bn_stats",
]
