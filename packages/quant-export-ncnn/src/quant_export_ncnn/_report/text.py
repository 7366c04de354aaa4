"""The short account of a report that the command prints."""

import itertools
import os
import re
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from .._errors import listed
from .._options import QuantizeArguments
from .._support.option import options_of
from .advice import (
    Step,
    describe_goal,
    is_for_this_cpu,
    layer_name,
    next_steps,
    slower_layers,
    stored_share,
    worst_layers,
)
from .devices import describe_estimate, describe_release, work_shares
from .schema import (
    ALL_INT8,
    WRITTEN,
    Comparison,
    DeviceEntry,
    InputEntry,
    Measure,
    Port,
    Preprocessing,
    Report,
)
from .verdict import judged_outputs, verdict

_WORST_LAYERS, _FLOAT_LAYERS, _DEVICE_OUTPUTS = 3, 3, 12


def summarize(report: Report, command: Sequence[str] = ()) -> list[tuple[str, str]]:
    """Lines of a heading and a text. The heading is empty where a line continues the last.

    `command` has the words that repeat the run.
    """
    sections: dict[str, Iterable[str]] = {
        "Task": _task(report),
        "Accuracy": _accuracy(report),
        "Input": _inputs(report),
        "Size": _size(report),
        "Speed": _speed(report),
        "Compared": _comparison(report),
        "Needs": [describe_release(report)],
        "On the device": (x for device in report["devices"] for x in describe_device(device)),
        "Layers": _layers(report),
        "Worst layers": _worst_layers(report),
        "Not as asked": _differences(report),
        "Left float": _float_layers(report),
        "In float32": describe_float32(report),
        "Verdict": ["{0.grade}: {0.sentence}".format(verdict(report))],
    }
    steps = list(next_steps(report))
    usable = next((step for step in steps if step.options and command), None)
    if steps and steps[0] is not usable:
        sections["Advice"] = [describe_step(steps[0])]
    if usable:
        sections["Advice"] = [*sections.get("Advice", ()), usable.text]
        sections["Next"] = [_joined(_with_option(command, usable.options))]
    return _headed(sections)


def describe_step(step: Step) -> str:
    return f"{step.text} Add {_joined(step.options)}" if step.options else step.text


def _with_option(command: Sequence[str], option: Sequence[str]) -> list[str]:
    """The command with this flag and its value, in place of a value that it had."""
    flag, words = option[0], list(command)
    if not any(x.flag == flag and x.is_repeatable for x in options_of(QuantizeArguments).values()):
        pairs = itertools.pairwise(["", *command])
        words = [x for before, x in pairs if flag not in (before, x.partition("=")[0])]
    return [*words, *option]


