"""A convolution's output that is computed only once it is known what is wanted of it.

That is how a kernel takes on the BatchNorm and activation after it, and writes the integers of the
next convolution. Code that does anything else with it gets the float tensor that it expects.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._structure import map_tensors
from .._watch.steps import Step, changes_nothing, step_of
from .epilogue import Epilogue
from .grid import Grid
from .kernels import Kernel

_METADATA = {
    *(Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "layout")),
}


class Fusion(NamedTuple):
    """How many `steps` to wait for, and whether to wait for a convolution after them."""

    steps: int = 0
    hands_on: bool = False


class Job(NamedTuple):
    """A convolution, for inputs of one shape. It is worked out once, and kept."""

    kernel: Kernel
    grid: Grid
    shape: torch.Size
    device: torch.device
    fusion: Fusion

    def run(self, integers: Tensor, epilogue: Epilogue) -> Tensor:
        y = self.kernel(integers, self.grid, epilogue, None)
        # Code for sequences is written for time last, and much of it depends on that.
        return y.contiguous() if len(self.shape) == 3 else y


@dataclass(slots=True)
class Work:
    """One call of a job that has yet to run, and waits for so many more `steps`."""

    job: Job
    integers: Tensor
    epilogue: Epilogue
    steps: int

    def take(self, step: Step | None) -> bool:
        """Add the step, if the kernel can do it."""
        if step is None or not self.steps or self.epilogue.activation is not None:
            return False
        self.epilogue = self.epilogue.then(step)
        self.steps -= 1
        return True

    def on_grid(self, grid: Grid) -> Tensor:
        if self.steps or grid.half_away or not self.job.fusion.hands_on:
            return grid.integers(self.run())[0]
        return self.job.kernel(self.integers, self.job.grid, self.epilogue, grid)

    def run(self) -> Tensor:
        return self.job.run(self.integers, self.epilogue)

    def as_tensor(self) -> Tensor:
        if not self.steps and not self.job.fusion.hands_on:
            return self.run()
        y: Any = Tensor._make_wrapper_subclass(
            Pending, self.job.shape, dtype=torch.float32, device=self.job.device
        )
        y.work = self
        return y  # type: ignore[no-any-return]


class Pending(Tensor):
    """`Work`, for the model's own code."""

    work: Work
    value: Tensor | None = None

    def resolve(self) -> Tensor:
        if self.value is None:
            self.value = self.work.run()
        return self.value

    def then(self, step: Step | None) -> Tensor | None:
        """The result of the step, or None if the kernel cannot take it on."""
        if step is None or self.value is not None:
            return None
        work = self.work
        if not step.inplace:
            work = Work(work.job, work.integers, work.epilogue, work.steps)
            return work.as_tensor() if work.take(step) else None
        if not work.take(step):
            return None
        return self if work.steps or work.job.fusion.hands_on else self.resolve()

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if args and type(first := args[0]) is Pending and first.value is None:
                if func in _METADATA:
                    return func(*args, **kwargs)
                if changes_nothing(func, kwargs):
                    return first
                step = step_of(func, args, kwargs, first.work.job.shape)
                if (result := first.then(step)) is not None:
                    return result
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_tensors((args, kwargs or {}), resolved)
        return func(*args, **kwargs)


def resolved(x: Tensor) -> Tensor:
    return x.resolve() if type(x) is Pending else x


def as_tensor(x: Tensor | Work) -> Tensor:
    if type(x) is not Work:
        return x  # type: ignore[return-value]
    with torch._C.DisableTorchFunction():
        return x.as_tensor()
