"""Reads the text files that users edit: lists, labels, configs, .param files and tables."""

import codecs
import re
from pathlib import Path

from . import limits


class NotTextError(ValueError):
    """The file holds binary data."""


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with its byte order mark, with plain line feeds. Others are a ValueError."""
    if (size := path.stat().st_size) > limits.UNSTREAMED_BYTES:
        raise ValueError(f"it has {size:,} bytes, and the limit for a text file is 1 GiB")
    data = path.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not is_wide and b"\0" in data:
        raise NotTextError("it is not a text file in UTF-8")
    try:
        text = data.decode("utf-16" if is_wide else "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not in UTF-8; save the file as UTF-8") from None
    return re.sub(r"\r+\n?", "\n", text.replace("\ufeff", "")).rstrip("\x1a")
