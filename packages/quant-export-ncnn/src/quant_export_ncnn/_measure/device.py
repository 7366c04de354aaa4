"""The written files on another machine, against the float model in float32 on this one."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._data.fitting import Sample
from .._errors import QuantizeError
from .._model.float_model import FloatModel
from .._model.parts import Parts
from .._model.sqnr import Meter
from .._ncnn.files import read_graph
from .._ncnn.graph import Array
from .._ncnn.schema import FP16_MAX
from .._report.privacy import command_label
from .._report.schema import DeviceEntry, DeviceOutput, reported_db
from .._runtime.engine import Feed, Net
from .._runtime.remote import Remote, RemoteNet
from .._tasks.task import Task
from .judge import PartMeter, added
from .outputs import OutputScore
from .timing import time_models

_ROUNDS = 10
# Other kernels round otherwise. Less than this apart, or this good, two results are as one.
_MOST_LOSS_DB, _ENOUGH_DB = 3.0, 35.0
_MOST_HARMLESS_DB = 6.0  # On a few samples, chance alone moves the SQNR of logits by more than 3.
_BLOBS_AT_ONCE, _WRONG_DB = 32, 15.0


@dataclass(frozen=True, kw_only=True)
class Pair:
    """The float and the int8 model that are sent to a device.

    Attributes:
        params: The float and the int8 one.
        floats, int8: Those, loaded here.
        names: The user's name of each output blob.
        named: Gives the outputs those names, and the shapes of the user's model.
    """

    model: FloatModel
    params: tuple[Path, Path]
    floats: Net
    int8: Net
    names: Mapping[str, str]
    named: Callable[[Feed], dict[str, Array]]
    task: Task | None


def _usable(expected: Feed, actual: Feed) -> Feed:
    """Zeros in place of an output that has NaN, infinity or another size."""
    return {
        blob: actual[blob].reshape(x.shape)
        if actual[blob].size == x.size and np.isfinite(actual[blob]).all()
        else np.zeros_like(x)
        for blob, x in expected.items()
    }


def _first_wrong_layer(here: Net, there: RemoteNet, param: Path, feed: Feed) -> str | None:
    graph = read_graph(param)
    blobs = [x for layer in graph if layer.inputs and layer.type != "Split" for x in layer.outputs]
    for some in (blobs[i : i + _BLOBS_AT_ONCE] for i in range(0, len(blobs), _BLOBS_AT_ONCE)):
        expected = here.run(feed, some, "a sample")
        actual = _usable(expected, there.run(feed, some, "a sample"))
        for blob, x in expected.items():
            # A mask is infinite in fp16, and does its job all the same.
            if x.any() and x.min() > -FP16_MAX and Meter().add(x, actual[blob]).db < _WRONG_DB:
                return f"{graph.producer[blob].name} ({graph.producer[blob].type})"
    return None


def measure_there(remote: Remote, pair: Pair, samples: Iterable[Sample], data: str) -> DeviceEntry:
    model, blobs, records = pair.model, pair.model.output_blobs, []
    scores = {blob: OutputScore() for blob in blobs}
    results = [blob for blob in blobs if blob not in model.side_blobs]
    meters: list[list[PartMeter]] = []
    first = next(samples := iter(samples), None)
    if first is None:
        raise QuantizeError(f"{data} has no samples. Give some with --data.")
    wanted = model.run(pair.floats, first)
    parts = Parts(model, pair.floats, first, [wanted])

    def meter(sample: Sample, expected: Feed, actual: Feed) -> PartMeter:
        sides = (expected, {blob: actual[blob] - expected[blob] for blob in blobs})
        return PartMeter(
            *(np.concatenate([parts.energies(sample, b, x[b]) for b in results]) for x in sides)
        )

    with remote.load_ncnn(pair.params[1], "the int8 model") as int8:
        for sample in itertools.chain([first], samples):
            expected = model.run(pair.floats, sample)
            there = _usable(expected, int8.run(model.feed(sample), blobs, sample.name))
            here = _usable(expected, model.run(pair.int8, sample))
            meters.append([meter(sample, expected, x) for x in (there, here)])
            for blob in blobs:
                scores[blob].absorb(OutputScore.of(expected[blob], there[blob]))
            if pair.task:
                records.append(
                    pair.task.record(sample, pair.named(expected), pair.named(there), True)
                )
        with remote.load_ncnn(pair.params[0], "the float model") as floats:
            of_float = _usable(wanted, floats.run(model.feed(first), blobs, first.name))
            float_ms, int8_ms = time_models(model, [floats, int8], first, _ROUNDS)
        there_db, here_db = (reported_db(added(x).db) for x in zip(*meters, strict=True))
        measures = pair.task.measures(records, thorough=True) if pair.task else []
        is_surely_good = {x["grades"][0] for x in measures if x["grades"]} == {"good"}
        most_loss = _MOST_HARMLESS_DB if is_surely_good else _MOST_LOSS_DB
        matches = there_db >= min(here_db - most_loss, _ENOUGH_DB)
        wrong = (
            None
            if matches
            else _first_wrong_layer(pair.int8, int8, pair.params[1], model.feed(first))
        )
    return DeviceEntry(
        command=command_label(remote.command),
        machine=remote.machine,
        ncnn=remote.ncnn,
        gpu=remote.gpu,
        fp16=remote.fp16,
        data=data,
        samples=len(meters),
        measures=measures,
        outputs=[
            DeviceOutput(
                onnx_name=name,
                sqnr_db=reported_db(scores[blob].meter.db),
                variation_db=scores[blob].variation_db,
                agreement_percent=scores[blob].agreement,
            )
            for blob, name in pair.names.items()
        ],
        sqnr_db=there_db,
        here_sqnr_db=here_db,
        float_sqnr_db=reported_db(meter(first, wanted, of_float).db),
        matches=matches,
        first_wrong_layer=wrong,
        float_ms=float_ms,
        int8_ms=int8_ms,
    )
