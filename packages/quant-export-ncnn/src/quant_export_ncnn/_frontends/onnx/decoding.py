"""Converts a decoder to one graph for its prompt and its steps, and proves it on both."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..._data.conditions import first_unmet
from ..._data.decoder import Decoder
from ..._data.fitting import Sample
from ..._errors import QuantizeError, listed
from ..._model.conversion import Conversion, Reference, prove
from ..._model.float_model import optimize
from ..._model.stepping import Stepper
from ..._ncnn.caches import has_own_cache
from ..._ncnn.graph import Array
from ..._options import Options
from ..._support.events import Events
from .converter import Converter
from .read.session import Session

# A prompt, several tokens after it, and one more. No two of these lengths or their sums are equal.
_STOPS = (7, 12, 13)
_PADDING = 3
_LEAST_SQNR_DB = 60.0


def convert_decoder(
    session: Session,
    reference: Reference,
    decoder: Decoder,
    samples: Sequence[Sample],
    param: Path,
    options: Options,
    events: Events,
) -> Conversion:
    """Write `param` and its .bin, checked on `samples` and on steps that are made of them."""
    if session.source.is_merged:
        reference = _of_merged(session, reference, decoder)
    run, first = reference.run, samples[0]
    tokens = first.arrays[decoder.tokens]
    short = decoder.with_tokens(first, tokens.take(range(_STOPS[-1]), 1, mode="wrap"))
    trials = list(decoder.steps(short, _STOPS, run))
    converter = Converter(session.source, options, decoder)
    axes = decoder.axes()
    known = {pair for group in axes for pair in group} | {(i, None) for i in decoder.cross}
    free = session.source.signature.free_axes
    axes += [[*x] for x in free if not any({pair, (pair[0], None)} & known for pair in x)]
    lowered = converter.lower_whole(trials[1:2], axes)
    model = optimize(converter.build(lowered, param), options, lowered.dynamic_axes)

    trials += decoder.steps(decoder.padded(decoder.with_half_encoded(short), _PADDING), _STOPS, run)
    trials.append(decoder.part(short, 0, 1))
    right = [x for x in trials if not first_unmet(model.conditions, x.arrays)]
    if ruled_out := [x for x in trials if x.name not in {y.name for y in right}]:
        unmet = dict.fromkeys(str(first_unmet(model.conditions, x.arrays)) for x in ruled_out)
        events.warn(
            "The ncnn model takes fewer lengths than the ONNX one, and is right only where "
            f"{listed([*unmet], ' and ')}."
        )
    # Work is estimated on the first sample, and a decoder spends its time on single steps.
    count = tokens.shape[1]
    *_, step = decoder.steps(first, [count - 1, count], run) if count > 1 else trials[2:3]
    taken = [decoder.part(x, 0, 1) if decoder.takes_one_token else x for x in samples]
    shapes = [spec.shape for spec in decoder.specs]
    reference = replace(reference, output_shapes=lowered.output_shapes)
    conversion = prove(session.engine, model, reference, shapes, [step, *right, *taken])
    if any(map(has_own_cache, model.graph)):
        _prove_own_caches(conversion, decoder, short)
    return conversion


def _of_merged(session: Session, given: Reference, decoder: Decoder) -> Reference:
    """The file's own branches, with the gaps filled that a caller has to know of."""
    unmerged = Session(session.engine, session.source, as_given=False).reference

    def run(sample: Sample) -> Sequence[Array]:
        past, new = decoder.lengths(sample)
        if past and new > 1:  # The branch for a step may let them see each other.
            return unmerged.run(sample)
        outputs = list(given.run(sample))
        for index, name in decoder.cross.items() if past else ():  # It gives empty ones.
            outputs[decoder.outputs.index(name)] = sample.arrays[index]
        return outputs

    def unload() -> None:
        given.unload()
        unmerged.unload()

    unmerged.unload()
    return replace(given, run=run, unload=unload)


def _prove_own_caches(conversion: Conversion, decoder: Decoder, sample: Sample) -> None:
    """All else runs the plain form of the model, so hold the form that ships to that."""
    from ..._model.sqnr import Meter  # It imports torch, which the conversion must not wait for.

    model, reference = conversion.model, conversion.check.reference

    def run(step: Sample) -> list[Array]:
        return list(conversion.named(model.run(conversion.net, step)).values())

    stops = range(1, _STOPS[-1]) if decoder.takes_one_token else _STOPS
    steps = list(decoder.steps(sample, stops, run))
    expected = [model.run(conversion.net, step) for step in steps]
    conversion.net.unload()
    with Stepper(conversion.net.engine, model, model.param, "the float model", True) as stepper:
        for start, stop, outputs in zip([0, *stops], stops, expected, strict=False):
            found, _ = stepper.run(sample, start, stop)
            figure = Meter().add(outputs[stepper.blob], found).db
            if np.any(found != outputs[stepper.blob]) and not figure >= _LEAST_SQNR_DB:
                raise QuantizeError(
                    f"{reference.blame}: with ncnn's own cache, the output for the tokens "
                    f"{start}:{stop} has an SQNR of only {figure:.1f} dB. With --min-ncnn "
                    "20260526, the model does without that cache."
                )
