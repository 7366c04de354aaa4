"""Pads channels with zeros to what ncnn's kernels pack, and folds shuffles into the weights.

A convolution can write its channels in any order and with gaps, and can read them so. A region is a
set of blobs between convolutions, linked by layers that move channels or treat each by itself.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from .._ncnn import weighted as w
from .._ncnn.graph import Array, Layer
from .._ncnn.layers import is_binary
from .._ncnn.schema import EQUAL_SHARE
from .wiring import POINTWISE, Rewrite, Wiring, bias_of

_GAP = -1  # In a layout, which has the original channel that each place holds.
_MULTIPLES = (1, 8, 16)  # With 16, each half of a blob packs too.


class _NoLayoutError(Exception):
    """The region's layers cannot carry all its channels at these widths."""


@dataclass(frozen=True)
class _Region:
    """The convolutions that write some blobs, the `links` in order, and those that read them."""

    writers: list[Layer]
    links: list[Layer]
    readers: list[Layer]


def pad_channels(layer: Layer, wiring: Wiring) -> Iterator[Rewrite]:
    region = _is_end(layer, wiring) and _find_region(layer.outputs[0], wiring)
    if not region or region.writers[0] is not layer:
        return
    has_shuffles = any(x.type == "ShuffleChannel" for x in region.links)
    for multiple, zips in itertools.product(_MULTIPLES, (False, True)[: 1 + has_shuffles]):
        if has_shuffles or any(w.outputs(x) % multiple for x in region.writers):
            try:
                yield _Arrangement(region, wiring, multiple, zips).rewrite()
            except _NoLayoutError:
                continue


def _is_end(layer: Layer, wiring: Wiring) -> bool:
    if layer.type == "InnerProduct":
        return len(wiring.shapes[layer.inputs[0]]) == 2
    return wiring.is_dense(layer)


def _is_link(layer: Layer, wiring: Wiring) -> bool:
    shapes = [wiring.shapes[blob] for blob in (*layer.inputs, *layer.outputs)]
    if any(len(shape) not in (2, 4) for shape in shapes):
        return False
    match layer.type:
        case "Concat":
            return layer.integer("axis") == 0
        case "Slice":
            return layer.integer("axis") == 0 and layer.has("slices")
        case "ConvolutionDepthWise":
            return "weight" in layer.arrays and w.is_depthwise(layer) and not w.pad_value(layer)
        case "BinaryOp":
            # A vector goes with the channels of an image, or with its rows if it has that length.
            is_plain = is_binary(layer, "add", "sub", "rsub", "mul", "max", "min")
            return is_plain and len({shape[1] for shape in shapes}) == 1
        case "Interp":
            return len(layer.inputs) == 1 and "c" not in str(layer.get("size_expr"))
    return layer.type in {*POINTWISE, "Pooling", "ShuffleChannel", "BatchNorm", "PReLU", "Eltwise"}


def _find_region(start: str, wiring: Wiring) -> _Region | None:
    """None if anything else writes or reads one of its blobs."""
    blobs, waiting = set[str](), [start]
    while waiting:
        if (blob := waiting.pop()) in blobs:
            continue
        if blob in wiring.outputs:
            return None
        blobs.add(blob)
        for layer in (wiring.graph.producer[blob], *wiring.readers[blob]):
            if _is_link(layer, wiring):
                waiting += *layer.inputs, *layer.outputs
            elif not _is_end(layer, wiring):
                return None
    writing = [x for x in wiring.graph if blobs.intersection(x.outputs)]
    return _Region(
        writers=[x for x in writing if _is_end(x, wiring)],
        links=[x for x in writing if not _is_end(x, wiring)],
        readers=[x for x in wiring.graph if blobs.intersection(x.inputs) and _is_end(x, wiring)],
    )


def _shuffled(count: int, groups: int) -> Array:
    """The input channel that each output channel of a shuffle takes."""
    return np.arange(count).reshape(groups, -1).T.ravel()


