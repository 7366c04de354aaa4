"""The result does not depend on the cores, the memory, the device or how arrays travel."""

import threading
import time
import tracemalloc

import pytest
import torch

import toys
from quant_export_ncnn import QuantizeError, QuantizeWarning, _options
from quant_export_ncnn._runtime.engine import WorkerPool
from quant_export_ncnn._support import machine
from toys import Toy, noise
from toys import searched as quantize

DATA = noise(36, 3, 16, 16)


@pytest.fixture(scope="module")
def searched(classifier, tmp_path_factory):
    quantize(classifier, DATA, out := tmp_path_factory.mktemp("searched"), effort="best", jobs=2)
    return toys.contents(out)


@pytest.mark.parametrize("jobs", [1, 5])
def test_any_number_of_jobs_writes_the_same_bytes(jobs, classifier, searched, out):
    quantize(classifier, DATA, out, effort="best", jobs=jobs)
    assert toys.contents(out) == searched


@pytest.mark.filterwarnings("ignore:One sample at a time needs")
@pytest.mark.parametrize(
    ("name", "value"),
    [("_support.machine.usable_memory", 2**14), ("_runtime.child.new_shared_memory", None)],
)
def test_other_machines_write_the_same_bytes(name, value, classifier, searched, out, monkeypatch):
    monkeypatch.setattr(f"quant_export_ncnn.{name}", lambda: value)
    quantize(classifier, DATA, out, effort="best")
    assert toys.contents(out) == searched


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"cpu.max": "150000 100000", "memory.max": "3000000"}),
        (
            "0::/pod/app",
            {
                **{"pod/cpu.max": "200000 100000", "pod/memory.max": "3000000"},
                **{"pod/app/cpu.max": "max 100000", "pod/app/memory.max": "max"},
            },
        ),
        (
            "4:memory:/docker/12ab\n3:cpu,cpuacct:/docker/12ab\n1:name=systemd:/",
            {
                **{"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"},
                "memory/memory.limit_in_bytes": "3000000",
            },
        ),
    ],
    ids=["version 2", "a limit further up", "version 1"],
)
def test_a_container_on_a_large_host_keeps_to_its_limits(membership, files, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert (machine.usable_cores(), machine.usable_memory()) == (2, 3_000_000)


def test_large_activations_lower_the_jobs(monkeypatch):
    monkeypatch.setattr(machine, "usable_memory", lambda: 2**33)

    def most_at_once(engine):
        working, lock, seen = set(), threading.Lock(), []

        def work(item):
            with lock:
                working.add(item)
                seen.append(len(working))
            time.sleep(0.02)
            working.remove(item)
            return item

        assert list(engine.map(work, range(24))) == list(range(24))
        return max(seen)

    with WorkerPool(jobs=6) as engine:
        assert 2 < most_at_once(engine) <= 6
        engine.allowance.count_activations(2**26)
        assert most_at_once(engine) <= 2


def test_memory_does_not_grow_with_the_depth_of_the_model(path, out):
    def peak(depth):
        toy = Toy((1, 8, 256, 256))
        y = toy.x
        for _ in range(depth):
            y = toy.op("Relu", toy.conv(y, 8, 8, 1))
        tracemalloc.start()
        toys.quantize(toy.save(path, y), noise(2, 8, 256, 256), out, jobs=1)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(1)  # For the imports.
    assert peak(32) < peak(8) + 4 * 2**21  # A blob has 2 MiB.


def test_samples_too_large_for_memory_still_get_the_search(classifier, out, monkeypatch):
    effort = _options.Effort(128, 2 * DATA[0].nbytes)
    monkeypatch.setitem(_options.EFFORTS, "default", effort)
    report = quantize(classifier, DATA[:8], out)
    assert (report["calibration"]["effort"], report["warnings"]) == ("default", [])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that does not work")
@pytest.mark.parametrize("device", [None, "cuda:0"])
def test_a_gpu_that_cannot_be_used_gives_way_to_the_cpu(
    device, classifier, searched, out, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.warns(QuantizeWarning, match="Cannot compute on cuda.*so the CPU is used") as said:
        quantize(classifier, DATA, out, effort="best", device=device)
    assert (len(said), toys.contents(out)) == (1, searched)
    assert quantize(classifier, DATA[:4], out, device="cpu")["warnings"] == []


@pytest.mark.parametrize("option", [{"jobs": 0}, {"jobs": 1.5}, {"device": "GPU 1"}])
def test_bad_resources_are_refused(option, classifier, out):
    with pytest.raises(QuantizeError, match=f"--{next(iter(option))} needs"):
        quantize(classifier, DATA, out, **option)
