"""The arithmetic of post-training quantization, for PyTorch models and for the exporter alike.

Filters are ``[groups, outputs per group, taps]``, with a tap for each input channel of the group
and each position of the kernel.
"""

from ._clips import best_clip, candidate_clips
from ._equalize import ChannelStats, tap_scales
from ._gptq import bias_correction, gptq_onto_table, gptq_round
from ._grid_errors import grid_errors
from ._hessian import Hessian, patch_sums, patches
from ._pixels import PixelLevels
from ._qparams import InputQParams
from ._table import fit_table, round_to_table
from ._tf32 import without_tf32

__all__ = [
    "ChannelStats",
    "Hessian",
    "InputQParams",
    "PixelLevels",
    "best_clip",
    "bias_correction",
    "candidate_clips",
    "fit_table",
    "gptq_onto_table",
    "gptq_round",
    "grid_errors",
    "patch_sums",
    "patches",
    "round_to_table",
    "tap_scales",
    "without_tf32",
]
