"""The runner and the observers on models from other libraries."""

import pytest
import torch
import transformers
from torch import nn

from quant_calib_runner import calibrate
from quant_observers import SqnrMeter, get_qconfig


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
    meter = SqnrMeter()
    meter.update(gpt(**prompts()[0]).logits, quantized)
    assert 35 < meter.db < 100


def test_every_step_of_generate_is_observed(gpt):
    calibrate(
        gpt, prompts(), forward=lambda model, batch: model.generate(**batch, max_new_tokens=5)
    )
    assert tokens_seen(gpt) == 12 * (6 + 4)
