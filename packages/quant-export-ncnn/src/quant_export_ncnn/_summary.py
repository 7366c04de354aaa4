"""The short account of a report that the command prints."""

import shlex
from collections import defaultdict
from collections.abc import Iterator

from ._report import LayerEntry, Preprocessing, Report

_WORST_LAYERS = 3


def summarize(report: Report) -> list[tuple[str, str]]:
    """Lines of a heading and a text. The heading is empty where a line continues the last."""
    sections = {
        "Input": _inputs(report),
        "Accuracy": _accuracy(report),
        "Size": _size(report),
        "Speed": _speed(report),
        "Layers": _layers(report),
        "Worst layers": _worst_layers(report),
        "Not as asked": _differences(report),
        "Left float": _float_layers(report),
    }
    return [
        ("" if index else heading, line)
        for heading, lines in sections.items()
        for index, line in enumerate(lines)
    ]


def _inputs(report: Report) -> Iterator[str]:
    for entry in report["inputs"]:
        shape = "x".join(str(size or "?") for size in entry["shape"])
        low, high = entry["range"]
        names = f"{entry['ncnn_name']} = {entry['onnx_name']}"
        yield f"{names}, {shape}, values {low:.4g} to {high:.4g}"
    if recipe := report["preprocessing"]:
        yield _preprocessing(recipe)


def _preprocessing(recipe: Preprocessing) -> str:
    steps: list[str] = [recipe["channels"]]
    if recipe["resize"]:
        steps.append(f"short side {recipe['resize']}")
    if recipe["height"] or recipe["width"]:
        steps.append(f"{recipe['fit']} to {recipe['height'] or '?'}x{recipe['width'] or '?'}")
    for name, values in (("mean", recipe["mean"]), ("std", recipe["std"])):
        steps.append(f"{name} {','.join(f'{value:g}' for value in values)}")
    return ", ".join(steps)


def _accuracy(report: Report) -> Iterator[str]:
    for entry in report["outputs"]:
        line = f"{entry['ncnn_name']} = {entry['onnx_name']}, SQNR {entry['sqnr_db']:.1f} dB"
        if entry["agreement_percent"] is not None:
            line += f", top-1 agreement {entry['agreement_percent']:.1f}%"
        if entry["qdq_sqnr_db"] is not None:
            line += f"; {entry['qdq_sqnr_db']:.1f} dB against the Q/DQ model"
        yield line
    used, calibration = report["verification"], report["calibration"]
    if calibration and used["used_in_calibration"]:
        yield (
            f"int8 against float, on {used['samples']} of the {calibration['samples']} calibration "
            "samples (--eval-data takes others)"
        )
    else:
        yield f"int8 against float, on the {used['samples']} samples of {used['data']}"
    check = report["float_check"]
    yield (
        f"float ncnn against ONNX Runtime: {check['worst_sqnr_db']:.0f} dB at worst, "
        f"on {check['samples']} samples"
    )


def _size(report: Report) -> Iterator[str]:
    def readable(size: int) -> str:
        return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"

    before, after = report["size"]["float_bytes"], report["size"]["int8_bytes"]
    share = after / before if before else 1
    yield f"{readable(before)} -> {readable(after)} ({share:.2f} of float)"


def _speed(report: Report) -> Iterator[str]:
    before, after = report["timing"]["float_ms"], report["timing"]["int8_ms"]
    yield f"{before:.3g} ms -> {after:.3g} ms ({before / after:.2f}x) on this CPU, one thread"
    if after >= before:
        yield "int8 is no faster here; measure on the target device"


def _layers(report: Report) -> Iterator[str]:
    layers = report["layers"]
    yield f"{sum(x['precision'] == 'int8' for x in layers)} of {len(layers)} in int8"
    measures = {
        "Winograd off in {}": sum(layer["winograd_off"] for layer in layers),
        "{} filters narrowed": sum(layer["narrowed_filters"] for layer in layers),
    }
    if taken := [text.format(count) for text, count in measures.items() if count]:
        yield f"so that no sum can overflow: {', '.join(taken)}"
    if count := sum(layer["table_difference"] is not None for layer in layers):
        yield f"model.table cannot express {count} of them exactly; report.json says how"


def _worst_layers(report: Report) -> Iterator[str]:
    scored = [(x["own_sqnr_db"], x) for x in report["layers"] if x["own_sqnr_db"] is not None]
    worst = sorted(scored, key=lambda pair: pair[0])[:_WORST_LAYERS]
    for sqnr, layer in worst:
        yield f"{sqnr:.1f} dB  {_name(layer)}"
    if worst:
        yield (
            f"each alone, on {report['verification']['layer_samples']} samples; "
            f"to spare the first, add --keep-float {shlex.quote(worst[0][1]['ncnn_name'])}"
        )


def _differences(report: Report) -> Iterator[str]:
    for layer in report["layers"]:
        if difference := layer["qdq_difference"]:
            figure = "" if layer["qdq_sqnr_db"] is None else f"{layer['qdq_sqnr_db']:.1f} dB  "
            yield f"{figure}{_name(layer)}: {difference}"
    if report["qdq"] and (count := len(report["qdq"]["unrounded"])):
        yield f"{count} rounded tensors also go to layers that take floats; report.json names them"


def _float_layers(report: Report) -> Iterator[str]:
    by_reason = defaultdict(list)
    for layer in report["layers"]:
        if layer["float_reason"]:
            by_reason[layer["float_reason"]].append(_name(layer))
    for reason, names in by_reason.items():
        yield f"because {reason}:"
        yield from (f"  {name}" for name in names)


def _name(layer: LayerEntry) -> str:
    known = [*layer["onnx_nodes"][:1], *layer["onnx_weights"][:1]]
    return f"{layer['ncnn_name']} ({', '.join(known) or layer['type']})"
