"""Turn the results of the stages into the report."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import cast

from quant_observers import SqnrMeter

from .._data.preprocess import Preprocess
from .._data.states import Loop
from .._inputs.job import Job
from .._int8.table import Table
from .._measure.judge import decibels
from .._measure.kernels import KernelCheck
from .._model.conversion import Conversion
from .._model.kinds import vector_kind
from .._ncnn import weighted as w
from .._ncnn.graph import Layer
from .._ncnn.ports import Input, Port
from .._options import OLDEST_NCNN, Options
from .._report import schema
from .._report.advice import result_warnings
from .._report.usage import ncnn_usage
from .._report.verdict import verdict
from .._support.events import Events
from .._tasks.recognize import Recognized
from .measure import Int8Model, LayerFigures, Measurement


@dataclass(frozen=True)
class Subject:
    """The user's model and data, as the report describes them.

    Attributes:
        states: By the position of each input that is one, the output that it takes.
    """

    title: str
    inputs: Sequence[Input]
    input_ranges: Sequence[tuple[float, float]]
    recipe: Preprocess | None
    task: Recognized | None
    float_param: Path
    states: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """How we made the int8 model. The defaults are for one that another tool made."""

    job: Job | None = None
    scales_from: schema.ScalesFrom | None = None
    packages: Mapping[str, str] = field(default_factory=dict)
    calibration: schema.Calibration | None = None
    budget: Sequence[schema.BudgetEntry] = ()
    unrounded: list[str] | None = None
    differences: Mapping[str, str] = field(default_factory=dict)
    kernels: Mapping[str, KernelCheck] = field(default_factory=dict)
    table: Table = field(default_factory=Table)
    devices: Sequence[schema.DeviceEntry] = ()
    estimates: Mapping[str, schema.Estimate] = field(default_factory=dict)
    comparison: schema.Comparison | None = None


def make_report(
    subject: Subject,
    int8: Int8Model,
    layers: LayerFigures,
    whole: Measurement,
    made: Provenance,
    events: Events,
) -> schema.Report:
    """The report, with all warnings of `events`. Those about the result are added to both."""
    model, check, recipe = int8.conversion.model, int8.conversion.floats.check, subject.recipe
    options, test = made.job.options if made.job else Options(), whole.test
    inputs = [_input_entry(subject, int8.conversion, index) for index in range(len(model.inputs))]
    outputs = [
        _output_entry(whole, name, port, name in subject.states.values())
        for name, port in zip(check.reference.outputs, model.outputs, strict=True)
    ]
    boxes = [blob for layer in model.box_layers for blob in layer.outputs]
    task = _task_entry(subject.task, whole)
    params = subject.float_param, int8.param
    float_bytes, int8_bytes = (x.with_suffix(".bin").stat().st_size for x in params)
    packages = {name: version(name) for name in ("quant-export-ncnn", "ncnn")}
    report = schema.Report(
        format=schema.FORMAT,
        version=schema.VERSION,
        packages={**packages, **made.packages},
        model=subject.title,
        inputs=inputs,
        conditions=list(model.conditions),
        outputs=outputs,
        box_outputs=boxes,
        task=task,
        verdict="poor",
        preprocessing=cast(schema.Preprocessing, asdict(recipe)) if recipe else None,
        resizing_cost=whole.resizing_cost,
        ncnn_usage=ncnn_usage(inputs, recipe is not None, task, bool(boxes)),
        scales_from=made.scales_from,
        calibration=made.calibration,
        qdq=None if made.unrounded is None else {"unrounded": made.unrounded},
        budget=list(made.budget),
        float_check={
            "against": check.reference.title,
            "samples": check.checked,
            "worst_sqnr_db": schema.reported_db(check.worst_sqnr_db),
        }
        if made.scales_from
        else None,
        verification={
            "data": test.title,
            "samples": whole.score.outputs[model.outputs[0].blob].samples,
            "used_in_calibration": schema.SCALES in test.used_for,
            "used_for": list(test.used_for),
            "random_inputs": test.is_random,
            "closed_loop": isinstance(test.samples, Loop),
            "layer_samples": len(layers.samples),
        },
        size={
            "float_bytes": float_bytes,
            "int8_bytes": int8_bytes,
            "half_floats": bool(int8.plan.halves),
        },
        layers=[_layer_entry(int8, layers, made, layer) for layer in model.weighted],
        float32_layers=dict(int8.plan.float32),
        table_faults=made.table.faults,
        warnings=[],
        timing={
            "float_ms": whole.times.float_ms,
            "int8_ms": cast(float, whole.times.int8_ms),
            "layers": [
                schema.LayerTiming(ncnn_name=name, float_ms=x.float_ms, int8_ms=x.int8_ms)
                for name, x in layers.times.items()
            ],
        },
        target=options.target,
        prefer=options.prefer,
        estimates=dict(made.estimates),
        comparison=made.comparison,
        needs_ncnn={
            "release": int8.need.release if int8.need else OLDEST_NCNN,
            "reason": str(int8.need) if int8.need else None,
        },
        devices=list(made.devices),
        renamed_patterns={k: list(x) for k, x in made.job.renamed.items()} if made.job else {},
        files={},
    )
    if made.job:
        for warning in result_warnings(report, check.unproven, made.job.exact):
            events.warn(warning)
    return {**report, "verdict": verdict(report).grade, "warnings": list(events.warnings)}


def _figure(meter: SqnrMeter | None) -> float | None:
    return schema.reported_db(meter.db) if meter and (meter.signal or meter.noise) else None


def _task_entry(found: Recognized | None, measured: Measurement) -> schema.TaskEntry | None:
    if found is None:
        return None
    records = [] if measured.test.is_random else measured.score.records
    return schema.TaskEntry(
        name=found.name,
        assumed=found.assumed,
        measures=[*found.task.measures(records, thorough=True), *measured.further]
        if records
        else [],
        boxes=found.task.boxes(records) if records else None,
        parts=_part_entries(measured, None),
        settings=found.settings,
        pairing=found.pairing,
    )


def _part_entries(measured: Measurement, blob: str | None) -> list[schema.PartEntry]:
    """The SQNR of each part of this output, or else of the decoded ones."""
    meter, task = measured.score.parts, measured.judge.task
    names = [(key, part.name) for key, some in measured.judge.parts.of.items() for part in some]
    parts = [*names, *((None, name) for name in (task.decoded if task else ()))]
    return [
        schema.PartEntry(name=name, sqnr_db=schema.reported_db(decibels(share)) if signal else None)
        for (key, name), share, signal in zip(parts, meter.shares(), meter.signals, strict=False)
        if key == blob
    ]


def _input_entry(subject: Subject, conversion: Conversion, index: int) -> schema.InputEntry:
    spec, port = subject.inputs[index], conversion.model.inputs[index]
    fixed = conversion.check.reference.fixed.get(index)
    return schema.InputEntry(
        onnx_name=spec.name,
        ncnn_name=port.blob,
        shape=list(conversion.input_shapes[index]),
        dtype=spec.dtype,
        batch_axis=spec.batch_axis,
        ncnn_drops_axis=port.batch_axis,
        ncnn_dtype=port.dtype,
        range=list(subject.input_ranges[index]),
        table_rows=port.rows,
        fixed_value=None if fixed is None else fixed.tolist(),
        state_from=subject.states.get(index),
        if_empty=port.if_empty,
    )


def _output_entry(
    measured: Measurement, name: str, port: Port, is_state: bool
) -> schema.OutputEntry:
    score, conversion = measured.score.outputs[port.blob], measured.judge.conversion
    is_vector = score.agreement is not None
    return schema.OutputEntry(
        onnx_name=name,
        ncnn_name=port.blob,
        shape=list(conversion.check.output_shapes[port.blob]),
        ncnn_drops_axis=port.batch_axis,
        is_result=not is_state and port.blob not in conversion.model.side_blobs,
        sqnr_db=schema.reported_db(score.meter.db),
        variation_db=score.variation_db,
        parts=_part_entries(measured, port.blob),
        kind=vector_kind(conversion.model.graph, port.blob, name) if is_vector else None,
        agreement_percent=score.agreement,
        cosine=round(statistics.fmean(score.cosines), 6) if is_vector else None,
        qdq_sqnr_db=_figure(score.simulated),
    )


def _layer_entry(
    int8: Int8Model, figures: LayerFigures, made: Provenance, layer: Layer
) -> schema.LayerEntry:
    name, plan = layer.name, int8.plan
    origins, found = int8.conversion.model.origins[name], figures.sensitivity[name]
    chosen, is_int8 = plan.int8.get(name), name not in plan.float_reasons
    per_token = chosen is not None and plan.per_token and layer.over_rows
    return schema.LayerEntry(
        ncnn_name=name,
        type=layer.type,
        onnx_nodes=list(dict.fromkeys(origin.node for origin in origins)),
        onnx_weights=[origin.weight for origin in origins if origin.weight],
        precision="int8" if is_int8 else "float",
        stored_as=plan.storage(name),
        float_reason=plan.float_reasons.get(name),
        weights=w.weight_count(layer),
        products=found.macs,
        own_sqnr_db=_figure(found.own) if is_int8 or name in plan.tables else None,
        effect_sqnr_db=schema.reported_db(found.effect_db) if found.effect else None,
        accumulated_sqnr_db=_figure(figures.accumulated.get(name)),
        histogram=found.histogram,
        input_scale=chosen.qparams.inv_scale if chosen and not per_token else None,
        input_range=list(chosen.qparams.range) if chosen and not per_token else None,
        per_token=per_token,
        in_blocks=chosen is not None and chosen.inv_scales.ndim == 2,
        winograd_off=chosen is not None and chosen.winograd_off,
        narrowed_filters=chosen.narrowed if chosen else 0,
        table_difference=made.table.differences.get(name),
        qdq_difference=made.differences.get(name),
        qdq_sqnr_db=_figure(made.kernels[name].asked) if chosen and made.kernels else None,
    )
