"""Batches as nested structures: moving them, counting them and telling them apart."""

import copy
import dataclasses
import zlib
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


def is_dataclass(thing: object) -> bool:
    return dataclasses.is_dataclass(thing) and not isinstance(thing, type)


def fields_of(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def to_device(batch: Any, device: torch.device) -> Any:
    """A batch of the same types, with its tensors and numpy arrays as tensors on `device`."""
    if _is_numeric_array(batch):
        return torch.as_tensor(batch.copy(), device=device)  # The array may be read-only.
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            moved[key] = to_device(value, device)
        return moved
    if callable(getattr(batch, "to", None)):  # Also PackedSequence, of which a part must stay.
        return batch.to(device)
    if isinstance(batch, tuple | list):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if is_dataclass(batch):
        twin = copy.copy(batch)
        for name, value in fields_of(batch).items():
            object.__setattr__(twin, name, to_device(value, device))  # It may be frozen.
        return twin
    return batch


def leaves(batch: Any) -> Iterator[Any]:
    if is_dataclass(batch):
        batch = fields_of(batch)
    if isinstance(batch, Mapping | tuple | list):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from leaves(item)
    else:
        yield torch.as_tensor(batch.copy()) if _is_numeric_array(batch) else batch


def tensors(batch: Any) -> list[Tensor]:
    """The dense tensors in `batch` that hold any values."""
    found = (leaf for leaf in leaves(batch) if isinstance(leaf, Tensor))
    return [t for t in found if t.layout == torch.strided and not t.is_nested and t.numel()]


def sample_count(inputs: list[Any]) -> int:
    """How many samples the model's arguments hold."""
    first = inputs[0] if inputs else None
    if isinstance(first, torch.nn.utils.rnn.PackedSequence):
        return int(first.batch_sizes[0])
    if isinstance(first, list | tuple) and _are_samples(first):
        return len(first)
    return next((len(tensor) for tensor in tensors(inputs) if tensor.ndim), 1)


def is_blank(inputs: list[Any]) -> bool:
    """Whether the model's arguments are only zeros and black images, normalised or not."""
    found = tensors(inputs)
    return bool(found) and all(not tensor.any() or _is_black(tensor) for tensor in found)


def fingerprint(batch: Any, previous: int = 0) -> int | None:
    """A checksum of the contents, or None if the batch holds nothing that we can look into."""
    parts: list[object] = [x for x in leaves(batch) if isinstance(x, str | bytes | int | float)]
    for tensor in tensors(batch):
        raw = tensor.detach().flatten().contiguous().view(torch.uint8)
        # The sum sees every byte, and the sample sees their order. Both are exact on any device.
        parts += [tuple(tensor.shape), int(raw.sum()), raw[:: len(raw) // 256 | 1].tolist()]
    return zlib.crc32(repr(parts).encode(), previous) if parts else None


def _is_numeric_array(thing: Any) -> bool:
    return type(thing).__name__ in ("ndarray", "memmap") and thing.dtype.kind in "biuf"


def _are_samples(items: list[Any] | tuple[Any, ...]) -> bool:
    """Whether these are texts, or images without a batch axis, as detection models take them."""
    return all(isinstance(x, str) or (isinstance(x, Tensor) and x.ndim == 3) for x in items)


def _is_black(images: Tensor) -> bool:
    if images.ndim != 4 or not images.is_floating_point() or images[0].numel() <= 4:
        return False
    corners = (images[:1, :, :1, :1], images[:1, :1, :1, :])  # Channels first, and last.
    return any(c.numel() <= 4 and (c <= 0).all() and (images == c).all() for c in corners)
