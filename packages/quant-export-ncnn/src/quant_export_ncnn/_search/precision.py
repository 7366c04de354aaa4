"""From the plan of one pass to the one that ships."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._data.fitting import Sample
from .._frontends.onnx.rounding import Rounding
from .._int8.dynamic import DYNAMIC_INT8, as_dynamic
from .._int8.lower import lower, unfused
from .._int8.plan import Plan
from .._measure.evaluator import LEAST_SAMPLES, Bench, Outputs, split_samples
from .._measure.kernels import Finding, probe
from .._measure.sensitivity import Profile, Profiler
from .._model.float_model import FloatModel
from .._pipeline.job import Wishes
from .._report.schema import BudgetEntry, SearchStep
from .._runtime.engine import Net
from .._support.events import Events
from .budget import meet
from .steps import EFFORTS, Search

_PROBE_SAMPLES = 4
_BUDGET_LAYER_SAMPLES = 12  # A budget ranks the layers, and so needs steadier figures.
_LEAST_DYNAMIC_DB = 30.0
_SPEED_ROUNDS = 20
# By these the times of all, the faster and none of the layers in int8 are weighed. A smaller lead
# could be noise, and should cost neither size nor the promise to be no slower than float.
_HANDICAPS = (1.03, 1.05, 1.0)


class Choice:
    """Attributes:
    plan: The one that holds so far.
    set_aside: The samples that the plan was not fitted to.
    """

    def __init__(
        self, model: FloatModel, net: Net, plan: Plan, samples: Sequence[Sample], events: Events
    ) -> None:
        self._model, self._net, self._runtime, self._events = model, net, net.runtime, events
        self._samples = samples
        self.plan, self.set_aside = plan.copy(), list(samples)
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
        bench = Bench(self._model, self._net, (fitting, self.set_aside), self._events)
        search = Search(bench, self.plan, EFFORTS[wishes.effort], wishes.target != "vulkan")
        search.run(keep_ranges=wishes.method is not None)
        self.plan, self.steps = search.plan, search.steps

    def settle(
        self,
        wishes: Wishes,
        judged: Sequence[Sample],
        named: Callable[[Outputs], Any],
        roundings: Mapping[str, Rounding],
    ) -> Profiler:
        """Measure each layer, and leave float those that should be."""
        model, plan, events = self._model, self.plan, self._events
        events.stage("Checking each layer")
        count = EFFORTS[wishes.effort].layer_samples
        samples = self.set_aside[: _BUDGET_LAYER_SAMPLES if wishes.budget.goals else count]
        self.layer_samples = len(samples)
        decided = {*plan.float_reasons, *plan.dynamic}
        on_trial = [x for x in model.graph if x.type in DYNAMIC_INT8 and x.name not in decided]
        plan.dynamic |= {layer.name: as_dynamic(layer) for layer in on_trial}
        int8, tried = self._unfused(), plan.names
        probed = self.set_aside[:_PROBE_SAMPLES]
        self.findings = probe(model, (self._net, int8), plan, probed, roundings)
        for name, finding in self.findings.items():
            if finding.miscomputed:
                plan.keep_float(name, "ncnn's int8 kernel gave a wrong result for it on this CPU")

        self._runtime.trim()
        profiler = Profiler(model, self._net, samples)
        profiler.alone(int8, plan.names)
        self.profiles = profiler.layers
        for layer in on_trial:
            if not (figure := self.profiles[layer.name].effect_db) >= _LEAST_DYNAMIC_DB:
                why = f"ncnn's int8 form of it alone would take the output to {figure:.0f} dB"
                plan.keep_float(layer.name, why)
        if wishes.prefer == "speed":
            profiler.time(int8, plan.names, _SPEED_ROUNDS)
            self._keep_fastest(samples[0])
        if wishes.budget.goals:
            events.stage("Meeting the budget")
            bench = Bench(model, self._net, ([], judged or self.set_aside), events)
            self.plan, self.budget = meet(wishes.budget, bench, self.plan, self.profiles, named)
        if self.plan.names != tried:
            int8.unload()
            int8 = self._unfused()
        with int8:
            profiler.together(int8)
            if wishes.prefer != "speed":
                profiler.time(int8, self.plan.names, count)
        return profiler

    def _unfused(self) -> Net:
        graph = unfused(self._model.graph, self.plan)
        return self._model.load_variant(self._runtime, graph, "the unfused int8 model")

    def _keep_fastest(self, sample: Sample) -> None:
        """Timed whole as well, since a layer alone also pays for what its neighbours would do."""
        model, plan, reason = self._model, self.plan, "int8 makes it slower on this CPU"
        times = {name: self.profiles[name] for name in plan.names}
        slower = [name for name, x in times.items() if (x.int8_ms or 0) > (x.float_ms or 0)]
        plans = [plan.without(names, reason) for names in ([], slower, plan.names)]
        nets = [
            model.load_variant(self._runtime, lower(model.graph, x), f"trial {index}")
            for index, x in enumerate(plans)
        ]
        seconds = self._runtime.time(nets, model.feed(sample), model.output_blobs, _SPEED_ROUNDS)
        weighed = [x * handicap for x, handicap in zip(seconds, _HANDICAPS, strict=True)]
        self.plan = plans[weighed.index(min(weighed))]
        self._runtime.clear()
