"""Good, fair, poor or not judged: by the task's measures, or else by the general one."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .schema import NOT_JUDGED, Boxes, Grade, Judgement, Measure, OutputEntry, Report, TaskEntry

POOR_DB, FAIR_DB, GOOD_DB = 10.0, 20.0, 30.0
# Of an output's variation between samples, an error of 1% leaves it intact, and of 25% ruins it.
_INTACT_DB, _RUINED_DB = 20.0, 6.0
_ORDER: list[Grade] = ["poor", "fair", "good"]
_CLOSE = "The int8 model is close to the float one."
_LITTLE = "The int8 model loses a little. Check it with your own metric."
_CHANGED = "The int8 model loses enough to change some results."
_RUINED = "The int8 model is probably not usable."


def judged_outputs(report: Report) -> list[OutputEntry]:
    """All but the states and caches, whose error counts only by what it does to the others."""
    return [output for output in report["outputs"] if output["is_result"]]


def worst_part(report: Report) -> tuple[float, str]:
    """The SQNR of the worst part of any output, and what to call that part."""
    outputs = judged_outputs(report)
    parts = [
        (part["sqnr_db"], f"{output['onnx_name']!r} {part['name']}".strip())
        for output in outputs
        for part in output["parts"]
        if part["sqnr_db"] is not None
    ]
    decoded = report["task"]["parts"] if report["task"] else []
    parts += [
        (x["sqnr_db"], f"the decoded {x['name']}") for x in decoded if x["sqnr_db"] is not None
    ]
    return min(parts or [(x["sqnr_db"], repr(x["onnx_name"])) for x in outputs])


def unfed_state(report: Report) -> tuple[str, str] | None:
    """An input that never varied and has the shape of one of several outputs, and that output."""
    pairs = (
        (entry["onnx_name"], output["onnx_name"])
        for entry in report["inputs"][1:]
        for output in report["outputs"]
        if entry["ncnn_name"] and entry["dtype"] == "float32" and entry["shape"] == output["shape"]
        if entry["range"][0] == entry["range"][1] and not entry["if_empty"]
    )
    return next(pairs, None) if len(report["outputs"]) > 1 else None


class Verdict(NamedTuple):
    """A grade, and the sentence that explains it.

    Attributes:
        lacks_samples: Whether more samples would settle the grade.
    """

    grade: Judgement
    sentence: str
    lacks_samples: bool = False


def verdict(report: Report) -> Verdict:
    (figure, _), task = worst_part(report), report["task"]
    if not all(device["matches"] for device in report["devices"]):
        return Verdict("poor", "The int8 model is worse on the device than here.")
    if all(layer["stored_as"] == "float32" for layer in report["layers"]):
        return Verdict("poor", "No layer is quantized: this is the float model.")
    if report["verification"]["random_inputs"]:
        return Verdict(NOT_JUDGED, "Random inputs say nothing of the model's accuracy.")
    found = _in_general(report, figure)
    if task and task["measures"]:
        found = _by_task(task, figure, found.grade == "good" and figure >= GOOD_DB)
    if found.grade == "poor":
        return found
    if task and not task["measures"]:
        return Verdict(NOT_JUDGED, "The float model finds nothing in these samples.")
    if state := unfed_state(report):
        return Verdict(NOT_JUDGED, f"{state[0]!r} seems to be a state, and it never varied.")
    if found.grade == "good" and report["verification"]["used_for"]:
        return Verdict(
            "fair", "The int8 model is close to the float one on the samples that shaped it."
        )
    return found


def is_intact(sqnr_db: float, variation_db: float | None, is_main: bool, margin: float = 0) -> bool:
    """Whether an output of an unknown task is clearly good, with so many decibels to spare."""
    # A further output, such as whether there is a face, may hardly vary in good data.
    if not is_main and sqnr_db >= GOOD_DB + margin:
        return True
    return (sqnr_db - _INTACT_DB if variation_db is None else variation_db) >= _INTACT_DB + margin


def _in_general(report: Report, figure: float) -> Verdict:
    """Where the task is not known, only a clearly intact or a clearly ruined model is judged."""
    outputs = judged_outputs(report)
    main = max(outputs, key=lambda x: math.prod(size or 64 for size in x["shape"]))

    def is_whole(output: OutputEntry) -> bool:
        return is_intact(output["sqnr_db"], output["variation_db"], output is main)

    def is_ruined(output: OutputEntry) -> bool:
        varied, whole = output["variation_db"], output["sqnr_db"]
        counts = output is main or whole < POOR_DB
        return counts and (whole if varied is None else varied) < _RUINED_DB

    if any(map(is_ruined, outputs)):
        return Verdict("poor", "The error is nearly as large as the differences between samples.")
    if figure >= FAIR_DB and all(map(is_whole, outputs)):
        return Verdict("good", _CLOSE)
    return Verdict(NOT_JUDGED, "Whether this much error matters depends on the task.")


def drop_of(measures: Sequence[Measure]) -> tuple[float, float | None] | None:
    """The points lost, and the most that they may be: by the labels, or else against float."""
    graded = [x for x in measures if x["float_value"] is None and x["drop"] is not None]
    most = [None if x["low"] is None else 100 - x["low"] for x in graded]
    against_float = None if None in most else max(filter(None, most), default=0)
    if labelled := next((x for x in measures if x["float_value"] is not None), None):
        # No more can be lost by the labels than changes at all.
        bounds = [x for x in (labelled["high"], against_float if graded else None) if x is not None]
        value = labelled["drop"] or 0
        return (min(value, *bounds), min(bounds)) if bounds else (value, None)
    return (max(x["drop"] or 0 for x in graded), against_float) if graded else None


def loses_a_tenth(boxes: Boxes | None) -> bool:
    return bool(boxes and boxes["lost"] and 10 * boxes["lost"] >= boxes["kept"] + boxes["lost"])


def _least(grades: Iterable[Grade]) -> Grade:
    return min(grades, key=_ORDER.index, default="good")


def _graded(measures: Iterable[Measure]) -> list[Grade]:
    """The least of their grades at worst, as measured, and at best."""
    found = [grades for measure in measures if (grades := measure["grades"])]
    return [_least(grades[index] for grades in found) for index in range(3)]


def _by_task(task: TaskEntry, figure: float, is_intact: bool) -> Verdict:
    worst, grade, best = _graded(x for x in task["measures"] if x["float_value"] is None)
    labelled = [x for x in task["measures"] if x["float_value"] is not None]
    # A few labels cannot rank two good models, so they count only as far as they are sure.
    at_worst, _, at_best = _graded(labelled)
    is_proven = bool(labelled) and at_worst == "good"
    is_open = worst == "poor" and best == "good" and not is_proven
    # Where the samples are too few, the steadier SQNR must bear the measure out.
    if is_open and not (is_intact if grade == "good" else figure < POOR_DB and grade == "poor"):
        grade = "fair"
    elif is_proven and grade == "fair":
        grade = "good"
    grade = _least([grade, at_best, "fair" if loses_a_tenth(task["boxes"]) else "good"])
    if grade == "poor":
        return Verdict(grade, _CHANGED if figure >= POOR_DB else _RUINED)
    if grade == "fair" and is_open:
        return Verdict(
            grade, "These few samples cannot tell whether the int8 model is good enough.", True
        )
    return Verdict(grade, _CLOSE if grade == "good" else _LITTLE)
