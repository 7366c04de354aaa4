"""The package's folders keep to their order, and ncnn's numbers to one of them."""

import ast
from pathlib import Path

import quant_export_ncnn

PACKAGE = Path(quant_export_ncnn.__file__).parent
# Each imports only from those after it.
ORDER = [
    *("__init__", "_cli", "_api", "_mmdeploy", "_pipeline", "_search", "_scales", "_measure"),
    *(
        "_tasks",
        "_int8",
        "_frontends",
        "_model",
        "_data",
        "_runtime",
        "_ncnn",
        "_report",
        "_options",
    ),
    *("_support", "_errors"),
]
TREES = {
    file.relative_to(PACKAGE).with_suffix("").parts: ast.parse(file.read_text())
    for file in PACKAGE.rglob("*.py")
}


def nodes(kind):
    return ((path, x) for path in TREES for x in ast.walk(TREES[path]) if isinstance(x, kind))


def test_no_folder_imports_from_one_above_it():
    assert {path[0] for path in TREES} == set(ORDER)
    imports = [
        (path, (*path[: -x.level], *(x.module or name.name).split("."))[0])
        for path, x in nodes(ast.ImportFrom)
        for name in x.names
        if x.level
    ]
    assert len(imports) > 100
    assert [(path, to) for path, to in imports if ORDER.index(to) < ORDER.index(path[0])] == []


def test_few_modules_lie_loose():
    assert len([path for path in TREES if len(path) == 1]) <= 8


def test_numeric_params_appear_only_beside_the_file_format():
    raw = {"integer", "number", "numbers", "with_params", "Layer"}
    calls = (
        (path, getattr(x.func, "attr", getattr(x.func, "id", ""))) for path, x in nodes(ast.Call)
    )
    assert {path[0] for path, name in calls if name in raw} == {"_ncnn"}
