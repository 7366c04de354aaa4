"""The ops on an int8 weight, from float to float. Layers and functional sites share them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._watch.scope import CURRENT
from .grid import Grid
from .kernels import Form, InFloat
from .pending import Fusion, Job, Pending, Work, resolved
from .weight import Int8Weight
from .weight_only import convolve_floats, multiply_floats

_LINEAR = Form()
UNTRACKED = "the run has a way to write to a tensor without its version changing"


def linear(
    x: Tensor, grid: Grid, weight: Int8Weight, bias: Any, rows: tuple[int, int] | None = None
) -> Tensor:
    """A linear layer in int8.

    Only with the `rows` of the weight from the first to before the second, if they are given.
    """
    with torch._C.DisableTorchFunction():
        x = resolved(x)
        shape = x.shape
        values: Any = weight._buffers["values"]
        if 0 in shape or shape[-1:] != values.shape[1:] or x.device != values.device:
            values = values if rows is None else values[rows[0] : rows[1]]
            return functional.linear(x, values.to(x.dtype))  # Empty, or torch's own error.
        if grid.is_float:
            return multiply_floats(x, weight, bias, rows)
        factors = weight._buffers.get("channel_scale")
        q, scales = _integers(x if factors is None else x * factors, grid, shape[-1])
        kernel = weight.kernel(_LINEAR, rows)
        if scales is None:
            y = kernel(q, grid, weight.epilogue(bias, rows), None)
        else:
            y = kernel(q, grid, weight.epilogue(None, rows), None)
            y = y.mul_(scales) if bias is None else torch.addcmul(bias, y, scales, out=y)
        y = y if len(shape) == 2 else y.view(*shape[:-1], -1)
        return y if x.dtype == torch.float32 else y.to(x.dtype)


def convolve(
    x: Any,
    grid: Grid,
    weight: Int8Weight,
    bias: Any,
    form: Form,
    fusion: Fusion | None,
    extra_padding: Sequence[int] = (),
) -> Tensor | Work:
    """A convolution in int8.

    With a `fusion`, and inside a model, the result may be channels-last or still to be done.
    """
    with torch._C.DisableTorchFunction():
        if type(x) is Pending:
            x = x.work if x.value is None else x.value
        if (factors := weight._buffers.get("channel_scale")) is not None or grid.is_float:
            x = x.run() if type(x) is Work else x
            if factors is None:
                return convolve_floats(x, weight, bias, form, extra_padding)
            per_channel, dtype = (-1, *[1] * len(form.stride)), x.dtype
            x = x * factors.view(per_channel)
            if weight.channel_shift is not None:
                sides = [size for size in form.padding[::-1] for _ in range(2)]
                x = functional.pad(functional.pad(x, sides), list(extra_padding))
                form, extra_padding = form._replace(padding=(0,) * len(form.stride)), ()
                x = x + weight.channel_shift.view(per_channel)
            q = grid.integers(x)[0]
        elif type(x) is Work:
            q, dtype = x.on_grid(grid), torch.float32
        else:
            q, dtype = _integers(x, grid)[0], x.dtype
        if extra_padding:
            q = functional.pad(q, list(extra_padding), value=grid.zero_point)
        epilogue, shape = weight.epilogue(bias), q.shape
        known = weight.cache.get(Job)
        if known is None or known[0] != (shape, form, fusion) or known[1].grid is not grid:
            unbatched = len(shape) == len(form.stride) + 1
            job = _job(q[None] if unbatched else q, grid, weight, form, fusion or Fusion())
            if unbatched:
                return job.run(q[None], epilogue)[0].contiguous().to(dtype)
            weight.cache[Job] = known = (shape, form, fusion), job
        job = known[1]
        if fusion is None or CURRENT.run is None or not job.shape:
            return job.run(q, epilogue).contiguous().to(dtype)
        if dtype != torch.float32:
            return job.run(q, epilogue).to(dtype)
        return Work(job, q, epilogue, fusion.steps)


def _integers(x: Tensor, grid: Grid, features: int = 0) -> tuple[Tensor, Tensor | None]:
    """The rounded input.

    In rows of so many `features`, if any. Kept, since several layers may read one input.
    """
    run = CURRENT.run
    # A tensor from inference mode does not tell whether it has been written to.
    if run is None or x.is_inference() or UNTRACKED in run.notes:
        return grid.integers(x.reshape(-1, features) if features else x)
    state = (x._version, features, grid)
    for tensor, known, integers in (recent := run.notes.get(Grid, ())):
        if tensor is x and known == state:
            return integers  # type: ignore[no-any-return]
    integers = grid.integers(x.reshape(-1, features) if features else x)
    run.notes[Grid] = ((x, state, integers), *recent[:1])
    return integers


def _job(q: Tensor, grid: Grid, weight: Int8Weight, form: Form, fusion: Fusion) -> Job:
    shape = _output_shape(q, weight.values, form) if form.kind == "conv" else None
    # Where the shapes do not fit, torch's float kernel has the error that people know.
    fits = shape is not None or form.kind == "transposed"
    kernel = weight.kernel(form) if fits else InFloat(weight.values, form)
    return Job(kernel, grid, shape or torch.Size(), q.device, fusion)


def conv_form(weight: Int8Weight, options: dict[str, Any]) -> tuple[Form, list[int]]:
    """The form of a convolution, and the padding that only one side has, as for `pad`."""
    sizes = weight.values.shape[2:]

    def each(name: str) -> tuple[int, ...]:
        value = options[name]
        value = tuple(value) if isinstance(value, Sequence) else (value,)
        return value * len(sizes) if len(value) == 1 else value

    extra: list[int] = []
    if options["padding"] == "same":
        reach = [step * (size - 1) for step, size in zip(each("dilation"), sizes, strict=True)]
        padding = tuple(total // 2 for total in reach)
        extra = [side for total in reversed(reach) for side in (0, total % 2)]
    else:
        padding = (0,) * len(sizes) if options["padding"] == "valid" else each("padding")
    form = Form("conv", options["groups"], each("stride"), padding, each("dilation"))
    if options.get("output_padding") is not None:
        form = form._replace(kind="transposed", output_padding=each("output_padding"))
    return form, extra if any(extra) else []


def look_up(indices: Tensor, weight: Int8Weight, dtype: torch.dtype) -> Tensor:
    with torch._C.DisableTorchFunction():
        scales = functional.embedding(indices, weight.scale[:, None])
        return (functional.embedding(indices, weight.values) * scales).to(dtype)


def look_up_bags(indices: Tensor, weight: Int8Weight, dtype: torch.dtype, **options: Any) -> Tensor:
    """Turns only the rows that are asked for into floats."""
    with torch._C.DisableTorchFunction():
        if (padding := options.get("padding_idx")) is None:
            rows, indices = indices.unique(return_inverse=True)  # type: ignore[no-untyped-call]
        else:
            wanted = functional.pad(indices.flatten(), (0, 1), value=padding % len(weight.values))
            rows, places = wanted.unique(return_inverse=True)  # type: ignore[no-untyped-call]
            indices, options["padding_idx"] = places[:-1].view(indices.shape), int(places[-1])
        if (offsets := options.get("offsets")) is not None:
            indices = indices.to(offsets.dtype)
        return functional.embedding_bag(indices, look_up(rows, weight, dtype), **options)


def _output_shape(q: Tensor, filters: Tensor, form: Form) -> torch.Size | None:
    """The result's shape.

    None if there is nothing to compute, or the input does not suit the filters.
    """
    shape, sizes = q.shape, filters.shape
    if len(shape) != len(sizes) or shape[1] != sizes[1] * form.groups or q.device != filters.device:
        return None
    axes = zip(shape[2:], sizes[2:], form.stride, form.padding, form.dilation, strict=True)
    output = [
        shape[0],
        sizes[0],
        *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes),
    ]
    return torch.Size(output) if min(output) > 0 and q.numel() else None
