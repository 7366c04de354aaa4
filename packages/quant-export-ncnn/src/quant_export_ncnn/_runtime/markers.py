"""Finds the release that an ncnn was built from. Such a build reports only the day of the build."""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import QuantizeError
from .._ncnn.graph import Array
from .._options import OLDEST_NCNN

# A layer that came with each release, newest first. If older ones have it, its result tells.
_MARKERS: dict[int, tuple[str, str, Callable[[Array], bool] | None]] = {
    20261020: ("Reshape", "0=-1 1=2 12=233 13=0", lambda y: len(y) == 2),
    20260526: ("UnaryOp", "0=20", lambda y: y.max() == 1),  # The sign.
    20260114: ("RotaryEmbed", "", None),
    20250916: ("Flip", "", None),
    20250428: ("Softmax", "0=3 1=1", lambda y: y.max() < 1),  # On four axes.
    20241226: ("Spectrogram", "", None),
    20240820: ("RMSNorm", "", None),
}


def release_by_markers(
    knows: Callable[[str], bool], load_ncnn: Callable[[Path, str], Any], built: int
) -> int:
    """The newest release up to the day `built` whose marker works."""
    feed = {"x": np.arange(8, dtype=np.float32).reshape(1, 1, 1, 2, 4)}
    with tempfile.TemporaryDirectory(prefix="quant-ncnn-") as folder:
        (param := Path(folder, "marker.param")).with_suffix(".bin").touch()
        for release, (kind, params, is_right) in _MARKERS.items():
            if release > built or not knows(kind):
                continue
            if is_right is None:
                return release
            param.write_bytes(f"7767517\n2 2\nInput x 0 1 x\n{kind} y 1 1 x y {params}\n".encode())
            with contextlib.suppress(QuantizeError), load_ncnn(param, "a trial layer") as net:
                if is_right(net.run(feed, ["y"], "a ramp")["y"]):
                    return release
    return min(built, OLDEST_NCNN)
