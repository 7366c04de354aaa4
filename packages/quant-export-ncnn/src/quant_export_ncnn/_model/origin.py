from dataclasses import dataclass

from .._ncnn.graph import Array


@dataclass(frozen=True, eq=False)
class Origin:
    """What a layer was in the user's model: mostly an ONNX node with constant weights.

    Attributes:
        fingerprint: The same for the same weights in any order.
        corners: For each way to read the weights as one row per output, the first few.
    """

    node: str
    weight: str = ""
    output: str = ""
    size: int = 0
    fingerprint: int = 0
    corners: tuple[Array, ...] = ()
