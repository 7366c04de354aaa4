"""What is right and fast where the model will run, as data."""

from dataclasses import dataclass

from .._options import TargetName


@dataclass(frozen=True, kw_only=True)
class Target:
    """Attributes:
    pads_with_values: Whether an int8 convolution may pad with a value other than zero. Vulkan
        hands such a layer to the CPU.
    """

    pads_with_values: bool


TARGETS: dict[TargetName, Target] = {
    "cpu": Target(pads_with_values=True),
    "vulkan": Target(pads_with_values=False),
}
