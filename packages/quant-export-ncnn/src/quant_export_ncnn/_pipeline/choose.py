"""From the first plan to the one that ships: the search, the trials and the planner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from .._data.decoder import Decoder
from .._data.fitting import Sample
from .._data.reservoir import within
from .._data.store import SampleStore
from .._inputs.splits import Splits
from .._int8.plan import Plan
from .._measure.evaluator import Evaluator
from .._measure.judge import Judge
from .._measure.kernels import KernelCheck
from .._measure.sensitivity import LayerSensitivity
from .._measure.timing import Times
from .._model.conversion import Conversion
from .._model.device import Device
from .._ncnn.graph import Array
from .._options import EFFORTS, Options
from .._precision.balance import GoodVerdict
from .._precision.budget import BudgetGoal, BudgetResult, measure_budget
from .._precision.clock import fastest
from .._precision.forms import Choice, Form, Forms
from .._precision.planner import Planner, first_that_holds
from .._precision.rows import per_token, with_fastest_rows
from .._precision.speed import is_faster, least_work, slower_on
from .._precision.trial import measure_forms, noises_of, try_layers
from .._precision.work import WorkModel
from .._report.schema import SearchStep
from .._runtime.remote import connect
from .._scales.choose import has_int8_gemm
from .._scales.source import Scales, ScaleSource
from .._search.tables import fit_tables
from .._support.events import Events
from .._targets.releases import BLOCKS, first_release
from .._targets.target import TARGETS
from .searching import search_plan

_RANKING_SAMPLES = 12  # Where the layers' noise decides anything, it needs steadier figures.
_RANKING_BYTES = 2**24
_RANKING_SEQUENCES, _RANKING_TOKENS = 2, 32
_FORM_SAMPLES = 16
_JUDGING_SAMPLES, _JUDGING_BYTES = 32, 2**26
_NEARLY_AS_GOOD = 1.25  # Of the noise, which is 1 dB.


@dataclass(frozen=True)
class Chosen:
    """The plan that ships, and what was learnt while choosing it.

    Attributes:
        judge: It has the float model that the plan is for.
        widest: The plan with every layer in int8 that was tried so.
        sensitivity: Of each layer in the form that it has, or else in the one that was tried.
        ranking: The samples that each layer was measured on.
        times: Of each layer, if the choice needed them.
    """

    judge: Judge
    plan: Plan
    widest: Plan
    steps: list[SearchStep]
    kernels: Mapping[str, KernelCheck]
    sensitivity: Mapping[str, LayerSensitivity]
    ranking: Sequence[Sample]
    times: Mapping[str, Times] | None
    budget: BudgetResult | None


@dataclass(frozen=True, kw_only=True)
class Chooser:
    """The stages of the choice, and what they share.

    Attributes:
        states: The names of the outputs that are fed back.
    """

    scales: Scales
    source: ScaleSource
    splits: Splits
    states: Sequence[str]
    store: SampleStore
    options: Options
    events: Events

    @cached_property
    def _device(self) -> Device:
        return Device(self.options.device, self.events.warn)

    @property
    def _weighs_work(self) -> bool:
        """Given scales ship as they are, unless the user asks for speed."""
        prefer = self.options.prefer
        return prefer == "speed" or (prefer == "balanced" and self.source.allows_search)

    @property
    def _goes_by_the_clock(self) -> bool:
        options = self.options
        is_unknown = bool(options.on or options.target in ("cpu", "vulkan"))
        return options.prefer == "speed" and is_unknown and not self._decoder

    @property
    def _may_use_gemm(self) -> bool:
        return self.source.allows_search and has_int8_gemm(self.options)

    @property
    def _decoder(self) -> Decoder | None:
        return self.scales.conversion.model.decoder

    @property
    def _judging_samples(self) -> Sequence[Sample]:
        """A task's measure is too unsteady on a dozen, so some that were fitted to make them up."""
        validation = self.splits.validation
        if self.splits.loop:  # One step would not show how the error builds up.
            return self.splits.loop
        if not self._weighs_work or (lacking := _JUDGING_SAMPLES - len(validation)) <= 0:
            return validation
        return [*validation, *within(self.splits.fit[:lacking], _JUDGING_BYTES, 0)]

    def choose(self, plan: Plan, judge: Judge) -> Chosen:
        options, splits, events = self.options, self.splits, self.events
        plan, steps, times = self._without_slow_layers(plan, judge), list[SearchStep](), None
        if splits.fit and plan.int8:
            found = search_plan(
                plan, self.source, judge, splits, self.store, options, self._device, events
            )
            judge, plan, steps = found.judge, found.plan, found.steps
        conversion, few = judge.conversion, splits.validation[:_FORM_SAMPLES]
        evaluator = Evaluator(judge, self._judging_samples, self.store)
        tables = self._tables(plan, evaluator)

        events.stage("Checking each layer")
        ranks = options.goals or (self._weighs_work and options.effort != "fast")
        count = _RANKING_SAMPLES if ranks else EFFORTS[options.effort].layer_samples
        ranking = within(splits.validation[:count], _RANKING_BYTES, count // 2)
        if decoder := self._decoder:
            ranking = [decoder.part(x, 0, _RANKING_TOKENS) for x in ranking[:_RANKING_SEQUENCES]]
        roundings = self.scales.requested.roundings if self.scales.requested else {}
        trial = try_layers(judge, replace(plan, tables=tables), ranking, roundings, events)
        widest = plan = replace(trial.plan, tables={})
        if self._may_use_gemm and not plan.per_token:
            on_few = partial(Evaluator, judge, few, self.store)
            widest = plan = with_fastest_rows(conversion.model.graph, plan, on_few)
        if self._goes_by_the_clock:
            plan, times = self._by_the_clock(conversion, plan, ranking[0])

        events.stage("Choosing each layer's form")
        layers = {layer.name: layer for layer in conversion.model.weighted}
        is_free = self.source.allows_search and (self._weighs_work or bool(options.goals))
        has_blocks = is_free and options.has(first_release("Gemm", BLOCKS))
        forms = Forms(layers, plan, tables, self.source.allows_search, is_free, has_blocks)
        measured = measure_forms(conversion, forms, trial, ranking)
        choice, plan, reached = self._plan(forms, measured, evaluator)
        sensitivity = {
            k: measured.get(k, {}).get(choice[k], x) for k, x in trial.sensitivity.items()
        }
        return Chosen(
            judge, plan, widest, steps, trial.kernels, sensitivity, ranking, times, reached
        )

    def _without_slow_layers(self, plan: Plan, judge: Judge) -> Plan:
        """This comes first, so that the search is spent on the layers that will be int8."""
        if not self._weighs_work or self._decoder:  # A step waits for its weights, so int8 gains.
            return plan
        model, target = judge.conversion.model, TARGETS[self.options.target]
        if self.source.allows_search:
            plan = replace(plan, fast_gelu=True, scales_as_it_rounds=target.rounds_by_channel)
        if self.source.allows_search and target.is_arm and not self._goes_by_the_clock:
            linear = (x for x in model.graph if x.type == "InnerProduct" and not x.over_rows)
            vectors = (x.name for x in linear if len(model.shapes[x.outputs[0]]) == 2)
            plan = replace(plan, convolved=frozenset(vectors))
        if self._goes_by_the_clock or not plan.names:
            return plan
        self.events.stage("Estimating the work")
        kept = least_work(
            model, per_token(model.graph, plan) if self._may_use_gemm else plan, target
        )
        return replace(kept, int8={name: plan.int8[name] for name in kept.int8}, per_token=False)

    def _tables(self, plan: Plan, evaluator: Evaluator) -> dict[str, Mapping[str, Array]]:
        options, layers = self.options, evaluator.conversion.model.weighted
        if not self.source.allows_search:
            return {}
        may_leave_int8 = self._weighs_work or options.goals
        layers = [x for x in layers if may_leave_int8 or x.name in plan.float_reasons]
        layers = [x for x in layers if x.name not in plan.kept_float]
        if plan.per_token and options.has(first_release("Gemm", BLOCKS)):  # Those are better.
            layers = [x for x in layers if x.name not in plan.int8]
        self.events.stage("Fitting tables of weights")
        arguments = layers, self.splits.fit, evaluator, self.events, options.effort == "best"
        return self._device.run(partial(fit_tables, *arguments))

    def _by_the_clock(
        self, conversion: Conversion, plan: Plan, sample: Sample
    ) -> tuple[Plan, Mapping[str, Times] | None]:
        """The fastest plan by measurement, and the layers' times if they are this CPU's."""
        if self.options.on is not None:
            self.events.stage("Timing the layers there")
            with connect(self.options) as remote:
                return fastest(conversion, plan, sample, remote)[0], None
        if self.options.target == "vulkan":
            self.events.warn(
                "We have no costs for a GPU, so --prefer speed went by this CPU. To go by the "
                "GPU's own times, add --on."
            )
        return fastest(conversion, plan, sample)

    def _plan(
        self,
        forms: Forms,
        measured: Mapping[str, Mapping[Form, LayerSensitivity]],
        evaluator: Evaluator,
    ) -> tuple[Choice, Plan, BudgetResult | None]:
        options, judge, target = self.options, evaluator.judge, TARGETS[self.options.target]
        model, noises = judge.conversion.model, noises_of(judge, measured, self.states)
        allowed = {name: forms.of(name) for name in forms.layers}
        by_costs = self._weighs_work and not self._goes_by_the_clock
        is_stepwise = self._decoder is not None
        work = WorkModel(model, forms, target.planned_for) if by_costs and not is_stepwise else None
        first: Choice = {name: some[0] for name, some in allowed.items()}
        first = Planner(forms, allowed, {}, work).cheapest() if work else first
        if work and not is_faster(model, forms, first, target, 1 - 1e-9):
            first = {name: next(x for x in some if not x.is_int8) for name, some in allowed.items()}
        slow = [name for name in forms.widest.names if not first[name].is_int8]
        if slow:
            forms = replace(forms, widest=forms.widest.with_float(slower_on(target), *slow))
        allowed = {name: forms.of(name) for name in forms.layers}
        if not options.goals and not (by_costs and options.prefer == "balanced"):
            allowed |= {name: [form] for name, form in first.items() if form.is_int8}
        planner = Planner(forms, allowed, noises, work, is_stepwise=is_stepwise)
        first = planner.without_needless_noise(first) if work else first
        if options.goals:
            return self._within_the_budget(forms, planner, first, judge)
        goal = GoodVerdict(evaluator, self.states, self.splits.test.is_random)

        def holds(choice: Choice) -> bool:
            self.events.advance()
            return goal.is_met(forms.plan(choice))

        if any(len(some) > 1 for some in allowed.values()) and not holds(first):
            ladder = planner.ladder(first)
            # Where int8 layers that must stay make the noise, little is gained by larger weights.
            enough = _NEARLY_AS_GOOD * planner.noise(ladder[-1])
            end = next(i for i, x in enumerate(ladder) if planner.noise(x) <= enough)
            first = first_that_holds(ladder[: end + 1], holds)
        return first, forms.plan(first, goal.reason), None

    def _within_the_budget(
        self, forms: Forms, planner: Planner, first: Choice, judge: Judge
    ) -> tuple[Choice, Plan, BudgetResult]:
        self.events.stage("Meeting the budget")
        budget, test, exact = self.options, self.splits.test, dict.fromkeys(first, Form.FLOAT32)

        def plan_of(choice: Choice) -> Plan:
            plan = forms.plan(choice, BudgetGoal.reason)
            return replace(plan, fast_gelu=False) if choice is exact else plan

        def holds(choice: Choice) -> bool:
            self.events.advance()
            return goal.is_met(plan_of(choice))

        goal = BudgetGoal(budget, Evaluator(judge, self.splits.budget, self.store), plan_of(exact))
        choice = first if holds(first) else first_that_holds([*planner.ladder(first), exact], holds)
        reached = goal.measure(plan := plan_of(choice))
        if budget.metric and not test.used_for and isinstance(test.samples, Sequence):
            on_test = measure_budget(plan, budget, Evaluator(judge, test.samples, self.store))
            reached = replace(reached, metric_on_test=on_test.figures["min_metric"])
        return choice, plan, reached
