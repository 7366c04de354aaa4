"""The stages of `quantize` from the float ncnn model on: scales, files and measurements."""

from collections import deque
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from typing import Any

from quant_observers import get_qconfig

from .._data.fitting import Sample
from .._data.reservoir import Survey
from .._frontends.ncnn import NcnnSource
from .._frontends.onnx.reference import Reference
from .._frontends.onnx.source import Source
from .._int8.flow import destinations
from .._int8.lower import lower
from .._int8.plan import Plan, make_plan
from .._int8.selection import float_reasons
from .._int8.table import Table, make_table
from .._measure.evaluator import Outputs
from .._measure.outputs import OutputScore, score_outputs
from .._model.conversion import Conversion
from .._ncnn.files import write_graph
from .._ncnn.table import format_table
from .._report.advice import MADE_UP, doubts
from .._report.schema import Report, ScalesFrom, Verification
from .._runtime.engine import Net, Runtime
from .._runtime.memory import give_back_memory
from .._scales.calibrate import calibrate
from .._scales.ppq.engine import MOST_SAMPLES, plan_by_ppq
from .._scales.qdq import Adoption, adopt
from .._scales.table import read_table
from .._search.precision import Choice
from .._search.steps import EFFORTS
from .._support.events import Events
from . import report as _reporting
from .job import Job
from .splits import Samples