def _joined(words: Sequence[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def summarize_table(report: Report) -> list[tuple[str, str]]:
    """The summary of what holds for the model that ncnn2int8 will make too."""
    return _headed(
        {
            "Input": _inputs(report),
            "Accuracy": _output_figures(report),
            "Layers": itertools.islice(_layers(report), 1),
            "Worst layers": itertools.islice(
                _worst_layers(report), len(worst_layers(report)[:_WORST_LAYERS])
            ),
            "Left float": _float_layers(report),
        }
    )


def summarize_device(device: DeviceEntry) -> list[tuple[str, str]]:
    [where, *accuracy, speed] = describe_device(device)
    return _headed({"Device": [where], "Accuracy": accuracy, "Speed": [speed]})


def describe_device(device: DeviceEntry) -> Iterator[str]:
    unit = f"Vulkan on {device['gpu']}" if device["gpu"] else "one thread"
    mode = unit if device["fp16"] else f"{unit}, fp16 off"
    yield f"{device['machine']}, ncnn {device['ncnn']}, {mode}"
    for measure in device["measures"]:
        yield "{} {} ({})".format(measure["name"], *describe_measure(measure))
    for output in device["outputs"][:_DEVICE_OUTPUTS]:
        yield f"{output['onnx_name']}, SQNR {output['sqnr_db']:.1f} dB"
    yield (
        f"the worst part has {device['sqnr_db']:.1f} dB there and {device['here_sqnr_db']:.1f} dB "
        f"here, on {device['samples']} samples of {device['data']}"
    )
    yield f"the float model there has {device['float_sqnr_db']:.0f} dB, on the first sample"
    yield _times(device["float_ms"], device["int8_ms"])


def _times(before: float, after: float) -> str:
    return f"{readable_time(before)} -> {readable_time(after)} ({before / after:.2f}x)"


def _headed(sections: Mapping[str, Iterable[str]]) -> list[tuple[str, str]]:
    return [
        ("" if index else heading, line)
        for heading, lines in sections.items()
        for index, line in enumerate(lines)
    ]


def _names(port: Port) -> str:
    return " = ".join(dict.fromkeys((port["ncnn_name"], port["onnx_name"])))


def _task(report: Report) -> Iterator[str]:
    if task := report["task"]:
        yield task["name"] + (f", assumed because {task['assumed']}" if task["assumed"] else "")
    else:
        yield "not known, so the error counts against the outputs' variation; --task names one"


def describe_measure(measure: Measure) -> tuple[str, str]:
    """The figure, and what it rests on."""
    unit, low, high = measure["unit"].replace("dB", " dB"), measure["low"], measure["high"]
    form = ".1f" if unit else ".3g"
    figure, detail = f"{measure['value']:{form}}{unit}", measure["detail"]
    interval = "one sample has no interval"
    if low is not None and high is not None:
        interval = f"95% interval {low:{form}} to {high:{form}}"
    if (of_float := measure["float_value"]) is None:
        return figure, f"{detail}; {interval}"
    return figure, f"float {of_float:.1f}%, drop {measure['drop']:.1f}; {interval}; {detail}"


def describe_decoded(report: Report) -> str:
    parts = report["task"]["parts"] if report["task"] else []
    figures = [f"{x['name']} {x['sqnr_db']:.1f} dB" for x in parts if x["sqnr_db"] is not None]
    return f"once decoded: {', '.join(figures)}" if figures else ""


def describe_resizing(report: Report) -> str | None:
    if not (cost := report["resizing_cost"]):
        return None
    return (
        f"`quant-ncnn bundle` resizes in this way; ncnn's own calls do not antialias, and would "
        f"take the float output to {cost['output_sqnr_db']:.0f} dB"
    )


def stated_conditions(report: Report) -> list[str]:
    """All but those on a fixed input, whose value is stated with it, and those among caches."""
    found = [condition for condition in report["conditions"] if ".tolist" not in condition]
    caches = {x["ncnn_name"] for x in _caches(report)}
    return [x for x in found if not (" == " in x and caches.issuperset(re.findall(r"in\d+", x)))]


def _inputs(report: Report) -> Iterator[str]:
    caches = _caches(report)
    for entry in (x for x in report["inputs"] if x not in caches):
        if not entry["ncnn_name"]:
            value = entry["fixed_value"]
            use = "not needed" if value is None else f"always {value}"
            yield f"{entry['onnx_name']} is {use}, and no input in ncnn"
            continue
        shape = "x".join(str(size or "?") for size in entry["shape"])
        low, high = map(readable_number, entry["range"])
        state = f"; the state, from {entry['state_from']}" if entry["state_from"] else ""
        yield f"{_names(entry)}, {shape}, values {low} to {high}{state}"
    if caches:
        yield f"{len(caches)} caches, such as {_names(caches[0])} from {caches[0]['state_from']}"
    if conditions := stated_conditions(report):
        yield f"right only where {listed(conditions, ' and ')}"
    if recipe := report["preprocessing"]:
        yield describe_preprocessing(recipe)
    if cost := describe_resizing(report):
        yield cost


def describe_preprocessing(recipe: Preprocessing) -> str:
    steps: list[str] = [recipe["channels"]]
    if recipe["resize"]:
        steps.append(f"short side {recipe['resize']}")
    if recipe["height"] or recipe["width"]:
        steps.append(f"{recipe['fit']} to {recipe['height'] or '?'}x{recipe['width'] or '?'}")
    steps += {"ncnn": ["resized as ncnn does"], "bicubic": ["bicubic"]}.get(recipe["resample"], [])
    for name, values in (("mean", recipe["mean"]), ("std", recipe["std"])):
        steps.append(f"{name} {','.join(f'{value:g}' for value in values)}")
    return ", ".join(steps)


def _caches(report: Report) -> list[InputEntry]:
    return [x for x in report["inputs"] if x["state_from"] and x["if_empty"]]


def _output_figures(report: Report) -> Iterator[str]:
    for entry in judged_outputs(report) if _caches(report) else report["outputs"]:
        line = f"{_names(entry)}, SQNR {entry['sqnr_db']:.1f} dB"
        parts = sorted(
            (x["sqnr_db"], x["name"]) for x in entry["parts"] if x["sqnr_db"] is not None
        )
        if not report["task"] and entry["variation_db"] is not None:
            line += f", or {entry['variation_db']:.1f} dB against its variation between samples"
        if len(entry["parts"]) > 1 and parts:
            line += f"; its worst part, {parts[0][1]}, has {parts[0][0]:.1f} dB"
        if report["task"] and report["task"]["measures"]:
            pass  # They lead.
        elif entry["kind"] == "embedding":
            line += f", cosine similarity {entry['cosine']:.4f}"
        elif entry["agreement_percent"] is not None:
            line += f", top-1 agreement {entry['agreement_percent']:.1f}%"
        if entry["qdq_sqnr_db"] is not None:
            line += f"; {entry['qdq_sqnr_db']:.1f} dB against the Q/DQ model"
        yield line


def describe_samples(report: Report) -> str:
    used = report["verification"]
    loop = " in a closed loop" if used["closed_loop"] else ""
    start, count = f"int8 against float{loop}, on", used["samples"]
    if used["random_inputs"]:
        return f"{start} {count} random inputs, which say nothing of accuracy"
    if not used["used_for"]:
        return f"{start} {count} test samples of {used['data']}, which chose nothing"
    *others, last = used["used_for"]
    uses = " and ".join(filter(None, [", ".join(others), last]))
    return (
        f"{start} {count} samples of {used['data']} that also chose {uses}: "
        "too few to hold any out, so other samples may do 10 dB worse"
    )


def _accuracy(report: Report) -> Iterator[str]:
    for measure in report["task"]["measures"] if report["task"] else ():
        yield "{} {} ({})".format(measure["name"], *describe_measure(measure))
    yield from _output_figures(report)
    if decoded := describe_decoded(report):
        yield decoded
    yield describe_samples(report)
    if report["task"] and (pairing := report["task"]["pairing"]):
        yield f"the labels' classes are paired with the model's {pairing}"
    for goal in report["budget"]:
        yield describe_goal(goal)
    if check := report["float_check"]:
        yield (
            f"float ncnn against {check['against']}: {check['worst_sqnr_db']:.0f} dB at worst, "
            f"on {check['samples']} samples"
        )


def readable_size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def readable_number(value: float, digits: int = 4) -> str:
    """A number with so many significant digits, and no exponent for what people count."""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:.{digits}g}"


def readable_time(ms: float) -> str:
    value, unit = (ms / 1000, "s") if ms >= 999.5 else (round(ms, 4), "ms")
    return f"{readable_number(value, 3)} {unit}"


def _size(report: Report) -> Iterator[str]:
    before, after = report["size"]["float_bytes"], report["size"]["int8_bytes"]
    share = after / before if before else 1
    yield f"{readable_size(before)} -> {readable_size(after)} ({share:.2f} of float)"
    if stored := describe_storage(report):
        yield stored


def describe_storage(report: Report) -> str:
    shares = {
        "computed in int8": stored_share(report, "int8"),
        "stored in 8 bits and computed in float": stored_share(report, "table"),
        "stored as fp16": stored_share(report, "fp16"),
    }
    parts = [f"{share:.1%} {text}" for text, share in shares.items() if share]
    return f"of the weights, {', '.join(parts)}" if stored_share(report, "table", "fp16") else ""


def comparison_table(comparison: Comparison) -> list[list[str]]:
    """The headings, and a row for each model."""
    models, shares = comparison["models"], work_shares(comparison)
    measures = [x["measure"] for x in models]
    columns = {"": [x["name"] for x in models]}
    if (first := measures[0]) and all(measures):
        columns[first["name"]] = [describe_measure(x)[0] for x in measures if x]
    columns["SQNR"] = [f"{x['sqnr_db']:.1f} dB" for x in models]
    columns["size"] = [readable_size(x["bytes"]) for x in models]
    if len(shares) == len(models):
        columns[f"work on {comparison['target']}"] = [f"{x:.2f}" for x in shares.values()]
    return [[*columns], *map(list, zip(*columns.values(), strict=True))]


def describe_comparison(report: Report) -> str:
    comparison = report["comparison"]
    assert comparison
    line = f"on {comparison['samples']} samples of {comparison['data']}; work is an estimate"
    if ALL_INT8 in work_shares(comparison) and _was_spared(report):
        return f"{line}; --prefer size would search all int8 further, and gain some dB"
    return line


def _was_spared(report: Report) -> bool:
    """Whether the search left out the layers that were to be float anyway."""
    calibration = report["calibration"]
    return report["prefer"] != "size" and calibration is not None and bool(calibration["steps"])


def _comparison(report: Report) -> Iterator[str]:
    if not (comparison := report["comparison"]):
        return
    rows = comparison_table(comparison)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
    yield describe_comparison(report)


def _speed(report: Report) -> Iterator[str]:
    before, after = report["timing"]["float_ms"], report["timing"]["int8_ms"]
    if estimate := describe_estimate(report):
        yield estimate
    models = report["comparison"]["models"] if report["comparison"] else []
    for written in (x for x in models if x["name"] == WRITTEN):
        for device, estimated in written["milliseconds"].items():
            in_float = readable_time(models[0]["milliseconds"][device])
            yield f"{in_float} -> {readable_time(estimated)} on one core of a {device}, estimated"
    step = ", for a step" if _caches(report) else ""
    yield f"{_times(before, after)} on this CPU, one thread{step}"
    if after >= before and is_for_this_cpu(report) and slower_layers(report):
        yield "int8 is no faster here; measure on the target device, with `quant-ncnn verify`"
        for added, layer in slower_layers(report)[:_WORST_LAYERS]:
            yield f"  +{readable_time(added)}  {layer_name(layer)}"


def _layers(report: Report) -> Iterator[str]:
    layers = report["layers"]
    count = sum(layer["precision"] == "int8" for layer in layers)
    share = stored_share(report, "int8")
    yield f"{count} of {len(layers)} in int8, with {share:.1%} of the weights"
    if count := sum(layer["in_blocks"] for layer in layers):
        yield f"{count} of them round in blocks, which is slower and more exact"
    measures = {
        "Winograd off in {}": sum(layer["winograd_off"] for layer in layers),
        "{} filters narrowed": sum(layer["narrowed_filters"] for layer in layers),
    }
    if taken := [text.format(count) for text, count in measures.items() if count]:
        yield f"so that no sum can overflow: {', '.join(taken)}"
    if count := sum(layer["table_difference"] is not None for layer in layers):
        yield f"model.table cannot express {count} of them exactly; report.json says how"
    for fault in report["table_faults"]:
        yield f"do not give model.table to ncnn2int8: {fault}"


def _worst_layers(report: Report) -> Iterator[str]:
    worst = worst_layers(report)[:_WORST_LAYERS]
    for sqnr, layer in worst:
        yield f"{sqnr:.1f} dB  {layer_name(layer)}"
    if worst:
        samples = report["verification"]["layer_samples"]
        line = f"the output's worst part when each alone is int8, on {samples} samples"
        option = (
            f"; to keep the first float, add --keep-float {shlex.quote(worst[0][1]['ncnn_name'])}"
        )
        yield line + option * bool(report["scales_from"])


def _differences(report: Report) -> Iterator[str]:
    for layer in report["layers"]:
        if difference := layer["qdq_difference"]:
            figure = "" if layer["qdq_sqnr_db"] is None else f"{layer['qdq_sqnr_db']:.1f} dB  "
            yield f"{figure}{layer_name(layer)}: {difference}"
    if report["qdq"] and (count := len(report["qdq"]["unrounded"])):
        yield f"{count} rounded tensors also go to layers that take floats; report.json names them"


def describe_float32(report: Report) -> Iterator[str]:
    by_reason = defaultdict(list)
    for name, reason in report["float32_layers"].items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        yield f"because {reason}: {listed(names, most=_FLOAT_LAYERS)}"


def _float_layers(report: Report) -> Iterator[str]:
    by_reason = defaultdict(list)
    for layer in report["layers"]:
        if layer["float_reason"]:
            by_reason[layer["float_reason"]].append(layer_name(layer))
    for reason, names in by_reason.items():
        yield f"because {reason}:"
        yield from (f"  {name}" for name in names[:_FLOAT_LAYERS])
        if len(names) > _FLOAT_LAYERS:
            yield f"  and {len(names) - _FLOAT_LAYERS} more, which the report lists"
