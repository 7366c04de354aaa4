"""Quantizing a model as it is built."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from quant_observers import QConfig, get_qconfig

from ._constructors import hold, release
from ._quantizers import check_qconfig
from ._settings import BLOCK, PROCESS, Setting

CalibMethod = Literal["histogram", "max"]


@contextmanager
def switch_on_quantization(
    enabled: bool = True, qconfig: QConfig | None = None, *, do_quantization: bool | None = None
) -> Iterator[None]:
    """Make the torch.nn layers that this thread builds in the block quantized, or not.

    The innermost block decides. Without a `qconfig`, that of the block around it holds, and
    otherwise the default. `do_quantization` is NVIDIA's name for `enabled`.
    """
    enabled = enabled if do_quantization is None else do_quantization
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled={enabled!r} must be True or False. Pass a config as qconfig=.")
    if qconfig is not None:
        check_qconfig(qconfig)
    elif outer := BLOCK.get():
        qconfig = outer.qconfig
    holder = object()
    token = BLOCK.set(Setting(enabled, qconfig))
    try:
        hold(holder)
        yield
    finally:
        BLOCK.reset(token)
        release(holder)


def initialize(qconfig: QConfig | None = None) -> None:
    """Make the torch.nn layers that are built from now on quantized, until `deactivate`.

    A `qconfig` becomes the default for the whole process.
    """
    if qconfig is not None:
        check_qconfig(qconfig)
        PROCESS.qconfig = qconfig
    hold(initialize)
    PROCESS.enabled = True


def deactivate() -> None:
    """Undo `initialize` and `select_default_calib_method`. Existing layers stay as they are."""
    PROCESS.enabled, PROCESS.qconfig = False, None
    release(initialize)


def select_default_calib_method(calib_method: CalibMethod = "histogram") -> None:
    """Make the default config ncnn's, with a histogram of each input or only its extremes."""
    if calib_method not in ("histogram", "max"):
        raise ValueError(f"calib_method={calib_method!r} must be 'histogram' or 'max'")
    PROCESS.qconfig = get_qconfig("ncnn", method="max" if calib_method == "max" else "mse")


def quantization_setup(calib_method: CalibMethod = "histogram") -> None:
    """`select_default_calib_method`, and then `initialize`."""
    select_default_calib_method(calib_method)
    initialize()
