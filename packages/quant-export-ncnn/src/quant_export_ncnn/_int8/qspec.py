"""ncnn's two integer grids, as the preset that simulates it states them."""

from quant_observers import get_qconfig

_NCNN = get_qconfig("ncnn")
INT8, INT8_PER_CHANNEL = _NCNN.activation_spec, _NCNN.weight_spec
