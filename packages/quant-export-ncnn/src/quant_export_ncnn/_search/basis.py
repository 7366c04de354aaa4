"""The basis of a stream in which rounding its values and its weights harms the outputs least.

A rotation spreads a channel's large values over all channels, and a stretch gives more steps to
the directions that the outputs depend on. Both are found by gradients, on a model of the noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_STEPS, _RATE = 100, 0.05
_DAMPING = 0.01
# A range is some four standard deviations. But a weight's error is the same at all positions, so it
# adds up where the values' errors cancel, and counts several times as much.
_PEAK_SIGMAS, _COHERENCE = 4, 4
_WEIGHT_POWER, _CHANNEL_POWER = 32, 8  # Of the norms that stand for a maximum.


@dataclass(frozen=True)
class Writer:
    """A convolution that writes a stream.

    Attributes:
        filters: As ``[channels, taps]``.
        gradients: The second moment of the gradient at its output, as ``[channels, channels]``.
        noise: `rounding_noise` of its input.
    """

    filters: Tensor
    gradients: Tensor
    noise: Tensor

    def error(self, matrix: Tensor, inverse: Tensor) -> Tensor:
        steps = _peak(matrix @ self.filters, _WEIGHT_POWER).square()
        return (_diagonal(inverse.T, self.gradients) * steps).sum() * self.noise


@dataclass(frozen=True)
class Reader:
    """A convolution that reads a stream.

    Attributes:
        filters: As ``[outputs, positions in the kernel, channels]``.
        gradients: The second moment of the gradient at its input.
        output_slopes: The squared gradient at each channel of its output.
        usual, extreme: Second moments of its input. In `extreme`, the largest values count most.
    """

    filters: Tensor
    gradients: Tensor
    output_slopes: Tensor
    usual: Tensor
    extreme: Tensor

    def error(self, matrix: Tensor, inverse: Tensor) -> Tensor:
        steps = _peak((self.filters @ inverse).flatten(1), _WEIGHT_POWER).square()
        noise = rounding_noise(matrix @ self.usual @ matrix.T) * self.filters.shape[1]
        # The range comes from moments. Fitted to the largest values, it would clip unseen samples.
        variance = _peak(_diagonal(matrix, _damped(self.extreme)), _CHANNEL_POWER)
        step = _PEAK_SIGMAS**2 / _COHERENCE * variance / len(matrix) ** (1 / _CHANNEL_POWER)
        of_input = step * _diagonal(inverse.T, self.gradients).sum()
        return (self.output_slopes * steps).sum() * noise + of_input  # type: ignore[no-any-return]


def rounding_noise(hessian: Tensor) -> Tensor:
    """The squared error that GPTQ leaves in a filter's output, in proportion to its step's."""
    order = hessian.diagonal().argsort(stable=True)
    return torch.linalg.cholesky_ex(_damped(hessian)[order][:, order]).L.diagonal().square().sum()  # type: ignore[no-any-return]


def best_basis(writers: Sequence[Writer], readers: Sequence[Reader]) -> Tensor | None:
    """The matrix, which keeps the size of the values. None if it promises no gain."""
    usual = torch.stack([x.usual for x in readers]).sum(0)
    gradients = torch.stack([x.gradients for x in readers]).sum(0)
    if not (0 < usual.trace() < torch.inf and 0 < gradients.trace() < torch.inf):
        return None

    def error(matrix: Tensor) -> Tensor:
        inverse = torch.linalg.inv_ex(matrix).inverse
        ends: list[Writer | Reader] = [*writers, *readers]
        return torch.stack([x.error(matrix, inverse) for x in ends]).sum()

    start, plain = _first_basis(usual, gradients), torch.eye(len(usual), dtype=usual.dtype)
    change = plain.clone().requires_grad_()
    optimizer = torch.optim.Adam([change])
    with torch.enable_grad():
        for step in range(_STEPS):
            optimizer.param_groups[0]["lr"] = _RATE / len(usual) ** 0.5 * (1 - step / _STEPS)
            optimizer.zero_grad()
            error(change @ start).log().backward()  # type: ignore[no-untyped-call]
            optimizer.step()
    matrix = change.detach() @ start
    matrix *= (usual.trace() / _diagonal(matrix, usual).sum()).sqrt()
    return matrix if error(matrix) < error(plain) else None


def _first_basis(values: Tensor, gradients: Tensor) -> Tensor:
    """One in which both moments are the same, which is best for the values, turned at random."""
    values, gradients = (_damped(x / x.trace()) for x in (values, gradients))
    root, inverse = _power(values, 0.5), _power(values, -0.5)
    stretch = _power(inverse @ _power(root @ gradients @ root, 0.5) @ inverse, 0.5)
    drawn = torch.randn(values.shape, generator=torch.Generator().manual_seed(0), dtype=root.dtype)
    return torch.linalg.qr(drawn).Q @ stretch  # type: ignore[no-any-return]


def _power(square: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(square)
    return vectors * values**exponent @ vectors.T  # type: ignore[no-any-return]


def _damped(square: Tensor) -> Tensor:
    floor = (_DAMPING * square.diagonal().mean()).clamp(min=torch.finfo(square.dtype).tiny)
    return square + floor * torch.eye(len(square), dtype=square.dtype)


def _diagonal(matrix: Tensor, square: Tensor) -> Tensor:
    """The diagonal of ``matrix @ square @ matrix.T``."""
    return (matrix @ square * matrix).sum(1)


def _peak(x: Tensor, power: int) -> Tensor:
    """A smooth greatest magnitude of each row."""
    most = x.detach().abs().amax(-1, keepdim=True)
    shares = (x / most.where(most > 0, 1)).square() ** (power // 2)
    return shares.sum(-1).clamp(min=1) ** (1 / power) * most[..., 0]
