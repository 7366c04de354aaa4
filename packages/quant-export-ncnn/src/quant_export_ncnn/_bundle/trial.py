"""The inputs that a bundle's `check` program makes by rule, and what we get for them here."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
from PIL import Image

from .._data.conditions import first_unmet
from .._data.fitting import Sample
from .._data.random_inputs import probe
from .._errors import QuantizeError
from .._ncnn import weighted as w
from .._ncnn.graph import Array, Graph
from .._ncnn.ports import make_feed
from .._pipeline.run import WrittenModel
from .._runtime.engine import WorkerPool
from .spec import Spec

_KEPT_VALUES = 128
_PICTURES = ((416, 320), (512, 512), (224, 224), (1024, 1024), (2048, 2048))
_SIZES = (64, 16, 224, 256, 1024, 4096, 16000, 4, 1)
# Another CPU rounds otherwise, and then errs as much as int8 does, but not in the same way.
_TIMES_THE_NOISE, _LEAST_SHARE, _LEAST_ERROR = 3, 0.03, 1e-4


def describe_test(written: WrittenModel) -> Spec:
    """The `test` of a bundle."""
    conditions = written.report.conditions
    found = (x for x in _trials(written) if not first_unmet(conditions, x[0].arrays))
    if not (trial := next(found, None)):
        raise QuantizeError(
            f"No input that we tried meets the conditions of {written.folder}, so `check` would "
            "have nothing to run. Quantize the model with --shape."
        )
    sample, test = trial
    params = [written.file(name) for name in ("float.param", "model.param")]
    floats, int8 = map(written.graph, params)
    results = (x for x in written.report.outputs if x.is_result)
    blobs = int8.in_order([*(x.ncnn_name for x in results), *_inner_blob(floats, int8)])
    with WorkerPool(1) as engine:
        feed = make_feed(written.inputs, sample.arrays)
        exact, ours = (
            engine.load_ncnn(param, str(param)).run(feed, graph.in_order(blobs), sample.name)
            for param, graph in zip(params, (floats, int8), strict=True)
        )
    finite = (blob for blob in blobs if np.isfinite([exact[blob], ours[blob]]).all())
    if not (expected := [_expected(blob, exact[blob], ours[blob]) for blob in finite]):
        raise QuantizeError(f"The model in {written.folder} gives NaN on the input of `check`.")
    return test | {"expected": expected}


def _scattered(count: int) -> Array:
    return np.arange(count, dtype=np.uint32) * np.uint32(2654435761)


def _some(values: Array) -> Array:
    flat = values.ravel()
    return flat if flat.size <= _KEPT_VALUES else flat[_scattered(_KEPT_VALUES) % flat.size]


def _expected(blob: str, exact: Array, ours: Array) -> Spec:
    def size(values: Array) -> float:
        return math.sqrt(np.square(values, dtype=float).mean())

    noise = max(size(ours - exact), size(_some(ours - exact)))
    tolerance = max(_TIMES_THE_NOISE * noise, _LEAST_SHARE * size(_some(ours)), _LEAST_ERROR)
    return {"blob": blob, "values": _short(_some(ours)), "tolerance": float(f"{tolerance:.3g}")}


def _short(values: Array) -> list[float]:
    return [float(f"{x:.5g}") for x in values.tolist()]


def _inner_blob(floats: Graph, int8: Graph) -> list[str]:
    """Late features too, since a detector or a segmenter finds next to nothing in this picture."""
    read = [x.inputs[0] for x in floats if x.type in w.STATIC_INT8]
    return [blob for blob in read if blob in int8.producer and int8.producer[blob].inputs][-1:]


def _trials(written: WrittenModel) -> Iterator[tuple[Sample, Spec]]:
    for width, height in _PICTURES if written.recipe else ():
        y, x = np.indices((height, width))
        green = (x // 24 + y // 24) % 2 * 160 + y % 64
        pixels = np.dstack([x * 255 // width, green, (x * x + y * y) // 97]).astype(np.uint8)
        with contextlib.suppress(QuantizeError):  # It is too small for the crop.
            [sample] = written.samples(Image.fromarray(pixels), print)
            prepared = _short(_some(sample.arrays[0]))
            yield sample, {"width": width, "height": height, "prepared": prepared}
    for size in () if written.recipe else _SIZES:
        yield _of_tensors(written, size)


def _of_tensors(written: WrittenModel, size: int) -> tuple[Sample, Spec]:
    sample = probe(written.decoder.inputs if written.decoder else written.specs, size)
    sample = written.decoder.completed(sample) if written.decoder else sample
    arrays, inputs = list(sample.arrays), []
    for index, (entry, x) in enumerate(zip(written.report.inputs, sample.arrays, strict=True)):
        if entry.state_from or not entry.ncnn_name:
            arrays[index] = (
                np.zeros_like(x) if entry.state_from else np.array(entry.fixed_value or 0)
            )
            continue
        # The middle of what calibration saw, to one digit, so that it tells nothing of that data.
        middle, reach = np.mean(entry.range), np.ptp(entry.range) / 8
        low, high = (float(f"{end:.1g}") for end in (middle - reach, middle + reach))
        low, high = (low, high) if x.dtype.kind == "f" else [float(x.max())] * 2
        levels = (_scattered(x.size) >> 24).astype("f")
        values = np.float32(low) + np.float32(high - low) * levels / 255
        arrays[index] = values.reshape(x.shape).astype(x.dtype)
        inputs.append({"name": entry.onnx_name, "shape": list(x.shape), "low": low, "high": high})
    return Sample("the input of `check`", tuple(arrays)), {"inputs": inputs}
