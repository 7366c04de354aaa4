"""Convert one model from each of many families, and print a table. It fails if any is refused.

Give a folder to keep the exported models in, and any parts of names to try only those.
"""

import contextlib
import sys
import tempfile
import warnings
from pathlib import Path

import emulators
from quant_export_ncnn import QuantizeError, quantize, verify
from zoo_models import EXPORTERS, exported


def _runs_on(release: int, folder: str, data: Path) -> bool:
    try:
        found = verify(folder, data, emulators.command("x86", release))
    except QuantizeError as error:
        print(error, file=sys.stderr)
        return False
    if not found["matches"]:
        print(found, file=sys.stderr)
    return found["matches"]


def row(name: str, folder: Path) -> tuple[bool | None, str]:
    """Whether it converts, or None if torch cannot export it; and its line of the table."""
    library, model = name.split()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            path = exported(name, folder)
    except RuntimeError:
        return None, f"| {library} | `{model}` | torch cannot export it | | |"
    try:
        with tempfile.TemporaryDirectory() as out:
            data = path.with_suffix(".npz")
            report = quantize(path, data, out, effort="fast", target="cpu", prefer="size")
            release = report["needs_ncnn"]["release"]
            is_right = _runs_on(release, out, data)
    except QuantizeError as error:
        return False, f"| {library} | `{model}` | {str(error).replace(str(path), 'it')} | | |"
    check, layers = report["float_check"], report["layers"]
    assert check is not None
    share = sum(x["weights"] for x in layers if x["precision"] == "int8") / sum(
        x["weights"] for x in layers
    )
    needs = f"{release}" if is_right else f"{release}, and is wrong there"
    figures = f"{check['worst_sqnr_db']:.0f} dB | {share:.0%} | {needs}"
    return True, f"| {library} | `{model}` | {figures} |"


def main(folder: Path, *parts: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    print("| Library | Model | Float check | Weights in int8 | Needs ncnn |")
    print("|---|---|---|---|---|")
    results = []
    for name in (x for x in EXPORTERS if not parts or any(part in x for part in parts)):
        converts, line = row(name, folder)
        results += [] if converts is None else [converts]
        print(line, flush=True)
    print(f"\nOf the {len(results)} models that torch exports, {sum(results)} convert.")
    sys.exit(not all(results))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        main(Path(sys.argv[1] if sys.argv[1:] else scratch), *sys.argv[2:])
