"""Text files as editors save them: list files, .param files and tables."""

import codecs
import re
from pathlib import Path

from . import limits


class TooLargeError(ValueError):
    pass


def read_text(path: Path) -> str:
    """With plain line feeds. A ValueError says that it is no text."""
    with path.open("rb") as file:
        start = file.read(4096)
        wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if (size := path.stat().st_size) > limits.UNSTREAMED_BYTES:
            raise TooLargeError(f"it has {size:,} bytes, and the limit for a text file is 1 GiB")
        if b"\0" in start and not wide:
            raise ValueError("it is not a text file")
        data = start + file.read()
    try:
        text = data.decode("utf-16" if wide else "utf-8")
    except UnicodeDecodeError:
        # A wrong guess is harmless: the names match nothing, and the error shows them.
        text = data.decode("cp1252", errors="replace")
    return re.sub(r"\r+\n?", "\n", text.replace("\ufeff", "")).rstrip("\x1a")
