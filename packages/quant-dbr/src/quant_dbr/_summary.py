"""`summary`: every compute op, and how it runs or why it is float."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import Any, Literal

from torch import nn

from ._int8.handler import Converted
from ._int8.kernels import Form
from ._int8.manifest import Unit
from ._int8.weight import EMULATED
from ._modules import parent_of
from ._prepared.handler import Prepared
from ._prepared.quantizers import PerTokenQuantize, quantizers_of
from ._prepared.survey import Survey
from ._watch.handler import handler_of
from ._watch.keys import Key
from ._watch.ops import BY_NAME

_PER_TOKEN = "a scale per token"
_DROWNED = "the input stays float, since its outliers would drown the other channels"


@dataclass(frozen=True)
class Row:
    """One op, or one weight that no op explains.

    Attributes:
        name: A layer's path, a weight's name, or a module's path and a position in its code.
        op: The layer's class, the function, or ``"parameter"``.
        detail: How an int8 op runs, or why one is float.
    """

    name: str
    op: str
    precision: Literal["int8", "float"]
    detail: str


@dataclass(frozen=True)
class Summary:
    """Prints as a table.

    Attributes:
        rows: In the order of the modules. Each has `name`, `op`, `precision` and `detail`.
        int8_share: Of the values in parameters with two or more dimensions, those that are stored
            as int8 alone. For a prepared model, that is once it is converted.
    """

    rows: tuple[Row, ...]
    int8_share: float

    def __repr__(self) -> str:
        lines = [("name", "op", "precision", "detail"), *map(astuple, self.rows)]
        widths = [max(len(line[column]) for line in lines) for column in range(4)]
        table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        count = Counter(row.precision for row in self.rows if row.op != "parameter")
        share = math.floor(self.int8_share * 1000) / 1000  # So that 100% means all.
        total = f"{count['int8']} of {count.total()} ops and {share:.1%} of the weights are int8."
        return "\n".join([*table, total])


def summary(model: nn.Module) -> Summary:
    """List every compute op of a prepared or converted model that any of its runs has met."""
    handler: Any = handler_of(model, "summary")
    if isinstance(handler, Prepared):
        plan: Any = Survey(handler)
        found, floats = list(_simulated(handler, plan)), plan.floats
        gone = {names[0] for names, replaced in plan.replaced if names == replaced}
        weights = {n: p.numel() for n, p in handler.root.named_parameters() if p.ndim > 1}
        int8, total = sum(weights.get(name, 0) for name in gone), sum(weights.values())
    else:
        plan, floats = handler.manifest, handler.floats
        found = [_converted(handler, unit) for unit in plan.units]
        whole = (source for source in handler.sources if source.names == source.replaced)
        int8 = sum(math.prod(source.shape) for source in whole if len(source.shape) > 1)
        total = int8 + sum(p.numel() for p in handler.root.parameters() if p.ndim > 1)
    found += _floats(handler.root, plan.float_layers, floats, plan.float_weights)
    order = {
        path: n for n, (path, _) in enumerate(handler.root.named_modules(remove_duplicate=False))
    }
    found.sort(key=lambda entry: order.get(entry[0], 0))
    return Summary(tuple(row for _, row in found), int8 / max(total, 1))


def _row(model: nn.Module, op: str | Key, precision: Any, *details: str) -> tuple[str, Row]:
    """An op's row of the summary, with the path of its module."""
    detail = "; ".join(filter(None, details))
    if isinstance(op, Key):
        return op.path, Row(op.label, op.op, precision, detail)
    layer = model.get_submodule(op)
    kind = type(layer).__name__.removeprefix("Int8")
    if precision == "int8" and isinstance(layer, nn.MultiheadAttention):
        detail += "; scores stay float"
    elif precision == "int8" and isinstance(layer, nn.RNNBase):
        detail += "; the state stays float"
    return op, Row(op, kind, precision, detail)


def _floats(
    model: nn.Module,
    layers: Mapping[str, str],
    calls: Mapping[Key, str],
    weights: Mapping[str, str],
) -> Iterator[tuple[str, Row]]:
    yield from (_row(model, path, "float", why) for path, why in layers.items())
    yield from (_row(model, key, "float", why) for key, why in calls.items())
    for name, why in weights.items():
        yield parent_of(name), Row(name, "parameter", "float", why)


def _simulated(handler: Prepared, survey: Survey) -> Iterator[tuple[str, Row]]:
    for op in survey.int8:
        by_token = [q for q in quantizers_of(op.module).values() if isinstance(q, PerTokenQuantize)]
        detail = (
            _DROWNED if any(q.weight_only for q in by_token) else _PER_TOKEN if by_token else ""
        )
        chain = (handler.chains or {}).get(op.name)
        fused = _fused(chain.steps if chain else ())
        yield _row(
            handler.root,
            op.key or op.name,
            "int8",
            "simulated",
            detail,
            fused,
        )


def _converted(handler: Converted, unit: Unit) -> tuple[str, Row]:
    key = None if unit.is_layer else Key.parse(unit.name)
    module = handler.by_key[key] if key else handler.root.get_submodule(unit.name)
    per_token = any(module.get_submodule(f"{n}_quantizer").grid.per_token for n in unit.inputs)  # type: ignore[union-attr]
    details = (
        _PER_TOKEN * per_token,
        _fused(unit.fused or ()),
        "int8 output" if unit.hands_on else "",
    )
    return _row(handler.root, key or unit.name, "int8", _route(module, key, unit), *details)


def _route(module: Any, key: Key | None, unit: Unit) -> str:
    if not unit.weights:
        return f"{EMULATED}: torch has no int8 kernel for it"
    if not unit.inputs:
        return "looked up in int8"
    if all(grid.is_float for grid in unit.inputs.values()):
        return "int8 weights, widened in each call; the input stays float"
    if isinstance(module, nn.RNNBase):
        return f"{EMULATED}: torch has no int8 recurrent kernel"
    weights = [module.get_submodule(f"{name}_int8") for name in unit.weights]
    transposed = BY_NAME[key.op].kind == "transposed" if key else getattr(module, "transposed", 0)
    kind: Any = "transposed" if transposed else "conv" if weights[0].values.ndim > 2 else "linear"
    form = Form(kind, key.view.groups if key else getattr(module, "groups", 1))
    return max((str(weight.route(form)[1]) for weight in weights), key=len)


def _fused(steps: Any) -> str:
    return "fused with " + ", ".join(steps) if steps else ""
