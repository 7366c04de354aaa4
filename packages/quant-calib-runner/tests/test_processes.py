"""Two real processes under torchrun, against one."""

import re

import pytest
import torch

import two_processes
from nets import Net, batches
from quant_calib_runner import CalibrationWarning, calibrate

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=two_gpus)])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def results(backend, in_two_processes):
    first, second = in_two_processes(two_processes.__file__, backend)
    return {name: (first[name], second[name]) for name in first}


@pytest.mark.parametrize(
    ("case", "shares"),
    [
        ("list", [4, 3]),
        ("generator", [4, 3]),
        ("num_batches", [3, 2]),
        ("uneven", [2, 5]),
        ("uneven num_batches", [1, 3]),
        ("empty shard", [0, 7]),
        ("loader", [7, 7]),
        ("sampler", [7, 7]),
        ("ddp", [4, 3]),
        ("earlier statistics", [2, 2]),
        ("resumed", [0, 1]),
    ],
)
def test_two_processes_end_as_one_does_bit_for_bit(results, backend, tmp_path, case, shares):
    expected = two_processes.cases(None, tmp_path, "cuda" if backend == "nccl" else "cpu")[case]()
    for key in ("state", "batches", "samples"):
        assert [result[key] for result in results[case]] == [expected[key]] * 2
    assert [result["own"] for result in results[case]] == shares


def test_a_process_loads_only_its_own_samples_and_one_to_compare(results):
    assert [result["loaded"] for result in results["loader"]] == [56 + 1, 54 + 1]


def test_one_process_can_calibrate_alone(results):
    assert results["alone"][0] == results["list"][0] | {"own": 7}


def test_observed_scales_are_equal_under_ddp_from_the_second_step(results):
    first, second = results["training"]
    assert first[1:] == second[1:]
    assert len({step[0] for step in first[1:]}) == 3


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("nan", r"'first.input_q' was given NaN or infinity in sample 2 of batch 3"),
        ("not data", "must be an iterable of batches"),
        ("unreached", "'rare.input_q', 'rare.weight_q' saw no data"),
        ("other model", "Process 1 has another model.*also has 'rare.input_q'"),
        ("other options", "Process 1 has num_batches=3"),
        ("same start", "shard=False"),
        ("no merge", r"'first.input_q'.*need merge\(\)"),
    ],
)
def test_a_failure_reaches_every_process(results, case, message):
    assert all(re.match(f"CalibrationError: .*{message}", result) for result in results[case])


def test_a_job_without_a_process_group_gets_a_warning(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(CalibrationWarning, match="init_process_group"):
        assert calibrate(Net(), batches()).batches == 6


@pytest.mark.parametrize("case", ["effort", "late"])
def test_a_search_and_an_impatient_group_end_with_one_model(results, case):
    first, second = results[case]
    assert first["state"] == second["state"]
    assert first["batches"] == first["own"] + second["own"]
