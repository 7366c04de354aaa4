"""Weight scales with which x86 CPUs without VNNI still compute exactly."""

import torch
from torch import Tensor

from ._minmax import PerChannelMinMaxObserver
from ._range import Batch


class PairSumObserver(PerChannelMinMaxObserver):
    """Spans each weight, and the sum of each two that are neighbours along the input channels.

    Those CPUs add two such products in 16 bits, and saturate without a sign (VPMADDUBSW). Where the
    two integers add up to at most 128, even inputs of 255 fit. That costs the weights about a
    quarter of a bit; the usual cure takes a whole bit from the activations.
    """

    def _measure(self, x: Tensor) -> Batch:
        batch = super()._measure(x)
        if x.ndim < 2 or x.shape[1] == 1:  # Depthwise kernels widen before they add.
            return batch
        weights = batch.values.float()
        if x.shape[1] % 2:  # A pair may then reach into the next position of the filter.
            weights = weights.movedim(1, -1).flatten(1)
            sums = weights[:, 1:] + weights[:, :-1]
        else:
            sums = (weights[:, 0::2] + weights[:, 1::2]).flatten(1)
        seen = batch.low <= batch.high
        low = torch.minimum(batch.low, sums.amin(1).nan_to_num()).where(seen, batch.low)
        high = torch.maximum(batch.high, sums.amax(1).nan_to_num()).where(seen, batch.high)
        return batch._replace(low=low, high=high)
