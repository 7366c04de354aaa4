"""Reads a .pt2 file. torch itself would unpickle parts of it, so it gets a copy without them."""

import ast
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from ..._errors import QuantizeError, one_line
from ..._support import limits

_AS_THEY_ARE = re.compile(
    r"archive_(format|version)|byteorder|\.data/\w+|data/(weights/weight|constants/tensor)_\d+"
)
_LISTS = re.compile(r"data/\w+/model_\w+_config\.json")
_GRAPH, _SAMPLES = "models/model.json", "data/sample_inputs/model.pt"
_ARITHMETIC = (ast.Expression, ast.Call, ast.Name, ast.Load, ast.keyword, ast.UnaryOp, ast.USub)


def load_program(path: Path, folder: Path) -> torch.export.ExportedProgram:
    if not path.is_file():
        raise QuantizeError(f"The model {path} does not exist. Give the path of a file.")
    try:
        _write_plain_copy(path, copy := folder / "plain.pt2")
        return torch.export.load(copy)
    except QuantizeError:
        raise
    except Exception as error:  # zipfile, json and torch raise all sorts on damaged files.
        raise QuantizeError(
            f"Cannot read {path}: {one_line(error, 120)}. Save it with torch.export.save, in "
            "torch 2.11 or later."
        ) from error


def _write_plain_copy(path: Path, copy: Path) -> None:
    with zipfile.ZipFile(path) as given, zipfile.ZipFile(copy, "w") as plain:
        if sum(x.file_size for x in given.infolist()) > limits.MODEL_BYTES:
            raise QuantizeError(f"{path} is past the limit of 2 GiB. Export the model in parts.")
        members = {name.partition("/")[2]: name for name in given.namelist()}
        if _GRAPH not in members or not any(map(_LISTS.fullmatch, members)):
            raise ValueError("it holds no exported program with plain weights")
        for name, member in members.items():
            if name == _GRAPH or _LISTS.fullmatch(name):
                contents = json.loads(given.read(member), object_hook=_without_code)
                plain.writestr(f"plain/{name}", json.dumps(contents))
            elif _AS_THEY_ARE.fullmatch(name):
                plain.writestr(f"plain/{name}", given.read(member))
        plain.writestr(f"plain/{_SAMPLES}", b"")


def _without_code(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("use_pickle"):
        raise ValueError("it holds pickled objects, which are never loaded")
    # torch evaluates the text of each dynamic size.
    for node in ast.walk(ast.parse(fields.get("expr_str", "0"), mode="eval")):
        is_name = not isinstance(node, ast.Name) or re.fullmatch(r"[A-Z]\w*|oo", node.id)
        is_value = isinstance(node, ast.Constant) and re.fullmatch(r"[\w.+-]+", str(node.value))
        if not (is_value or (isinstance(node, _ARITHMETIC) and is_name)):
            raise ValueError("one of its sizes is no arithmetic")
    return {**fields, "guards_code": []} if "guards_code" in fields else fields
