"""Whether an output that is a vector holds class scores or an embedding."""

import re
from typing import Literal

from .._ncnn.graph import MOVING, Graph
from .._ncnn.layers import is_binary
from .._ncnn.weighted import outputs

_SCORE_NAMES = re.compile("logit|prob|score|class|cls|label|pred", re.IGNORECASE)
_EMBEDDING_NAMES = re.compile("emb|feat|descr|latent|hidden|pooler|repr", re.IGNORECASE)
_POOLS = {"Pooling", "Pooling1D", "Reduction"}
_FEATURES = {"Normalize", "LayerNorm", "RMSNorm", "BatchNorm", "TanH", "ReLU", "LSTM", "GRU"}


def vector_kind(graph: Graph, blob: str, name: str) -> Literal["scores", "embedding"]:
    """What a vector output holds, by its `name` or else by its last layer."""
    if _EMBEDDING_NAMES.search(name):
        return "embedding"
    if _SCORE_NAMES.search(name):
        return "scores"
    layer = graph.producer[blob]
    while layer.type in MOVING | {"Noop", "Dropout"}:
        layer = graph.producer[layer.inputs[0]]
    # SqueezeNet pools a map of scores. A backbone's width is a multiple of 16, and few counts of
    # classes are.
    if layer.type in _POOLS and (before := graph.producer[layer.inputs[0]]).type == "Convolution":
        return "scores" if outputs(before) % 16 else "embedding"
    is_normalized = is_binary(layer, "div") and len(layer.inputs) == 2
    return "embedding" if is_normalized or layer.type in _POOLS | _FEATURES else "scores"
