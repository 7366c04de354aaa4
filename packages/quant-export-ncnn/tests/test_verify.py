"""`verify` and `quantize --on`: with a Python that has only ncnn, and through a real sshd."""

import getpass
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from quant_export_ncnn import QuantizeError, QuantizeWarning, run, verify
from toys import Toy, in_onnx, noise, quantize, sqnr

needs_posix = pytest.mark.skipif(os.name == "nt", reason="the stand-ins for a board need POSIX")
HERE = f'"{sys.executable}"'
SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


@pytest.fixture
def folder(baseline, out):
    return shutil.copytree(baseline, out)


def snapshot(folder):
    return {x.name: x.read_bytes() for x in folder.iterdir()}


def with_fault(tmp_path, code):
    """A Python whose ncnn runs this code, with `mat` as the result, after each `extract`."""
    (tmp_path / "board").mkdir()
    (tmp_path / "board/sitecustomize.py").write_text(
        "import itertools, os, time, ncnn\n"
        "real, calls = ncnn.Extractor.extract, itertools.count(1)\n"
        "def extract(self, blob):\n"
        "    status, mat = real(self, blob)\n"
        f"    {code}\n"
        "    return status, mat\n"
        "ncnn.Extractor.extract = extract\n"
    )
    return shlex.join(["env", f"PYTHONPATH={tmp_path / 'board'}", sys.executable])


def test_the_figures_are_those_of_the_written_model(folder, classifier, samples, command, tmp_path):
    before = json.loads((folder / "report.json").read_text())
    np.save(data := tmp_path / "data.npy", samples)
    for _ in range(2):
        code, summary, _ = command("verify", folder, "--data", data, "--on", HERE)
    after = json.loads((folder / "report.json").read_text())
    [device] = after["devices"]
    assert (code, {**after, "devices": []}) == (0, before)
    expected = [in_onnx(classifier, x[None])[0] for x in samples]
    figure = sqnr(expected, [x["head:0"] for x in run(folder, samples)])
    assert device["outputs"][0]["sqnr_db"] == pytest.approx(figure, abs=0.1)
    assert (device["samples"], device["matches"]) == (8, True)
    assert min(device["float_ms"], device["int8_ms"]) > 0
    assert f"ncnn {before['packages']['ncnn'][4:]}" in summary
    assert (folder / "report.html").read_text(encoding="utf-8").count("<h2>On <code>") == 1


@needs_posix
def test_the_page_has_only_the_commands_program(folder, samples):
    verify(folder, samples, f"env 'X=<script>$(a)' {HERE}")
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert ("script" in page, "<code>env #" in page) == (False, True)


@needs_posix
def test_a_wrong_result_there_is_a_warning_that_names_the_layer(folder, samples, tmp_path):
    board = with_fault(tmp_path, "mat.fill(float('nan')) if blob == 'out0' else None")
    with pytest.warns(QuantizeWarning, match=r"has 0\.0 dB.*differs is head \(InnerProduct"):
        assert not verify(folder, samples, board)["matches"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("next(calls) == 3 and os._exit(255)", r"ended with code 255 while running.*data\[2\]"),
        ("next(calls) == 3 and time.sleep(600)", r"no answer for 3 s while running.*--timeout"),
        ("status = -100", "returned -100"),
    ],
)
@needs_posix
def test_a_failure_on_the_way_changes_no_file(folder, samples, tmp_path, fault, message):
    before, children = snapshot(folder), psutil.Process().children(recursive=True)
    with pytest.raises(QuantizeError, match=message):
        verify(folder, samples, with_fault(tmp_path, fault), timeout=3 if "sleep" in fault else 60)
    assert snapshot(folder) == before
    assert psutil.Process().children(recursive=True) == children


@pytest.mark.parametrize(
    ("on", "message"),
    [
        (f"{HERE} -I -S", "cannot import ncnn.*pip install"),
        ("no-such-program python3", "Cannot start 'no-such-program'"),
        ("sh -c 'echo refused >&2; exit 7'", r"code 7 while starting \(it said: refused"),
        ("sh -c 'sleep 600'", "no answer for 3 s while starting.*standard input"),
        ("ssh 'board", "Cannot read --on"),
        (" ", "--on is empty"),
    ],
)
@needs_posix
def test_a_wrong_command_is_explained(folder, samples, command, tmp_path, on, message):
    before = snapshot(folder)
    np.save(data := tmp_path / "data.npy", samples)
    with pytest.raises(QuantizeError, match=message):
        verify(folder, data, on, timeout=3 if "sleep" in on else 60)
    assert snapshot(folder) == before


def test_a_folder_of_the_first_release_gets_its_device(out):
    shutil.copytree(Path(__file__).parents[3] / "tests-integration/releases/4adf2ee/folder", out)
    assert verify(out, noise(3, 3, 8, 8), HERE)["matches"]
    assert len(run(out, noise(1, 3, 8, 8))) == 1
    assert "<h2>On <code>" in (out / "report.html").read_text(encoding="utf-8")


def test_frames_that_are_folded_into_the_batch_go_there_as_a_batch(path, out):
    toy = Toy((1, 4, 3, 8, 8))
    toy.save(path, toy.conv(toy.op("Reshape", toy.x, [4, 3, 8, 8]), 3, 8))
    quantize(path, data := noise(4, 4, 3, 8, 8), out)
    assert verify(out, data, HERE)["sqnr_db"] > 30


@needs_posix
def test_quantize_goes_by_the_times_of_the_other_machine(path, samples, out, tmp_path):
    toy = Toy()
    y = toy.op("Relu", toy.conv(toy.x, 3, 8, name="first"))
    toy.save(path, toy.conv(toy.op("Sin", y), 8, 8, name="second"))
    (tmp_path / "sitecustomize.py").write_text(
        """import time, ncnn
class Net(ncnn.Net):  # A board on which int8 slows the layer of 216 weights, and speeds the other.
    def load_param(self, path):
        int8 = [" 6=216" in line for line in open(path) if " 8=2" in line]
        self.delays = (2 if True in int8 else 1), (0 if False in int8 else 2)
        return super().load_param(path)
    def create_extractor(self):
        return Extractor(super().create_extractor(), self.delays)
class Extractor:
    def __init__(self, real, delays):
        self.real, self.delays = real, delays
    def input(self, blob, mat):
        self.first = blob == "in0"
        return self.real.input(blob, mat)
    def extract(self, blob):
        now[0] += self.delays[0] * self.first + self.delays[1] * (blob == "out0") + 1
        return self.real.extract(blob)
ncnn.Net, now, time.perf_counter_ns = Net, [0], lambda: now[0] * 10**9
"""
    )
    board = shlex.join(["env", f"PYTHONPATH={tmp_path}", sys.executable])
    report = quantize(path, samples, out, on=board, prefer="speed")
    assert [x["precision"] for x in report["layers"]] == ["float", "int8"]
    assert [(x["float_ms"], x["int8_ms"]) for x in report["devices"]] == [(4000, 2000)]
    assert "env" not in (out / "quant-ncnn.toml").read_text().replace(str(path), "")


@needs_posix
def test_a_config_may_not_start_a_command(classifier, command, tmp_path, out):
    (config := tmp_path / "c.toml").write_text(f"on = 'touch {tmp_path}/ran'")
    code, _, errors = command("quantize", classifier, "--out", out, "--config", config)
    assert (code, "may not start" in errors, (tmp_path / "ran").exists()) == (1, True, False)


def test_quantize_connects_before_it_works(samples, out, tmp_path):
    with pytest.raises(QuantizeError, match="cannot import ncnn"):
        quantize(tmp_path / "unread.onnx", samples, out, on=f"{HERE} -I -S")
    assert not out.exists()


@pytest.fixture
def ssh(tmp_path):
    """The client's command for a server of this test's own, on loopback."""
    if not SSHD and not os.environ.get("NEEDS_TARGETS"):
        pytest.skip("needs openssh-server")
    for name in ("host", "user"):
        subprocess.run(
            ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / name], check=True
        )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    (tmp_path / "config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {tmp_path}/user.pub\nAuthenticationMethods publickey\n"
    )
    command = [SSHD, "-D", "-e", "-f", tmp_path / "config"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert "listening" in server.stderr.readline()
            options = ["BatchMode=yes", "IdentitiesOnly=yes", "IdentityAgent=none"]
            options += [f"UserKnownHostsFile={tmp_path}/known", f"User={getpass.getuser()}"]
            client = ["ssh", "-F", "none", "-p", str(port), "-i", str(tmp_path / "user")]
            yield shlex.join([*client, *(f"-o{x}" for x in options), "127.0.0.1"]), server
        finally:
            server.terminate()


@needs_posix
def test_through_ssh(folder, samples, ssh, emulators):
    client, server = ssh
    # The Python there has ncnn, and no numpy.
    on = f"{client} {emulators.command('x86')}"
    assert verify(folder, samples, on)["matches"]
    before = snapshot(folder)

    def cut_off():
        yield from samples[:3]
        for process in psutil.Process(server.pid).children(recursive=True):
            process.kill()
        time.sleep(0.1)
        yield from samples[3:]

    with pytest.raises(QuantizeError, match=r"code 255 .*The connection dropped"):
        verify(folder, cut_off(), on)
    assert snapshot(folder) == before
