"""Attention, written out: torch's is one call, with no place for the quantizer of `out_proj`."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from quant_observers import QConfig

from ._layer import QuantLayer, recast
from ._simple import Linear

_SEPARATE = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


class MultiheadAttention(QuantLayer, nn.MultiheadAttention):
    """`nn.MultiheadAttention` whose four projections have quantized inputs and weights.

    The scores, the softmax and the weighted sum stay float.
    """

    _in_fast_path = True

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is only a hint that attn_mask is causal. Pass attn_mask.")
        inputs = [query, key, value]
        if query.is_nested:
            if key_padding_mask is not None or attn_mask is not None:
                raise ValueError("Nested tensors take no key_padding_mask or attn_mask.")
            keys = [row.new_zeros(len(row)) for row in key.unbind()]
            key_padding_mask = nn.utils.rnn.pad_sequence(keys, True, -math.inf)
            inputs = [x.to_padded_tensor(0.0) for x in inputs]
        elif query.ndim == 2:
            inputs = [x.unsqueeze(0) for x in inputs]
            key_padding_mask = None if key_padding_mask is None else key_padding_mask.unsqueeze(0)
        elif not self.batch_first:
            inputs = [x.transpose(0, 1) for x in inputs]

        mask = self._mask(inputs[0], inputs[1], attn_mask, key_padding_mask)
        mixed, weights = self._attend(*self._heads(inputs), mask=mask, need_weights=need_weights)
        if weights is not None and average_attn_weights:
            weights = weights.mean(1)

        if query.is_nested:
            rows = [row[: len(own)] for row, own in zip(mixed, query.unbind(), strict=True)]
            mixed = torch.nested.as_nested_tensor(rows, layout=query.layout)
        elif query.ndim == 2:
            mixed, weights = mixed.squeeze(0), None if weights is None else weights.squeeze(0)
        elif not self.batch_first:
            mixed = mixed.transpose(0, 1)
        return self.out_proj(mixed), weights

    def project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """The three input projections, each ``[batch, tokens, embed_dim]``. For subclasses."""
        weights = [self._quantized(name, weight) for name, weight in self._weights().items()]
        if len(weights) == 1:
            weights = list(weights[0].chunk(3))
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        inputs = zip(self._inputs(), (query, key, value), strict=True)
        return [
            functional.linear(self._quantized(name, x), weights[index], biases[index])
            for index, (name, x) in enumerate(inputs)
        ]

    def to_float(self) -> nn.Module:
        layer, projection = super().to_float(), self.get_submodule("out_proj")
        if isinstance(projection, Linear):
            kind = nn.modules.linear.NonDynamicallyQuantizableLinear
            layer.out_proj = recast(projection.to_float(), kind)
        return layer

    def _attach(self, qconfig: QConfig) -> None:
        super()._attach(qconfig)
        self.add_module("out_proj", Linear.from_float(self.out_proj, qconfig))

    def _inputs(self) -> list[str]:
        return ["query", "key", "value"]

    def _weights(self) -> dict[str, Tensor]:
        names = ("in_proj_weight",) if self._qkv_same_embed_dim else _SEPARATE
        return {name: getattr(self, name) for name in names}

    def _heads(self, inputs: list[Tensor]) -> list[Tensor]:
        """Turn ``[batch, tokens, features]`` into ``[batch, heads, tokens, head_dim]``."""
        learned_tokens = (None, self.bias_k, self.bias_v)
        projected = []
        for index, x in enumerate(self.project(*inputs)):
            if (token := learned_tokens[index]) is not None:
                x = torch.cat([x, token.to(x.dtype).expand(x.shape[0], 1, -1)], 1)
            if index and self.add_zero_attn:
                x = functional.pad(x, (0, 0, 0, 1))
            projected.append(torch.unflatten(x, 2, (self.num_heads, self.head_dim)).transpose(1, 2))
        return projected

    def _mask(
        self, query: Tensor, key: Tensor, attn_mask: Tensor | None, padding: Tensor | None
    ) -> Tensor | None:
        """What to add to the scores, ``[batch, heads, queries, keys]`` or broadcastable to it."""
        batch, queries, keys = query.shape[0], query.shape[1], key.shape[1]
        mask = None
        if attn_mask is not None:
            shapes = [(queries, keys), (batch * self.num_heads, queries, keys)]
            mask = _additive("attn_mask", attn_mask, shapes, query.dtype)
            mask = mask if mask.ndim == 2 else torch.unflatten(mask, 0, (batch, self.num_heads))
        if padding is not None:
            padding = _additive("key_padding_mask", padding, [(batch, keys)], query.dtype)
            mask = padding[:, None, None] if mask is None else mask + padding[:, None, None]
        added_keys = (self.bias_k is not None) + self.add_zero_attn
        return functional.pad(mask, (0, added_keys)) if mask is not None and added_keys else mask

    def _attend(
        self, *projected: Tensor, mask: Tensor | None, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        (q, k, v), dropout = projected, self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.transpose(2, 3)
            weights = (scores if mask is None else scores + mask).softmax(-1)
            weights = functional.dropout(weights, dropout)
            mixed = weights @ v
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, mask, dropout)
        return mixed.transpose(1, 2).flatten(2), weights


def _additive(name: str, mask: Tensor, shapes: list[tuple[int, ...]], dtype: torch.dtype) -> Tensor:
    if not any(mask.ndim == len(shape) and mask.shape == shape for shape in shapes):
        expected = " or ".join(map(str, shapes))
        raise RuntimeError(f"{name} must have shape {expected}; got {tuple(mask.shape)}")
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
    if not mask.is_floating_point():
        raise TypeError(f"{name} must be bool or float; got {mask.dtype}")
    return mask.to(dtype)
