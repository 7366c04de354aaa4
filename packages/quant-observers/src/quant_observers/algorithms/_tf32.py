"""cuDNN multiplies float32 with 10 bits of mantissa by default, which flips later roundings."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor


def without_tf32(x: Tensor, wanted: bool = True) -> AbstractContextManager[None]:
    """A block in which cuDNN computes in full precision, if `x` is on CUDA."""
    return _ieee() if wanted and x.is_cuda and not torch.compiler.is_compiling() else nullcontext()


@contextmanager
def _ieee() -> Iterator[None]:
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    try:
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        yield
    finally:
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before
