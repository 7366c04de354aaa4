"""Loads and runs the network. cpp/spec.h explains the fields of bundle.json."""

from __future__ import annotations

import json
import operator
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ncnn
import numpy as np

from .pixels import Array, Placement, as_rgb, place, prepare
from .results import Result, decode

HOME = Path(__file__).parents[2]
_MOST_AXES = 4
_OPERATORS: dict[str, Any] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv},
    **{"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le},
    **{">=": operator.ge, "quotient": operator.floordiv, "modulo": operator.mod},
    **{"fmin": min, "fmax": max, "among": lambda x, *choices: x in choices},
}


class Model:
    """A wrong file or input is a ValueError that says why.

    Args:
        files: The folder with model.param and model.bin, or the contents of those two.
        threads: By default, ncnn chooses.
    """

    def __init__(self, files: str | Path | tuple[bytes, bytes] = HOME, threads: int = 0) -> None:
        self.spec = json.loads((HOME / "bundle.json").read_bytes())
        self._memory, self.net = ncnn.PoolAllocator(), ncnn.Net()
        self.net.opt.num_threads = threads or self.net.opt.num_threads
        if isinstance(files, tuple):
            with tempfile.TemporaryDirectory() as folder:  # Old releases read only files.
                Path(folder, "model.param").write_bytes(files[0])
                Path(folder, "model.bin").write_bytes(files[1])
                self._load(Path(folder))
        else:
            self._load(Path(files))
        self.reset()

    def _load(self, folder: Path) -> None:
        for kind, load in (("param", self.net.load_param), ("bin", self.net.load_model)):
            data = (path := folder / f"model.{kind}").read_bytes()
            data = data.replace(b"\r", b"") if kind == "param" else data
            if zlib.adler32(data) != self.spec[f"{kind}_checksum"]:
                raise ValueError(
                    f"{path.name} is damaged, or is not the one that this code was written for. "
                    "Copy all files of one bundle."
                )
            if load(str(path)):
                release = self.spec["needs_ncnn"]
                raise ValueError(f"This ncnn cannot load the model. It needs {release} or later.")

    def reset(self) -> None:
        """Forget the states, to start another stream."""
        self._states: dict[str, Any] = {}
        self._shapes: dict[str, list[int]] = {}
        for port in (x for x in self.spec["inputs"] if x["state"] and x["blob"]):
            self._shapes[port["name"]] = shape = [max(size, 0) for size in port["shape"]]
            if port["if_empty"] != "computed":
                self._states[port["name"]] = _as_mat(port, np.zeros(shape))

    def __del__(self) -> None:
        self._states = {}  # Before the memory that they lie in.

    def prepare(self, pixels: Array, nv21: bool = False) -> Array:
        """The input that `run` makes of a picture."""
        if not self.spec["photos"]:
            raise ValueError("The model was calibrated on arrays, so it takes no pictures.")
        tensor = prepare(self.spec["photos"], as_rgb(pixels, nv21))
        return tensor[None] if len(self.spec["inputs"][0]["shape"]) == 4 else tensor

    def run(self, given: Array | Mapping[str, Array], nv21: bool = False) -> Result:
        """The result for a picture, or for inputs by name. A state left out is the last run's.

        A picture is uint8 ``[height, width, 3 or 4]``, or ``[height * 3 / 2, width]`` in NV21.
        """
        if isinstance(given, Mapping):
            inputs = {name: np.asarray(x) for name, x in given.items()}
            tensors = self._infer(inputs)
            *_, a, b, c = (1, 1, 1, *inputs.get(self.spec["inputs"][0]["name"], np.ones(1)).shape)
            width, height = (b, a) if c in (1, 3) and a not in (1, 3) else (c, b)
            placement = Placement(width, height, width, height)
        else:
            rgb = as_rgb(given, nv21)
            tensors = self._infer(inputs := {self.spec["inputs"][0]["name"]: self.prepare(rgb)})
            placement = place(self.spec["photos"], rgb.shape[1], rgb.shape[0])
        ordered = [inputs.get(port["name"]) for port in self.spec["inputs"]]
        return decode(self.spec["task"], ordered, tensors, placement)

    def _check(self, inputs: Mapping[str, Array]) -> None:
        """Refuse inputs on which the model would be wrong."""
        every = self.spec["inputs"]
        ports = {x["name"]: x for x in every if x["blob"] and not (x["state"] and x["if_empty"])}
        for name in inputs.keys() - ports.keys():
            raise ValueError(f"The model takes no {name!r}.")
        for name in ports.keys() - inputs.keys() - self._shapes.keys():
            raise ValueError(f"The input {name!r} is missing.")
        for name, x in inputs.items():
            wanted, least = ports[name]["shape"], 0 if ports[name]["if_empty"] else 1
            if x.ndim != len(wanted) or not all(
                x.shape[axis] == size if size >= 0 else x.shape[axis] >= least
                for axis, size in enumerate(wanted)
            ):
                shown = str(wanted).replace("-1", "?")
                raise ValueError(f"{name!r} is {list(x.shape)}, and the model takes {shown}.")
        shapes = {**self._shapes, **{name: list(x.shape) for name, x in inputs.items()}}

        def value(term: Any) -> Any:
            if not isinstance(term, list):
                return term
            if term[0] in _OPERATORS:
                return _OPERATORS[term[0]](*map(value, term[1:]))
            name = every[term[1]]["name"]
            if term[0] == "size":
                return shapes[name][term[2]]
            return inputs[name].min() if term[0] == "least" else inputs[name].max()

        for text, term in self.spec["conditions"]:
            if not value(term):
                name = every[0]["name"]
                raise ValueError(
                    f"The model is right only where {text}, and {name!r} is {shapes[name]}."
                )

    def _infer(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        self._check(inputs)
        extractor = self.net.create_extractor()
        if hasattr(extractor, "set_kvcache_allocator"):
            extractor.set_kvcache_allocator(self._memory)
        for port in self.spec["inputs"]:
            if (name := port["name"]) in inputs or name in self._states:
                mat = _as_mat(port, inputs[name]) if name in inputs else self._states[name]
                extractor.input(port["blob"], mat)

        def extract(blob: str, as_it_is: bool = False) -> Any:
            status, mat = extractor.extract(blob, int(as_it_is))
            if status:
                raise RuntimeError(f"ncnn failed to compute {blob!r}. It may be out of memory.")
            return mat

        tensors = {x["name"]: _as_array(x, extract(x["blob"])) for x in self.spec["outputs"]}
        for port in (x for x in self.spec["inputs"] if x["name"] in self._shapes):
            if port["if_empty"] != "computed" or port["name"] not in self._states:
                mat = extract(port["state"], port["if_empty"] == "fed")
                self._shapes[port["name"]] = _shape_of(port, mat)
                is_cache = bool(port["if_empty"])
                self._states[port["name"]] = (
                    mat if is_cache else _as_mat(port, _as_array(port, mat))
                )
        return tensors


def _as_mat(port: Mapping[str, Any], array: Array) -> Any:
    """A Mat lacks the batch axis, and has its first axes merged if there are more than four."""
    array = array.astype(np.int32 if port["is_int32"] else np.float32)
    array = np.where(array < 0, array + port["table_rows"], array) if port["table_rows"] else array
    array = np.atleast_1d(
        array if port["dropped_axis"] < 0 else array.squeeze(port["dropped_axis"])
    )
    if array.ndim > _MOST_AXES:
        array = array.reshape(-1, *array.shape[1 - _MOST_AXES :])
    if not array.size:
        return ncnn.Mat(array.shape[::-1])
    values = np.ascontiguousarray(array).view(np.float32)  # A Mat does not keep its array alive.
    return ncnn.Mat(values).clone()


def _shape_of(port: Mapping[str, Any], mat: Any) -> list[int]:
    """The port's shape, with each free size taken from the Mat."""
    shape = list(port["shape"])
    sizes = [mat.w, mat.h, mat.d if mat.dims == 4 else mat.c, mat.c][: mat.dims] + [1] * len(shape)
    axes = [axis for axis in reversed(range(len(shape))) if axis != port["dropped_axis"]]
    if shape.count(-1) > 1 or port["if_empty"]:
        for own, axis in enumerate(axes):
            shape[axis] = sizes[own] if shape[axis] < 0 else shape[axis]
    return shape


def _as_array(port: Mapping[str, Any], mat: Any) -> Array:
    values = np.zeros(0, np.float32) if mat.empty() else np.array(mat)
    return values.reshape(_shape_of(port, mat))
