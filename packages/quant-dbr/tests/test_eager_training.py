"""`qat=True`, alone and with torch's other machinery. Also the script that torchrun starts."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from eager_nets import DEVICES, decibels, images, mixed
from quant_dbr import convert
from quant_observers import get_qconfig
from quant_qat_modules import freeze_bn_stats, update_bn_stats

LEARNED = get_qconfig("x86", learnable=True, per_token=False)


def train(model, x, rare=lambda step: step % 2):
    optimizer, losses = torch.optim.Adam(model.train().parameters(), 0.02), []
    for step in range(40):
        optimizer.zero_grad()
        labels = torch.arange(len(x), device=x.device) % 4
        losses.append(nn.functional.cross_entropy(model(x, rare(step)), labels))
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


@pytest.mark.filterwarnings("ignore:int8 is emulated")
@pytest.mark.parametrize("device", DEVICES)
def test_training_moves_weights_and_scales_and_converts_to_what_it_simulated(device):
    model, x = mixed(LEARNED, qat=True).to(device), images(8).to(device)
    before = {name: p.clone() for name, p in model.named_parameters()}
    losses = train(model, x)
    assert losses[-1] < losses[0] / 2
    assert [name for name, p in model.named_parameters() if torch.equal(p, before[name])] == []
    assert decibels(model.eval()(x, True), convert(model)(x, True)) > 45


def test_checkpointing_gives_the_same_gradients():
    plain, checkpointed = mixed(qat=True), mixed(qat=True)
    plain(images(), True).sum().backward()
    checkpoint(checkpointed, images(), True, use_reentrant=False).sum().backward()
    for ours, theirs in zip(plain.parameters(), checkpointed.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


def test_batchnorm_statistics_can_be_frozen():
    model = mixed(qat=True)
    before = model.bn.running_mean.clone()
    freeze_bn_stats(model)
    model.train()(images())
    assert torch.equal(model.bn.running_mean, before)
    update_bn_stats(model)
    model(images())
    assert not torch.equal(model.bn.running_mean, before)


@pytest.mark.parametrize("converted", [False, True])
def test_a_compiled_model_still_rounds(converted):
    model = convert(mixed()) if converted else mixed()
    compiled = torch.compile(model, backend="aot_eager")
    assert decibels(model(images(), True), compiled(images(), True)) > 80


def test_ddp_keeps_two_processes_alike_though_they_take_different_branches(in_two_processes):
    first, second = in_two_processes(__file__)
    assert first["output"] == second["output"]
    assert all(x["losses"][-1] < x["losses"][0] / 2 for x in (first, second))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    ddp = nn.parallel.DistributedDataParallel(mixed(LEARNED, qat=True), find_unused_parameters=True)
    losses = train(ddp, images(4 + rank), lambda step: (step + rank) % 2)
    ddp.eval()(images())  # DDP hands out the first process's buffers as a call starts.
    result = {"losses": losses, "output": convert(ddp)(images(), True).tolist()}
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(result))
    dist.destroy_process_group()
