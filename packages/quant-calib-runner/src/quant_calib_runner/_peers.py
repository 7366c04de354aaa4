"""Talking to the other processes of a torch.distributed job, so that none is left waiting."""

import json
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ._errors import CalibrationError, warn

_PATIENCE = timedelta(days=7)
_GROUPS: "WeakKeyDictionary[dist.ProcessGroup, Any]" = WeakKeyDictionary()


def _patient_group(given: "dist.ProcessGroup | None") -> Any:
    """The same processes over gloo, whatever the job's own backend and timeout.

    NCCL takes no CPU tensors, and aborts a process that has waited ten minutes for a longer shard.
    """
    parent: Any = given or dist.group.WORLD
    if parent not in _GROUPS:
        ranks, is_part = dist.get_process_group_ranks(parent), parent is not dist.group.WORLD
        _GROUPS[parent] = dist.new_group(
            ranks, _PATIENCE, "gloo", use_local_synchronization=is_part
        )
    return _GROUPS[parent]


class Peers:
    """The processes that calibrate together. Alone, that is just this one."""

    def __init__(self, distributed: "bool | dist.ProcessGroup", device: torch.device) -> None:
        self._group = None if isinstance(distributed, bool) else distributed
        self.rank, self.count = 0, 1
        if distributed is False:
            return
        if not dist.is_available() or not dist.is_initialized():
            if os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
                warn(
                    "This process is one of several, but calibrates alone. Call "
                    "torch.distributed.init_process_group() first, or pass distributed=False."
                )
            return
        self.rank, self.count = dist.get_rank(self._group), dist.get_world_size(self._group)
        self._device = torch.device("cpu")
        if self.count > 1 and dist.is_gloo_available():
            self._group = _patient_group(self._group)
        elif "cpu:" not in str(dist.get_backend_config(self._group)):
            self._device = device

    def each(self, payload: bytes) -> Iterator[bytes]:
        """Every process's payload in the order of their ranks, with one in memory at a time."""
        if self.count == 1:
            yield payload
            return
        for source in range(self.count):
            size = torch.tensor([len(payload)], device=self._device)
            dist.broadcast(size, group=self._group, group_src=source)
            data = bytearray(payload if source == self.rank else int(size))
            local = torch.frombuffer(data, dtype=torch.uint8)
            dist.broadcast(sent := local.to(self._device), group=self._group, group_src=source)
            local.copy_(sent)
            yield bytes(data)

    def together(self, step: Callable[[], Any]) -> list[Any]:
        """Run `step`, and return every process's JSON result. If one fails, all raise."""
        if self.count == 1:
            return [step()]
        failure = None
        try:
            message = {"result": step()}
        except Exception as error:
            failure, message = error, {"error": f"{type(error).__name__}: {error}"}
        messages = [json.loads(data) for data in self.each(json.dumps(message).encode())]
        if failure:
            raise failure
        for rank, message in enumerate(messages):
            if "error" in message:
                raise CalibrationError(f"Process {rank} failed. {message['error']}")
        return [message["result"] for message in messages]
