"""The plan: for each weighted layer, its integers and scales, or why it stays float."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import torch

from quant_observers import QConfig, get_qconfig

from .._ncnn import weighted as w
from .._ncnn.graph import Array, Graph, Layer
from .._report.schema import Storage
from .._targets.target import USUAL_SCALE_RATIO
from .flow import never_negative
from .headroom import INT32_LIMIT, WINOGRAD_LIMIT, worst_sums
from .qparams import ActivationQParams


@dataclass(frozen=True)
class Int8Layer:
    """How a layer computes in int8.

    Attributes:
        weights: int8 ``[outputs, taps]``, for an input that has its channel scales.
        inv_scales: Of the weights, as float32 ``[outputs]``, or ``[outputs, blocks]``.
        qparams: Of the input.
        bias: One to use in place of the layer's own.
        narrowed: How many filters stop short of 127 so that Winograd cannot overflow.
        winograd_off: Whether it still could, so that ncnn must be kept from using it.
    """

    weights: Array
    inv_scales: Array
    qparams: ActivationQParams
    bias: Array | None = None
    narrowed: int = 0
    winograd_off: bool = False

    def filters(self, layer: Layer) -> Array:
        """What the integers stand for in the float `layer`."""
        filters: Array = self.weights / self.inv_scales[:, None]
        is_plain = self.qparams.channel_scale is None
        return filters if is_plain else filters * self.qparams.tap_scales(layer)


@dataclass(frozen=True)
class Plan:
    """The form of each layer with weights. `with_int8` proves that no sum can overflow.

    Attributes:
        kept_float: The layers that the user wants so, whose weights keep at least 16 bits.
        dynamic: The layers that find their input's scale as they run, in their int8 form.
        unsigned: The blobs of the float graph that are never negative.
        qconfig: What gives the filters their scales.
        max_scale_ratio: By how much a filter's scale may grow to keep Winograd from overflowing.
        per_token: Whether linear layers over rows round each row by its own range.
        float_gemm: Whether those that stay float may be a `Gemm`, which is faster.
        halves: The float layers whose weights are stored as fp16.
        tables: For those stored in 8 bits, the weights by role, as fp16 with 256 values at most.
        convolved: The `InnerProduct` layers that ship as convolutions of one pixel, if in int8.
        fast_gelu: Whether GELU is its approximation by tanh, which errs by 0.0005 at most.
        scales_as_it_rounds: Whether an input's channel scales may be those of a `Quantize`, which
            takes no more work than the layer's own rounding.
        float32: Why each of the layers that must not use fp16 cannot, with weights or without.
    """

    int8: Mapping[str, Int8Layer] = field(default_factory=dict)
    float_reasons: Mapping[str, str] = field(default_factory=dict)
    kept_float: frozenset[str] = frozenset()
    dynamic: Mapping[str, Layer] = field(default_factory=dict)
    unsigned: frozenset[str] = frozenset()
    qconfig: QConfig = field(default_factory=lambda: get_qconfig("ncnn"))
    max_scale_ratio: float = USUAL_SCALE_RATIO
    per_token: bool = False
    float_gemm: bool = True
    halves: frozenset[str] = frozenset()
    tables: Mapping[str, Mapping[str, Array]] = field(default_factory=dict)
    convolved: frozenset[str] = frozenset()
    fast_gelu: bool = False
    scales_as_it_rounds: bool = False
    float32: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def for_graph(cls, graph: Graph) -> Self:
        return cls(unsigned=frozenset(never_negative(graph)))

    @property
    def names(self) -> list[str]:
        """The names of all int8 layers."""
        return [*self.int8, *self.dynamic]

    def storage(self, name: str) -> Storage:
        """How the weights of this layer are stored."""
        if name not in self.float_reasons:
            return "int8"
        return "table" if name in self.tables else "fp16" if name in self.halves else "float32"

    def is_open(self, layer: Layer) -> bool:
        """Whether nothing has been decided for the layer."""
        return not any(layer.name in x for x in (self.int8, self.float_reasons, self.dynamic))

    def has_unsigned_input(self, layer: Layer, qparams: ActivationQParams) -> bool:
        return layer.inputs[0] in self.unsigned and not qparams.is_asymmetric

    def with_int8(self, layer: Layer, chosen: Int8Layer) -> Self:
        unsigned = self.has_unsigned_input(layer, chosen.qparams)
        most = int(worst_sums(torch.from_numpy(chosen.weights), unsigned).max())
        if most > INT32_LIMIT:
            return self.with_float("it sums so many products that int32 could overflow", layer.name)
        chosen = replace(chosen, winograd_off=w.may_use_winograd(layer) and most > WINOGRAD_LIMIT)
        return replace(self, int8={**self.int8, layer.name: chosen})

    def with_dynamic(self, *layers: Layer) -> Self:
        return replace(self, dynamic={**self.dynamic, **{layer.name: layer for layer in layers}})

    def with_float(self, reason: str, *names: str) -> Self:
        return replace(
            self,
            int8={name: x for name, x in self.int8.items() if name not in names},
            dynamic={name: x for name, x in self.dynamic.items() if name not in names},
            float_reasons={**self.float_reasons, **dict.fromkeys(names, reason)},
        )
