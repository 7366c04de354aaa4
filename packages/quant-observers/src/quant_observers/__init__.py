"""From values to scales, with the convention ``real = scale * (q - zero_point)``."""

from ._errors import NonFiniteError, NotObservedError, ObserverError
from ._histogram import HistogramObserver
from ._minmax import MinMaxObserver, PerChannelMinMaxObserver
from ._qconfig import Observer, QConfig, get_qconfig
from ._spec import QuantSpec, quantize
from ._sqnr import SqnrMeter

__all__ = [
    "HistogramObserver",
    "MinMaxObserver",
    "NonFiniteError",
    "NotObservedError",
    "Observer",
    "ObserverError",
    "PerChannelMinMaxObserver",
    "QConfig",
    "QuantSpec",
    "SqnrMeter",
    "get_qconfig",
    "quantize",
]
