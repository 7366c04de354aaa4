"""A float PyTorch model: a module, a .pt2 file, or an image model's name or folder.

Its metadata, or else the first of the data, says what its inputs are.
"""

import copy
import inspect
import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from .._data.arrays import open_arrays
from .._data.dataset import to_array
from .._data.files import find_files, is_array_file
from .._data.yolo import SUFFIXES
from .._errors import QuantizeError, as_path, file_errors, one_line, require_sizes
from .._frontends.frontend import Opener
from .._frontends.metadata import Metadata
from .._frontends.torch.archive import load_program
from .._frontends.torch.describing import Results, metadata_of
from .._frontends.torch.frontend import open_float
from .._frontends.torch.pretrained import download, load_folder
from .._frontends.torch.tracing import Traced, float_copy, trace_float, trace_program
from .._ncnn.graph import Array
from .._ncnn.ports import format_shapes
from .._options import QuantizeArguments
from .._support.extras import require_extra
from .._support.hub import hub_name

_LABELS = {"labels", "label", "target", "targets"}
_MOST_PEEKED, _PEEKED_BYTES = 64, 2**26


def open_module(arguments: QuantizeArguments) -> tuple[Opener, Any]:
    """What opens the model, and the data, of which the first items have been read."""
    if arguments.inputs or arguments.outputs:
        raise QuantizeError(
            "--inputs and --outputs cut an ONNX file. Export the model, or give a submodule."
        )
    given, name = arguments.model, hub_name(arguments.model)
    path = Path(given) if isinstance(given, str | os.PathLike) else None
    if path and not name and not path.is_dir():
        return partial(
            open_float, partial(_of_archive, path), str(path), None, [path]
        ), arguments.data
    with file_errors():
        items, data = ([], None) if arguments.data is None else _peek(arguments.data)
        title = name or str(path or type(given).__name__)
        model = load_folder(download(name) if name else path, title) if path else float_copy(given)
    require_extra("torch", "onnxscript", title)
    metadata = metadata_of(model, _asked_size(arguments))
    if data is None and not metadata:
        raise QuantizeError("A PyTorch model needs data, also to find the shapes of its inputs.")
    is_of_transformers = hasattr(model, "main_input_name") and bool(path or not items)
    model = Results(model).eval() if is_of_transformers else model
    first = _inputs(model, items[0]) if items else _photo(arguments, metadata)
    every = [first, *(_inputs(model, item) for item in items[1:])]
    alike = [x for x in every if _ranks(x) == _ranks(first)]
    # torch takes a size of 1 for a fixed one, so the largest sample is traced.
    arrays = max(alike, key=lambda some: sum(math.prod(x.shape[-3:]) for x in some.values()))
    example = _one_sample(model, arrays)
    tensors = example.values() if isinstance(example, Mapping) else example
    dynamic = [
        [-axis % tensor.ndim for axis in range(1, tensor.ndim) if _varies(alike, key, -axis)]
        for key, tensor in zip(arrays, tensors, strict=True)
    ]
    names = model.names if isinstance(model, Results) else []
    names = names or (["logits"] if path and metadata and metadata.task == "classify" else [])
    export = partial(trace_float, model, example, dynamic, outputs=names)
    return partial(open_float, export, title, metadata, []), data


def _of_archive(path: Path, folder: Path) -> Traced:
    return trace_program(load_program(path, folder), folder)


def _ranks(arrays: Mapping[str | int, Array]) -> dict[str | int, int]:
    return {key: x.ndim for key, x in arrays.items()}


def _varies(items: Sequence[Mapping[str | int, Array]], key: str | int, axis: int) -> bool:
    """`axis` counts from the end, since the items may lack the batch axis."""
    return len({x[key].shape[axis] for x in items if x[key].ndim >= -axis}) > 1


