"""`verify`: a written model on another machine, and the result in its report."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from .._data.dataset import Data
from .._data.fitting import Sample
from .._errors import QuantizeError, file_errors
from .._measure.device import Pair, measure_there
from .._model.float_model import FloatModel
from .._report.devices import device_warning
from .._report.html import with_devices, write_page
from .._report.privacy import command_label
from .._report.schema import FILE_NAME, PAGE_NAME, VERSION, DeviceEntry, Report, write_report
from .._report.verdict import drop_of, verdict
from .._runtime.engine import WorkerPool
from .._runtime.remote import Remote
from .._support.events import Events
from .._support.output import Outputs, publish
from .._targets.releases import greatest_need
from .run import WrittenModel


def verify_folder(
    folder: Path, data: Data, remote: Remote, decode: Callable[..., Any] | None, events: Events
) -> DeviceEntry:
    written = WrittenModel(folder, decode)
    params = written.file("float.param"), written.file("model.param")
    with file_errors():
        Outputs({folder / name: "folder" for name in (FILE_NAME, PAGE_NAME)})
        floats, int8 = map(written.graph, params)
        before, samples = params[1].stat(), written.samples(data, events.warn)
        outputs = list(written.outputs.values())
        model = FloatModel(floats, params[0], written.inputs, outputs, {}, decoder=written.decoder)
        seen: set[int] = set()
        events.stage("Connecting")
        with remote, WorkerPool(1) as engine:
            # The report knows the ranks of the blobs too, and the files alone do not.
            needs = [(x.release, str(x)) for x in [greatest_need(int8)] if x]
            needs += [(x.release, x.reason or "") for x in [written.need] if x and x.reason]
            release, reason = max(needs, default=(0, ""))
            if release > remote.ncnn:
                raise QuantizeError(
                    f"{remote.command!r} has ncnn {remote.ncnn}, and {params[1]} needs {release}, "
                    f"since {reason}. Upgrade it, or quantize with --min-ncnn {remote.ncnn}."
                )
            pair = Pair(
                model=model,
                params=params,
                floats=model.load(engine),
                int8=engine.load_ncnn(params[1], "the int8 model"),
                names={port.blob: name for name, port in written.outputs.items()},
                named=written.as_in_onnx,
                task=written.task,
            )
            events.stage("Verifying there", samples.total)
            checked = _with_true_states(written, pair, written.checked(events.count(samples)), seen)
            entry = measure_there(remote, pair, checked, PureWindowsPath(samples.title).name)
        if params[1].stat().st_mtime_ns != before.st_mtime_ns:
            raise QuantizeError(f"{params[1]} was written again meanwhile. Verify it once more.")
        _add_to_report(folder, entry, seen)
    if warning := device_warning(entry):
        events.warn(warning)
    return entry


def _with_true_states(
    written: WrittenModel, pair: Pair, samples: Iterable[Sample], seen: set[int]
) -> Iterator[Sample]:
    """The samples as the float model would have them. Their checksums are added to `seen`."""
    last = None
    for sample in samples:
        seen.add((sample := written.continued(sample, last)).checksum)
        yield sample
        last = pair.named(pair.model.run(pair.floats, sample)) if written.states else None


def _judged_again(report: Report, entry: DeviceEntry, seen: set[int]) -> Report:
    """The report with the device's figures, if it had more samples that shaped nothing."""
    before, task, calibration = report["verification"], report["task"], report["calibration"]
    is_weak = before["random_inputs"] or before["used_for"] or before["samples"] < len(seen)
    is_new = not calibration or seen.isdisjoint(calibration["checksums"])
    # It has no closed loop, and without the user's decoder no boxes.
    can_judge = not before["closed_loop"] and (not task or entry["measures"])
    if not (entry["matches"] and is_weak and is_new and can_judge):
        return report
    before.update({"data": entry["data"], "samples": entry["samples"], "used_for": []})
    before.update({"random_inputs": False, "used_in_calibration": False})
    for output, found in zip(report["outputs"], entry["outputs"], strict=True):
        output.update(found)  # type: ignore[typeddict-item]
    if task:
        task["measures"] = [
            *(x for x in task["measures"] if x["float_value"] is not None),
            *entry["measures"],
        ]
    if task and (drop := drop_of(task["measures"])):
        figure, most = drop
        for goal in (x for x in report["budget"] if x["option"] == "--max-drop"):
            is_sure = most is not None and most <= goal["least"]
            is_met = is_sure or (goal["met"] and figure <= goal["least"])
            goal.update({"on_test": figure, "met": is_met})
            goal["samples_needed"] = None if is_met else goal["samples_needed"]
    return report


def _add_to_report(folder: Path, entry: DeviceEntry, seen: set[int]) -> None:
    """Put in a device's entry, in place of an earlier one. All else stays as it was written."""
    report, page = json.loads((folder / FILE_NAME).read_bytes()), folder / PAGE_NAME
    for earlier in report.get("devices", ()):  # Version 1 has whole commands.
        earlier["command"] = command_label(earlier["command"])
    same = entry["command"], entry["gpu"], entry["fp16"]
    others = (x for x in report.get("devices", ()) if (x["command"], x["gpu"], x["fp16"]) != same)
    report["devices"] = [*others, entry]
    is_current = report["version"] == VERSION
    if is_current:
        report = _judged_again(report, entry, seen)
        report["verdict"] = verdict(report).grade
    elif not entry["matches"]:
        report["verdict"] = "poor"
    with tempfile.TemporaryDirectory(prefix="quant-ncnn-") as name:
        write_report(report, staged := Path(name))
        if page.exists() and is_current:
            write_page(report, staged)
        elif page.exists():
            (staged / PAGE_NAME).write_bytes(with_devices(page.read_bytes(), report["devices"]))
        publish({folder / file.name: file for file in staged.iterdir()})
