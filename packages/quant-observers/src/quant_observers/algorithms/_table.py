"""A table of values that suits some weights, so that each can be stored as its index there."""

import torch
from torch import Tensor

_MOST_SEEN, _CELLS = 2**17, 1024
# A weak filter's error counts for more, since a later layer usually enlarges it. A dead one's not.
_LEAST_ENERGY = 0.25


def fit_table(filters: Tensor, size: int = 256) -> Tensor:
    """At most `size` sorted values, zero among them, for filters given as ``[outputs, taps]``.

    The squared error is least where their density goes with the cube root of that of the weights
    (Panter and Dite 1951).
    """
    energies = filters.square().mean(1)
    importances = 1 / (energies + _LEAST_ENERGY * energies.mean()).clamp(min=1e-30)
    drawn = torch.arange(filters.numel(), device=filters.device)
    if len(drawn) > _MOST_SEEN:
        random = torch.Generator().manual_seed(0)
        drawn = torch.randint(len(drawn), (_MOST_SEEN,), generator=random, device="cpu")
        drawn = torch.cat(
            [drawn.to(filters.device), filters.argmin()[None], filters.argmax()[None]]
        )
    values, order = filters.flatten()[drawn].double().sort()
    if len(exact := torch.cat([values, values.new_zeros(1)]).unique()) <= size:  # type: ignore[no-untyped-call]
        return exact.to(filters)  # type: ignore[no-any-return]
    masses = importances[drawn[order] // filters.shape[1]].double().cumsum(0)
    # The cells hold fewer weights towards both ends, where the density changes fastest.
    ranks = (1 - torch.linspace(0, torch.pi, _CELLS + 1, device=filters.device).cos()) / 2
    ends = (ranks.double() * (len(values) - 1)).round().long().unique()  # type: ignore[no-untyped-call]
    edges = values[ends]
    shares = masses[ends].diff() ** (1 / 3) * edges.diff() ** (2 / 3)
    reached = torch.cat([shares.new_zeros(1), shares.cumsum(0)])
    wanted = torch.linspace(0, 1, size, device=filters.device).double() * reached[-1]
    cells = (torch.searchsorted(reached, wanted) - 1).clamp(0, len(shares) - 1)
    within = ((wanted - reached[cells]) / shares[cells]).nan_to_num(0, 0, 0)
    table = edges[cells] + within * edges.diff()[cells]
    table[table.abs().argmin()] = 0
    return table.to(filters).unique()  # type: ignore[no-any-return,no-untyped-call]


def round_to_table(x: Tensor, table: Tensor) -> Tensor:
    """The nearest of the table's sorted values."""
    return table[torch.bucketize(x.contiguous(), (table[1:] + table[:-1]) / 2, out_int32=True)]
