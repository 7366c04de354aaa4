import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Tests also run ONNX Runtime themselves.

if find_spec("hypothesis"):  # A GPU machine may lack it, and can still run the other tests.
    from hypothesis import settings

    # Seeded, so that a failure repeats. No deadline, since test machines are noisy.
    settings.register_profile("workspace", derandomize=True, deadline=None, max_examples=60)
    settings.load_profile("workspace")


@pytest.fixture(scope="session")
def in_two_processes(tmp_path_factory):
    """Runs ``script FOLDER *arguments`` under torchrun, and reads each FOLDER/<rank>.json."""

    def run(script, *arguments):
        folder = tmp_path_factory.mktemp("torchrun")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [*torchrun, *loopback, script, folder, *arguments]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        subprocess.run(command, env=environment, check=True, timeout=300)
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]

    return run
