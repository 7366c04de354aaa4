"""Sizes as expressions in the dynamic axes of the model's inputs.

A `Size` is a polynomial with its value on one sample. Arithmetic and `==` look at the expression
alone, so two sizes are equal only if they always are. Whatever looks at the value, such as `<` or
`int()`, records the outcome as a condition. So a rule that knows nothing of dynamic axes is still
right, under conditions that say for which sizes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any

# An int or a `Size`. numpy's and Python's signatures take only the first, though both work there.
Dim = Any
Shape = tuple[Dim, ...]
_Number = int | Fraction
_Product = tuple["Atom", ...]


@dataclass
class Assumptions:
    """What the lowering took for granted.

    Attributes:
        found: Each condition as a Python expression, with the `owner` that first needed it.
    """

    owner: Any = None
    found: dict[str, Any] = field(default_factory=dict)

    def axis(self, blob: str, axis: int, value: int, least: int = 1) -> Dim:
        """The size of a dynamic axis of an input, which is `value` on the sample."""
        return _size(self, {(Atom("axis", (blob, axis), value, (least, math.inf)),): 1})

    def add(self, left: Dim, relation: str, right: Dim) -> None:
        self.found.setdefault(f"{left} {relation} {right}", self.owner)


@dataclass(frozen=True)
class Atom:
    """A factor of a polynomial: an input's axis, a floored quotient, a minimum or a maximum."""

    kind: str
    operands: tuple[Any, Any]
    value: int = field(compare=False)
    bounds: tuple[float, float] = field(compare=False)

    @cached_property
    def text(self) -> str:
        a, b = self.operands
        if self.kind == "axis":
            return f"{a}.shape[{b}]"
        return f"(({a}) // ({b}))" if self.kind == "//" else f"{self.kind}({a}, {b})"


