"""What calibration tells its caller."""

from dataclasses import dataclass

from torch import Tensor

from quant_observers.search import SearchStep


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far collecting has come.

    A callback gets its own process's figures. A result has the counts of all processes and the
    times of the slowest.

    Attributes:
        samples: A batch counts as the length of its first input tensor, or of a list of inputs.
        data_seconds: Waiting for batches, and moving them to the device.
        compute_seconds: Running the model and its observers, until the device has finished.
    """

    batches: int = 0
    samples: int = 0
    data_seconds: float = 0.0
    compute_seconds: float = 0.0

    @property
    def samples_per_second(self) -> float:
        seconds = self.data_seconds + self.compute_seconds
        return self.samples / seconds if seconds else 0.0

    def __str__(self) -> str:
        return (
            f"{self.samples:,} samples in {self.batches:,} batches, "
            f"{self.samples_per_second:,.1f} samples/s "
            f"(data {self.data_seconds:.1f} s, compute {self.compute_seconds:.1f} s)"
        )


@dataclass(frozen=True, kw_only=True)
class QuantizerRange:
    """The outcome for one quantizer. A figure that its observer does not offer is None.

    Attributes:
        method: A histogram's method, or else the class name of the observer.
        scale: ``[1]`` or ``[channels]``, on the CPU. None if it saw no data.
        amax: The greatest magnitude that its grid holds.
        observed_amax: The greatest magnitude that it recorded.
        masked: How many values were taken for attention masks, and set no range.
        float_reason: Why it does not quantize, or None if it does.
    """

    method: str
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    amax: float | None = None
    observed_amax: float | None = None
    masked: int = 0
    float_reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class CalibrationReport(Progress):
    """The final `Progress`, and each quantizer's range by name. It prints as a table.

    Attributes:
        sqnr_db: Of the model's worst output against float: on the first batch, or on the samples
            that chose the `steps`. None if it was not measured, or the outputs cannot tell.
        steps: What the search tried.
    """

    ranges: dict[str, QuantizerRange]
    sqnr_db: float | None = None
    steps: tuple[SearchStep, ...] = ()

    def __str__(self) -> str:
        rows = [("Quantizer", "Method", "Observed", "Range", "")]
        for name, entry in self.ranges.items():
            figures = (entry.observed_amax, entry.amax)
            observed, amax = ("" if x is None else f"{x:.4g}" for x in figures)
            notes = [f"float: {entry.float_reason}"] if entry.float_reason else []
            notes += [f"{entry.masked:,} masked values"] if entry.masked else []
            rows.append((name, entry.method, observed, amax, "; ".join(notes)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += [
            f"{x.sqnr_db:5.1f} dB  {x.name}{'' if x.kept else ' (not kept)'}" for x in self.steps
        ]
        if self.sqnr_db is not None:
            lines.append(f"The output's SQNR against float is {self.sqnr_db:.1f} dB.")
        return "\n".join([*lines, super().__str__()])
