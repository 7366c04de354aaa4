"""Which line of whose code made the call that is being handled."""

import functools
import sys
from itertools import islice
from types import CodeType, FrameType
from typing import NamedTuple

from torch import nn

import quant_qat_modules as qat

from .scope import Run

LAYER = "_quant_layer"  # Marks a layer that is handled whole, with its path.
_OUTER = Run.within.__code__
_HANDLING = Run.__torch_function__.__code__
_QUANTIZED_FORWARDS = {
    vars(kind)["forward"].__code__
    for name in qat.__all__
    for kind in getattr(getattr(qat, name), "__mro__", ())
    if "forward" in vars(kind)
}


class Origin(NamedTuple):
    """Either the path of a `layer`, or the `position` in a module's own code."""

    layer: str | None
    position: str


def origin() -> Origin:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _HANDLING:
        frame = frame.f_back
    caller, layer = None, None
    while frame is not None and frame.f_code is not _OUTER:
        home: str = frame.f_globals.get("__name__") or ""
        # Not for every `forward`, since reading a frame's locals keeps its tensors alive.
        if frame.f_code.co_name == "forward" and (
            home.startswith("torch.nn.") or frame.f_code in _QUANTIZED_FORWARDS
        ):
            module = frame.f_locals.get("self")
            layer = vars(module).get(LAYER, layer) if isinstance(module, nn.Module) else layer
        elif frame.f_code.co_name == "__call__" and home.startswith("torch.nn.utils."):
            module = frame.f_locals.get("module")  # A hook that computes the layer's weight.
            layer = vars(module).get(LAYER, layer) if isinstance(module, nn.Module) else layer
        is_plumbing = home.startswith("torch.") and not home.startswith("torch.nn.modules.")
        if caller is None and not is_plumbing and frame.f_code.co_name != "__torch_function__":
            caller = frame
        frame = frame.f_back
    if layer is not None or caller is None:
        return Origin(layer, "forward")
    return Origin(None, _position(caller.f_code, caller.f_lasti))


@functools.lru_cache(maxsize=4096)
def _position(code: CodeType, offset: int) -> str:
    # Where the expression ends, since those of `a @ b @ c` start alike. Lines count from the
    # function's first, so that edits elsewhere in the file change nothing.
    _, line, _, column = next(islice(code.co_positions(), offset // 2, None))
    return f"{code.co_qualname}+{(line or code.co_firstlineno) - code.co_firstlineno},{column or 0}"