class Size:
    """A number that depends on the size of the model's inputs. A constant is a plain int instead.

    Attributes:
        terms: The coefficient of each product of atoms. The empty product has the constant.
    """

    def __init__(self, assumptions: Assumptions, terms: Mapping[_Product, _Number]) -> None:
        self.assumptions, self.terms = assumptions, terms
        self.value = sum(k * math.prod(x.value for x in atoms) for atoms, k in terms.items())
        self._key = frozenset(terms.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        terms = sorted(self.terms.items(), key=lambda term: _order(term[0]), reverse=True)
        texts = ([*([str(k)] if k != 1 or not p else []), *(x.text for x in p)] for p, k in terms)
        return " + ".join(map(" * ".join, texts)).replace("+ -", "- ")

    def __add__(self, other: Any) -> Dim:
        if (others := _terms(other)) is None:
            return NotImplemented
        terms = dict(self.terms)
        for atoms, k in others.items():
            terms[atoms] = terms.get(atoms, 0) + k
        return _size(self.assumptions, terms)

    def __mul__(self, other: Any) -> Dim:
        if (others := _terms(other)) is None:
            return NotImplemented
        terms: dict[_Product, _Number] = {}
        for own, j in self.terms.items():
            for atoms, k in others.items():
                product = tuple(sorted(own + atoms, key=lambda x: x.text))
                terms[product] = terms.get(product, 0) + j * k
        return _size(self.assumptions, terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Any) -> Dim:
        return self + -other

    def __rsub__(self, other: Any) -> Dim:
        return -self + other

    def __floordiv__(self, other: Any) -> Dim:
        return _floor_quotient(self.assumptions, self, other)

    def __rfloordiv__(self, other: Any) -> Dim:
        return _floor_quotient(self.assumptions, other, self)

    def __mod__(self, other: Any) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Dim:
        return other - other // self * self

    def __ge__(self, other: Any) -> bool:
        return _is_at_least(self.assumptions, self, other)

    def __le__(self, other: Any) -> bool:
        return _is_at_least(self.assumptions, other, self)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return not is_equal(self, 0)

    def __index__(self) -> int:
        return int(self._pinned())

    def __float__(self) -> float:
        return float(self._pinned())

    def _pinned(self) -> _Number:
        require_equal(self, self.value)
        return self.value

    def of_atom(self, atom: Atom) -> Size:
        """One of its factors, as a size of its own."""
        return Size(self.assumptions, {(atom,): 1})


def is_dynamic(*sizes: Dim) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def on_sample(shape: Iterable[Dim]) -> tuple[int, ...]:
    """The sizes on the sample, for what does not affect the result. No condition is recorded."""
    return tuple(int(size.value if isinstance(size, Size) else size) for size in shape)


def plain(size: Dim) -> Dim:
    """numpy's integers as Python's."""
    return size if isinstance(size, Size) else int(size)


def magnitude(size: Dim) -> tuple[_Number, int]:
    """A key that sorts each product of sizes after its factors, even those of 1 on the sample."""
    return (size.value, max(map(len, size.terms))) if isinstance(size, Size) else (size, 0)


def bounds(size: Dim) -> tuple[float, float]:
    """Numbers that the size never passes."""
    if not isinstance(size, Size):
        return size, size
    low, high = _bounds_by_terms(size)
    # A quotient is within 1 of its exact value, which often cancels another term.
    for atoms, k in size.terms.items():
        if len(atoms) == 1 and atoms[0].kind == "//" and not is_dynamic(atoms[0].operands[1]):
            top, divisor = atoms[0].operands
            exact = size - _size(size.assumptions, {atoms: k}) + top * Fraction(k, divisor)
            (least, most), slack = bounds(exact), k * Fraction(1 - divisor, divisor)
            return max(low, least + slack * (k > 0)), min(high, most + slack * (k < 0))
    return low, high


def quotient(top: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if it is a whole number at every size."""
    if not is_dynamic(top, divisor):
        return None if top % divisor else top // divisor
    found = _exact_quotient(top, divisor) if is_dynamic(divisor) else top * Fraction(1, divisor)
    return found if found is not None and is_whole(found) else None


def is_whole(x: Dim) -> bool:
    return all(k.denominator == 1 for k in (_terms(x) or {}).values())


def smaller(a: Dim, b: Dim) -> Dim:
    return _extreme("min", a, b)


def larger(a: Dim, b: Dim) -> Dim:
    return _extreme("max", a, b)


def is_equal(a: Dim, b: Dim) -> bool:
    """Whether they are equal on the sample, which becomes a condition."""
    if not isinstance(difference := a - b, Size):
        return bool(difference == 0)
    low, high = bounds(difference)
    if low <= 0 <= high:
        difference.assumptions.add(a, "!=" if difference.value else "==", b)
    return not difference.value


def require_equal(a: Dim, b: Dim) -> None:
    if not is_equal(a, b):
        raise ValueError("the sizes {} and {} differ".format(*on_sample((a, b))))


def broadcast(*shapes: Sequence[Dim]) -> Shape:
    """numpy's `broadcast_shapes`. Sizes that meet must be equal, or one must be 1."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size in (1, known := result[axis]):
                continue
            a, b = on_sample((known, size))
            if known == 1 or a == 1 != b:
                require_equal(known, 1)
                result[axis] = plain(size)
            else:
                require_equal(size, 1 if b == 1 != a else known)
                result[axis] = plain(size) if a == b and not is_dynamic(size) else known
    return tuple(result)


def _terms(x: Any) -> Mapping[_Product, _Number] | None:
    if isinstance(x, Size):
        return x.terms
    if isinstance(x, Fraction):
        return {(): x}
    return {(): int(x)} if hasattr(x, "__index__") and not getattr(x, "ndim", 0) else None


def _size(assumptions: Assumptions, terms: Mapping[_Product, _Number]) -> Dim:
    terms = {atoms: int(k) if k.denominator == 1 else k for atoms, k in terms.items() if k}
    return Size(assumptions, terms) if any(terms) else terms.get((), 0)


def _order(atoms: _Product) -> tuple[int, list[str]]:
    return len(atoms), [atom.text for atom in atoms]


def _bounds_by_terms(size: Size) -> tuple[float, float]:
    low = high = 0.0
    for atoms, k in size.terms.items():
        ends: list[Any] = [k]
        for atom in atoms:
            ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in atom.bounds]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _is_at_least(assumptions: Assumptions, a: Dim, b: Dim) -> bool:
    low, high = bounds(difference := a - b)
    holds = bool(magnitude(difference)[0] >= 0)
    if low < 0 <= high:
        assumptions.add(a, ">=" if holds else "<", b)
    return holds


def _extreme(kind: str, a: Dim, b: Dim) -> Dim:
    low, high = bounds(difference := a - b)
    if low >= 0 or high <= 0:
        return plain(b if (low >= 0) == (kind == "min") else a)
    pick, (a, b) = min if kind == "min" else max, sorted(map(plain, (a, b)), key=str)
    least, most = map(pick, bounds(a), bounds(b))
    atom = Atom(kind, (a, b), pick(on_sample((a, b))), (least, most))
    return _size(difference.assumptions, {(atom,): 1})


def _floor_quotient(assumptions: Assumptions, top: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, Size):
        if (exact := _exact_quotient(top, divisor)) is not None:
            return exact // 1
        if not (divisor >= 1 and top >= 0):  # ncnn's division rounds toward zero.
            return top // int(divisor)
        atom = Atom("//", (top, divisor), magnitude(top)[0] // divisor.value, (0, bounds(top)[1]))
        return _size(assumptions, {(atom,): 1})
    exact = top * (1 / Fraction(plain(divisor)))
    whole = _size(assumptions, {atoms: math.floor(k) for atoms, k in exact.terms.items()})
    if not isinstance(rest := exact - whole, Size):
        return whole
    divisor = math.lcm(*(k.denominator for atoms, k in rest.terms.items() if atoms))
    constant = rest.terms.get((), 0)
    top = (rest - constant) * divisor + math.floor(constant * divisor)
    # One form for each chain of strides: (n // a + c) // b is (n + c * a) // (a * b).
    for atoms, k in top.terms.items():
        if k == len(atoms) == 1 and atoms[0].kind == "//" and not is_dynamic(atoms[0].operands[1]):
            inner, step = atoms[0].operands
            others = top - _size(assumptions, {atoms: 1})
            return whole + (inner + others * step) // (step * divisor)
    low, high = (x if math.isinf(x) else x // divisor for x in bounds(top))
    if low == high:
        return whole + int(low)
    atom = Atom("//", (top, divisor), int(top.value // divisor), (low, high))
    return whole + _size(assumptions, {(atom,): 1})


def _exact_quotient(top: Dim, divisor: Size) -> Dim | None:
    """The quotient of two polynomials, or None if they leave a remainder."""
    quotient, lead = 0, max(divisor.terms, key=_order)
    while top != 0:
        terms = _terms(top) or {}
        left = list(atoms := max(terms, key=_order))
        for atom in lead:
            if atom not in left:
                return None
            left.remove(atom)
        step = _size(
            divisor.assumptions, {tuple(left): Fraction(terms[atoms], divisor.terms[lead])}
        )
        quotient, top = quotient + step, top - step * divisor
    return quotient
