"""What a report comes to, in words: what to try next, and what to warn of."""

import shlex
from collections.abc import Collection, Iterator

from .._options import is_within
from .devices import device_warning
from .schema import LayerEntry, Report
from .verdict import FAIR_DB, GOOD_DB, POOR_DB, verdict, worst_part


def layer_name(layer: LayerEntry) -> str:
    known = [*layer["onnx_nodes"][:1], *layer["onnx_weights"][:1]]
    known = [name for name in known if name != layer["ncnn_name"]]
    return f"{layer['ncnn_name']} ({', '.join(known) or layer['type']})"


def worst_layers(report: Report) -> list[tuple[float, LayerEntry]]:
    """The int8 layers, by the SQNR that the output has when each alone is int8."""
    int8 = (x for x in report["layers"] if x["precision"] == "int8")
    scored = [(figure, x) for x in int8 if (figure := x["effect_sqnr_db"]) is not None]
    return sorted(scored, key=lambda pair: pair[0])


def slower_layers(report: Report) -> list[tuple[float, LayerEntry]]:
    """The layers that int8 slows, by the milliseconds that it adds."""
    pairs = zip(report["timing"]["layers"], report["layers"], strict=True)
    added = [((t["int8_ms"] or 0) - (t["float_ms"] or 0), x) for t, x in pairs]
    slower = [(ms, x) for ms, x in added if ms > 0 and x["precision"] == "int8"]
    return sorted(slower, key=lambda pair: -pair[0])


def int8_share(report: Report) -> float:
    """The share of the weights that are int8."""
    int8 = sum(x["weights"] for x in report["layers"] if x["precision"] == "int8")
    return int8 / max(sum(x["weights"] for x in report["layers"]), 1)


def is_for_this_cpu(report: Report) -> bool:
    return report["target"] in ("cpu", "x86") and not report["devices"]


def next_steps(report: Report) -> Iterator[str]:
    figure, task, checked = worst_part(report)[0], report["task"], report["verification"]
    if task and not task["measures"] and not checked["random_inputs"]:
        yield "Check the preprocessing and --min-score, and give samples with something to find."
    elif task and not checked["used_for"] and verdict(report).lacks_samples:
        yield "Measure on a hundred samples or more, with --eval-data."
    calibration, timing, is_ours = report["calibration"], report["timing"], report["scales_from"]
    is_short = figure < GOOD_DB or not checked["used_for"]
    if is_short and verdict(report).grade != "good" and not checked["random_inputs"]:
        if report["preprocessing"] and figure < FAIR_DB:
            yield "Check that the preprocessing below is the one that the model was trained with."
        if worst := worst_layers(report):
            name = worst[0][1]["ncnn_name"]
            how = f"add --keep-float {shlex.quote(name)}" if is_ours else "drop its table rows"
            yield f"{layer_name(worst[0][1])} costs the most. To leave it float, {how}."
        if report["scales_from"] in ("ppq", "table"):
            yield "Try our own calibration: give --data, without --engine ppq or --table."
        elif calibration and calibration["effort"] == "fast":
            yield "Try --effort default, which takes longer and is never worse than fast."
        if calibration and calibration["samples"] < 100:
            yield f"Calibrate on a hundred samples or more, not {calibration['samples']}."
        if is_ours and not report["budget"]:
            has_drop = task and any(x["drop"] is not None for x in task["measures"])
            goal = "--max-drop 1" if has_drop else f"--min-sqnr {GOOD_DB:g}"
            yield f"Add {goal} to find layers to leave float that reach it."
    if (
        timing["int8_ms"] >= timing["float_ms"]
        and is_for_this_cpu(report)
        and (slower := slower_layers(report))
    ):
        option = ", or add --prefer speed" if is_ours else ""
        yield (
            f"int8 is no faster on this CPU: it slows {len(slower)} layers, most of all "
            f"{layer_name(slower[0][1])}. Measure on the target device{option}."
        )
    floats = [x for x in report["layers"] if x["float_reason"]]
    if floats and int8_share(report) < 0.7:
        largest = max(floats, key=lambda layer: layer["weights"])
        yield (
            f"Only {int8_share(report):.0%} of the weights are int8. The largest float layer is "
            f"{layer_name(largest)}, because {largest['float_reason']}."
        )
    if (cost := report["resizing_cost"]) and cost["output_sqnr_db"] < figure:
        yield (
            "Resizing with ncnn changes the result more than int8 does. Resize with antialiasing "
            "in the application, or measure what it will get with --resample ncnn."
        )
    if checked["used_for"] or checked["random_inputs"]:
        yield "Before you ship, measure on real samples that were not used here (--eval-data)."


def result_warnings(report: Report, unproven: Collection[str], from_export: bool) -> Iterator[str]:
    """The warnings of a poor result.

    Args:
        unproven: The outputs that the float check found empty.
        from_export: Whether `export` wrote the model, which has none of the command's options.
    """
    if all(layer["precision"] == "float" for layer in report["layers"]):
        yield "No layer became int8: the written model is the float one."
    yield from filter(None, map(device_warning, report["devices"]))
    data = report["verification"]["data"]
    for goal in report["budget"]:
        if not goal["met"]:
            yield (
                f"{goal['option']} {goal['least']:g} is not met: on the test samples, a tenth of "
                "the boxes or more are lost. Calibrate on samples like those, or ask for more."
            )
        elif goal["on_test"] is not None and not is_within(
            goal["option"], goal["on_test"], goal["least"]
        ):
            yield (
                f"{goal['option']} {goal['least']:g} is met on the samples that chose the float "
                f"layers, but the test samples give {goal['on_test']:.4g}. Ask for a little more."
            )
    for output in report["outputs"]:
        name = repr(output["onnx_name"])
        if (figure := output["qdq_sqnr_db"]) is not None and figure < POOR_DB:
            yield (
                f"On {data}, the output {name} has an SQNR of only {figure:.1f} dB against the "
                + (
                    "model's own simulation, so it depends much on single roundings."
                    if from_export
                    else "Q/DQ model. Check it on real samples, with --eval-data."
                )
            )
        if report["verification"]["random_inputs"]:
            continue
        parts = [(x["sqnr_db"], x["name"]) for x in output["parts"] if x["sqnr_db"] is not None]
        worst = min([(output["sqnr_db"], ""), *parts])
        if output["onnx_name"] in unproven and (check := report["float_check"]):
            yield (
                f"The output {name} is about zero on all {check['samples']} samples compared with "
                f"{check['against']}, so its conversion is unproven. Use samples that the model "
                "responds to."
            )
        elif worst[0] < POOR_DB and verdict(report).grade == "poor":
            fix = (
                "If it was trained, its activations may have outgrown their ranges: calibrate it "
                "again. Otherwise sensitivity(model, data) finds the layers at fault."
                if from_export
                else "Check the preprocessing, then try --keep-float on the worst layers."
            )
            yield (
                f"The output {f'{name} {worst[1]}'.strip()} has an SQNR of only {worst[0]:.1f} dB, "
                f"so the int8 model is probably not usable. {fix}"
            )
