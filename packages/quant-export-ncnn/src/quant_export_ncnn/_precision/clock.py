"""`--prefer speed`: the layers to leave float, by the clock on this CPU or on a device."""

from collections.abc import Iterable
from typing import Any

from .._data.fitting import Sample
from .._int8.lower import lower, unfused
from .._int8.plan import Plan
from .._measure.timing import Times, time_layers, time_models
from .._model.conversion import Conversion
from .._ncnn.files import write_graph
from .._ncnn.graph import Graph
from .._runtime.remote import Remote
from .._targets.target import WITH_COSTS
from .speed import LEAD_OVER_FLOAT, least_work

_ROUNDS = 20
_LEAD_OVER_ALL = 1.02  # That some int8 layers need over all of them. A smaller one could be noise.


def fastest(
    conversion: Conversion, plan: Plan, sample: Sample, remote: Remote | None = None
) -> tuple[Plan, dict[str, Times]]:
    """The fastest plan on this CPU or the remote one, with the layers' times there.

    The plans are timed whole as well, since a layer alone pays for what its neighbours would do.
    """
    model, engine = conversion.model, conversion.net.engine
    runner: Any = remote or engine

    def load(graph: Graph, name: str) -> Any:
        return runner.load_ncnn(write_graph(graph, model.param.with_stem(name)), "a timed model")

    with runner.load_ncnn(model.param, "the float model") as floats:
        with load(unfused(model.graph, plan), "apart") as int8:
            times = time_layers(model, conversion.net, [floats, int8], plan.names, sample, _ROUNDS)
        slower = [name for name, x in times.items() if (x.int8_ms or 0) > x.float_ms]
        is_arm = remote is not None and remote.machine.lower().startswith(("arm", "aarch"))
        estimated = (
            least_work(model, plan, x) for x in WITH_COSTS if remote and x.is_arm == is_arm
        )
        choices = [
            [],
            slower,
            *([x for x in plan.names if x not in some.names] for some in estimated),
        ]
        reason = f"int8 makes it slower {'where --on runs it' if remote else 'on this CPU'}"
        best, least = plan.with_float(reason, *plan.names), 1 / LEAD_OVER_FLOAT
        for names in _distinct(choices, plan.names):
            trial = plan.with_float(reason, *names)
            with load(lower(model.graph, trial), "timed") as net:
                before, after = time_models(model, [floats, net], sample, _ROUNDS)
            if (share := after / before * (_LEAD_OVER_ALL if names else 1)) < least:
                best, least = trial, share
    engine.clear()
    return best, times


def _distinct(choices: Iterable[list[str]], everything: list[str]) -> list[frozenset[str]]:
    return [x for x in dict.fromkeys(map(frozenset, choices)) if x != frozenset(everything)]
