"""The text of a .param file."""

import math
import re
from collections.abc import Sequence

import numpy as np

from .graph import Layer, Param

_MAGIC = "7767517"
_ARRAY_KEY = -23300  # An array with id n is written with the key -23300 - n, and its length.
FLOAT_MAX = float(np.finfo(np.float32).max)
_WORD = re.compile(r'(?:[^\s"]|"[^"]*")+')


def parse_param(text: str) -> list[Layer]:
    """Return the layers, without their arrays. A ValueError names the line at fault."""
    lines = [
        (n, words) for n, line in enumerate(text.split("\n"), 1) if (words := _WORD.findall(line))
    ]
    if len(lines) < 2 or lines[0][1] != [_MAGIC]:
        raise ValueError(f"it does not begin with {_MAGIC} and the layer count")
    layers: list[Layer] = []
    blobs: set[str] = set()
    for number, words in lines[2:]:
        try:
            layer = _parse_layer(words)
            if missing := [blob for blob in layer.inputs if blob not in blobs]:
                raise ValueError(f"no earlier layer makes the blob {missing[0]!r}")
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
        blobs.update(layer.outputs)
        layers.append(layer)
    if lines[1][1][0] != str(len(layers)):
        raise ValueError(f"it announces {lines[1][1][0]} layers and has {len(layers)}")
    return layers


def _parse_layer(words: list[str]) -> Layer:
    kind, name, input_count, output_count, *rest = words
    inputs, outputs = int(input_count), int(output_count)
    if min(inputs, outputs) < 0 or len(rest) < inputs + outputs:
        raise ValueError(f"layer {name!r} lists fewer blobs than it counts")
    params = dict(_parse_pair(word) for word in rest[inputs + outputs :])
    return Layer(kind, name, tuple(rest[:inputs]), tuple(rest[inputs : inputs + outputs]), params)


def _parse_pair(word: str) -> tuple[int, Param]:
    key_text, _, text = word.partition("=")
    key = int(key_text)
    if key <= _ARRAY_KEY:
        length, *items = text.split(",")
        if int(length) != len(items):
            raise ValueError(f"the array {word!r} does not have the length it states")
        return _ARRAY_KEY - key, tuple(map(_parse_number, items))
    if text.startswith('"') or (text[:1].isalpha() and text != "inf"):
        return key, text.strip('"')
    if "," in text:
        return key, tuple(map(_parse_number, text.split(",")))
    return key, _parse_number(text)


def _parse_number(text: str) -> int | float:
    if re.fullmatch(r"[-+]?\d+", text):
        return int(text)
    value = float(text)
    if math.isnan(value):
        raise ValueError("a param is NaN")
    # pnnx can write inf, which ncnn cannot read.
    return float(np.float32(min(max(value, -FLOAT_MAX), FLOAT_MAX)))


def format_param(layers: Sequence[Layer]) -> str:
    lines = [_MAGIC, f"{len(layers)} {sum(len(layer.outputs) for layer in layers)}"]
    for layer in layers:
        head = f"{layer.type:<24} {layer.name:<24} {len(layer.inputs)} {len(layer.outputs)}"
        pairs = (_format_pair(key, value) for key, value in sorted(layer.params.items()))
        lines.append(" ".join([head, *layer.inputs, *layer.outputs, *pairs]))
    return "\n".join(lines) + "\n"


def _format_pair(key: int, value: Param) -> str:
    if isinstance(value, tuple):
        return f"{_ARRAY_KEY - key}={','.join(map(format_number, (len(value), *value)))}"
    return f'{key}="{value}"' if isinstance(value, str) else f"{key}={format_number(value)}"


def format_number(value: int | float) -> str:
    """Nine digits hold any float32 exactly, and fit the 15 characters that ncnn reads."""
    return str(value) if isinstance(value, int) else f"{value:.8e}"
