"""Turn measurements into the entries of the report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import cast

from quant_observers import SqnrMeter

from .._data.ncnn_calls import ncnn_calls
from .._data.preprocess import Preprocess
from .._data.reservoir import Survey
from .._int8.plan import Plan
from .._measure.outputs import OutputScore
from .._measure.sensitivity import Profile
from .._model.float_model import FloatModel
from .._ncnn.ports import Input, Shape
from .._report import schema as _report
from .._report.schema import InputEntry, LayerEntry, LayerTiming, OutputEntry, Report, Verification

_MOST_DB = 200.0  # JSON has no infinity. float32 itself ends near 150 dB.


def decibels(value: float) -> float:
    return -_MOST_DB if math.isnan(value) else round(min(max(value, -_MOST_DB), _MOST_DB), 2)


def measured(meter: SqnrMeter) -> float | None:
    return decibels(meter.db) if meter.signal or meter.noise else None


def input_entries(
    inputs: Sequence[Input], shapes: Sequence[Shape], model: FloatModel, survey: Survey
) -> list[InputEntry]:
    return [
        InputEntry(
            onnx_name=spec.name,
            ncnn_name=port.blob,
            shape=list(shape),
            dtype=spec.dtype,
            batch_axis=spec.batch_axis,
            ncnn_drops_axis=port.batch_axis,
            ncnn_dtype=port.dtype,
            range=list(extremes),
        )
        for spec, port, shape, extremes in zip(
            inputs, model.inputs, shapes, survey.ranges, strict=True
        )
    ]


def output_entries(
    names: Sequence[str],
    shapes: Mapping[str, Shape],
    model: FloatModel,
    scores: Mapping[str, OutputScore],
) -> list[OutputEntry]:
    return [
        OutputEntry(
            onnx_name=name,
            ncnn_name=port.blob,
            shape=list(shapes[port.blob]),
            ncnn_drops_axis=port.batch_axis,
            sqnr_db=decibels(scores[port.blob].meter.db),
            agreement_percent=scores[port.blob].agreement,
            qdq_sqnr_db=measured(scores[port.blob].simulated),
        )
        for name, port in zip(names, model.outputs, strict=True)
    ]


def layer_entries(
    model: FloatModel, plan: Plan, profiles: Mapping[str, Profile]
) -> list[LayerEntry]:
    entries = []
    for layer in model.graph:
        if (origins := model.origins.get(layer.name)) is None:
            continue
        chosen, profile = plan.int8.get(layer.name), profiles[layer.name]
        is_int8 = layer.name not in plan.float_reasons
        entries.append(
            LayerEntry(
                ncnn_name=layer.name,
                type=layer.type,
                onnx_nodes=list(dict.fromkeys(origin.node for origin in origins)),
                onnx_weights=[origin.weight for origin in origins if origin.weight],
                precision="int8" if is_int8 else "float",
                float_reason=plan.float_reasons.get(layer.name),
                weights=sum(
                    x.size for role, x in layer.arrays.items() if role.startswith("weight")
                ),
                products=profile.products,
                own_sqnr_db=measured(profile.own) if is_int8 else None,
                effect_sqnr_db=decibels(profile.effect_db) if profile.effects else None,
                accumulated_sqnr_db=measured(profile.accumulated),
                histogram=profile.histogram,
                input_scale=chosen.input_scale if chosen else None,
                input_range=list(chosen.grid.range) if chosen else None,
                winograd_off=chosen is not None and chosen.winograd_off,
                narrowed_filters=chosen.narrowed if chosen else 0,
                table_difference=None,
                qdq_difference=None,
                qdq_sqnr_db=None,
            )
        )
    return entries


def new_report(
    *,
    title: str,
    ports: tuple[list[InputEntry], list[OutputEntry]],
    recipe: Preprocess | None,
    verification: Verification,
    params: tuple[Path, Path],
    seconds: Sequence[float],
    layers: list[LayerEntry],
    profiles: Mapping[str, Profile],
) -> Report:
    """What any pair of models has. `params` and `seconds` are the float and the int8 one's."""
    float_bytes, int8_bytes = (param.with_suffix(".bin").stat().st_size for param in params)
    return Report(
        format=_report.FORMAT,
        version=_report.VERSION,
        packages={name: version(name) for name in ("quant-export-ncnn", "ncnn", "pnnx")},
        model=title,
        inputs=ports[0],
        outputs=ports[1],
        preprocessing=cast(_report.Preprocessing, asdict(recipe)) if recipe else None,
        ncnn_calls=ncnn_calls(recipe) if recipe else None,
        scales_from=None,
        calibration=None,
        qdq=None,
        budget=[],
        float_check=None,
        verification=verification,
        size={"float_bytes": float_bytes, "int8_bytes": int8_bytes},
        layers=layers,
        table_faults=[],
        warnings=[],
        timing={
            "float_ms": 1000 * seconds[0],
            "int8_ms": 1000 * seconds[1],
            "layers": [
                LayerTiming(ncnn_name=name, float_ms=x.float_ms, int8_ms=x.int8_ms)
                for name, x in profiles.items()
            ],
        },
    )
