"""A converted model on disk: a safetensors file, with one JSON header in its metadata."""

import json
import os
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ._computed import computed_names, fold
from ._errors import DbrError, listed
from ._int8.assemble import assemble
from ._int8.handler import Converted
from ._int8.manifest import VERSION, Manifest, check_version
from ._int8.weight import Int8Weight
from ._modules import copied, joined
from ._prepare import check_is_float
from ._watch.handler import handler_of

ModuleT = TypeVar("ModuleT", bound=nn.Module)
_FORMAT = "quant-dbr"
_NOT_IN_STATE = "not persistent:"  # Before the name of a buffer that only a model on meta lacks.


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a converted model, without pickle. The file is replaced whole, or not at all."""
    handler = handler_of(model, "save")
    if not isinstance(handler, Converted):
        raise DbrError(
            "save() takes a converted model. Call convert() first, or keep the prepared model's "
            "state_dict()."
        )
    state, buffers = handler.root.state_dict(keep_vars=True), handler.root.named_buffers()
    others = {_NOT_IN_STATE + name: x for name, x in buffers if name not in state}
    tensors, aliases = _unique({**state, **others})
    header = {"version": VERSION, "manifest": asdict(handler.manifest), "aliases": aliases}
    target = Path(path).resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
            with (partial := Path(folder, "model")).open("wb") as file:
                file.write(safetensors.torch.save(tensors, {_FORMAT: json.dumps(header)}))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
    except OSError as error:
        raise DbrError(
            f"Cannot write {path}: {error.strerror}. Give the path of a file that can be written."
        ) from error


def load(model: ModuleT, path: str | os.PathLike[str]) -> ModuleT:
    """Return the converted model that `save` wrote, without preparing or calibrating.

    Args:
        model: A float model that is built like the one that was prepared. Its weights may be any,
            and it is not changed. The result is on its device. It may be on the meta device, so
            that the float weights take no memory: the result is then on the CPU.
        path: The file.
    """
    check_is_float(model, "load", may_be_meta=True)
    with torch.inference_mode(False):
        manifest, state = _read(Path(path))
        root = copied(model)
        kept = (name for name in list(state) if name.startswith(_NOT_IN_STATE))
        buffers = {name.removeprefix(_NOT_IN_STATE): state.pop(name) for name in kept}
        _leave_meta(root, manifest, buffers)
        device = next((x for x in root.parameters() if not x.is_meta), torch.empty(0)).device
        weights = [
            Int8Weight(
                torch.empty(shape, dtype=torch.int8), torch.empty(shape[0], dtype=torch.float32)
            )
            for shape in manifest.weights
        ]
        try:
            for number, channels in manifest.equalized:
                weights[number].channel_scale = torch.empty(channels, dtype=torch.float32)
                if number in manifest.shifted:
                    weights[number].channel_shift = torch.empty(channels, dtype=torch.float32)
            for layer in manifest.computed:
                fold(root.get_submodule(layer))
            assemble(root, manifest, [weight.to(device) for weight in weights])
            root.load_state_dict(state)
        except (AttributeError, LookupError, RuntimeError) as error:
            raise DbrError(
                f"{path} is for another model than this {type(model).__name__}: {error} Build the "
                "float model as it was when it was prepared."
            ) from error
    return root  # type: ignore[return-value]


def _leave_meta(root: nn.Module, manifest: Manifest, buffers: dict[str, Tensor]) -> None:
    """Give memory to each tensor on the meta device, but for the weights that int8 replaces."""
    replaced = {x.names[0] for x in manifest.replaced if x.names == x.replaced}
    gone = {id(x) for name, x in root.named_parameters(remove_duplicate=False) if name in replaced}
    persistent = {id(x) for x in root.state_dict(keep_vars=True).values()}
    lacking = [
        joined(path, name)
        for path, module in root.named_modules()
        for name, x in vars(module).items()
        if isinstance(x, Tensor) and x.is_meta and name not in computed_names(module)
    ]
    for name, x in (*root.named_parameters(), *root.named_buffers()):
        if x.is_meta and id(x) not in persistent and name not in buffers:
            lacking.append(name)
        elif x.is_meta and id(x) not in gone:
            real = buffers[name] if name in buffers else torch.empty_like(x, device="cpu")
            is_parameter = isinstance(x, nn.Parameter)
            # In place, so that tied tensors stay tied.
            torch.utils.swap_tensors(x, nn.Parameter(real, False) if is_parameter else real)  # type: ignore[no-untyped-call]
    if lacking:
        raise DbrError(
            f"{listed(lacking)} are on the meta device, and not in the file. Build the model with "
            "accelerate.init_empty_weights(), which leaves only its parameters there."
        )


def _unique(state: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each tensor once, and for each further name of one, its first."""
    if others := [name for name, value in state.items() if not isinstance(value, Tensor)]:
        raise DbrError(
            f"The state dict has {listed(others)}, which are no tensors. Use torch.save()."
        )
    first = {id(tensor): name for name, tensor in reversed(state.items())}
    tensors = {
        name: state[name].detach().to("cpu", copy=True).contiguous() for name in first.values()
    }
    return tensors, {name: first[id(x)] for name, x in state.items() if name not in tensors}


def _read(path: Path) -> tuple[Manifest, dict[str, Tensor]]:
    if not path.is_file():
        raise DbrError(f"There is no file {path}. Give the path that save() wrote.")
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_FORMAT])
            check_version(header["version"], str(path))
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        state |= {name: state[first] for name, first in header["aliases"].items()}
        return Manifest.from_json(header["manifest"]), state
    except DbrError:
        raise
    except OSError as error:
        raise DbrError(f"Cannot read {path}: {error}") from error
    except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise DbrError(
            f"{path} is damaged, or was not written by save(). Convert and save the model again."
        ) from error
