"""What is right and fast where the model will run, as data."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import resources

from .._options import TargetName

# Where Winograd could overflow, a filter gives up half a bit at most before the layer gives up
# Winograd, which is about twice as fast on CPUs without dot-product instructions.
USUAL_SCALE_RATIO = 2**0.5


@dataclass(frozen=True, kw_only=True)
class Target:
    """What is right and fast on one kind of device.

    Attributes:
        unit: Of its costs, if it has any.
        pads_with_values: Whether an int8 convolution may pad with a value other than zero. Vulkan
            hands such a layer to the CPU.
        has_int8_gemm: Whether that can stay on it. If not, linear layers become convolutions.
        is_arm: Whether ncnn chooses its kernels by ARM's rules, or else by those of x86.
        has_fp16: Whether float layers compute in fp16.
        has_int8_winograd: It has not where the CPU has dot products.
        widening_for_speed: By how much a filter's scale may then grow, to keep Winograd.
    """

    name: TargetName
    unit: str | None = "instructions"
    pads_with_values: bool = True
    has_int8_gemm: bool = True
    is_arm: bool = True
    has_fp16: bool = False
    has_int8_winograd: bool = True
    widening_for_speed: float = USUAL_SCALE_RATIO

    def max_scale_ratio(self, for_speed: bool) -> float:
        if not self.has_int8_winograd:
            return 1.0
        return self.widening_for_speed if for_speed else USUAL_SCALE_RATIO

    @cached_property
    def costs(self) -> Mapping[str, float]:
        """The cost of each term of `work`, as benchmarks/fit_costs.py fitted them."""
        text = resources.files(__package__).joinpath("costs.json").read_bytes()
        return json.loads(text)[self.name]  # type: ignore[no-any-return]


_ALL = (
    Target(name="cpu", unit=None),
    Target(name="x86", unit="nanoseconds", is_arm=False),
    Target(name="armv7", widening_for_speed=4),
    Target(name="armv8", widening_for_speed=4),
    Target(name="armv8.2", has_fp16=True, has_int8_winograd=False),
    Target(name="armv8.6", has_fp16=True, has_int8_winograd=False),
    Target(name="vulkan", unit=None, pads_with_values=False, has_int8_gemm=False),
)
TARGETS: dict[TargetName, Target] = {target.name: target for target in _ALL}
WITH_COSTS = [target for target in _ALL if target.unit]
