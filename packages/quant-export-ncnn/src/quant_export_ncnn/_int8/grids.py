"""ncnn's two integer grids, as the preset that simulates it states them."""

from quant_observers import get_qconfig

INT8 = get_qconfig("ncnn").activation_spec
INT8_PER_CHANNEL = get_qconfig("ncnn").weight_spec