def _peek(data: Any) -> tuple[list[Any], Any]:
    """The first items, or none if they are photos; and the data, whole."""
    if isinstance(data, str | os.PathLike):
        path = as_path("data", data)
        files = [] if path.suffix.lower() in SUFFIXES else find_files(path, _ignore)
        return _few(map(_stored, filter(is_array_file, files))), data
    if isinstance(data, Image.Image):
        return [], data
    if isinstance(data, Mapping) or hasattr(data, "__array__"):
        return [data], data
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise QuantizeError(f"The data is a {type(data).__name__}. Give a path or an iterable.")
    # A loader may draw other samples the second time, or none. And it may fill one buffer again.
    rest = iter(data)
    if not (items := _few(rest if isinstance(data, Sequence) else map(copy.deepcopy, rest))):
        raise QuantizeError("There are no samples in data. Give at least one.")
    whole = data if isinstance(data, Sequence) else itertools.chain(items, rest)
    inner = [x[0] if isinstance(x, tuple | list) and x else x for x in items]
    if isinstance(inner[0], str | os.PathLike | Image.Image):
        return _few(x for name in inner for x in _peek(name)[0]), whole
    return items, whole


def _few(items: Iterable[Any]) -> list[Any]:
    """Enough of them to show which sizes differ."""
    found, size = [], 0
    for item in items:
        found.append(item)
        size += sum(getattr(x, "nbytes", 0) for x in torch.utils._pytree.tree_leaves(item))
        if len(found) == _MOST_PEEKED or size > _PEEKED_BYTES:
            break
    return found


def _ignore(_: str) -> None:
    """The warning comes again when the data is read."""


def _stored(path: Path) -> dict[str, Array]:
    with open_arrays(path) as by_key:
        return {key: x.whole() for key, x in by_key.items()}


def _asked_shape(arguments: QuantizeArguments) -> list[int] | None:
    shape = arguments.shape
    given = next(iter(shape.values())) if isinstance(shape, Mapping) else shape
    if (size := given or arguments.crop or arguments.resize) is None:
        return None
    sizes = require_sizes("shape" if shape else "crop", size)
    return [1, 3, sizes[0], sizes[-1]] if len(sizes) < 3 else [1, *sizes][-4:]


def _asked_size(arguments: QuantizeArguments) -> list[int] | None:
    return (shape := _asked_shape(arguments)) and shape[2:]


def _photo(arguments: QuantizeArguments, metadata: Metadata | None) -> dict[str | int, Array]:
    if not (shape := _asked_shape(arguments) or (metadata and metadata.shape)):
        raise QuantizeError(
            "A PyTorch model does not say what size of photo it takes. Give crop=224, or "
            "shape=(1, 3, 224, 224)."
        )
    return {0: np.random.default_rng(0).random(shape, np.float32)}


def _inputs(model: torch.nn.Module, item: Any) -> dict[str | int, Array]:
    """An item's inputs, by name or by position, without such extras as a label."""
    parameters = inspect.signature(model.forward).parameters
    if isinstance(item, tuple | list) and item and isinstance(item[0], Mapping | tuple):
        item = item[0]
    if isinstance(item, Mapping):
        named = [key for key in parameters if key in item and key not in _LABELS]
        if named or len(item) > 1:
            found = {key: item[key] for key in named or item}
            return {key: to_array(x, f"{key!r} in the data") for key, x in found.items()}
        item = tuple(item.values())
    is_several = isinstance(item, tuple) or (isinstance(item, list) and hasattr(item[0], "ndim"))
    needed = [x for x in parameters.values() if x.default is x.empty and x.kind < x.VAR_POSITIONAL]
    values = item[: max(len(needed), 1)] if is_several else [item]
    return {index: to_array(x, "The first item of the data") for index, x in enumerate(values)}


def _one_sample(model: torch.nn.Module, arrays: Mapping[str | int, Array]) -> Any:
    """The first of a batch, of several samples that have a batch axis, or of one that lacks it."""
    failure = None
    indices: list[Any] = [np.newaxis]
    if all(x.ndim > 1 for x in arrays.values()):
        indices = [slice(1), 0, np.newaxis]
    for where in indices:
        taken = [x[where] for x in arrays.values()]
        tensors = [torch.tensor(x.astype("f") if x.dtype.kind == "f" else x) for x in taken]
        named = {k: x for k, x in zip(arrays, tensors, strict=True) if isinstance(k, str)}
        if where == 0 and any(len(x) > 1 for x in taken):
            continue
        try:
            with torch.no_grad():
                model(**named) if named else model(*tensors)
        except Exception as error:  # The model's own code may raise anything.
            failure = failure or error
        else:
            return named or tuple(tensors)
    raise QuantizeError(
        f"{type(model).__name__} does not run on the first of the data, which is "
        f"{format_shapes(x.shape for x in arrays.values())}: {one_line(failure)}. Give what its "
        "forward takes, with the batch as the first axis."
    ) from failure