def _taken(values: Array, layout: Array, axis: int = 0, gap: float = 0) -> Array:
    filler = np.full_like(values.take([0], axis), gap)
    return np.concatenate([values, filler], axis).take(layout, axis)


class _Arrangement:
    """A region whose writers give a `multiple` of channels.

    A shuffle matters only by which channels it sends to each part of a `Slice`. So it is dropped
    where no `Slice` follows, and if `zips` it becomes the fastest one, which has two groups.
    """

    def __init__(self, region: _Region, wiring: Wiring, multiple: int, zips: bool) -> None:
        self._region, self._wiring, self._multiple = region, wiring, multiple
        made = (blob for x in (*region.writers, *region.links) for blob in x.outputs)
        self._counts = {blob: wiring.shapes[blob][1] for blob in made}
        self._old_groups = {
            x.name: self._counts[x.inputs[0]] // x.integer("group")
            if x.integer("reverse")
            else x.integer("group")
            for x in region.links
            if x.type == "ShuffleChannel"
        }
        self._old_routes = self._routes(self._counts, self._old_groups)
        self._groups = {
            name: (2 if zips else groups) if self._is_sliced_later(name) else 1
            for name, groups in self._old_groups.items()
        }
        self._widths = self._find_widths()

    def _is_sliced_later(self, name: str) -> bool:
        return bool(self._old_routes[self._wiring.by_name[name].outputs[0]].any())

    def _find_widths(self) -> dict[str, int]:
        def padded(blob: str) -> int:
            return -(-self._counts[blob] // self._multiple) * self._multiple

        widths = {x.outputs[0]: padded(x.outputs[0]) for x in self._region.writers}
        for link in self._region.links:
            given = [widths[blob] for blob in link.inputs]
            made = [sum(given)] if link.type == "Concat" else given[:1]
            if link.type == "Slice":
                is_even = len({self._counts[blob] for blob in link.outputs}) == 1
                share = given[0] // len(link.outputs)
                made = [share if is_even else padded(blob) for blob in link.outputs]
            is_whole = sum(made) == sum(given) if link.type in ("Concat", "Slice") else True
            if not is_whole or (link.type != "Concat" and len(set(given)) > 1):
                raise _NoLayoutError
            if given[0] % self._groups.get(link.name, 1):
                raise _NoLayoutError
            widths |= zip(link.outputs, made, strict=True)
        return widths

    def _routes(self, widths: Mapping[str, int], groups: Mapping[str, int]) -> dict[str, Array]:
        """For each place in each blob, a bit for each output of a `Slice` that it goes on to."""
        routes = {blob: np.zeros(width, object) for blob, width in widths.items()}
        bits = (1 << index for index in itertools.count())
        for link in reversed(self._region.links):
            after = routes[link.outputs[0]]
            if link.type == "Slice":
                after = np.concatenate([routes[blob] | next(bits) for blob in link.outputs])
            elif link.type == "ShuffleChannel":
                after = after[_shuffled(len(after), groups[link.name]).argsort()]
            ends = np.cumsum([widths[blob] for blob in link.inputs])
            if link.type == "Slice" and len(after) != ends[0]:  # It leaves some channels out.
                raise _NoLayoutError
            for blob, end in zip(link.inputs, ends, strict=True):
                routes[blob] |= after[end - widths[blob] : end] if link.type == "Concat" else after
        return routes

    def _layouts(self) -> dict[str, Array]:
        routes, layouts = self._routes(self._widths, self._groups), {}
        for blob in (x.outputs[0] for x in self._region.writers):
            layouts[blob] = np.full(self._widths[blob], _GAP)
            for route in set(self._old_routes[blob]):
                channels, places = (
                    np.flatnonzero(x[blob] == route) for x in (self._old_routes, routes)
                )
                if len(places) < len(channels):
                    raise _NoLayoutError
                layouts[blob][places[: len(channels)]] = channels
        for link in self._region.links:
            layouts |= zip(link.outputs, self._moved(link, layouts), strict=True)
        for blob, layout in layouts.items():
            if not np.array_equal(np.sort(layout[layout != _GAP]), np.arange(self._counts[blob])):
                raise _NoLayoutError
        return layouts

    def _moved(self, link: Layer, layouts: Mapping[str, Array]) -> list[Array]:
        """The layouts of the link's outputs."""

        def shifted(parts: list[Array], blobs: tuple[str, ...], sign: int) -> list[Array]:
            starts = np.cumsum([0, *(self._counts[blob] for blob in blobs)])
            pairs = zip(parts, starts, strict=False)
            return [np.where(x == _GAP, x, x + sign * start) for x, start in pairs]

        [first, *others] = given = [layouts[blob] for blob in link.inputs]
        if link.type == "Concat":
            return [np.concatenate(shifted(given, link.inputs, 1))]
        if link.type == "Slice":
            ends = np.cumsum([self._widths[blob] for blob in link.outputs])
            return shifted(np.split(first, ends[:-1]), link.outputs, -1)
        if link.type == "ShuffleChannel":
            renumbered = _shuffled(self._counts[link.inputs[0]], self._old_groups[link.name])
            moved = first[_shuffled(len(first), self._groups[link.name])]
            return [_taken(renumbered.argsort(), moved, gap=_GAP)]
        if any(not np.array_equal(first, other) for other in others):
            raise _NoLayoutError
        return [first]

    def rewrite(self) -> Rewrite:
        region, wiring, layouts = self._region, self._wiring, self._layouts()
        # An application that extracts a changed blob then gets an error, and not other values.
        names = {blob: wiring.fresh(f"{blob}+padded") for blob in layouts}
        shapes = {names[x]: wiring.with_channels(x, len(layout)) for x, layout in layouts.items()}
        members = {x.name for x in (*region.writers, *region.links, *region.readers)}
        old, new = [x for x in wiring.graph if x.name in members], []
        for layer in old:
            if self._groups.get(layer.name) == 1:
                names[layer.outputs[0]] = names[layer.inputs[0]]
                continue
            inputs, outputs = (
                tuple(names.get(blob, blob) for blob in side)
                for side in (layer.inputs, layer.outputs)
            )
            new.append(replace(self._arranged(layer, layouts), inputs=inputs, outputs=outputs))
        return Rewrite(old, new, shapes)

    def _arranged(self, layer: Layer, layouts: Mapping[str, Array]) -> Layer:
        given, made = layouts.get(layer.inputs[0]), layouts.get(layer.outputs[0])
        if layer.type in w.STATIC_INT8:
            filters, bias = w.filters(layer), bias_of(layer)
            if given is not None and not w.is_depthwise(layer):
                by_channel = filters.reshape(len(filters), w.input_channels(layer), -1)
                filters = _taken(by_channel, given, 1).reshape(len(filters), -1)
            if made is not None:
                filters, bias = _taken(filters, made), _taken(bias, made)
            arranged = self._wiring.with_filters(
                layer, filters, bias if "bias" in layer.arrays else None
            )
            return arranged.with_params(group=len(filters)) if w.is_depthwise(layer) else arranged
        assert made is not None
        if layer.type == "Slice":
            sizes = [self._widths[blob] for blob in layer.outputs[:-1]]
            return layer.with_params(slices=(*sizes, EQUAL_SHARE))
        if layer.type == "ShuffleChannel":
            return layer.without_params("reverse").with_params(group=self._groups[layer.name])
        if layer.type == "BatchNorm":
            arrays = {k: _taken(x, made, gap=k == "variance") for k, x in layer.arrays.items()}
            return layer.with_arrays(**arrays).with_params(channels=len(made))
        if layer.type == "PReLU" and layer.integer("num_slope") > 1:
            slopes = _taken(layer.arrays["data"], made)
            return layer.with_arrays(data=slopes).with_params(num_slope=len(made))
        return layer
