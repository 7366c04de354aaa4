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

_INT8_TAG, _FLOAT16_TAG, _BFLOAT16_TAG = 0x000D4B38, 0x01306B47, 0x01348B83
_DTYPES = {0: "<f4", 0x0002C056: "<f4", _FLOAT16_TAG: "<f2", _BFLOAT16_TAG: "<u2", _INT8_TAG: "i1"}
_TAGS = {"int8": _INT8_TAG, "float16": _FLOAT16_TAG}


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
    palette = None if tag in _DTYPES else np.frombuffer(take(256 * 4), "<f4")
    dtype = np.dtype(_DTYPES.get(tag, "u1"))
    array = np.frombuffer(take(slot.length * dtype.itemsize), dtype)
    take(-array.nbytes % 4)
    if palette is not None:
        return palette.take(array)
    if tag == _BFLOAT16_TAG:  # The upper half of a float32.
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array if tag == _INT8_TAG else array.astype(np.float32, copy=False)


def with_half_weights(layer: Layer) -> Layer:
    """The layer stored as fp16, where its float weights fit. ncnn widens them as it loads."""
    halves = {
        role: array.astype(np.float16)
        for role, _, tagged in slots(layer)
        if tagged and role.startswith("weight") and (array := layer.arrays[role]).dtype != np.int8
        if np.abs(array).max() <= np.finfo(np.float16).max
    }
    return replace(layer, arrays={**layer.arrays, **halves})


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
                tag = _TAGS.get(array.dtype.name, 0) if slot.tagged else 0
                if slot.tagged:
                    file.write(tag.to_bytes(4, "little"))
                data = np.ascontiguousarray(array, _DTYPES[tag]).ravel()
                file.write(data.data)
                file.write(bytes(-data.nbytes % 4))
    return param