class Build:
    """Call `first_plan`, and give that plan or another to `finish`."""

    def __init__(
        self,
        job: Job,
        source: Source | NcnnSource,
        samples: Samples,
        conversion: Conversion,
        runtime: Runtime,
        events: Events,
    ) -> None:
        self._job, self._source, self._samples = job, source, samples
        self._runtime, self._events = runtime, events
        self.conversion, self.folder = conversion, conversion.model.param.parent
        self._adoption: Adoption | None = None
        self._scales_from: ScalesFrom = "table" if job.table else job.wishes.engine
        if isinstance(source, Source) and source.requests:
            self._scales_from = "qdq"
        effort = EFFORTS[job.wishes.effort]
        if job.wishes.budget.goals and job.wishes.effort == "fast":
            effort = EFFORTS["default"]  # A budget needs steadier figures.
        limits = effort.samples, effort.sample_bytes
        if self._scales_from == "ppq":
            limits = MOST_SAMPLES, EFFORTS["best"].sample_bytes
        self._survey = Survey(source.inputs, *limits)

    def first_plan(self) -> Plan:
        """From one pass over the data."""
        job, source, samples, conversion = self._job, self._source, self._samples, self.conversion
        model, reasons = conversion.model, float_reasons(conversion.model, job.keep_float)
        is_given = self._scales_from in ("table", "qdq")
        self._events.stage(
            "Taking the given scales" if is_given else "Calibrating", samples.data.total
        )
        if job.table:
            plan = read_table(job.table, model, reasons, self._events.warn)
            if samples.data.title == MADE_UP:
                samples.make_up(self._input_ranges(plan))
        elif isinstance(source, Source) and source.requests:
            self._adoption = adopt(model, source.requests, reasons)
            plan = self._adoption.plan
        stream = conversion.checking(self._survey.watching(self._events.count(samples.stream)))
        if self._scales_from == "native":
            qconfig = get_qconfig("ncnn", method=job.wishes.method or "mse")
            steps = calibrate(model, conversion.net, reasons, stream, qconfig)
            plan = make_plan(model.graph, reasons, steps)
        deque(stream, maxlen=0)
        if not is_given:
            self._survey.require_variety(samples.data.title)
        if self._scales_from == "ppq" and isinstance(source, Source):
            self._events.stage("Running ppq")
            plan = plan_by_ppq(source, conversion, self._survey.kept, reasons, job.wishes)
        return plan

    def _input_ranges(self, plan: Plan) -> dict[str, tuple[float, float]]:
        model = self.conversion.model
        return {
            spec.name: plan.int8[reader.name].grid.range
            for spec, port in zip(self._source.inputs, model.inputs, strict=True)
            for reader in destinations(model.graph, port.blob)
            if reader and reader.name in plan.int8
        }

    def finish(self, plain: Plan) -> Report:
        """Write the model's files into `folder`, and measure them."""
        model, source, events = self.conversion.model, self._source, self._events
        wishes, adoption, judged = self._job.wishes, self._adoption, self._samples.judged
        kept = self._survey.kept
        if self._scales_from != "native":  # They are only measured on.
            kept = kept[: EFFORTS["default"].samples]
        give_back_memory()
        choice = Choice(model, self.conversion.net, plain, kept, events)
        if self._scales_from == "native":
            choice.search(wishes)
        held: list[Sample] = []
        if wishes.budget.goals and judged:  # They are needed again and again.
            keeper = Survey(source.inputs, EFFORTS["best"].samples, EFFORTS["best"].sample_bytes)
            deque(keeper.watching(self.conversion.checking(judged[1])), maxlen=0)
            held = keeper.kept
        profiler = choice.settle(wishes, held, self._named, adoption.roundings if adoption else {})
        if adoption and isinstance(source, Source) and source.requests:
            adoption.plan = choice.plan
            adoption.account_for(model, source.requests, self._job.exact, events.warn)
        self._runtime.trim()
        param = write_graph(lower(model.graph, choice.plan), self.folder / "model.param")
        shipped = self._runtime.load_ncnn(param, "the int8 model")  # As users will load it.
        table = make_table(model.graph, choice.plan, plain)
        (self.folder / "model.table").write_bytes(format_table(table.rows).encode())

        samples = (held or judged[1]) if judged else choice.set_aside
        data = judged[0] if judged else self._samples.data
        events.stage("Verifying in ncnn", len(samples) if isinstance(samples, list) else data.total)
        scores = self._verify(shipped, samples)
        verification = Verification(
            data=data.title,
            samples=scores[model.outputs[0].blob].samples,
            used_in_calibration=not judged and self._scales_from in ("native", "ppq"),
            layer_samples=choice.layer_samples,
        )
        events.stage("Timing")
        seconds = profiler.time_whole(shipped)
        report = self._report(choice, scores, verification, seconds)
        self._add_scales(report, choice, table)
        for doubt in doubts(report, self.conversion.unproven):
            events.warn(doubt)
        report["warnings"] = list(events.warnings)
        return report

    def _named(self, outputs: Outputs) -> dict[str, Any]:
        conversion = self.conversion
        return {
            name: port.from_ncnn(outputs[port.blob], conversion.output_shapes[port.blob])
            for name, port in zip(conversion.truth.outputs, conversion.model.outputs, strict=True)
        }

    def _verify(self, shipped: Net, samples: Iterable[Sample]) -> dict[str, OutputScore]:
        source, conversion, runtime = self._source, self.conversion, self._runtime
        simulation = None
        if isinstance(source, Source) and source.simulation:
            simulation = Reference(runtime, source, source.simulation)
        samples = self._events.count(conversion.checking(samples))
        return score_outputs(conversion.model, conversion.net, shipped, samples, simulation)

    def _report(
        self,
        choice: Choice,
        scores: dict[str, OutputScore],
        verification: Verification,
        seconds: Sequence[float],
    ) -> Report:
        conversion, model, truth = self.conversion, self.conversion.model, self.conversion.truth
        inputs, shapes = self._source.inputs, conversion.input_shapes
        report = _reporting.new_report(
            title=str(self._source.path),
            ports=(
                _reporting.input_entries(inputs, shapes, model, self._survey),
                _reporting.output_entries(truth.outputs, conversion.output_shapes, model, scores),
            ),
            recipe=self._samples.recipe.planned,
            verification=verification,
            params=(model.param, self.folder / "model.param"),
            seconds=seconds,
            layers=_reporting.layer_entries(model, choice.plan, choice.profiles),
            profiles=choice.profiles,
        )
        report["budget"] = choice.budget
        report["float_check"] = {
            "against": truth.title,
            "samples": conversion.checked,
            "worst_sqnr_db": _reporting.decibels(conversion.worst_sqnr_db),
        }
        return report

    def _add_scales(self, report: Report, choice: Choice, table: Table) -> None:
        """Where the scales came from, and what could not be kept of them."""
        source, wishes, adoption = self._source, self._job.wishes, self._adoption
        report["scales_from"], report["table_faults"] = self._scales_from, table.faults
        for entry in report["layers"]:
            name = entry["ncnn_name"]
            entry["table_difference"] = table.differences.get(name)
            entry["qdq_difference"] = adoption.differences.get(name) if adoption else None
            if name in choice.plan.int8:
                entry["qdq_sqnr_db"] = _reporting.measured(choice.findings[name].asked)
        if isinstance(source, Source) and source.requests:
            report["qdq"] = {"unrounded": source.requests.elsewhere}
        if self._scales_from == "ppq":
            report["packages"]["ppq"] = version("ppq")
        if self._scales_from in ("native", "ppq"):
            is_ppq = self._scales_from == "ppq"
            report["calibration"] = {
                "data": self._samples.data.title,
                "samples": len(self._survey.kept) if is_ppq else self._survey.count,
                "method": wishes.method,
                "effort": wishes.effort if choice.steps else "fast",
                "steps": choice.steps,
            }
