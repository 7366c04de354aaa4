"""The arguments and attributes of torch.ao's observers, in terms of a `QuantSpec`."""

import functools
from typing import Any

import torch

from ._spec import QuantSpec

_GRID = ("dtype", "qscheme", "ch_axis", "quant_min", "quant_max", "reduce_range")
# These tune torch.ao's histogram and its least scale, or say where buffers are made.
_NOT_NEEDED = ("bins", "upsample_rate", "eps", "factory_kwargs")
_SCHEMES = {
    (False, False): torch.per_tensor_affine,
    (False, True): torch.per_tensor_symmetric,
    (True, False): torch.per_channel_affine,
    (True, True): torch.per_channel_symmetric,
}


class Factory(functools.partial[Any]):
    def with_args(self, **kwargs: Any) -> "Factory":
        return Factory(self.func, **{**self.keywords, **kwargs})


class TorchAoNames:
    """A mixin that gives a class with a `spec` the attributes of torch.ao's."""

    spec: QuantSpec
    is_dynamic = False

    @classmethod
    def with_args(cls, **kwargs: Any) -> Factory:
        """A function that makes instances with these arguments, as a `QConfig` takes."""
        return Factory(cls, **kwargs)

    @property
    def quant_min(self) -> int:
        return self.spec.qmin

    @property
    def quant_max(self) -> int:
        return self.spec.qmax

    @property
    def dtype(self) -> torch.dtype:
        return torch.qint8 if self.spec.signed else torch.quint8

    @property
    def qscheme(self) -> torch.qscheme:
        return _SCHEMES[self.spec.axis is not None, self.spec.symmetric]

    @property
    def ch_axis(self) -> int:
        return -1 if self.spec.axis is None else self.spec.axis


def spec_from(
    owner: str, spec: QuantSpec | None, older: dict[str, Any], per_channel: bool
) -> QuantSpec | None:
    """`spec`, or the grid that torch.ao's arguments state. Theirs is affine uint8 by default."""
    if unknown := [key for key in older if key not in (*_GRID, *_NOT_NEEDED, "is_dynamic")]:
        raise TypeError(f"{owner} got an unexpected keyword argument {unknown[0]!r}")
    if older.get("is_dynamic"):
        raise ValueError(f"{owner} has no is_dynamic=True. Use get_qconfig('x86', per_token=True).")
    given = {key: older[key] for key in _GRID if older.get(key) is not None}
    if not given:
        return spec
    if spec is not None:
        raise ValueError(f"{owner} got both spec= and {next(iter(given))}=. Give only one.")
    dtype = str(given.get("dtype", "quint8")).removeprefix("torch.").removeprefix("q")
    if dtype not in ("int8", "uint8"):
        raise ValueError(f"dtype={given['dtype']} must be torch.qint8 or torch.quint8")
    scheme = given.get("qscheme", _SCHEMES[per_channel, False])
    if scheme not in (allowed := [_SCHEMES[per_channel, x] for x in (False, True)]):
        raise ValueError(f"{owner} takes qscheme={allowed[0]} or {allowed[1]}; got {scheme}")
    bits = int(given["quant_max"]).bit_length() + (dtype == "int8") if "quant_max" in given else 8
    options: dict[str, Any] = {
        "symmetric": scheme == allowed[1],
        "signed": dtype == "int8",
        "axis": given.get("ch_axis", 0) if per_channel else None,
    }
    whole = QuantSpec(bits=bits, **options)
    low, high = given.get("quant_min", whole.qmin), given.get("quant_max", whole.qmax)
    if high != whole.qmax or low not in (whole.qmin, whole.qmin - whole.symmetric):
        raise ValueError(
            f"quant_min={low} and quant_max={high} are no grid of {dtype}. Use a whole range of 2 "
            "to 8 bits, or a symmetric one such as -127..127."
        )
    return QuantSpec(bits=bits - bool(given.get("reduce_range")), **options)


def is_per_channel(older: dict[str, Any]) -> bool:
    return older.get("qscheme") in (torch.per_channel_affine, torch.per_channel_symmetric)
