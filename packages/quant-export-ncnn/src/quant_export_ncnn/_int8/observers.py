"""The observers of a `QConfig`, held to the grid that ncnn has."""

from typing import Any

from torch import Tensor

from quant_observers import FakeQuantize, Observer, QConfig, QConfigTraits

from .._errors import QuantizeError, one_line
from .qspec import INT8

_FIX = "Start from get_qconfig('ncnn'), or give the observer spec=QuantSpec()"


def require_ncnn_grids(qconfig: QConfig) -> None:
    """Refuse a config whose scales ncnn could not use."""
    if not isinstance(qconfig, QConfig):
        raise QuantizeError(f"qconfig={qconfig!r} needs activation() and weight(). {_FIX}.")
    traits = QConfigTraits.of(qconfig)
    if traits.per_token or traits.weight_only:
        raise QuantizeError(f"qconfig gives activations no fixed scale, which ncnn needs. {_FIX}.")
    for name, make, axes in (
        ("activation", qconfig.activation, [None]),
        ("weight", qconfig.weight, [None, 0]),
    ):
        try:
            spec = _as_quantizer(make()).spec
        except (TypeError, ValueError) as error:
            raise QuantizeError(
                f"qconfig.{name}() is no use: {one_line(error)}. {_FIX}."
            ) from error
        if (spec.qmin, spec.qmax, spec.symmetric) != (
            INT8.qmin,
            INT8.qmax,
            True,
        ) or spec.axis not in axes:
            raise QuantizeError(
                f"qconfig.{name}() has {spec}, and ncnn has the symmetric grid -127..127, with one "
                f"scale for an input or a filter. {_FIX}."
            )


def activation_observer(qconfig: QConfig) -> Observer:
    """A new observer for an input. A config may make quantizers, whose rounding is no use here."""
    quantizer = _as_quantizer(qconfig.activation())
    quantizer.enable_fake_quant(False)
    return quantizer


def filter_scales(qconfig: QConfig, filters: Tensor) -> Tensor:
    """The scale of each row of `filters`."""
    quantizer = _as_quantizer(qconfig.weight())
    quantizer.enable_fake_quant(False)
    quantizer(filters)
    return quantizer.calculate_qparams()[0].expand(len(filters))


def _as_quantizer(made: Any) -> FakeQuantize:
    if isinstance(made, FakeQuantize):
        return made
    # torch.ao's quantizers keep their observer under this name.
    return FakeQuantize(getattr(made, "activation_post_process", made))
