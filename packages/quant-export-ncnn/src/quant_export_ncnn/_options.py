"""The values that options can have, for the functions and the command alike."""

from typing import Literal

EffortName = Literal["fast", "default", "best"]
Engine = Literal["native", "ppq"]
Method = Literal["kl", "percentile", "mse", "max"]
Preference = Literal["size", "speed"]
Target = Literal["cpu", "vulkan"]
