"""Tells the name of a model on huggingface.co from a path."""

import os
import re
from pathlib import Path

PREFIX = "hf-hub:"  # As timm writes it. It makes a name of what could be a path.
_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE = re.compile(
    r".*\.(onnx|ort|param|bin|pt2?|pth|ckpt|torchscript|safetensors|tflite|h5|keras|json)",
    re.IGNORECASE,
)


def hub_name(model: object) -> str | None:
    """The name, if the model is given by one. A mistyped path must not be sent to the hub."""
    if not isinstance(model, str):
        return None
    if model.startswith(PREFIX):
        return model.removeprefix(PREFIX)
    is_local = _FILE.fullmatch(model) or os.path.lexists(Path(model).parent)
    return model if _NAME.fullmatch(model) and not is_local else None
