"""From values to scales, with the convention ``real = scale * (q - zero_point)``."""

from ._arithmetic import dequantize, quantize
from ._errors import NonFiniteError, NotObservedError, ObserverError
from ._fake_quantize import FakeQuantize
from ._histogram import HistogramObserver, HistogramObserverKL
from ._minmax import (
    MinMaxObserver,
    MovingAverageMinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
    PerChannelMinMaxObserver,
)
from ._presets import get_qconfig
from ._protocols import Observer, QConfig, Quantizer
from ._spec import QuantSpec
from ._sqnr import SqnrMeter
from ._traits import QConfigTraits, QuantizerTraits

__all__ = [
    "FakeQuantize",
    "HistogramObserver",
    "HistogramObserverKL",
    "MinMaxObserver",
    "MovingAverageMinMaxObserver",
    "MovingAveragePerChannelMinMaxObserver",
    "NonFiniteError",
    "NotObservedError",
    "Observer",
    "ObserverError",
    "PerChannelMinMaxObserver",
    "QConfig",
    "QConfigTraits",
    "QuantSpec",
    "Quantizer",
    "QuantizerTraits",
    "SqnrMeter",
    "dequantize",
    "get_qconfig",
    "quantize",
]
