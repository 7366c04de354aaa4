"""Keeps what is private out of a report, which users pass on: local paths, and commands."""

import copy
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from .schema import Report

_LABEL = re.compile(r"[\w.+-]* #[0-9a-f]{4}")


def without_local_paths(report: Report, read: Iterable[Path]) -> Report:
    """A copy in which each file or folder that was `read` has only its own name."""
    homes = {path.parent for path in read}
    spellings = {x for home in homes for x in (home, home.absolute(), home.resolve())}
    folders = {str(x) for home in spellings for x in (home, *home.parents) if x.name}
    # The longest first. A relative one counts only at the start of a word, unlike in a node's name.
    parts = (re.split(r"[/\\]", folder) for folder in sorted(folders, key=len, reverse=True))
    either = "|".join(r"[/\\]+".join(map(re.escape, some)) for some in parts)
    pattern = re.compile(rf"(?<![\w./\\])(?:\.[/\\])?(?:{either})[/\\]+(?=[^\s/\\])")

    def plain(text: str) -> str:
        return pattern.sub("", text) if folders else text

    report = copy.deepcopy(report)
    report["model"], report["warnings"] = plain(report["model"]), [*map(plain, report["warnings"])]
    for entry in (
        report["verification"],
        report["calibration"],
        report["comparison"],
        *report["devices"],
    ):
        if entry:
            entry["data"] = plain(entry["data"])
    return report


def command_label(command: str) -> str:
    """Its program, and four digits that tell it from other commands. The rest may hold a password.

    The digits are too few to confirm a guess at that password.
    """
    if _LABEL.fullmatch(command):
        return command
    program = re.match(r"""\s*(?:"([^"]*)"|'([^']*)'|(\S*))""", command)
    name = re.split(r"[/\\]", "".join(program.groups("")) if program else "")[-1]
    digits = hashlib.sha256(command.encode(errors="replace")).hexdigest()[:4]
    return re.sub(r"[^\w.+-]", "", name) + f" #{digits}"
