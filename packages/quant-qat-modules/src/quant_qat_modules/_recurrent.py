"""LSTM and GRU, run one layer at a time on torch's fused kernels."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from quant_observers.algorithms import without_tf32

from ._layer import QuantLayer


class _Recurrent(QuantLayer, nn.RNNBase):
    """Every weight matrix and the input of every layer are quantized. The state stays float."""

    def forward(self, input: Any, hx: Any = None) -> Any:
        """Return ``(output, state)`` for a tensor or a `PackedSequence`, as in torch.nn."""
        states = None if hx is None else list(hx) if self.mode == "LSTM" else [hx]
        output: Tensor | PackedSequence
        if isinstance(input, PackedSequence):
            output, states = self._run_packed(input, states)
        else:
            output, states = self._run_padded(input, states)
        return output, tuple(states) if self.mode == "LSTM" else states[0]

    def _inputs(self) -> list[str]:
        return ["input", *(f"input_l{layer}" for layer in range(1, self.num_layers))]

    def _weights(self) -> dict[str, Tensor]:
        names = (name for name in self._flat_weights_names if name.startswith("weight"))
        return {name: getattr(self, name) for name in names}

    def _run_packed(
        self, packed: PackedSequence, states: list[Tensor] | None
    ) -> tuple[PackedSequence, list[Tensor]]:
        def reordered(states: list[Tensor], order: Tensor | None) -> list[Tensor]:
            return states if order is None else [state.index_select(1, order) for state in states]

        states = self._checked(packed.data, states, packed.batch_sizes)
        data, states = self._run(
            packed.data, reordered(states, packed.sorted_indices), packed.batch_sizes
        )
        return PackedSequence(data, *packed[1:]), reordered(states, packed.unsorted_indices)

    def _run_padded(self, x: Tensor, states: list[Tensor] | None) -> tuple[Tensor, list[Tensor]]:
        if x.ndim == 2:
            axis = 0 if self.batch_first else 1
            x, states = self._run_padded(
                x.unsqueeze(axis), states and [state.unsqueeze(1) for state in states]
            )
            return x.squeeze(axis), [state.squeeze(1) for state in states]
        states = self._checked(x, states, None)
        x, states = self._run(x.transpose(0, 1) if self.batch_first else x, states, None)
        return x.transpose(0, 1) if self.batch_first else x, states

    def _checked(
        self, x: Tensor, states: list[Tensor] | None, batch_sizes: Tensor | None
    ) -> list[Tensor]:
        """The initial states, which are zeros by default."""
        self.check_input(x, batch_sizes)
        shapes = [self.get_expected_hidden_size(x, batch_sizes)]
        if self.mode == "LSTM":
            shapes.append((*shapes[0][:2], self.hidden_size))
        if states is None:
            return [x.new_zeros(shape) for shape in shapes]
        if (given := [tuple(state.shape) for state in states]) != shapes:
            raise RuntimeError(f"{type(self).__name__} needs hx of shapes {shapes}; got {given}")
        return states

    def _run(
        self, x: Tensor, states: list[Tensor], batch_sizes: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Run the layers on `x`, which has time first or is packed."""
        directions = 1 + self.bidirectional
        per_layer = len(self._flat_weights_names) // self.num_layers
        weights = {name: self._quantized(name, w) for name, w in self._weights().items()}
        parameters = [weights.get(name, getattr(self, name)) for name in self._flat_weights_names]
        kernel: Any = torch.lstm if self.mode == "LSTM" else torch.gru
        finals = []
        for layer, name in enumerate(self._inputs()):
            if layer:
                x = nn.functional.dropout(x, self.dropout, self.training)
            x = _autocast(self._quantized(name, x))
            own = [state[layer * directions : (layer + 1) * directions] for state in states]
            arguments = (
                own if self.mode == "LSTM" else own[0],
                parameters[layer * per_layer : (layer + 1) * per_layer],
                *(self.bias, 1, 0.0, self.training, self.bidirectional),
            )
            with (
                without_tf32(x, not self.training),
                _loose_weights() if x.is_cuda else nullcontext(),
            ):
                if batch_sizes is None:
                    x, *final = kernel(x, *arguments, False)
                else:
                    x, *final = kernel(x, batch_sizes, *arguments)
            finals.append(final)
        return x, [torch.cat(parts) for parts in zip(*finals, strict=True)]


@contextmanager
def _loose_weights() -> Iterator[None]:
    """Rounded weights are new in each call, so cuDNN's advice to flatten them once cannot help."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        yield


def _autocast(x: Tensor) -> Tensor:
    """Given float32, torch.lstm picks oneDNN even where the CPU lacks the lower precision."""
    if x.is_cpu and x.dtype == torch.float32 and torch.is_autocast_enabled("cpu"):
        return x.to(torch.get_autocast_dtype("cpu"))
    return x


class LSTM(_Recurrent, nn.LSTM):
    """`nn.LSTM` with `input_quantizer`, `input_l1_quantizer`, `weight_ih_l0_quantizer`, etc."""


class GRU(_Recurrent, nn.GRU):
    """`nn.GRU` with `input_quantizer`, `input_l1_quantizer`, `weight_ih_l0_quantizer`, etc."""
