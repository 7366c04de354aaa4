"""A graph to and from its .param and .bin files."""

import os
from dataclasses import replace
from io import BufferedReader
from pathlib import Path

import numpy as np

from .._support.text import read_text
from .graph import Array, Graph, Layer
from .layout import Slot, slots
from .param import format_param, parse_param
from .schema import FP16_MAX

_INT8_TAG, _FLOAT16_TAG, _BFLOAT16_TAG = 0x000D4B38, 0x01306B47, 0x01348B83
_DTYPES = {0: "<f4", 0x0002C056: "<f4", _FLOAT16_TAG: "<f2", _BFLOAT16_TAG: "<u2", _INT8_TAG: "i1"}
_TAGS = {"int8": _INT8_TAG, "float16": _FLOAT16_TAG}
_TABLE_TAG, TABLE_SIZE = 1, 256  # Any tag but those above means a table.


def read_graph(param: Path) -> Graph:
    """Read `param` and the .bin beside it. A ValueError names the line or layer at fault."""
    layers = parse_param(read_text(param))
    with param.with_suffix(".bin").open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        graph = Graph(
            replace(layer, arrays={s.role: _read_array(file, size, layer, s) for s in slots(layer)})
            for layer in layers
        )
        if file.tell() != size:
            raise ValueError(f"the .bin has {size - file.tell()} bytes that no layer reads")
    return graph


def _read_array(file: BufferedReader, size: int, layer: Layer, slot: Slot) -> Array:
    def take(count: int) -> bytearray:
        if not 0 <= count <= size - file.tell():
            raise ValueError(f"the .bin ends within the {slot.role} of layer {layer.name!r}")
        file.readinto(data := bytearray(count))
        return data

    tag = int.from_bytes(take(4), "little") if slot.tagged else 0
    palette = None if tag in _DTYPES else np.frombuffer(take(TABLE_SIZE * 4), "<f4")
    dtype = np.dtype(_DTYPES.get(tag, "u1") if slot.tagged else slot.dtype)
    array = np.frombuffer(take(slot.length * dtype.itemsize), dtype)
    take(-array.nbytes % 4)
    if palette is not None:
        return palette.take(array)
    if tag == _BFLOAT16_TAG:  # The upper half of a float32.
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array if dtype == np.int8 else array.astype(np.float32, copy=False)


def storable_roles(layer: Layer) -> list[str]:
    """The roles of its float weights that may be stored in fewer bits."""
    tagged = (x.role for x in slots(layer) if x.tagged and x.role.startswith("weight"))
    return [role for role in tagged if layer.arrays[role].dtype != np.int8]


def with_half_weights(layer: Layer) -> Layer:
    """The layer with fp16 weights, which ncnn widens as it loads.

    Those with few different values are written as a table of these, and a byte for each weight.
    """
    halves = {
        role: array.astype(np.float16)
        for role in storable_roles(layer)
        if np.abs(array := layer.arrays[role]).max() <= FP16_MAX
    }
    return layer.with_arrays(**halves)


def write_graph(graph: Graph, param: Path) -> Path:
    """Write `param` and the .bin beside it, and return `param`."""
    param.write_bytes(format_param(graph.layers).encode())
    with param.with_suffix(".bin").open("wb") as file:
        for layer in graph:
            for slot in slots(layer):
                array = layer.arrays[slot.role]
                # ncnn would not notice a wrong length, and would misread every later layer.
                if array.size != slot.length:
                    raise ValueError(f"layer {layer.name!r} needs {slot.length} {slot.role} values")
                for data in _encoded(array, slot):
                    file.write(data.data)
                    file.write(bytes(-data.nbytes % 4))
    return param


def stored_size(graph: Graph) -> int:
    """The size that its .bin file would have."""
    parts = (x for y in graph for s in slots(y) for x in _encoded(y.arrays[s.role], s))
    return sum(data.nbytes + -data.nbytes % 4 for data in parts)


def _encoded(array: Array, slot: Slot) -> list[Array]:
    if not slot.tagged:
        return [np.ascontiguousarray(array, slot.dtype).ravel()]
    tag = _TAGS.get(array.dtype.name, 0)
    parts = [np.ascontiguousarray(array, _DTYPES[tag]).ravel()]
    if tag == _FLOAT16_TAG and array.size > 4 * TABLE_SIZE:
        is_used, codes = np.zeros(2**16, bool), parts[0].view("<u2")
        is_used[codes] = True
        if len(used := np.flatnonzero(is_used)) <= TABLE_SIZE:
            table = np.pad(used.astype("<u2").view("<f2"), (0, TABLE_SIZE - len(used)))
            tag, parts = (
                _TABLE_TAG,
                [table.astype("<f4"), (is_used.cumsum() - 1).astype("u1")[codes]],
            )
    return [np.array([tag], "<u4"), *parts]
