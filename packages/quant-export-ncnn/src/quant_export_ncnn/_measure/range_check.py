"""Checks for inputs that differ from the calibration data: in their range, or by resizing."""

from collections.abc import Sequence
from dataclasses import replace

from .._data.fitting import Sample
from .._data.images import read_photo
from .._data.preprocess import Preprocess
from .._int8.plan import Plan
from .._model.conversion import Conversion
from .._model.parallel import each, observe
from .._model.sqnr import Meter
from .._ncnn.graph import Array
from .._report.schema import ResizingCost, reported_db
from .judge import Judge, PartMeter, added

# Clipping is worth a warning below this SQNR, and so much below that on calibration data.
_CLIPPED_DB, _WORSE_DB = 25.0, 10.0


def range_warning(
    conversion: Conversion,
    plan: Plan,
    usual: Sequence[Sample],
    others: Sequence[Sample],
    title: str,
) -> str | None:
    """A warning if the `others` go well beyond the ranges that hold the `usual` samples."""
    model = conversion.model
    readers = {x.inputs[0]: x for x in model.graph if x.name in plan.int8}

    def clipping(samples: Sequence[Sample]) -> dict[str, float]:
        meters = {blob: Meter() for blob in readers}

        def see(_: Sample, blob: str, values: Array) -> None:
            meters[blob].add(values, plan.int8[readers[blob].name].qparams.clipped(values))

        observe(model, conversion.net, samples, readers, see)
        return {blob: meter.db for blob, meter in meters.items()}

    clipped = {blob: db for blob, db in clipping(others).items() if db < _CLIPPED_DB}
    before = clipping(usual) if clipped else {}
    if not (beyond := [blob for blob, db in clipped.items() if db < before[blob] - _WORSE_DB]):
        return None
    worst = min(beyond, key=clipped.__getitem__)
    return (
        f"{title} goes well beyond the calibrated ranges at {len(beyond)} of {len(readers)} int8 "
        f"layers. At {model.describe(readers[worst])}, clipping alone leaves {clipped[worst]:.0f} "
        "dB. Calibrate on samples like those that the model will see."
    )


def resizing_cost(
    judge: Judge, recipe: Preprocess | None, samples: Sequence[Sample]
) -> ResizingCost | None:
    """What the float model loses if the application resizes with ncnn, and calibration did not."""
    photos = [
        (x, x.photo.path) for x in samples if x.photo and x.photo.path and x.photo.scale != (1, 1)
    ]
    if not recipe or recipe.resample == "ncnn" or not photos:
        return None
    model, net, theirs = (
        judge.conversion.model,
        judge.conversion.net,
        replace(recipe, resample="ncnn"),
    )

    def measure(index: int) -> tuple[Meter, PartMeter]:
        sample, path = photos[index]
        [ours] = sample.arrays
        other = (
            theirs.apply(read_photo(path), sample.name).reshape(ours.shape).astype(ours.dtype, "C")
        )
        outputs = (model.run(net, x) for x in (sample, replace(sample, arrays=(other,))))
        return Meter().add(ours, other), judge.meter(sample, *outputs)

    inputs, found = Meter(), list(each(net.engine, measure, range(len(photos))))
    for meter, _ in found:
        inputs.absorb(meter)
    return ResizingCost(
        samples=len(photos),
        input_sqnr_db=reported_db(inputs.db),
        output_sqnr_db=reported_db(added(x for _, x in found).db),
    )
