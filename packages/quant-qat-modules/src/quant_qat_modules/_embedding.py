"""Look-up tables. Their input is indices, so only the weight is quantized, with a scale per row."""

import torch
from torch import Tensor, nn

from ._layer import QuantLayer


class _Table(QuantLayer):
    weight: Tensor
    max_norm: float | None
    norm_type: float

    def _inputs(self) -> list[str]:
        return []

    def _table(self, indices: Tensor) -> Tensor:
        # The float weight is what `max_norm` must change; rounded rows must stay on their grid.
        if self.max_norm is not None:
            torch.embedding_renorm_(self.weight.detach(), indices, self.max_norm, self.norm_type)
        return self._quantized("weight", self.weight)


class Embedding(_Table, nn.Embedding):
    """`nn.Embedding` with `weight_quantizer`."""

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.embedding(
            input,
            self._table(input),
            padding_idx=self.padding_idx,
            scale_grad_by_freq=self.scale_grad_by_freq,
            sparse=self.sparse,
        )


class EmbeddingBag(_Table, nn.EmbeddingBag):
    """`nn.EmbeddingBag` with `weight_quantizer`."""

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return nn.functional.embedding_bag(
            input,
            self._table(input),
            offsets,
            scale_grad_by_freq=self.scale_grad_by_freq,
            mode=self.mode,
            sparse=self.sparse,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )
