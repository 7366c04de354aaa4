"""The work of an ncnn model on a target: instructions on ARM, and nanoseconds on this machine."""

import json
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

import emulators

# Fetching a blob copies it, so each is fetched twice, and the second time is taken off the first.
_PROGRAM = """
import json, os, sys, time, ncnn
param, inputs, blobs, rounds, is_counted = json.loads(sys.stdin.read())
net = ncnn.Net()
net.opt.num_threads = 1
assert not (net.load_param(param) or net.load_model(param[:-5] + "bin"))
mark = os.getppid if is_counted else lambda: print(time.thread_time_ns())
for _ in range(rounds):
    extractor = net.create_extractor()
    for blob, (path, kind, shape) in inputs.items():
        values = memoryview(bytearray(open(path, "rb").read())).cast(kind, shape)
        extractor.input(blob, ncnn.Mat(values).clone())
    for blob in blobs:
        mark()
        assert not extractor.extract(blob, 1)[0]
        mark()
        assert not extractor.extract(blob, 1)[0]
        mark()
    del extractor
sys.stdout.flush()
os._exit(0)
"""
_TIMED_ROUNDS = 12


def work(
    target: str, param: Path, feed: Mapping[str, np.ndarray], blobs: Sequence[str]
) -> np.ndarray:
    """What each of the blobs adds to those before it. The inputs have no batch axis."""
    inputs = {}
    for blob, values in feed.items():
        values.tofile(path := param.with_name(f"{param.stem}-{blob}.raw"))
        inputs[blob] = str(path), values.dtype.char, values.shape
    is_counted = target in emulators.CPUS
    job = str(param), inputs, blobs, 1 if is_counted else _TIMED_ROUNDS, is_counted
    command = [*shlex.split(emulators.command(target, counting=True)), "-c", _PROGRAM]
    done = subprocess.run(
        command, input=json.dumps(job), stdout=subprocess.PIPE, text=True, check=True
    )
    steps = np.diff(np.array(done.stdout.split(), np.int64).reshape(-1, len(blobs), 3)).min(0)
    return np.maximum(steps[:, 0] - steps[:, 1], 0)  # type: ignore[no-any-return]
