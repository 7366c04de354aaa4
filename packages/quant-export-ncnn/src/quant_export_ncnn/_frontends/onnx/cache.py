"""Conversions that passed the float check, so that a run with other options need not convert."""

import contextlib
import hashlib
import os
import pickle
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from platformdirs import user_cache_path

from ..._data.fitting import Sample
from .read.source import Source
from .translation import Translation

_VARIABLE, _SUFFIX = "QUANT_NCNN_CACHE", ".translation"
_MOST_BYTES = 2**30
_CONVERTERS = ("pnnx", "ncnn", "onnx", "onnx-ir", "onnxruntime")


class CacheEntry:
    """The cache only saves time, so one that cannot be read or written counts as empty."""

    def __init__(self, source: Source, samples: Sequence[Sample]) -> None:
        folder = os.environ.get(_VARIABLE, user_cache_path("quant-ncnn"))
        self._path = Path(folder, _key(source, samples) + _SUFFIX) if folder else None

    def read(self) -> Translation | None:
        if self._path:
            with contextlib.suppress(OSError):
                stored = memoryview(self._path.read_bytes())
                if hashlib.sha256(stored[32:]).digest() == stored[:32]:
                    self._path.touch()
                    return pickle.loads(stored[32:])  # type: ignore[no-any-return]
        return None

    def write(self, made: Translation) -> None:
        if not self._path or len(data := pickle.dumps(made)) > _MOST_BYTES:
            return
        with contextlib.suppress(OSError):
            (folder := self._path.parent).mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as name:
                with Path(name, "new").open("wb") as file:
                    file.writelines([hashlib.sha256(data).digest(), data])
                Path(file.name).replace(self._path)
            total = 0
            for path in sorted(folder.glob(f"*{_SUFFIX}"), key=lambda x: -x.stat().st_mtime):
                if (total := total + path.stat().st_size) > _MOST_BYTES:
                    path.unlink()


def _key(source: Source, samples: Sequence[Sample]) -> str:
    """Of all that a conversion depends on. A git install has no version, so our code counts."""
    digest = hashlib.sha256()
    for path in (source.copy, *sorted(Path(__file__).parents[2].rglob("*.py"))):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    names = source.real_names, [(x.node, x.weight, x.output) for x in source.origins]
    data = [(x.shapes, x.checksum) for x in samples]
    versions = [*map(version, _CONVERTERS)]
    digest.update(repr((source.signature, source.resizes, names, data, versions)).encode())
    return digest.hexdigest()
