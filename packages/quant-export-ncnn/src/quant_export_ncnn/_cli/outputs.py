"""Show and save the outputs of `quant-ncnn run`."""

import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from .._errors import QuantizeError, file_errors
from .._ncnn.graph import Array
from .._ncnn.ports import format_shape
from .._support.output import publish

_TOP = 5


def describe_output(array: Array) -> str:
    """The greatest values of a vector, with their indices; the range of anything else."""
    values = array.squeeze()
    if values.ndim == 1:
        top = np.argsort(-values, kind="stable")[:_TOP]
        facts = "top " + ", ".join(f"{index}: {values[index]:.4g}" for index in top)
    else:
        facts = f"min {values.min():.4g}, mean {values.mean():.4g}, max {values.max():.4g}"
    return f"{format_shape(array.shape)}  {facts}"


def save_outputs(results: Sequence[Mapping[str, Array]], path: Path) -> None:
    with file_errors(), tempfile.TemporaryDirectory() as folder:
        # Not numpy.savez, to which an output named "file" would be an argument.
        with zipfile.ZipFile(Path(folder, path.name), "w") as archive:
            for key in results[0]:
                if len({outputs[key].shape for outputs in results}) > 1:
                    raise QuantizeError(
                        f"The output {key!r} differs in shape from sample to sample, so --save "
                        "cannot stack it. Run the samples one at a time."
                    )
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, np.stack([outputs[key] for outputs in results]))
        publish({path: Path(folder, path.name)})
