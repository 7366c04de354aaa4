"""What an ncnn layer was in the user's model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """The node that a layer was made for.

    Attributes:
        weight: The name of the node's constant weights, if it has any.
        output: The name of its first output, if it has weights.
        size: The number of those weights.
    """

    node: str
    weight: str = ""
    output: str = ""
    size: int = 0
