"""Turn the pipeline's results into the entries of the report."""

from collections.abc import Mapping

from quant_observers import SqnrMeter

from ._conversion import Conversion
from ._data.survey import Survey
from ._float_model import FloatModel
from ._int8.plan import Plan
from ._int8.probe import Finding
from ._int8.table import Table
from ._onnx.signature import Signature
from ._report import InputEntry, LayerEntry, OutputEntry
from ._verify import OutputScore

_MOST_DB = 200.0  # JSON has no infinity. float32 itself ends near 150 dB.


def decibels(value: float) -> float:
    return round(min(max(value, -_MOST_DB), _MOST_DB), 2)


def _measured(meter: SqnrMeter) -> float | None:
    return decibels(meter.db) if meter.signal or meter.noise else None


def input_entries(signature: Signature, conversion: Conversion, survey: Survey) -> list[InputEntry]:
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
            signature.inputs,
            conversion.model.inputs,
            conversion.input_shapes,
            survey.ranges,
            strict=True,
        )
    ]


def output_entries(
    signature: Signature, conversion: Conversion, scores: Mapping[str, OutputScore]
) -> list[OutputEntry]:
    return [
        OutputEntry(
            onnx_name=name,
            ncnn_name=port.blob,
            shape=list(conversion.output_shapes[port.blob]),
            ncnn_drops_axis=port.batch_axis,
            sqnr_db=decibels(scores[port.blob].meter.db),
            agreement_percent=scores[port.blob].agreement,
            qdq_sqnr_db=_measured(scores[port.blob].simulated),
        )
        for name, port in zip(signature.outputs, conversion.model.outputs, strict=True)
    ]


def layer_entries(
    model: FloatModel,
    plan: Plan,
    findings: Mapping[str, Finding],
    table: Table,
    differences: Mapping[str, str],
) -> list[LayerEntry]:
    entries = []
    for layer in model.graph:
        if (origins := model.origins.get(layer.name)) is None:
            continue
        chosen = plan.int8.get(layer.name)
        entries.append(
            LayerEntry(
                ncnn_name=layer.name,
                type=layer.type,
                onnx_nodes=list(dict.fromkeys(origin.node for origin in origins)),
                onnx_weights=[origin.weight for origin in origins],
                precision="int8" if chosen else "float",
                float_reason=None if chosen else plan.float_reasons[layer.name],
                own_sqnr_db=decibels(findings[layer.name].own.db) if chosen else None,
                input_scale=chosen.input_scale if chosen else None,
                winograd_off=chosen is not None and chosen.winograd_off,
                narrowed_filters=chosen.narrowed if chosen else 0,
                table_difference=table.differences.get(layer.name),
                qdq_difference=differences.get(layer.name),
                qdq_sqnr_db=_measured(findings[layer.name].asked) if chosen else None,
            )
        )
    return entries
