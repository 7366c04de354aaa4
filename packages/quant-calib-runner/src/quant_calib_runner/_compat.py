"""The arguments of NVIDIA's calibration helpers."""

from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from ._errors import CalibrationError
from ._report import Progress

Callback = Callable[[Progress], object]


class Default(float):
    """Tells a number that the caller left out from the same one given."""


@dataclass(frozen=True)
class Older:
    """What their arguments mean here. `percentile` is None unless it was among them."""

    data: Iterable[Any]
    num_batches: int | None
    callback: Callback | None
    percentile: float | None


def read(
    function: str,
    names: tuple[str, ...],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    own: Older,
) -> Older:
    """Read NVIDIA's arguments.

    `names` are those of their parameters after the data, and `own` has our arguments.
    """
    if unknown := [key for key in kwargs if key not in names or key in names[: len(args)]]:
        raise TypeError(f"{function}() got an unexpected keyword argument {unknown[0]!r}")
    if len(args) > len(names):
        raise TypeError(f"After the data, {function}() takes only {', '.join(names)} by position")
    given = dict(zip(names, args, strict=False)) | kwargs
    if not given:
        return own
    logger, data, count = given.get("logger"), own.data, own.num_batches
    if logger is not None and not callable(getattr(logger, "log_metric", None)):
        raise CalibrationError(
            f"logger={logger!r} must be None or have log_metric(name, value). Give num_batches and "
            "the other options by keyword."
        )
    most = given.get(names[1], 1 if names[1] == "calib_iter" and count is None else None)
    if most is not None:
        if type(most) is not int or most < 1 or count is not None:
            raise CalibrationError(
                f"{names[1]}={most!r} must be above 0, and the only count given."
            )
        # Theirs is a limit, which shorter data may stay below.
        if isinstance(data, Sized) and not isinstance(getattr(data, "dataset", 0), IterableDataset):
            count = most if most < len(data) else None
        else:
            data = islice(data, most)
    callback = own.callback if logger is None else _Logging(logger, own.callback)
    return Older(data, count, callback, given.get("percentile"))


class _Logging:
    def __init__(self, logger: Any, callback: Callback | None) -> None:
        self._logger, self._callback, self._before = logger, callback, Progress()

    def __call__(self, progress: Progress) -> None:
        before, self._before = self._before, progress
        batch = Progress(
            samples=progress.samples - before.samples,
            data_seconds=progress.data_seconds - before.data_seconds,
            compute_seconds=progress.compute_seconds - before.compute_seconds,
        )
        self._logger.log_metric("calib.total_ips", batch.samples_per_second)
        self._logger.log_metric("calib.data_time", batch.data_seconds)
        self._logger.log_metric("calib.compute_latency", batch.compute_seconds)
        if self._callback:
            self._callback(progress)
