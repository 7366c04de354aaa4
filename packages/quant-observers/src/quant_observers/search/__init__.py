"""The search for better integers, zero points, channel scales, ranges and biases.

quant-calib-runner runs it on PyTorch models and quant-export-ncnn in ncnn, each with a `Backend`.
"""

from ._acceptance import improves, worst_db
from ._backend import Backend, Candidates, NoGradientError, Product, Split, State
from ._fitting import round_weights
from ._site import Site
from ._steps import SearchResult, SearchStep, search

__all__ = [
    "Backend",
    "Candidates",
    "NoGradientError",
    "Product",
    "SearchResult",
    "SearchStep",
    "Site",
    "Split",
    "State",
    "improves",
    "round_weights",
    "search",
    "worst_db",
]
