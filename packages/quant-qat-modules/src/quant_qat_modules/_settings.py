"""Whether new torch.nn layers become quantized, and the config of a layer that is given none."""

from contextvars import ContextVar
from dataclasses import dataclass

from quant_observers import QConfig, get_qconfig


@dataclass
class Setting:
    enabled: bool
    qconfig: QConfig | None


# What `initialize` and its kin set for the whole process. A `with` block overrides it.
PROCESS = Setting(enabled=False, qconfig=None)
BLOCK: ContextVar[Setting | None] = ContextVar("switch_on_quantization", default=None)


def is_enabled() -> bool:
    return (BLOCK.get() or PROCESS).enabled


def default_qconfig() -> QConfig:
    block = BLOCK.get()
    # Outside a switch, someone has asked for this very layer to be quantized.
    unset = get_qconfig("ncnn", every_layer=not is_enabled())
    return (block and block.qconfig) or PROCESS.qconfig or unset
