"""A module whose buffers survive what is done to models: casts, moves and inference mode."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ._errors import ObserverError


class Stateful(nn.Module):
    """Buffers are made outside inference mode and then only written in place.

    A tensor that was made in inference mode could not be used in training later.
    """

    _version = 1  # Of the state dict.
    _per_channel: tuple[str, ...] = ()  # The tensors that take their length from the data.

    def reset(self) -> None:
        raise NotImplementedError

    def _add_buffer(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> None:
        with torch.inference_mode(False):
            self.register_buffer(name, torch.zeros(shape, dtype=dtype))

    def _resize(self, channels: int) -> None:
        """Give each per-channel tensor this length. Those that change are zero."""
        for name in self._per_channel:
            old = getattr(self, name)
            if old is not None and len(old) != channels:
                self._replace(name, old, channels)

    def _replace(self, name: str, old: Tensor, channels: int) -> None:
        with torch.inference_mode(False):
            new = torch.zeros(channels, dtype=old.dtype, device=old.device)
            if isinstance(old, nn.Parameter):
                old.data, old.grad = new, None  # An optimizer may hold it already.
            else:
                setattr(self, name, new)

    def _move_to(self, device: torch.device) -> None:
        current = next(iter(self._buffers.values())).device  # type: ignore[union-attr]
        if current != device:
            with torch.inference_mode(False):
                # A model built on the meta device may have been given only its weights.
                self.to_empty(device=device) if current.type == "meta" else self.to(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_dtype(tensor: Tensor) -> Tensor:
            # `model.half()` would turn a scale of 1e-9 into 0, and a range of 1e5 into infinity.
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        was_meta = all(buffer.is_meta for buffer in self.buffers(recurse=False))
        super()._apply(keeping_dtype, recurse)  # type: ignore[no-untyped-call]
        if was_meta:
            self.reset()  # `to_empty` leaves garbage, which could pass for statistics.
        return self

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._check_version(local_metadata.get("version", 1), prefix)
        if self._per_channel and prefix + self._per_channel[0] in state_dict:
            self._resize(state_dict[prefix + self._per_channel[0]].numel())
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)

    def _check_version(self, version: int, prefix: str) -> None:
        if version > self._version:
            raise ObserverError(
                f"The state of {self._named(prefix)} has version {version}, and this "
                f"quant-observers reads up to {self._version}. Upgrade it."
            )

    def _named(self, prefix: str) -> str:
        return repr(prefix.rstrip(".")) if prefix else type(self).__name__
