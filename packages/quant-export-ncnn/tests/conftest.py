import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import toys
from lowered import Comparison
from quant_export_ncnn._cli.main import main
from quant_export_ncnn._runtime.engine import WorkerPool
from toys import quantize


@pytest.fixture
def path(tmp_path):
    return tmp_path / "toy.onnx"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "build"


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    return toys.classifier(tmp_path_factory.mktemp("model") / "classifier.onnx")


@pytest.fixture(scope="session")
def samples():
    return toys.noise(8, 3, 16, 16)


@pytest.fixture(scope="session")
def baseline(tmp_path_factory, classifier, samples):
    """The classifier quantized on the samples. Tests must not change it."""
    folder = tmp_path_factory.mktemp("baseline")
    quantize(classifier, samples, folder)
    return folder


@pytest.fixture(scope="module")
def same(tmp_path_factory):
    with WorkerPool(1) as engine:
        yield Comparison(engine, tmp_path_factory.mktemp("lowered"))


@pytest.fixture(scope="session")
def emulators():
    script = Path(__file__).parents[3] / "benchmarks/emulators.py"
    return SimpleNamespace(**runpy.run_path(str(script)))


@pytest.fixture
def on_arm(emulators):
    if not (emulators.can_emulate() or os.environ.get("NEEDS_TARGETS")):
        pytest.skip("needs Debian 12 with qemu-user")
    return emulators.command


@pytest.fixture
def command(capsys):
    def call(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return ended.value.code, *capsys.readouterr()

    return call
