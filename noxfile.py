"""The project's tasks. `uvx nox` runs every check, and `uvx nox --list` names the sessions."""

import os
import shutil
import tempfile
from pathlib import Path

import nox

ROOT = Path(__file__).resolve().parent
BENCHMARKS = ROOT / "benchmarks/run.py"
# Each package, with the siblings that it needs.
PACKAGES = {
    "quant-observers": [],
    "quant-qat-modules": ["quant-observers"],
    "quant-calib-runner": ["quant-observers"],
    "quant-dbr": ["quant-observers", "quant-qat-modules"],
    "quant-export-ncnn": ["quant-observers"],
}
# The exporter's tests of files, processes, paths and encodings.
ON_WINDOWS = (
    *("safe_files", "runtime", "command", "config", "labels", "array_data", "photo_data"),
    *("ncnn_files", "ncnn_models", "tables", "report_page", "verify", "for_scripts"),
)

nox.needs_version = ">=2025.5.1"
nox.options.default_venv_backend = "none"  # One environment, uv's, so that torch is fetched once.


def uv_run(session: nox.Session, *command: str) -> None:
    # nox would merge the two streams, and progress would end up among a benchmark's tables.
    session.run("uv", "run", "--compile-bytecode", *command, env={"VIRTUAL_ENV": None}, stderr=None)


