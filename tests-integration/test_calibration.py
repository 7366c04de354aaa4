"""The runner, the layers and the observers together, on models from other libraries."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torchvision
import transformers
from torch import nn

from quant_calib_runner import (
    CalibrationError,
    calibrate,
    collect_stats,
    compute_amax,
    load_stats,
    save_stats,
)
from quant_dbr import prepare
from quant_observers import get_qconfig
from quant_qat_modules import ConvBn2d, Linear, switch_on_quantization
from real_data import decibels


@pytest.fixture
def gpt():
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 32, "vocab_size": 50}
    config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None, pad_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    for block in model.transformer.h:
        block.mlp = nn.Sequential(get_qconfig("x86").activation(), block.mlp)
    return model


def prompts():
    ids = torch.randint(1, 50, (3, 4, 6), generator=torch.Generator().manual_seed(0))
    encode = transformers.BatchEncoding
    return [encode({"input_ids": x, "attention_mask": torch.ones_like(x)}) for x in ids]


def tokens_seen(gpt):
    observer = gpt.transformer.h[1].mlp[0].observer
    return (observer.counts.sum() + observer.zeros) / 32


def test_a_tokenizers_batches_work_as_they_are(gpt):
    assert calibrate(gpt, prompts()).samples == 12
    assert tokens_seen(gpt) == 12 * 6
    quantized = gpt(**prompts()[0]).logits
    for block in gpt.transformer.h:
        block.mlp[0].enable_fake_quant(False)
    assert 35 < decibels(gpt(**prompts()[0]).logits, quantized) < 100


def test_every_step_of_generate_is_observed(gpt):
    calibrate(
        gpt, prompts(), forward=lambda model, batch: model.generate(**batch, max_new_tokens=5)
    )
    assert tokens_seen(gpt) == 12 * (6 + 4)


@pytest.mark.filterwarnings("error")
def test_torchvisions_resnet_comes_out_ready_to_calibrate_and_train():
    torch.manual_seed(0)
    plain, images = torchvision.models.resnet18().eval(), torch.randn(8, 3, 64, 64)
    with switch_on_quantization(qconfig=get_qconfig("ncnn", learnable=True)):
        model = torchvision.models.resnet18()
    model.load_state_dict(plain.state_dict())
    assert len(calibrate(model, images.split(4)).ranges) == 2 * 21 + 1
    assert 25 < decibels(plain(images), model.eval()(images)) < 60
    optimizer, losses = torch.optim.SGD(model.train().parameters(), 0.01), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(model(images), torch.arange(8)))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2


def test_from_pretrained_loads_a_float_model_and_then_the_calibrated_one(tmp_path):
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=50, dim=16, hidden_dim=16, n_layers=1, n_heads=2
    )
    (plain := transformers.DistilBertModel(config).eval()).save_pretrained(tmp_path / "float")

    def load(name):
        with switch_on_quantization():
            return transformers.DistilBertModel.from_pretrained(tmp_path / name)

    model, batch = load("float"), prompts()[0]
    with pytest.raises(CalibrationError, match="No quantizer saw any data"):
        compute_amax(model)
    calibrate(model, prompts())
    model.save_pretrained(tmp_path / "calibrated")
    expected = model(**batch).last_hidden_state
    assert 30 < decibels(plain(**batch).last_hidden_state, expected) < 100
    assert torch.equal(load("calibrated")(**batch).last_hidden_state, expected)


def test_an_unreached_layer_is_left_wholly_float():
    model = nn.ModuleDict({"used": ConvBn2d(1, 2, 1), "spare": Linear(3, 2)}).eval()
    collect_stats(model, [torch.randn(2, 1, 4, 4)], forward=lambda model, x: model["used"](x))
    with pytest.raises(CalibrationError, match=r"'spare\.input_quantizer', 'spare\.weight_q"):
        compute_amax(model)
    compute_amax(model, unreached="float")
    assert torch.equal(model["spare"](x := torch.randn(5, 3)), model["spare"].to_float()(x))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.rare = (nn.Parameter(torch.randn(4, 4)) for _ in range(2))

    def forward(self, x):
        return x @ (self.rare if x.mean() > 1 else self.usual)


def branching():
    torch.manual_seed(0)
    return prepare(Branching(), {"": get_qconfig("ncnn")}, (torch.randn(9, 4),))


def scales(ranges):
    return {name: entry.scale.tolist() for name, entry in ranges.items()}


def rare_last():
    return list(torch.randn(2, 9, 4) + torch.tensor([0, 3])[:, None, None])


def test_quantizers_that_appear_in_calibration_are_reported_and_saved(tmp_path):
    model = branching()
    expected = scales(calibrate(model, rare_last()).ranges)
    assert len(expected) == 4
    assert not any(
        q.observer_enabled for n, q in model.named_modules() if n.endswith("input_quantizer")
    )
    save_stats(model, tmp_path / "stats")
    load_stats(other := branching(), tmp_path / "stats")
    assert scales(compute_amax(other)) == expected


def test_a_quantizer_that_only_one_process_finds_reaches_both(in_two_processes):
    assert in_two_processes(__file__) == [scales(calibrate(branching(), rare_last()).ranges)] * 2


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    report = calibrate(branching(), [rare_last()[rank]])
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(scales(report.ranges)))
    torch.distributed.destroy_process_group()
