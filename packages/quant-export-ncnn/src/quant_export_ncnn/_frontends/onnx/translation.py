"""What a converter makes of an ONNX model, before it is checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..._model.origin import Origin
from ..._ncnn.graph import Array, Graph
from ..._ncnn.ports import Port


@dataclass(frozen=True)
class Translation:
    """Attributes:
    fixed: By position, the inputs that it takes for constants.
    """

    graph: Graph
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    origins: Mapping[str, Sequence[Origin]]
    fixed: Mapping[int, Array] = field(default_factory=dict)
