"""`compare` for two output folders: the report is of the second, with the first beside it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from .._data.fitting import Sample
from .._errors import QuantizeError
from .._measure.judge import Judge, Score
from .._options import CompareArguments
from .._report.schema import FILE_NAME, Alternative, Comparison
from .comparison import scored
from .measure import Measurement
from .run import WrittenModel

_TARGET = "armv8.2"


def output_folders(first: Path, second: Path) -> list[WrittenModel]:
    """Both as written models, or none if neither is a folder."""
    if not (first.is_dir() or second.is_dir()):
        return []
    if lacking := [x for x in (first, second) if not (x / FILE_NAME).is_file()]:
        raise QuantizeError(
            f"{lacking[0]} is no folder that `quant-ncnn quantize` wrote. Give two such folders, "
            "or a float and an int8 .param file."
        )
    a, b = WrittenModel(first), WrittenModel(second)
    if (a.inputs, a.outputs, a.recipe) != (b.inputs, b.outputs, b.recipe):
        raise QuantizeError(
            f"{first} and {second} differ in their inputs, outputs or preprocessing. Give two "
            "results for one model."
        )
    return [a, b]


def with_their_preprocessing(
    arguments: CompareArguments, rivals: Sequence[WrittenModel]
) -> CompareArguments:
    if not (recipe := rivals[0].recipe) or arguments.photo_options():
        return arguments
    size = (recipe.height, recipe.width) if recipe.height and recipe.width else None
    channels = 1 if recipe.channels == "GRAY" else 3
    shape = size and ((1, channels, *size) if recipe.layout == "CHW" else (1, *size, channels))
    return replace(
        arguments,
        shape=arguments.shape or shape,
        resize=recipe.resize,
        crop=size if recipe.fit == "crop" else None,
        letterbox=recipe.fit == "letterbox",
        mean=recipe.mean,
        std=recipe.std,
        bgr=recipe.channels == "BGR",
        resample=recipe.resample,
    )


class SideBySide:
    """Scores the first of the `rivals`, if there are any, on the samples that pass by."""

    def __init__(self, judge: Judge, rivals: Sequence[WrittenModel]) -> None:
        self._judge, self._rivals = judge, rivals
        self._score: Score | None = None

    def watching(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        if not self._rivals:
            yield from samples
            return
        conversion, param = self._judge.conversion, self._rivals[0].file("model.param")
        order = self._rivals[0].graph(param).in_order(conversion.model.output_blobs)
        net = conversion.net.engine.load_ncnn(param, str(param))
        for sample in samples:
            actual = net.run(conversion.model.feed(sample), order, sample.name)
            expected = conversion.model.run(conversion.net, sample)
            score = self._judge.score(sample, expected, actual, thorough=False)
            if self._score:
                self._score.absorb(score)
            self._score = self._score or score
            yield sample

    def comparison(self, second: Measurement) -> Comparison | None:
        if not self._score:
            return None
        models = [*map(self._alternative, self._rivals, (self._score, second.score))]
        count = next(iter(self._score.outputs.values())).samples
        return Comparison(data=second.test.title, samples=count, target=_TARGET, models=models)

    def _alternative(self, written: WrittenModel, score: Score) -> Alternative:
        size, work = written.file("model.bin").stat().st_size, written.estimates.get(_TARGET)
        names = [x.folder.resolve().name for x in self._rivals]
        index = self._rivals.index(written)
        name = names[index] if names[0] != names[1] else ("the first", "the second")[index]
        return {**scored(name, self._judge, score, size), "work": work.int8_work if work else None}
