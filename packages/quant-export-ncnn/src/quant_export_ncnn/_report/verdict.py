"""Good, fair or poor: by the task's measures where there are any, and otherwise by SQNR."""

from collections.abc import Iterable
from typing import NamedTuple

from .schema import Grade, Measure, Report, TaskEntry

POOR_DB, FAIR_DB, GOOD_DB = 10.0, 20.0, 30.0
_ORDER: list[Grade] = ["poor", "fair", "good"]
_CLOSE = "The int8 model is close to the float one."
_LITTLE = "The int8 model loses a little. Check it with your own metric."
_CHANGED = "The int8 model loses enough to change some results."
_RUINED = "The int8 model is probably not usable."


def worst_part(report: Report) -> tuple[float, str]:
    """The SQNR of the worst part of any output, and what to call that part."""
    parts = [
        (part["sqnr_db"], f"{output['onnx_name']!r} {part['name']}".strip())
        for output in report["outputs"]
        for part in output["parts"]
        if part["sqnr_db"] is not None
    ]
    decoded = report["task"]["parts"] if report["task"] else []
    parts += [
        (x["sqnr_db"], f"the decoded {x['name']}") for x in decoded if x["sqnr_db"] is not None
    ]
    return min(parts or [(x["sqnr_db"], repr(x["onnx_name"])) for x in report["outputs"]])


class Verdict(NamedTuple):
    """A grade, and the sentence that explains it.

    Attributes:
        lacks_samples: Whether more samples would settle the grade.
    """

    grade: Grade
    sentence: str
    lacks_samples: bool = False


def verdict(report: Report) -> Verdict:
    (figure, _), task = worst_part(report), report["task"]
    if all(layer["precision"] == "float" for layer in report["layers"]):
        return Verdict("poor", "No layer is int8: this is the float model.")
    if not all(device["matches"] for device in report["devices"]):
        return Verdict("poor", "The int8 model is worse on the device than here.")
    if report["verification"]["random_inputs"]:
        return Verdict(
            "fair", "The model was checked on random inputs only, so its accuracy is unknown."
        )
    if task and not task["measures"] and figure >= POOR_DB:
        return Verdict(
            "fair", "The float model finds nothing in these samples, so its accuracy is unknown."
        )
    found = _by_task(task, figure) if task and task["measures"] else _by_sqnr(figure)
    if found.grade == "good" and report["verification"]["used_for"]:
        return Verdict(
            "fair", "The int8 model is close to the float one on the samples that shaped it."
        )
    return found


def _by_sqnr(figure: float) -> Verdict:
    if figure >= FAIR_DB:
        return Verdict("good", _CLOSE) if figure >= GOOD_DB else Verdict("fair", _LITTLE)
    return Verdict("poor", _CHANGED if figure >= POOR_DB else _RUINED)


def _least(grades: Iterable[Grade]) -> Grade:
    return min(grades, key=_ORDER.index, default="good")


def _graded(measures: Iterable[Measure]) -> list[Grade]:
    """The least of their grades at worst, as measured, and at best."""
    found = [grades for measure in measures if (grades := measure["grades"])]
    return [_least(grades[index] for grades in found) for index in range(3)]


def _by_task(task: TaskEntry, figure: float) -> Verdict:
    worst, grade, best = _graded(x for x in task["measures"] if x["float_value"] is None)
    labelled = [x for x in task["measures"] if x["float_value"] is not None]
    # A few labels cannot rank two good models, so they count only as far as they are sure.
    at_worst, _, at_best = _graded(labelled)
    is_proven = bool(labelled) and at_worst == "good"
    is_open = worst == "poor" and best == "good" and not is_proven
    if is_open:  # Too few samples, so the steadier SQNR decides, short of overruling a poor count.
        most: Grade = "fair" if grade == "poor" else "good"
        grade = _least(
            [most, "good" if figure >= GOOD_DB else "fair" if figure >= POOR_DB else grade]
        )
    elif is_proven and grade == "fair":
        grade = "good"
    grade = _least([grade, at_best])
    # A vector that is taken for scores may be coordinates, whose greatest never changes.
    if task["assumed"] and task["boxes"] is None and not labelled and figure < FAIR_DB:
        grade = _least([grade, "fair" if figure >= POOR_DB else "poor"])
    if grade == "poor":
        return Verdict(grade, _CHANGED if figure >= POOR_DB else _RUINED)
    if grade == "fair" and is_open:
        return Verdict(
            grade, "These few samples cannot tell whether the int8 model is good enough.", True
        )
    return Verdict(grade, _CLOSE if grade == "good" else _LITTLE)
