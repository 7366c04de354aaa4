"""Rules for products of matrices. One by constant weights becomes a layer that can be int8."""

import functools
import math
import string

from .attention import attention
from .builder import Builder
from .elementwise import reaches
from .op import Op, rule
from .sizes import broadcast, require_equal
from .tensor import (
    Tensor,
    UnsupportedError,
    Value,
    binary,
    expand,
    lead_of,
    linear,
    matmul,
    moved,
    reduce,
)

_Term = tuple[Value, str]  # With a letter for each axis.


def _is_weights(x: Value) -> bool:
    return not isinstance(x, Tensor) and math.prod(x.shape[:-2]) == 1


def product(a: Value, b: Value) -> Value:
    """The matrix product, as by numpy's `matmul`."""
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        return a @ b
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    a, b = a.reshape([1, -1]) if a.ndim == 1 else a, b.reshape([-1, 1]) if b.ndim == 1 else b
    require_equal(a.shape[-1], b.shape[-2])
    if _is_weights(b):
        return linear(a, b.reshape(b.shape[-2:]).T).reshape(shape)
    if _is_weights(a):
        return moved(linear(moved(b, -1, -2), a.reshape(a.shape[-2:])), -1, -2).reshape(shape)
    return matmul(a, b).reshape(shape)


@rule("MatMul")
def _matmul(op: Op) -> Value:
    a, b = op.inputs
    # Positions times frequencies are angles, which int8 would ruin.
    if min(a.ndim, b.ndim) > 1 and a.shape[-1] == 1 and reaches(op.node.outputs[0], {"Sin", "Cos"}):
        return binary("mul", a, b)
    return attention(op) or product(a, b)


@rule("Gemm")
def _gemm(op: Op) -> Value:
    pairs = zip(op.inputs, ("transA", "transB"), strict=False)
    a, b = (moved(x, -1, -2) if op.get(name) else x for x, name in pairs)
    return product(a, b) * op.get("alpha", 1.0) + op.input(2, 0) * op.get("beta", 1.0)


@rule("Einsum")
def _einsum(op: Op) -> Value:
    given, arrow, wanted = op.get("equation").replace(" ", "").partition("->")
    unused = "".join(x for x in string.ascii_letters if x not in given)
    texts, most = given.split(","), 0
    terms: list[_Term] = []
    for x, text in zip(op.inputs, texts, strict=True):
        count = x.ndim - len(text.replace("...", ""))
        most = max(most, count)
        terms.append((x, letters := text.replace("...", unused[:count][::-1])))
        if len(set(letters)) < len(letters):
            raise UnsupportedError(f"takes a diagonal, in {op.get('equation')!r}")
    if not arrow:
        wanted = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    wanted = wanted.replace("...", unused[:most][::-1])
    while len(terms) > 1:
        a, b, *terms = terms
        kept = wanted + "".join(letters for _, letters in terms)
        terms.insert(0, _contracted(lead_of(op.inputs).net, a, b, kept))
    return _arranged(_summed(terms[0], wanted), wanted)


def _summed(term: _Term, kept: str) -> _Term:
    x, letters = term
    axes = [axis for axis, letter in enumerate(letters) if letter not in kept]
    sums = reduce("sum", x, axes) if isinstance(x, Tensor) else x.sum(tuple(axes), keepdims=True)
    sizes = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return sums.reshape(sizes), "".join(letter for letter in letters if letter in kept)


def _arranged(term: _Term, order: str) -> Value:
    return term[0].transpose([term[1].index(letter) for letter in order])


def _contracted(net: Builder, a: _Term, b: _Term, kept: str) -> _Term:
    a, b = _summed(a, kept + b[1]), _summed(b, kept + a[1])
    batch = "".join(x for x in a[1] if x in b[1] and x in kept)
    inner = "".join(x for x in a[1] if x not in kept)
    rows, columns = ("".join(x for x in p[1] if x not in q[1]) for p, q in ((a, b), (b, a)))
    given = [dict(zip(letters, x.shape, strict=True)) for x, letters in (a, b)]
    sizes = {x: broadcast(*([own.get(x, 1)] for own in given))[0] for x in a[1] + b[1]}

    def matrices(term: _Term, *parts: str) -> Value:
        whole = expand(net, _arranged(term, "".join(parts)), [sizes[x] for x in "".join(parts)])
        return whole.reshape([math.prod(sizes[x] for x in part) for part in parts])

    pair = matrices(a, batch, rows, inner), matrices(b, batch, inner, columns)
    letters = batch + rows + columns
    return functools.reduce(product, pair).reshape([sizes[x] for x in letters]), letters
