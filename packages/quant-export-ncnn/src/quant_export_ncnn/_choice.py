"""From the plan of one pass to the one that ships."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ._data.fitting import Sample
from ._errors import QuantizeError
from ._events import Events
from ._float_model import FloatModel
from ._int8.adopt import Adoption
from ._int8.dynamic import DYNAMIC_INT8, as_dynamic
from ._int8.lower import lower, replacements
from ._int8.probe import Finding, probe
from ._ncnn.files import write_graph
from ._profile import Profile, Profiler
from ._report import BudgetEntry, SearchStep
from ._runtime.client import Runtime
from ._runtime.pool import Pool
from ._search.bench import LEAST_SAMPLES, Bench, Outputs, split_samples
from ._search.budget import Budget, meet
from ._search.steps import EFFORTS, Search

LAYER_SAMPLES = 4
_BUDGET_LAYER_SAMPLES = 12  # A budget ranks the layers, and so needs steadier figures.
_LEAST_DYNAMIC_DB = 30.0


@dataclass(frozen=True, kw_only=True)
class Wishes:
    effort: str = "default"
    target: str = "cpu"
    prefer: str = "size"
    budget: Budget = field(default_factory=Budget)

    def __post_init__(self) -> None:
        known = {"effort": [*EFFORTS], "target": ["cpu", "vulkan"], "prefer": ["size", "speed"]}
        for name, values in known.items():
            if (value := getattr(self, name)) not in values:
                raise QuantizeError(f"--{name} must be one of {', '.join(values)}; got {value!r}.")


class Choice:
    """Attributes:
    plan: The one that holds so far.
    set_aside: The samples that the plan was not fitted to.
    """

    def __init__(
        self,
        runtime: Runtime,
        model: FloatModel,
        adoption: Adoption,
        samples: Sequence[Sample],
        folder: Path,
        events: Events,
    ) -> None:
        self._runtime, self._model, self._folder, self._events = runtime, model, folder, events
        self._roundings, self._samples = adoption.roundings, samples
        self.plan, self.set_aside = adoption.plan.copy(), list(samples)
        self.steps: list[SearchStep] = []
        self.budget: list[BudgetEntry] = []
        self.findings: dict[str, Finding] = {}
        self.profiles: dict[str, Profile] = {}
        self.layer_samples = 0

    def search(self, wishes: Wishes) -> None:
        if wishes.effort == "fast" or not self.plan.int8:
            return
        if len(self._samples) < LEAST_SAMPLES:
            self._events.warn(
                f"With fewer than {LEAST_SAMPLES} different samples none can be set aside, so this "
                "is the result of --effort fast. Give more."
            )
            return
        fitting, self.set_aside = split_samples(self._samples)
        self._runtime.restart()
        with self._bench(fitting, self.set_aside) as bench:
            search = Search(bench, self.plan, EFFORTS[wishes.effort], wishes.target != "vulkan")
            search.run()
        self.plan, self.steps = search.plan, search.steps

    def settle(
        self, wishes: Wishes, judged: Sequence[Sample], named: Callable[[Outputs], Any]
    ) -> None:
        """Measure each layer, and leave float those that should be."""
        model, plan, events = self._model, self.plan, self._events
        events.stage("Checking each layer")
        count = _BUDGET_LAYER_SAMPLES if wishes.budget.goals else LAYER_SAMPLES
        samples = self.set_aside[:count]
        self.layer_samples = len(samples)
        self._runtime.restart()
        self.findings = probe(
            self._runtime, model, plan, samples[:LAYER_SAMPLES], self._folder, self._roundings
        )
        for name, finding in self.findings.items():
            if finding.miscomputed:
                plan.keep_float(name, "ncnn's int8 kernel gave a wrong result for it on this CPU")
        for layer in model.graph:
            if layer.type in DYNAMIC_INT8 and layer.name not in plan.float_reasons:
                plan.dynamic[layer.name] = as_dynamic(layer)

        self._runtime.restart()
        profiler = Profiler(self._runtime, model, samples, self._folder)
        profiler.alone(replacements(model.graph, plan))
        self.profiles = profiler.layers
        for name in list(plan.dynamic):
            if not (figure := self.profiles[name].effect_db) >= _LEAST_DYNAMIC_DB:
                why = f"ncnn's int8 form of it alone would take the output to {figure:.0f} dB"
                plan.keep_float(name, why)
        if wishes.prefer == "speed":
            self._keep_fastest(samples[0])
        if wishes.budget.goals:
            events.stage("Meeting the budget")
            with self._bench([], judged or self.set_aside) as bench:
                self.plan, self.budget = meet(wishes.budget, bench, self.plan, self.profiles, named)
        profiler.together(replacements(model.graph, self.plan))

    def _keep_fastest(self, sample: Sample) -> None:
        """Timed whole as well, since a layer alone also pays for what its neighbours would do."""
        model, plan, reason = self._model, self.plan, "int8 makes it slower on this CPU"
        times = {name: self.profiles[name] for name in plan.names}
        slower = [name for name, x in times.items() if (x.int8_ms or 0) > (x.float_ms or 0)]
        plans = [plan.without(names, reason) for names in ([], slower, plan.names)]
        nets = [
            self._runtime.load_ncnn(
                write_graph(lower(model.graph, x), self._folder / "timed.param"), "a trial"
            )
            for x in plans
        ]
        seconds = self._runtime.time(nets, model.feed(sample), model.output_blobs)
        self.plan = plans[seconds.index(min(seconds))]
        self._runtime.restart()

    @contextmanager
    def _bench(self, fitting: Sequence[Sample], judged: Sequence[Sample]) -> Iterator[Bench]:
        with Pool() as pool, pool.loaded(self._model.param, "the float model", exact=True) as nets:
            yield Bench(pool, nets, self._model, (fitting, judged), self._folder, self._events)
