"""Holds the labels to the float model: how the classes pair, and whether the labels fit."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from .._errors import QuantizeError, listed
from .._ncnn.graph import Array
from .statistics import percentage

Pairing = tuple[list[int], str]  # The model's class for each of the labels', and how it was found.
_CHECK = "check the preprocessing: --mean, --std, --bgr and the size"
_LEAST_EACH, _PLAIN_SHARE = 3, 0.7
_NEAR_CHANCE, _FAR_FROM_CHANCE = 0.25, 0.6  # Of the way from chance to all right.


def pairings(title: str, given: Sequence[str], count: int, names: Sequence[str]) -> list[Pairing]:
    """Each way in which the labels' classes may be the model's, the likeliest first."""
    if found := list(_pairings(given, count, names)):
        return found
    if names:
        unknown = [name for name in given if _index(name, names) is None]
        raise QuantizeError(
            f"{title} has the classes {listed([*map(repr, unknown)])}, which the model lacks. Its "
            f"own are {listed([*map(repr, names)])}. Rename or remove them."
        )
    raise QuantizeError(
        f"{title} has {len(given)} classes, and the model has {count} without names, so they "
        "cannot be paired. Give all of them, name each by its index, or give --names."
    )


def _index(name: str, names: Sequence[str]) -> int | None:
    alike = [index for index, own in enumerate(names) if own.casefold() == name.casefold()]
    return names.index(name) if name in names else alike[0] if len(alike) == 1 else None


def _pairings(given: Sequence[str], count: int, names: Sequence[str]) -> Iterator[Pairing]:
    by_name = [index for name in given if (index := _index(name, names)) is not None]
    if len(by_name) == len(given):
        yield by_name, "by name"
        return
    numbers = [int(name) for name in given] if all(x.isdecimal() for x in given) else []
    for first, how in enumerate(("by number", "by number, counted from 1")):
        if numbers and min(numbers) >= first and max(numbers) < count + first:
            yield [number - first for number in numbers], how
    # Where no name matches, they are other words for the same classes, as ImageNet's synsets are.
    if len(given) == count and not by_name:
        yield [*range(count)], "in their order"


def pair_classes(title: str, ways: Sequence[Pairing], labels: Array, chosen: Array) -> Pairing:
    """The way under which the float model is right most often, or the one that it makes plain.

    `labels` are some photos' classes among the labels', and `chosen` the float model's for them.
    """

    def right(way: Pairing) -> int:
        return int((np.take(way[0], labels) == chosen).sum())

    best = max(ways, key=right)
    plain = _by_votes(len(best[0]), labels, chosen)
    if plain and best[1] != "by name" and right(plain) - right(best) > 0.1 * len(labels):
        best = plain
    expected = np.take(best[0], labels)
    chance = float(np.mean([(chosen == index).mean() for index in expected]))
    value, _, high = percentage(right(best), len(labels))
    gains = [((x or 0) / 100 - chance) / max(1 - chance, 1e-9) for x in (value, high)]
    if chance < 0.9 and gains[0] < _NEAR_CHANCE and gains[1] < _FAR_FROM_CHANCE:
        if np.bincount(chosen).max() > 0.8 * len(chosen):
            cause = f"It gives nearly all of them one class, so {_CHECK}"
        else:
            cause = f"If the model has them in another order, give it with --names; or {_CHECK}"
        raise QuantizeError(
            f"The float model is right on only {right(best)} of {len(labels)} photos of {title}, "
            f"with the classes paired {best[1]}. That is near chance. {cause}."
        )
    return best


def _by_votes(count: int, labels: Array, chosen: Array) -> Pairing | None:
    """Each class as the float model mostly calls it, if that is clear and no two share one."""
    votes = [np.bincount(chosen[labels == index], minlength=1) for index in range(count)]
    indices = [int(x.argmax()) for x in votes]
    is_clear = all(x.max() >= max(_LEAST_EACH, _PLAIN_SHARE * x.sum()) for x in votes)
    is_plain = is_clear and len(set(indices)) == count > 1
    return (indices, "as the float model plainly has them") if is_plain else None


def require_objects_found(title: str, found: Iterable[tuple[int, int, int]]) -> None:
    """Refuse labels of which the float model finds almost nothing.

    For each photo, `found` has its objects, those found with their class, and those with any.
    """
    total, right, placed = np.sum([(0, 0, 0), *found], 0).tolist()
    if total and (percentage(right, total).high or 0) < 25 and right < 0.05 * total:
        if placed > max(3 * right, 0.2 * total):
            cause = f"It finds {placed} under other classes, so give their order with --names"
        else:
            cause = f"Check that they are the labels of these photos, and {_CHECK}"
        raise QuantizeError(
            f"The float model finds only {right} of {total} objects that {title} labels. {cause}."
        )
