"""The observers' statistics as named tensors, to be stored or merged."""

import copy
from collections.abc import Mapping, Sequence

import safetensors.torch
from torch import Tensor, nn

from quant_observers import HistogramObserver, ObserverError, PerChannelMinMaxObserver

from ._errors import CalibrationError, listed
from ._peers import Peers
from ._sites import Site


def layout(sites: Sequence[Site]) -> dict[str, str]:
    """The kind of each site's observer. Statistics fit a model with the same layout."""
    if stateless := [site.name for site in sites if not _state(site)]:
        raise CalibrationError(
            f"The statistics of {listed(stateless)} cannot be stored or sent. An observer must be "
            "an nn.Module that keeps them in buffers."
        )
    return {site.name: _kind(site) for site in sites}


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """How another layout departs from this model's, or nothing."""
    findings = {
        "lacks": [name for name in ours if name not in theirs],
        "also has": [name for name in theirs if name not in ours],
        "has another kind of observer for": [n for n in ours if theirs.get(n, ours[n]) != ours[n]],
    }
    return "; ".join(f"it {verb} {listed(names)}" for verb, names in findings.items() if names)


def gather(sites: Sequence[Site]) -> dict[str, Tensor]:
    return {
        f"{site.name}/{key}": tensor.detach().to("cpu", copy=True).contiguous()
        for site in sites
        for key, tensor in _state(site).items()
    }


def scatter(sites: Sequence[Site], tensors: Mapping[str, Tensor]) -> None:
    for site in sites:
        site.observer.load_state_dict(_part(site, tensors))


def check_mergeable(sites: Sequence[Site]) -> None:
    needed = ("merge", "reset")
    if stuck := [s.name for s in sites if not all(hasattr(s.observer, name) for name in needed)]:
        raise CalibrationError(
            f"The observers of {listed(stuck)} need merge() and reset() to calibrate across "
            "processes. Use those of quant_observers, or pass distributed=False."
        )


def merge_across(sites: Sequence[Site], peers: Peers) -> None:
    """Give every process all the statistics, merged in the same order."""
    own = safetensors.torch.save(gather(sites))
    for site in sites:
        site.reset()
    failure = None
    for payload in peers.each(own):  # To the end even after a failure, or the others would hang.
        tensors = safetensors.torch.load(payload)
        for site in sites:
            other = copy.deepcopy(site.observer)
            try:
                other.load_state_dict(_part(site, tensors))
                site.observer.merge(other)
            except (ObserverError, RuntimeError) as error:
                failure = failure or f"The processes' statistics of {site.name!r} clash: {error}"
    if failure:
        raise CalibrationError(failure)


def _state(site: Site) -> dict[str, Tensor]:
    state = site.observer.state_dict() if isinstance(site.observer, nn.Module) else {}
    return state if all(isinstance(value, Tensor) for value in state.values()) else {}


def _part(site: Site, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    state = site.observer.state_dict()  # Filled anew, so that it keeps its version metadata.
    state.update({key: tensors[f"{site.name}/{key}"] for key in state})
    return state  # type: ignore[no-any-return]


def _kind(site: Site) -> str:
    # One histogram serves every method and grid, and a weight's extremes are taken anew anyway.
    kind = type(site.observer)
    if isinstance(site.observer, HistogramObserver):
        kind = HistogramObserver
    elif site.for_weight and isinstance(site.observer, PerChannelMinMaxObserver):
        kind = PerChannelMinMaxObserver
    axis = getattr(getattr(site.observer, "spec", None), "axis", None)
    return kind.__name__ + ("" if axis is None else f"(axis={axis})")
