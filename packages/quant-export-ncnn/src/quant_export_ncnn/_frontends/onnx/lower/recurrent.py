"""Rules for LSTM, GRU and RNN. What ncnn's layers lack, such as peepholes, is unrolled."""

import numpy as np

from ...._ncnn.graph import Array
from .indexing import concat, crop
from .op import Op, rule
from .sizes import is_equal
from .tensor import Tensor, UnsupportedError, Value, as_blob, matmul, moved

_MOST_STEPS, _MOST_COPIES = 512, 64
_USUAL = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_LAYERS = {"Sigmoid": "Sigmoid", "Tanh": "TanH", "Relu": "ReLU"}
# Where ONNX has each of ncnn's gates: IOFC for IFOG, and ZRH for RUN.
_GATES = {"LSTM": [0, 2, 1, 3], "GRU": [1, 0, 2], "RNN": [0]}


@rule("LSTM", "GRU", "RNN")
def _recurrent(op: Op) -> Value:
    kind, is_batch_first = op.node.op_type, op.get("layout")
    x = moved(op.x, 0, 1) if is_batch_first else op.x
    (steps, batch, _), (directions, rows, hidden) = x.shape, op.constant(2).shape
    op.require("input_forget", 0)
    if not all(is_equal(length, steps) for length in op.integers("sequence_lens", 4, ())):
        raise UnsupportedError("has sequence_lens that end a sequence early")
    given = [op.input(index) for index in ((5, 6) if kind == "LSTM" else (5,))]
    zeros = np.zeros((directions, batch, hidden), np.float32)
    states = [zeros if s is None else moved(s, 0, 1) if is_batch_first else s for s in given]
    biases = op.constant(3, np.zeros((directions, 2 * rows), np.float32)).reshape(directions, 2, -1)
    activations = list(op.get("activations", _USUAL[kind] * directions))
    is_plain = (
        activations[: len(_USUAL[kind]) * directions] == _USUAL[kind] * directions
        and op.get("clip") is None
        and not np.any(op.constant(7, 0))
        and (kind != "GRU" or op.get("linear_before_reset"))
    )
    if is_plain and batch <= _MOST_COPIES:
        y, *last = _in_layers(op, x, states, biases)
    elif steps > _MOST_STEPS:
        raise UnsupportedError(f"has {steps} steps of a form that ncnn's own {kind} lacks")
    elif unknown := set(activations) - _LAYERS.keys():
        raise UnsupportedError(f"has the activation {unknown.pop()}")
    else:
        runs = [_stepwise(op, x, states, biases, activations, i) for i in range(directions)]
        y, *last = (concat(parts, -3 % parts[0].ndim) for parts in zip(*runs, strict=True))
    return [moved(y, 2, 0), *(moved(s, 0, 1) for s in last)] if is_batch_first else [y, *last]


def _in_layers(op: Op, x: Tensor, states: list[Value], biases: Array) -> list[Value]:
    """A layer for each sample of the batch."""
    kind, net, (directions, _, hidden) = op.node.op_type, x.net, states[0].shape

    def by_gate(array: Array) -> Array:
        return array.reshape(directions, -1, hidden, *array.shape[2:])[:, _GATES[kind]]

    bias = by_gate(biases.sum(1))
    if kind == "GRU":  # The two biases of its last gate stay apart.
        bias = np.concatenate([bias[:, :2], biases[:, :, -hidden:]], 1)
    arrays = {
        "weight_input": by_gate(op.constant(1)),
        "bias": bias,
        "weight_hidden": by_gate(op.constant(2)).reshape(directions, -1, hidden),
    }
    has_states = any(isinstance(s, Tensor) or s.any() for s in states)
    runs = []
    for index in range(x.shape[1]):
        own = [as_blob(net, crop(s, 1, index, index + 1), (directions, hidden)) for s in states]
        rows = crop(x, 1, index, index + 1).as_blob(x.shape[::2])
        y, *last = net.recurrent(
            kind, rows, own * has_states, op.get("direction", "forward"), **arrays
        )
        shape = (directions, 1, hidden)
        runs.append(
            [Tensor.of(net, y, (x.shape[0], *shape)), *(Tensor.of(net, s, shape) for s in last)]
        )
    return [concat(parts, parts[0].ndim - 2) for parts in zip(*runs, strict=True)]


def _stepwise(
    op: Op, x: Tensor, states: list[Value], biases: Array, activations: list[str], direction: int
) -> list[Value]:
    kind, (steps, batch, _), hidden = op.node.op_type, x.shape, states[0].shape[2]
    names, limit = activations[direction * len(_USUAL[kind]) :], op.get("clip")
    recurrence, (own_bias, hidden_bias) = op.constant(2)[direction].T, biases[direction]
    inputs = matmul(x.reshape([steps * batch, -1]), op.constant(1)[direction].T) + own_bias
    h, *others = (
        Tensor.of(
            x.net,
            as_blob(x.net, crop(s, 0, direction, direction + 1), (batch, hidden)),
            (batch, hidden),
        )
        for s in states
    )

    def act(index: int, values: Tensor) -> Tensor:
        return (values.clip(-limit, limit) if limit and index < 2 else values).activation(
            _LAYERS[names[index]]
        )

    def gates(values: Value) -> list[Value]:
        axis = values.ndim - 1
        return [crop(values, axis, at, at + hidden) for at in range(0, values.shape[axis], hidden)]

    outputs = {}
    is_reversed = direction or op.get("direction") == "reverse"
    for step in range(steps)[:: -1 if is_reversed else 1]:
        given, fed = (
            crop(inputs, 0, step * batch, (step + 1) * batch),
            matmul(h, recurrence) + hidden_bias,
        )
        if kind == "RNN":
            h = act(0, given + fed)
        elif kind == "GRU":
            (z, r, _), new, old = gates(given + fed), gates(given)[2], gates(fed)[2]
            z, r = act(0, z), act(0, r)
            if op.get("linear_before_reset"):
                old = r * old
            else:
                old = matmul(r * h, gates(recurrence)[2]) + gates(hidden_bias)[2]
            h = (1 - z) * act(1, new + old) + z * h
        else:
            (i, o, f, new), [c] = gates(given + fed), others
            peep = gates(op.constant(7, np.zeros((2, 3 * hidden)))[direction])
            c = act(0, f + c * peep[2]) * c + act(0, i + c * peep[0]) * act(1, new)
            h, others = act(0, o + c * peep[1]) * act(2, c), [c]
        outputs[step] = h.reshape([1, 1, batch, hidden])
    y = concat([outputs[step] for step in range(steps)], 0)
    return [y, *(s.reshape([1, batch, hidden]) for s in (h, *others))]
