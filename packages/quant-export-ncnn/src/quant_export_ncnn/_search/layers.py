"""An ncnn model's int8 layers and their inputs, as the search sees them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from quant_observers import algorithms
from quant_observers.algorithms import Hessian, InputQParams, PixelLevels
from quant_observers.search import Site

from .._int8.nearest import round_to_nearest
from .._int8.plan import Int8Layer, Plan
from .._int8.qparams import ActivationQParams, shifted, symmetric
from .._int8.qspec import INT8
from .._model.float_model import FloatModel
from .._ncnn import weighted as w
from .._ncnn.graph import Layer


def patches(layer: Layer, x: Tensor) -> Tensor:
    """`algorithms.patches`, with ncnn's padding."""
    if layer.type == "InnerProduct":
        return algorithms.patches(x.reshape(-1, w.input_channels(layer)))
    x = x.reshape(*x.shape, *[1] * (4 - x.ndim))
    pads = w.pads_for(layer, x.shape[3], x.shape[2])
    kernel, stride, dilation = (each(layer)[::-1] for each in (w.kernel, w.strides, w.dilations))
    return algorithms.patches(functional.pad(x, pads), w.groups(layer), kernel, stride, dilation)


@dataclass(eq=False)
class NcnnProduct:
    """The `Product` of an ncnn layer.

    Attributes:
        plan: The calibrated one.
        over_rows: Whether the layer's input is a matrix with a column for each channel.
    """

    layer: Layer
    plan: Plan
    over_rows: bool
    device: torch.device
    has_patches = corrects_bias = True

    @cached_property
    def filters(self) -> Tensor:
        layer, groups = self.layer, w.groups(self.layer)
        shape = groups, w.outputs(layer) // groups, w.input_channels(layer) // groups, -1
        filters = np.require(w.filters(layer), np.float32, "W")
        return torch.from_numpy(filters).to(self.device).reshape(shape)

    def patches(self, x: Tensor) -> Tensor:
        return patches(self.layer, x.to(self.device))

    def round_weights(self, grid: InputQParams | None, hessian: Hessian | None) -> Int8Layer:
        qparams = self.encoded(grid) if grid else self.plan.int8[self.layer.name].qparams
        # As for a signed input, which a zero point would make of any.
        nearest = round_to_nearest(self.layer, qparams, plan=self.plan)
        if hessian is None:
            return nearest
        groups, outputs, taps = hessian.filters.shape
        by_tap = torch.tensor(qparams.tap_scales(self.layer)).expand(groups * outputs, taps)
        scales = torch.tensor(1 / nearest.inv_scales)
        if not (
            found := algorithms.gptq_round(hessian, scales, by_tap[::outputs, None], INT8.qmax)
        ):
            return nearest
        return replace(
            nearest, weights=found[0].cpu().numpy(), inv_scales=1 / found[1].cpu().numpy()
        )

    def rounded_filters(self, weights: Int8Layer | None) -> Tensor:
        chosen = weights or self.plan.int8[self.layer.name]
        return torch.tensor(chosen.filters(self.layer), device=self.device)

    def encoded(self, grid: InputQParams) -> ActivationQParams:
        """The grid as ncnn computes it."""
        if not grid.zero_point and grid.channel_scale is None:
            return symmetric(1 / grid.scale)
        factors = grid.channel_scale
        factors = torch.ones(w.input_channels(self.layer)) if factors is None else factors
        qparams = shifted(1 / grid.scale, factors.numpy(), grid.zero_point, self.over_rows)
        if grid.channel_zero_point is None:
            return qparams
        return replace(qparams, zero_points=grid.channel_zero_point.numpy())

    def int8(
        self, qparams: ActivationQParams | None, weights: Int8Layer | None, bias: Tensor | None
    ) -> Int8Layer:
        """The layer in a state of the search. `qparams` only scale its filters as wholes."""
        chosen = weights or self.plan.int8[self.layer.name]
        if qparams:
            ratios = (qparams.tap_scales(self.layer) / chosen.qparams.tap_scales(self.layer))[:, :1]
            integers = chosen.weights * np.sign(ratios).astype(np.int8)
            inv_scales = chosen.inv_scales * np.abs(ratios[:, 0])
            chosen = replace(chosen, weights=integers, inv_scales=inv_scales, qparams=qparams)
        if bias is None:
            return chosen
        return replace(chosen, bias=self.layer.arrays.get("bias", 0) + bias.cpu().numpy())


@dataclass(eq=False, kw_only=True)
class NcnnSite(Site):
    """A blob that int8 layers read."""

    blob: str
    products: list[NcnnProduct]

    @property
    def layers(self) -> list[Layer]:
        return [product.layer for product in self.products]

    def pixel_grid(self, steps: Tensor, blacks: Tensor) -> InputQParams | None:
        """ncnn adds the zero points in float, so they need not be whole."""
        if len(self.layers) > 1 or min(w.pads(self.layers[0])) < 0:
            return None
        scale, zero_points = (
            float(steps.max()),
            INT8.qmin - 1 - blacks / steps,
        )  # Black is too light.
        return InputQParams(
            scale, 0, (scale / steps).float(), channel_zero_point=zero_points.float()
        )


def find_sites(
    model: FloatModel, plan: Plan, pads_with_values: bool, device: torch.device
) -> list[NcnnSite]:
    """The inputs of the plan's int8 layers. `pads_with_values` is as for the `Target`."""
    graph, readers = model.graph, dict[str, list[Layer]]()
    for layer in (x for x in graph if x.name in plan.int8):
        blob = layer.inputs[0]
        while graph.producer[blob].type == "Split":
            blob = graph.producer[blob].inputs[0]
        readers.setdefault(blob, []).append(layer)
    sites = []
    for blob, layers in readers.items():
        shape = model.shapes[blob]
        over_rows = len(shape) == 3 and all(x.type == "InnerProduct" for x in layers)
        has_channels = {w.input_channels(x) for x in layers} == {shape[-1 if over_rows else 1]}
        has_channels = has_channels and (len(shape) != 3 or over_rows)
        sizes = 0 if over_rows else len(shape) - 2
        is_image = has_channels and len(shape) == 4 and graph.producer[blob].type == "Input"
        site = NcnnSite(
            blob=blob,
            grid=InputQParams(1 / plan.int8[layers[0].name].qparams.inv_scale),
            products=[NcnnProduct(layer, plan, over_rows, device) for layer in layers],
            sizes=sizes if has_channels else None,
            may_shift=has_channels and (pads_with_values or not any(map(w.is_padded, layers))),
            levels=PixelLevels() if is_image else None,
        )
        sites.append(site)
    return sites