def pytest(session: nox.Session, folder: str, marked: str = "not long and not apps") -> None:
    # A file stays in one worker, so that its fixtures run once. Each worker gets one core.
    workers = ("--numprocesses=logical", "--maxprocesses=8", "--dist=loadfile")
    session.env["OMP_NUM_THREADS"] = "1"
    uv_run(session, "pytest", folder, "-m", marked, *workers, *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check the style of all code, and the workflows if actionlint is installed."""
    uv_run(session, "ruff", "check")
    uv_run(session, "ruff", "format", "--check")
    sources = (x for x in ROOT.glob("packages/**/*") if x.suffix in (".cpp", ".h"))
    uv_run(session, "clang-format", "--dry-run", "--Werror", *map(str, sources))
    if shutil.which("actionlint") or os.environ.get("CI"):
        session.run("actionlint", *map(str, sorted(ROOT.glob(".github/workflows/*.yml"))))
    else:
        session.warn("actionlint is not installed, so the workflows were not checked.")


@nox.session
def types(session: nox.Session) -> None:
    """Run mypy, strictly, on the source."""
    uv_run(session, "mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests of each package."""
    pytest(session, "packages")


@nox.session
def integration(session: nox.Session) -> None:
    """Run the tests on whole models, through the public interface."""
    pytest(session, "tests-integration")


@nox.session(default=False)
def long(session: nox.Session) -> None:
    """Run the full-size measurements, which take minutes each."""
    pytest(session, "tests-integration", "long")


@nox.session(default=False)
def gpu(session: nox.Session) -> None:
    """Run the tests that need CUDA. Without a GPU this fails."""
    check = "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU.')"
    uv_run(session, "python", "-c", check)
    uv_run(session, "pytest", "-k", "cuda or nccl", *session.posargs)


@nox.session(default=False)
def demo(session: nox.Session) -> None:
    """Quantize a pretrained ResNet-18, and compare it with the float model."""
    uv_run(session, "python", "examples/resnet18.py", *session.posargs)


@nox.session(default=False)
def bench(session: nox.Session) -> None:
    """Print the tables of docs/benchmarks.md. Give the photo folder after --."""
    with session.chdir(session.invoked_from):
        project = "--project", str(ROOT), "--group", "nncf"
        uv_run(session, *project, "python", str(BENCHMARKS), *session.posargs)


@nox.session(default=False)
def targets(session: nox.Session) -> None:
    """Run each form of layer on emulated ARM, on Vulkan and in old ncnn. It needs Debian 12."""
    session.run("bash", ".ci/install-targets")
    session.env["NEEDS_TARGETS"] = "1"  # So that nothing is skipped.
    tests = [f"packages/quant-export-ncnn/tests/test_{x}.py" for x in ("on_targets", "verify")]
    uv_run(session, "pytest", *tests, *session.posargs)
    uv_run(session, "python", "benchmarks/layer_releases.py")


@nox.session(default=False)
def apps(session: nox.Session) -> None:
    """Build bundles for x86, arm64 and Java, and compare them with `run`. It needs Debian 12."""
    session.run("bash", ".ci/build-ncnn")
    session.env["NEEDS_TARGETS"] = "1"
    tests = "packages/quant-export-ncnn/tests/test_apps.py"
    uv_run(session, "pytest", tests, "-m", "apps", "-rP", *session.posargs)


@nox.session(default=False)
def windows(session: nox.Session) -> None:
    """Install the packages in Windows' Python under Wine, and use each. It needs Debian 12."""
    session.run("bash", ".ci/install-windows")
    home = ROOT / ".ci/tools/windows"
    with tempfile.TemporaryDirectory() as folder:
        session.run("uv", "build", "--quiet", "--all-packages", "--wheel", "--out-dir", folder)
        built = sorted(map(str, Path(folder).glob("*.whl")))
        # uv fetches the dependencies. Only Windows' own pip makes the launcher of the command.
        place = "--target", str(home / "env/Lib/site-packages"), "--python-version=3.11"
        wanted = *built, "pip", "pytest", "hypothesis", "pycocotools", "ppq==0.6.6"
        with session.chdir(folder):
            session.run("uv", "pip", "install", "-q", "--python-platform=windows", *place, *wanted)
        offline = (
            "--quiet",
            "--no-index",
            "--no-deps",
            "--force-reinstall",
            "--no-warn-script-location",
        )
        session.run(home / "python", "-m", "pip", "install", *offline, *built)
    for package in PACKAGES:
        session.run(home / "python", "-I", f"tests-integration/alone/{package}.py")
    tests = [f"packages/quant-export-ncnn/tests/test_{name}.py" for name in ON_WINDOWS]
    installed = "--override-ini=pythonpath=", "-p", "no:cacheprovider"
    session.run(home / "python", "-m", "pytest", *installed, *(session.posargs or tests))


@nox.session(default=False)
def zoo(session: nox.Session) -> None:
    """Convert ONNX's node tests and models of many families, and fail below their floors."""
    uv_run(session, "python", "benchmarks/operators.py")
    uv_run(session, "python", "benchmarks/zoo.py", *session.posargs)


@nox.session
def wheels(session: nox.Session) -> None:
    """Install each package alone, outside the checkout, from its wheel and from git, and use it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # By way of the source distribution, which must therefore be whole too.
        session.run("uv", "build", "--quiet", "--all-packages", "--out-dir", folder / "dist")
        wheel = {
            name: next(folder.glob(f"dist/{name.replace('-', '_')}-*.whl")) for name in PACKAGES
        }
        for package, siblings in PACKAGES.items():
            from_git = f"{package} @ git+{ROOT.as_uri()}#subdirectory=packages/{package}"
            _use_alone(session, folder, package, [str(wheel[x]) for x in (package, *siblings)])
            _use_alone(session, folder, package, [from_git])


def _use_alone(session: nox.Session, folder: Path, package: str, requirements: list[str]) -> None:
    script = shutil.copy(ROOT / "tests-integration/alone" / f"{package}.py", folder)
    python = folder / "env" / ("Scripts" if os.name == "nt" else "bin") / "python"
    with session.chdir(folder):
        session.run("uv", "venv", "--quiet", "--clear", "--no-project", "--python", ">=3.11", "env")
        session.run("uv", "pip", "install", "--quiet", "--python", "env", *requirements)
        listed = session.run("uv", "pip", "freeze", "--python", "env", silent=True)
        if extra := [
            x for x in PACKAGES.keys() - {package, *PACKAGES[package]} if x in str(listed)
        ]:
            session.error(f"{package} brings {extra} with it.")
        session.run(python, "-I", script)
