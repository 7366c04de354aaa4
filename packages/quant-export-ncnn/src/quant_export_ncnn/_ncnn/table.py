"""The text of a table: on each line a key, and inverse scales: ``q = round(x * inv_scale)``."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from .._errors import one_line
from .graph import Array
from .param import DECIMAL, format_number

WEIGHT_MARK = "_param_"
# ncnn2int8 cuts a key at 255 bytes, and the layers that we add have longer names than their own.
_LONGEST_NAME = 200
_SCALE = re.compile(f"{DECIMAL}|-?nan")


def weight_key(name: str, index: int = 0) -> str:
    return f"{name}{WEIGHT_MARK}{index}"


def safe_names(names: Sequence[str]) -> list[str]:
    """Distinct names that ncnn2int8 can read as keys. Those that are so already stay."""
    chosen: dict[str, None] = {}
    given = set(names)
    for index, name in enumerate(names):
        safe = re.sub(r'[\s"\x00-\x1f]|^#', "_", name)
        safe = re.sub("_param(?=_|$)", "_Param", safe)
        safe = safe.encode()[:_LONGEST_NAME].decode(errors="ignore") or "layer"
        while safe in chosen or (safe != name and safe in given):
            safe += f"_{index}"
        chosen[safe] = None
    return list(chosen)


def format_table(rows: Mapping[str, Array]) -> str:
    return "".join(
        " ".join([key, *map(format_number, inv_scales.tolist())]) + "\n"
        for key, inv_scales in rows.items()
    )


@dataclass
class Rows:
    """A table as it was read.

    Attributes:
        lines: The number of each key's line.
        struck: The keys of the rows that a # takes out.
        faults: What is wrong, by row.
    """

    inv_scales: dict[str, Array] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    struck: set[str] = field(default_factory=set)
    faults: list[str] = field(default_factory=list)


def parse_table(text: str, keys: Collection[str]) -> Rows:
    """The `keys` settle where a key ends, since ppq writes them with their spaces."""
    rows, known = Rows(), {tuple(key.split()): key for key in keys}
    lengths = sorted({len(words) for words in known}, reverse=True)
    numbers: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):
        is_struck = line.lstrip().startswith("#")
        words = tuple(line.lstrip().lstrip("#").split())
        if not words:
            continue
        length = next((n for n in lengths if words[:n] in known and n < len(words)), 1)
        key, values = known.get(words[:length]), words[length:]
        where = f"line {number}, {one_line(key or words[0], 80)!r}"
        if is_struck:
            rows.struck.add(key or "")
        elif key is None:
            rows.faults.append(f"{where}, is for no layer of the model")
        elif key in rows.lines:
            rows.faults.append(f"{where}, repeats line {rows.lines[key]}")
        else:
            rows.lines[key] = number
            if bad := next((word for word in values if not _SCALE.fullmatch(word)), None):
                rows.faults.append(f"{where}, has {one_line(bad, 40)!r}, which is not a number")
                continue
            numbers += values
            with np.errstate(over="ignore"):
                rows.inv_scales[key] = np.array(values, np.float64).astype(np.float32)
    if numbers and text.endswith(numbers[-1]) and _is_cut_short(numbers):
        rows.faults.append(f"it ends within the number {numbers[-1]!r}")
    return rows


def _is_cut_short(numbers: Sequence[str]) -> bool:
    """Each tool writes all its numbers with as many characters after the point."""
    others = [len(word.partition(".")[2]) for word in numbers[:-1] if word[-1] not in "fn"]
    last = len(numbers[-1].partition(".")[2])
    return len(others) > 2 and last < others[0] and others[0] >= 6 and len(set(others)) == 1
