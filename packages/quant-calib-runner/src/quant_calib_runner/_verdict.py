"""How much the calibrated model has lost, and in which layers."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from quant_observers import NotObservedError

from ._errors import CalibrationError, warn
from ._kept import count_of
from ._loop import Forward, devices_of
from ._peers import Peers
from ._sharding import require, take_shard
from ._sites import Site, Sites, unwrap
from ._trial import Comparison, IncomparableError, Trial, compared

_RUINED_DB = 10  # The error is then a third of the output.
_SAMPLES = 32


def sensitivity(
    model: nn.Module,
    data: Iterable[Any],
    *,
    num_batches: int | None = None,
    forward: Forward | None = None,
) -> dict[str, float]:
    """The SQNR in dB of the model's worst output with each layer alone quantized, by layer.

    The layer that does the most harm comes first. The model is calibrated, and is not changed. It
    runs once per layer and batch.

    Args:
        model, data, forward: As for `collect_stats`.
        num_batches: Use exactly this many. By default, as many as hold 32 samples.
    """
    trial = Trial(model := unwrap(model), Sites(model), forward)
    layers: dict[str, list[Site]] = {}
    for site in trial.sites:
        layers.setdefault(site.name.rpartition(".")[0] or type(model).__name__, []).append(site)
    if not layers:
        raise CalibrationError(
            "All the model's quantizers are switched off, so no layer loses any."
        )
    comparisons, samples, batches = {name: Comparison() for name in layers}, 0, 0
    shard = take_shard(data, num_batches, False, Peers(False, devices_of(model)[0]))
    with trial.started():
        for _, batch in shard.batches:
            exact = trial.exact(batch)
            for name, sites in layers.items():
                trial.round(sites)
                try:
                    comparisons[name].add(exact, trial.run(batch))
                except NotObservedError as error:
                    raise CalibrationError(
                        f"{name!r} has no scale. Call calibrate() first."
                    ) from error
            samples, batches = samples + count_of(batch), batches + 1
            if num_batches is None and samples >= _SAMPLES:
                break
    require(num_batches, batches)
    return dict(sorted(((name, x.db) for name, x in comparisons.items()), key=lambda x: x[1]))


def measure(trial: Trial, batches: Sequence[Any]) -> float | None:
    """The SQNR of the worst output, or None where the outputs cannot tell."""
    if not trial.sites or not batches:
        return None
    try:
        with trial.started():
            exact = [trial.exact(batch) for batch in batches]
            figure = compared(trial, batches, exact).db
            if figure >= _RUINED_DB:
                return figure
            again = Comparison()  # A model that keeps a state differs from itself.
            again.add(exact[0], trial.exact(batches[0]))
            return figure if again.db > figure + 20 else None
    except IncomparableError:
        return None


def warn_if_ruined(sqnr_db: float | None, searched: bool) -> None:
    if sqnr_db is not None and sqnr_db < _RUINED_DB:
        first = "" if searched else "Try calibrate(..., effort='default'). "
        warn(
            f"Quantized, the model's output has an SQNR of only {sqnr_db:.1f} dB against float, so "
            f"it is probably of no use as it is. {first}sensitivity(model, data) finds the layers "
            "to leave float; or train the model under quantization."
        )
