"""What is right and fast where the model will run, as data."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from typing import NamedTuple

from .._options import TargetName

# Where Winograd could overflow, a filter gives up half a bit at most before the layer gives up
# Winograd, which is about twice as fast on CPUs without dot-product instructions.
USUAL_SCALE_RATIO = 2**0.5


@dataclass(frozen=True, kw_only=True)
class Target:
    """What is right and fast on one kind of device.

    Attributes:
        unit: Of its costs, if it has any.
        stand_ins: If it has none, the targets whose costs the planner goes by.
        must_gain_on: Further targets, on which int8 must not be slower than float either.
        int8_weight: What a unit of an int8 layer's work takes on real cores, over a float layer's.
        pads_with_values: Whether an int8 convolution may pad with a value other than zero. Vulkan
            hands such a layer to the CPU.
        rounds_by_channel: Whether a `Quantize` with a scale for each channel may feed a layer.
        has_int8_gemm: Whether that can stay on it. If not, linear layers become convolutions.
        is_arm: Whether ncnn chooses its kernels by ARM's rules, or else by those of x86.
        has_fp16: Whether float layers compute in fp16.
        has_int8_winograd: It has not where the CPU has dot products.
        widening_for_speed: By how much a filter's scale may then grow, to keep Winograd.
    """

    name: TargetName
    unit: str | None = "instructions"
    stand_ins: tuple[TargetName, ...] = ()
    must_gain_on: tuple[TargetName, ...] = ()
    int8_weight: float = 1.0
    pads_with_values: bool = True
    rounds_by_channel: bool = True
    has_int8_gemm: bool = True
    is_arm: bool = True
    has_fp16: bool = False
    has_int8_winograd: bool = True
    widening_for_speed: float = USUAL_SCALE_RATIO

    def max_scale_ratio(self, for_speed: bool) -> float:
        if not self.has_int8_winograd:
            return 1.0
        return self.widening_for_speed if for_speed else USUAL_SCALE_RATIO

    @property
    def planned_for(self) -> list["Target"]:
        """The targets with costs that stand for this one. The report goes by the first."""
        return [TARGETS[name] for name in self.stand_ins] or [self]

    @cached_property
    def costs(self) -> Mapping[str, float]:
        """The cost of each term of `work`, as benchmarks/fit_costs.py fitted them."""
        text = resources.files(__package__).joinpath("costs.json").read_bytes()
        return json.loads(text)[self.name]  # type: ignore[no-any-return]


class NamedDevice(NamedTuple):
    """A real device, with the nanoseconds of an instruction in a float layer and in an int8 one.

    They are fitted to the times on one thread that ncnn publishes (docs/targets.md).
    """

    name: str
    target: TargetName
    float_ns: float
    int8_ns: float


DEVICES = (
    NamedDevice("Snapdragon 855+", "armv8.2", 0.164, 0.173),
    NamedDevice("Raspberry Pi 5", "armv8.2", 0.230, 0.244),
    NamedDevice("RK3566", "armv8.2", 0.882, 0.997),
    NamedDevice("Radxa Orion O6", "armv8.6", 0.171, 0.194),
    NamedDevice("Raspberry Pi 4", "armv8", 0.758, 0.671),
)
_ALL = (
    Target(
        name="phone",
        unit=None,
        stand_ins=("armv8.2",),
        must_gain_on=("armv8.6",),
        has_int8_winograd=False,
    ),
    Target(name="cpu", unit=None, stand_ins=("armv8.2", "x86")),
    Target(name="x86", unit="nanoseconds", is_arm=False),
    Target(name="armv7", widening_for_speed=4),
    Target(name="armv8", widening_for_speed=4),
    Target(name="armv8.2", int8_weight=1.06, has_fp16=True, has_int8_winograd=False),
    Target(name="armv8.6", int8_weight=1.13, has_fp16=True, has_int8_winograd=False),
    Target(
        name="vulkan",
        unit=None,
        stand_ins=("armv8.2",),
        pads_with_values=False,
        rounds_by_channel=False,
        has_int8_gemm=False,
    ),
)
TARGETS: dict[TargetName, Target] = {target.name: target for target in _ALL}
WITH_COSTS = [target for target in _ALL if target.unit]
