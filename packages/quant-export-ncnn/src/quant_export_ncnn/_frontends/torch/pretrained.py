"""An image model of timm or of Hugging Face's transformers, by its name or from its folder.

Only JSON and safetensors are read, so no code of the model's runs and nothing is unpickled.
"""

import contextlib
import importlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..._errors import QuantizeError, one_line
from ..._support.extras import require_extra

CONFIG, PROCESSOR, _WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"
_INDEX = f"{_WEIGHTS}.index.json"


def download(name: str) -> Path:
    """The folder in Hugging Face's cache, with the files that `load_folder` reads."""
    require_extra("timm" if name.startswith("timm/") else "transformers", "huggingface_hub", name)
    from huggingface_hub import errors, hf_hub_download

    def fetch(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(name, file))
        except errors.EntryNotFoundError as error:
            if isinstance(error, errors.LocalEntryNotFoundError) and file == CONFIG:
                raise
            return None

    try:
        with _quiet("huggingface_hub"):
            if not (config := fetch(CONFIG)):
                raise QuantizeError(f"{name} has no {CONFIG}. Give a timm or a transformers model.")
            if _library(read_json(config), name) == "transformers":
                fetch(PROCESSOR)
            if not fetch(_WEIGHTS) and (index := fetch(_INDEX)):
                for part in sorted({*read_json(index).get("weight_map", {}).values()}):
                    fetch(part)
    except (OSError, ValueError, RuntimeError) as error:
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise QuantizeError(
                f"There is no file {name}, and huggingface.co gives no model of that name. Check "
                "its spelling. For a private or a gated one, log in with `hf auth login`."
            ) from error
        raise QuantizeError(
            f"Cannot download {name} from huggingface.co: {one_line(cause, 120)}. Check the "
            "network, or give a folder with the model's files."
        ) from error
    return config.parent


def read_json(path: Path) -> dict[str, Any]:
    try:
        if not isinstance(found := json.loads(path.read_bytes()), dict):
            raise ValueError("it is no object")
    except ValueError as error:
        raise QuantizeError(f"Cannot read {path}: {one_line(error)}. Download it again.") from error
    return found


def _library(config: dict[str, Any], title: str) -> str:
    if "architecture" not in config and "model_type" not in config:
        raise QuantizeError(f"{title} is neither timm's nor transformers'. Export it to ONNX.")
    library = "timm" if "architecture" in config else "transformers"
    require_extra(library, library, title)
    return library


def load_folder(folder: Path, title: str) -> nn.Module:
    library = _library(config := read_json(folder / CONFIG), title)
    if not (folder / _WEIGHTS).is_file() and not (folder / _INDEX).is_file():
        raise QuantizeError(
            f"{title} has no {_WEIGHTS}, and pickled weights are never loaded. If you trust them, "
            "load the model in Python and give the module to quantize()."
        )
    module = importlib.import_module(library)
    try:
        with _quiet(library):
            if library == "timm":
                model: nn.Module = module.create_model(f"local-dir:{folder}", pretrained=True)
            else:
                model = _of_transformers(module, folder, config, title)
    except QuantizeError:
        raise
    except Exception as error:  # Each library raises all sorts on files that do not fit.
        raise QuantizeError(
            f"{library} cannot load {title}: {one_line(error)}. Upgrade it, or download the files "
            "again."
        ) from error
    return model.float().eval()


def _of_transformers(library: Any, folder: Path, config: dict[str, Any], title: str) -> nn.Module:
    [name, *_] = config.get("architectures") or ["AutoModel"]
    if "auto_map" in config and not hasattr(library, name):
        raise QuantizeError(
            f"{title} needs code of its own, which is never run here. If you trust it, load the "
            "model in Python and give the module to quantize()."
        )
    library.utils.logging.disable_progress_bar()
    safe = {"use_safetensors": True, "trust_remote_code": False, "local_files_only": True}
    model, found = getattr(library, name).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **safe
    )
    if model.main_input_name != "pixel_values":
        raise QuantizeError(f"{title} is no image model. Export it with `optimum-cli export onnx`.")
    if missing := sorted(found["missing_keys"]):  # They would be random, with only a line of log.
        raise ValueError(f"its weights lack {missing[0]}")
    return model  # type: ignore[no-any-return]


@contextlib.contextmanager
def _quiet(library: str) -> Iterator[None]:
    level = (logger := logging.getLogger(library)).level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
