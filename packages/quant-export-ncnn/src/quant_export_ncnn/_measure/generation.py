"""A decoder that runs free: how far its text stays the float model's, and how long a step takes."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .._data.decoder import Decoder
from .._data.fitting import Sample
from .._model.conversion import Conversion
from .._model.stepping import Stepper
from .._report.schema import Measure
from .._tasks.statistics import mean_percentage, measure
from .timing import Times

_MOST_SAMPLES, _MOST_STEPS = 8, 32


def run_free(
    conversion: Conversion, int8: Path, samples: Sequence[Sample]
) -> tuple[Times | None, list[Measure]]:
    """Both models go on from the start of each sample, and always take the likeliest token."""
    model, engine, decoder = conversion.model, conversion.net.engine, conversion.model.decoder
    assert decoder is not None
    prompts = [x for x in samples[:_MOST_SAMPLES] if decoder.lengths(x) > (0, 1)]
    if not (prompts := [x for x in prompts if not decoder.lengths(x)[0]]):
        return None, []
    conversion.net.unload()
    shares, seconds = [], list[list[float]]([[], []])
    with (
        Stepper(engine, model, model.param, "the float model") as floats,
        Stepper(engine, model, int8, "the int8 model") as ours,
    ):
        for sample in prompts:
            pairs = zip((floats, ours), seconds, strict=True)
            a, b = (_continued(decoder, stepper, sample, taken) for stepper, taken in pairs)
            shares.append(float(np.cumprod(np.equal(a, b)).mean()))
    times = Times(*(1000 * statistics.median(x) for x in seconds))
    detail = f"of up to {_MOST_STEPS} tokens, until the first that differs; {len(shares)} prompts"
    agreement = mean_percentage(shares).mapped(lambda x: max(x, 0))
    found = measure("free-running agreement", agreement, None, detail=detail)
    return times, [found] if decoder.logits and decoder.takes_ids else []


def _continued(
    decoder: Decoder, stepper: Stepper, sample: Sample, seconds: list[float]
) -> list[int]:
    """The tokens that follow the prompt. They are no more than the sample has, which may end."""
    tokens, chosen = sample.arrays[decoder.tokens].copy(), []
    length = tokens.shape[1]
    start = max(length // 4, length - _MOST_STEPS, 1)
    result, _ = stepper.run(sample, 0, start)
    for index in range(start, length):
        chosen.append(int(result.reshape(-1, result.shape[-1])[-1].argmax()))
        if decoder.logits and decoder.takes_ids:
            tokens[0, index] = chosen[-1]
        result, taken = stepper.run(decoder.with_tokens(sample, tokens), index, index + 1)
        seconds.append(taken)
    return chosen
