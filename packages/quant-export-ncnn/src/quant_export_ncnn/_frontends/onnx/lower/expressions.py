"""Sizes in the syntax of ncnn's `Reshape`, `Crop` and `Interp`, which read them off other blobs."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ...._ncnn.schema import SIZE_NAMES
from .sizes import Atom, Dim, Shape, Size, bounds

_MOST_CHARACTERS = 255  # Of a string in a .param file.


class Blob(NamedTuple):
    """An ncnn blob in the graph that is being built.

    Attributes:
        age: The position of its layer.
    """

    name: str
    shape: Shape
    age: int


class Expressions:
    """Writes the sizes for one layer.

    A size is taken from the layer's own input where it can be, and else from the model's inputs.
    Any other blob would have to be kept until then, and could no longer be fused away.

    Attributes:
        inputs: The blobs that the layer needs, its own input first.
    """

    def __init__(self, own: Blob, given: Sequence[Blob]) -> None:
        self.inputs, self._candidates = [own], [own, *given]

    def __call__(self, *sizes: Dim) -> str:
        text = ",".join(map(self._write, sizes))
        if len(text) > _MOST_CHARACTERS:
            raise ValueError("its dynamic sizes take a longer expression than ncnn reads")
        return text

    def _write(self, size: Dim) -> str:
        if not isinstance(size, Size):
            return str(size)
        for blob in self._candidates:
            for letter, known in zip(SIZE_NAMES[len(blob.shape)], blob.shape, strict=True):
                if isinstance(known, Size) and not isinstance(offset := size - known, Size):
                    self.inputs += [] if blob in self.inputs else [blob]
                    text = f"{self.inputs.index(blob)}{letter}"
                    return f"+({text},{offset})" if offset else text
        terms = []
        for atoms, k in size.terms.items():
            factors = [self._factor(size, atom) for atom in atoms]
            terms.append(_folded("*", factors if k == 1 and factors else [*factors, str(k)]))
        return _folded("+", terms)

    def _factor(self, size: Size, atom: Atom) -> str:
        if (alone := size.of_atom(atom)) != size:
            return self._write(alone)
        if atom.kind == "axis":
            raise ValueError("it needs the size of an axis that ncnn's input has merged")
        a, b = map(self._write, atom.operands)
        # ncnn rounds a quotient of integers toward zero.
        is_signed = atom.kind == "//" and bounds(atom.operands[0])[0] < 0
        return f"floor(/({a},{b}))" if is_signed else f"{atom.kind}({a},{b})"


def _folded(operator: str, operands: Sequence[str]) -> str:
    return reduce(lambda a, b: f"{operator}({a},{b})", operands)
