"""`verify`: a written model on another machine, and the result in its report."""

import json
import tempfile
from pathlib import Path

from .._data.dataset import Data
from .._errors import QuantizeError, file_errors
from .._measure.device import Pair, measure_there
from .._model.float_model import FloatModel
from .._report.devices import device_warning
from .._report.html import with_devices
from .._report.schema import FILE_NAME, PAGE_NAME, DeviceEntry, write_report
from .._runtime.engine import WorkerPool
from .._runtime.remote import Remote
from .._support.events import Events
from .._support.output import Outputs, publish
from .._targets.releases import greatest_need
from .run import WrittenModel


def verify_folder(folder: Path, data: Data, remote: Remote, events: Events) -> DeviceEntry:
    written = WrittenModel(folder)
    params = written.file("float.param"), written.file("model.param")
    with file_errors():
        Outputs({folder / name: "folder" for name in (FILE_NAME, PAGE_NAME)})
        floats, int8 = map(written.graph, params)
        before, samples = params[1].stat(), written.samples(data, events.warn)
        model = FloatModel(floats, params[0], written.inputs, list(written.outputs.values()), {})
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
            checked = written.checked(events.count(samples))
            entry = measure_there(remote, pair, checked, samples.title)
        if params[1].stat().st_mtime_ns != before.st_mtime_ns:
            raise QuantizeError(f"{params[1]} was written again meanwhile. Verify it once more.")
        _add_to_report(folder, entry)
    if warning := device_warning(entry):
        events.warn(warning)
    return entry


def _add_to_report(folder: Path, entry: DeviceEntry) -> None:
    """Put in a device's entry, in place of an earlier one. All else stays as it was written."""
    report, page = json.loads((folder / FILE_NAME).read_bytes()), folder / PAGE_NAME
    same = entry["command"], entry["gpu"], entry["fp16"]
    others = (x for x in report.get("devices", ()) if (x["command"], x["gpu"], x["fp16"]) != same)
    report["devices"] = [*others, entry]
    with tempfile.TemporaryDirectory(prefix="quant-ncnn-") as name:
        write_report(report, staged := Path(name))
        if page.exists():
            (staged / PAGE_NAME).write_bytes(with_devices(page.read_bytes(), report["devices"]))
        publish({folder / file.name: file for file in staged.iterdir()})
