"""The text of a .param file."""

import re
from collections.abc import Sequence

import numpy as np

from .graph import Layer
from .schema import FLOAT_MAX, Param

_MAGIC = "7767517"
_ARRAY_KEY = -23300  # An array with id n is written with the key -23300 - n, and its length.
_IDS = range(32)
DECIMAL = r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|inf)"
_WORD = re.compile(r'(?:[^\s"]|"[^"]*")+')


def _lines(text: str) -> list[tuple[int, list[str]]]:
    numbered = ((n, _WORD.findall(line)) for n, line in enumerate(text.split("\n"), 1))
    return [(n, words) for n, words in numbered if words and not words[0].startswith("#")]


def plain_text(text: str) -> str:
    """The same words, without what ncnn cannot read at all: comments, tabs, and pnnx's inf."""
    plain = "".join(" ".join(words) + "\n" for _, words in _lines(text))
    return re.sub(r"(?<=[=,])([-+]?)inf(?=[,\s])", rf"\g<1>{format_number(FLOAT_MAX)}", plain)


def parse_param(text: str) -> list[Layer]:
    """Return the layers, without their arrays. A ValueError names the line at fault."""
    lines = _lines(text)
    if len(lines) < 2 or lines[0][1] != [_MAGIC] or not _are_counts(lines[1][1]):
        raise ValueError(f"it does not begin with {_MAGIC} and the counts of layers and blobs")
    layers: list[Layer] = []
    blobs: set[str] = set()
    for number, words in lines[2:]:
        try:
            layer = _parse_layer(words)
            if missing := [blob for blob in layer.inputs if blob not in blobs]:
                raise ValueError(f"no earlier layer makes the blob {missing[0]!r}")
            for blob in layer.outputs:
                if blob in blobs:
                    raise ValueError(f"the blob {blob!r} is made twice")
                blobs.add(blob)
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
        layers.append(layer)
    number, (layer_count, blob_count) = lines[1]
    if int(layer_count) != len(layers):
        raise ValueError(f"line {number} announces {layer_count} layers and has {len(layers)}")
    if int(blob_count) < len(blobs):  # Spare ones, as after deleting a layer, do no harm.
        raise ValueError(f"line {number} announces {blob_count} blobs and has {len(blobs)}")
    return layers


def _are_counts(words: list[str]) -> bool:
    return len(words) == 2 and all(re.fullmatch("[0-9]{1,9}", word) for word in words)


def _parse_layer(words: list[str]) -> Layer:
    if not _are_counts(words[2:4]):
        raise ValueError("a layer needs a type, a name, and its counts of inputs and outputs")
    kind, name, input_count, output_count, *rest = words
    inputs, blobs = int(input_count), int(input_count) + int(output_count)
    if len(rest) < blobs or any(re.match(r"-?\d+=", word) for word in rest[:blobs]):
        raise ValueError(f"layer {name!r} lists fewer blobs than it counts")
    params = dict(map(_parse_pair, rest[blobs:]))
    return Layer(kind, name, tuple(rest[:inputs]), tuple(rest[inputs:blobs]), params)


def _parse_pair(word: str) -> tuple[int, Param]:
    match = re.fullmatch(r"(-?[0-9]{1,5})=(.+)", word)
    if not match or not (int(match[1]) in _IDS or _ARRAY_KEY - int(match[1]) in _IDS):
        raise ValueError(f"{word!r} is not a param, such as 0=16")
    key, text = int(match[1]), match[2]
    if key < 0:
        length, *items = text.split(",")
        if length != str(len(items)):
            raise ValueError(f"the array {word!r} does not have the length it states")
        return _ARRAY_KEY - key, tuple(map(_parse_number, items))
    if text.startswith('"') or (text[0].isalpha() and text != "inf"):
        return key, text.replace('"', "")
    if "," in text:
        # Unlike a counted array, this takes the type of its first item.
        items = text.removesuffix(",").split(",")
        numbers = tuple(map(_parse_number, items))
        if isinstance(numbers[0], float):
            return key, tuple(float(np.float32(x)) for x in numbers)
        if any(isinstance(x, float) for x in numbers):
            raise ValueError(
                f"ncnn takes {word!r} for whole numbers, since the first is one; write "
                f"{items[0]}.0 for it"
            )
        return key, numbers
    return key, _parse_number(text)


def _parse_number(text: str) -> int | float:
    if re.fullmatch(r"[-+]?[0-9]+", text):
        # pnnx writes the end of a slice as the greatest int64.
        return min(max(int(text), -(2**31)), 2**31 - 1)
    if not re.fullmatch(DECIMAL, text):
        raise ValueError(f"{text!r} is not a number")
    value = float(text)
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
