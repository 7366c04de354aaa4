"""The packages keep to their boundaries, and the docs to the truth."""

import ast
import re
import runpy
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain
from pathlib import Path

import pytest
import typer

from quant_export_ncnn._cli.commands import app

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "quant-observers": set(),
    "quant-qat-modules": {"quant-observers"},
    "quant-calib-runner": {"quant-observers"},
    "quant-dbr": {"quant-observers", "quant-qat-modules"},
    "quant-export-ncnn": {"quant-observers"},
}
RUN_NOT_IMPORTED = {"quant-export-ncnn": {"onnxscript", "torchvision"}}
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")]


def imports(package):
    for file in (ROOT / "packages" / package / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_package_is_in_the_picture():
    assert {folder.name for folder in (ROOT / "packages").iterdir()} == set(MAY_IMPORT)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_declares_just_what_it_imports(package):
    project = tomllib.loads((ROOT / "packages" / package / "pyproject.toml").read_text())["project"]
    requirements = chain(
        project["dependencies"], *project.get("optional-dependencies", {}).values()
    )
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    modules = {name.partition(".")[0] for name in imports(package)} - sys.stdlib_module_names
    providers = packages_distributions()
    imported = {providers.get(name, [name])[0].lower().replace("_", "-") for name in modules}
    assert imported | RUN_NOT_IMPORTED.get(package, set()) == declared
    assert imported & set(MAY_IMPORT) == MAY_IMPORT[package]


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_siblings_are_used_through_public_names_only(package):
    assert [name for name in imports(package) if re.match(r"quant_\w+\._", name)] == []


def test_no_documented_command_asks_an_index_for_our_names():
    installs = [
        line
        for page in PAGES
        for line in page.read_text().replace("\\\n", " ").splitlines()
        if re.match(r"(uv (pip install|tool install|add)|pip install|uvx) ", line)
    ]
    assert len(installs) >= 4
    assert [
        line for line in installs if re.search(r"(?<!/)quant[-_](?![\w,\[\]-]+ @ git\+)", line)
    ] == []


def test_the_manual_has_every_option():
    manual = "".join((ROOT / f"docs/{x}.md").read_text() for x in ("quant-ncnn", "switching"))
    commands = typer.main.get_command(app).commands.values()
    options = {name for c in commands for p in c.params for name in p.opts if name.startswith("--")}
    assert "--keep-float" in options
    assert [option for option in options if f"`{option}" not in manual] == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


def test_links_between_pages_lead_somewhere():
    links = [
        (page.parent / target if target else page, anchor)
        for page in PAGES
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text())
    ]
    assert links
    assert [path for path, _ in links if not path.exists()] == []
    assert [(path, name) for path, name in links if name and name not in anchors(path)] == []


def test_the_example_of_an_own_observer_runs(capsys):
    runpy.run_path(str(ROOT / "examples/own_observer.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith("tensor([0.5039, 1.0000])")
