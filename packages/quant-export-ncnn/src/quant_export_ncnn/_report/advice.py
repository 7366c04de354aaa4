"""What a report comes to, in words: what to try next, and what to warn of."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, get_args

from .._options import TaskName, is_within
from .devices import device_warning, is_slower_than_float
from .schema import EXPECTED_AGREEMENT, NOT_JUDGED, BudgetEntry, LayerEntry, Report, Storage
from .verdict import FAIR_DB, GOOD_DB, POOR_DB, judged_outputs, unfed_state, verdict, worst_part

_TASKS = ", ".join(name for name in get_args(TaskName) if name != "regress")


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


def stored_share(report: Report, *forms: Storage) -> float:
    """The share of the weights that are stored in any of these forms."""
    count = sum(x["weights"] for x in report["layers"] if x["stored_as"] in forms)
    return count / max(sum(x["weights"] for x in report["layers"]), 1)


def eight_bit_share(report: Report) -> float:
    return stored_share(report, "int8", "table")


def is_for_this_cpu(report: Report) -> bool:
    return report["target"] in ("cpu", "x86") and not report["devices"]


class Step(NamedTuple):
    """Something to try, and the options that do it when they are added to the same command."""

    text: str
    options: Sequence[str] = ()


def next_steps(report: Report) -> Iterator[Step]:
    """The most promising first."""
    found, checked = verdict(report), report["verification"]
    if state := unfed_state(report):
        yield Step("Feed the state back, with frames in their order.", ["--state", "=".join(state)])
    elif report["task"] and not report["task"]["measures"] and not checked["random_inputs"]:
        yield Step(
            "Check the preprocessing and --min-score, and give samples with something to find."
        )
    elif found.grade == NOT_JUDGED and not checked["random_inputs"]:
        text = f"If the outputs are numbers, this judges them. The other tasks are {_TASKS}."
        yield Step(text, ["--task", "regress"])
    elif found.lacks_samples and not checked["used_for"]:
        yield Step("Measure on a hundred samples or more, with --eval-data.")
    is_short = worst_part(report)[0] < GOOD_DB or not checked["used_for"]
    if is_short and found.grade != "good" and not checked["random_inputs"]:
        yield from _for_accuracy(report)
    yield from _for_the_rest(report)


def _for_accuracy(report: Report) -> Iterator[Step]:
    figure, task, calibration = worst_part(report)[0], report["task"], report["calibration"]
    source = report["scales_from"]
    if calibration and calibration["effort"] == "fast" and source == "native":
        yield Step("The search takes longer, and gains several dB.", ["--effort", "default"])
    if source in ("ppq", "table"):
        yield Step("Try our own calibration: give --data, without --engine ppq or --table.")
    if source == "native" and report["prefer"] != "balanced" and not report["budget"]:
        yield Step("Leave the layers float that int8 hurts or slows.", ["--prefer", "balanced"])
    if source and not report["budget"]:
        # A drop in anything but top-1 takes hundreds of samples to be sure of.
        is_by_class = task and any(x["name"] == EXPECTED_AGREEMENT for x in task["measures"])
        goal = ["--max-drop", "2"] if is_by_class else ["--min-sqnr", f"{max(figure, 9) + 6:.0f}"]
        yield Step("Leave the layers float that cost the most.", goal)
    if worst := worst_layers(report):
        text, name = f"{layer_name(worst[0][1])} costs the most.", worst[0][1]["ncnn_name"]
        yield Step(text, ["--keep-float", name]) if source else Step(f"{text} Drop its table rows.")
    if report["preprocessing"] and figure < FAIR_DB:
        yield Step("Check that the preprocessing is the one that the model was trained with.")
    if calibration and calibration["samples"] < 100:
        yield Step(f"Calibrate on a hundred samples or more, not {calibration['samples']}.")


def _for_the_rest(report: Report) -> Iterator[Step]:
    timing, checked = report["timing"], report["verification"]
    is_no_faster = timing["int8_ms"] >= timing["float_ms"] and is_for_this_cpu(report)
    if is_no_faster and report["prefer"] != "balanced" and (slower := slower_layers(report)):
        may_choose = report["scales_from"] and report["prefer"] != "speed"
        yield Step(
            f"int8 is no faster on this CPU: it slows {len(slower)} layers, most of all "
            f"{layer_name(slower[0][1])}. Measure on the target device.",
            ["--prefer", "speed"] if may_choose else [],
        )
    preference = "balanced" if report["scales_from"] == "native" else "speed"
    if report["scales_from"] and is_slower_than_float(report) and report["prefer"] != preference:
        yield Step(
            "Leave the layers float that int8 slows on the target.", ["--prefer", preference]
        )
    if report["scales_from"] == "none":
        yield Step("For speed, and for a verdict, give --data with a hundred samples.")
    floats = [x for x in report["layers"] if x["float_reason"] and x["stored_as"] != "table"]
    if floats and eight_bit_share(report) < 0.7:
        largest = max(floats, key=lambda layer: layer["weights"])
        yield Step(
            f"Only {eight_bit_share(report):.0%} of the weights are stored in 8 bits. The largest "
            f"layer with more is {layer_name(largest)}, because {largest['float_reason']}."
        )
    if checked["used_for"] or checked["random_inputs"]:
        yield Step(
            "Before you ship, measure on real samples that were not used here (--eval-data)."
        )


def describe_goal(goal: BudgetEntry) -> str:
    asked, figure = f"{goal['option']} {goal['least']:g}", goal["on_test"]
    found = f"{goal['reached']:.4g} on {goal['samples']} validation samples"
    found += "" if figure is None else f", and {figure:.4g} on the test samples"
    if goal["met"]:
        return f"{asked} is met: {found}"
    if needed := goal["samples_needed"]:
        more = f"That would take about {needed:,} samples in --eval-data"
        return f"{asked} is not shown to be met: {found}. {more}"
    if figure is None or is_within(goal["option"], figure, goal["least"]):
        return f"{asked} is not met: a tenth of the boxes or more are lost on the test samples"
    return f"{asked} is not met: {found}. Ask for a little more, or give more samples"


def result_warnings(report: Report, unproven: Collection[str], from_export: bool) -> Iterator[str]:
    """The warnings of a poor result.

    Args:
        unproven: The outputs that the float check found empty.
        from_export: Whether `export` wrote the model, which has none of the command's options.
    """
    if all(layer["stored_as"] == "float32" for layer in report["layers"]):
        yield "No layer is quantized: the written model is the float one."
    yield from filter(None, map(device_warning, report["devices"]))
    data = report["verification"]["data"]
    yield from (f"{describe_goal(goal)}." for goal in report["budget"] if not goal["met"])
    for output in judged_outputs(report):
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
                else "The report names the worst layers, and what to try next."
            )
            yield (
                f"The output {f'{name} {worst[1]}'.strip()} has an SQNR of only {worst[0]:.1f} dB, "
                f"so the int8 model is probably not usable. {fix}"
            )
