"""The package's folders keep to their order, and ncnn's numbers to one of them."""

import ast
from pathlib import Path

import quant_export_ncnn
from quant_export_ncnn._ncnn.schema import PARAMS
from quant_export_ncnn._passes.order import PASSES
from quant_export_ncnn._passes.savings import SAVINGS

PACKAGE = Path(quant_export_ncnn.__file__).parent
# Each imports only from those after it.
ORDER = [
    *(
        "__init__",
        "_cli",
        "_api",
        "_bundle",
        "_mmdeploy",
        "_pipeline",
        "_precision",
        "_search",
        "_scales",
    ),
    *("_inputs", "_measure", "_tasks", "_int8", "_frontends", "_model", "_data", "_runtime"),
    *("_passes", "_targets", "_report", "_ncnn", "_options", "_support", "_errors"),
]
TREES = {
    file.relative_to(PACKAGE).with_suffix("").parts: ast.parse(file.read_text())
    for file in PACKAGE.rglob("*.py")
    if "files" not in file.parent.parts[len(PACKAGE.parts) :]  # A bundle's own code.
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


def test_only_the_file_format_makes_a_layer_from_numeric_params():
    makers = {path for path, x in nodes(ast.Call) if getattr(x.func, "id", "") == "Layer"}
    assert {path[0] for path in makers} == {"_ncnn"}


def test_every_param_that_is_read_by_name_is_in_the_schema():
    readers = {"integer", "number", "numbers", "choice"}
    calls = [x for _, x in nodes(ast.Call) if getattr(x.func, "attr", "") in readers and x.args]
    names = {x.args[0].value for x in calls if isinstance(x.args[0], ast.Constant)}
    assert len(names) > 40
    assert names - {name for fields in PARAMS.values() for name in fields} == {"featmask"}


def test_each_float_pass_has_a_file_and_a_place_in_the_list():
    files = {path[1] for path in TREES if path[0] == "_passes"}
    assert files - {x.__name__ for x in (*PASSES, *SAVINGS)} == {
        *("__init__", "context", "float32", "order", "patterns", "rows", "savings", "wiring"),
        "spare_columns",
    }
