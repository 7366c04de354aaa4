"""What the two configs say about the model's input."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._errors import QuantizeError, as_path, one_line, require_sizes
from .._support.extras import require_extra

_LIBRARIES = {
    "PackInputs": "mmpretrain",
    "PackClsInputs": "mmpretrain",
    "PackDetInputs": "mmdet",
    "PackSegInputs": "mmseg",
    "PackPoseInputs": "mmpose",
}


@dataclass(frozen=True)
class Config:
    title: str
    values: Mapping[str, Any]
    files: Sequence[Path] = ()

    def get(self, *keys: str) -> Any:
        """The value under these keys, or None where any is missing."""
        found: Any = self.values
        for key in keys:
            if isinstance(found, list | tuple) and found:  # mmagic has a dataloader a test set.
                found = found[0]
            found = found.get(key) if isinstance(found, Mapping) else None
        return found


def load_config(given: Any, argument: str) -> Config:
    if isinstance(given, str | os.PathLike):
        return load_config(_execute(as_path(f"--{argument.replace('_', '-')}", given)), argument)
    values = given.to_dict() if hasattr(given, "to_dict") else given
    if not isinstance(values, Mapping):
        kind = type(given).__name__
        raise QuantizeError(f"{argument} is a {kind}. Give a path, an mmengine.Config or a dict.")
    # mmengine heads the text of each file that it read, bases included, with its path.
    lines = str(getattr(given, "text", "")).splitlines()
    files = [Path(line) for line in lines if os.path.isfile(line)]  # noqa: PTH113
    name = getattr(given, "filename", None)
    return Config(str(name or argument), values, [*files, *map(Path, filter(None, [name]))])


def _execute(path: Path) -> Any:
    require_extra("mmdeploy", "mmengine", "Reading a config")
    import mmengine

    if not path.is_file():
        raise QuantizeError(f"There is no config {path}. Give the path of a .py file.")
    try:
        # `custom_imports` would need the library itself, and defines nothing that we use.
        return mmengine.Config.fromfile(path, import_custom_modules=False)
    except (Exception, SystemExit) as error:  # It is the user's own code.
        raise QuantizeError(
            f"Cannot load the config {path} ({type(error).__name__}: {one_line(error)}). Check it "
            "and each of its _base_ files. A base such as mmdet::... needs that library installed."
        ) from error


def kind_of(entry: Any) -> str:
    """The `type` of a transform or a dataset, without its scope or module."""
    kind = entry.get("type", "") if isinstance(entry, Mapping) else entry
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def datasets(dataset: Any) -> list[Mapping[str, Any]]:
    """The datasets within any wrappers, such as `ConcatDataset` and `RepeatDataset`."""
    if not isinstance(dataset, Mapping):
        return []
    inner = dataset.get("datasets") or [dataset.get("dataset")]
    return [leaf for part in inner for leaf in datasets(part)] or [dataset]


def find_pipeline(model: Config) -> list[Any]:
    candidates = [model.get("test_pipeline")]
    for loader in ("test_dataloader", "val_dataloader"):
        dataset = model.get(loader, "dataset")
        candidates += [
            x.get("pipeline") for x in (dataset, *datasets(dataset)) if isinstance(x, Mapping)
        ]
    found = [list(steps) for steps in candidates if steps and isinstance(steps, list | tuple)]
    if not found:
        raise QuantizeError(
            f"{model.title} has no test_pipeline, and no dataloader with a pipeline. Give the "
            "model's whole config, in the format of OpenMMLab 2.0."
        )
    # For mmpose, mmdeploy takes the dataloader's.
    return found[1] if len(found) > 1 and library_of(found[1]) == "mmpose" else found[0]


def library_of(pipeline: list[Any]) -> str | None:
    return next((_LIBRARIES[x] for x in map(kind_of, pipeline) if x in _LIBRARIES), None)


def input_size(deploy: Config) -> tuple[int, int] | None:
    """Width first."""
    if not isinstance(deploy.get("onnx_config"), Mapping):
        raise QuantizeError(f"{deploy.title} has no onnx_config. Give mmdeploy's config there.")
    if (shape := deploy.get("onnx_config", "input_shape")) is None:
        return None
    sizes = require_sizes(f"onnx_config.input_shape in {deploy.title}", shape)
    if len(sizes) != 2:
        raise QuantizeError(f"onnx_config.input_shape in {deploy.title} must be [width, height].")
    return sizes[0], sizes[1]
