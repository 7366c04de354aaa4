"""Saving a run as it goes, so that it can go on from there after an interruption."""

import os
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from . import _files
from ._batches import fingerprint
from ._errors import CalibrationError
from ._peers import Peers
from ._sites import Sites
from ._tally import Tally

_SECONDS_BETWEEN_SAVES = 60.0


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str], sites: Sites, peers: Peers) -> None:
        self._path, self._sites = Path(path), sites
        if peers.count > 1:
            self._path = self._path.with_stem(f"{self._path.stem}-{peers.rank}-of-{peers.count}")
        self._checksum = 0
        self._saved_at = time.monotonic()

    def resume(self, batches: Iterator[tuple[int, Any]]) -> Tally:
        """Load the saved statistics, if any, and pass over the batches that they came from."""
        if not self._path.exists():
            fresh = Tally()
            self.save(fresh)  # A path that cannot be written should fail now, not in an hour.
            return fresh
        try:
            run = _files.read(self._sites, self._path)["run"]
            checksum, tally = run["checksum"], Tally.from_json(run)
        except (KeyError, TypeError):
            raise CalibrationError(
                f"{self._path} holds statistics, but is no checkpoint. Give checkpoint= another "
                "path, or open the file with load_stats()."
            ) from None
        for _, batch in islice(batches, tally.progress.batches):
            self.note(batch)
        if checksum != self._checksum:
            raise CalibrationError(
                f"The data does not begin with the {tally.progress.batches} batches that "
                f"{self._path} was collected from. Give them in the same order and without random "
                "transforms, or delete that file to start again."
            )
        return tally

    def note(self, batch: Any) -> None:
        self._checksum = fingerprint([batch, "end"], self._checksum) or 0

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES

    def save(self, tally: Tally) -> None:
        _files.write(self._sites, self._path, run={**asdict(tally), "checksum": self._checksum})
        self._saved_at = time.monotonic()

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
