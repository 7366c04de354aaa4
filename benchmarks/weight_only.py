"""A language model with int8 weights and float activations, beside torchao's, in one run.

usage: python benchmarks/weight_only.py [--model HuggingFaceTB/SmolLM2-135M] [--device cuda]
"""

import argparse
import copy
import math
import statistics
import time
from pydoc_data.topics import topics
from typing import Any

import torch
import torchao.quantization
import transformers
from torch import Tensor, nn

from converted_speed import size
from quant_dbr import convert, prepare
from quant_observers import SqnrMeter, get_qconfig

WINDOWS, LENGTH, PROMPT, NEW_TOKENS, TURNS = 8, 256, 137, 32, 5


def variants(model: Any, ids: Tensor) -> dict[str, Any]:
    theirs, weights = copy.deepcopy(model), {"": get_qconfig("x86", activation_bits=None)}
    torchao.quantization.quantize_(theirs, torchao.quantization.Int8WeightOnlyConfig())
    linear = {**weights, "object_type": [(nn.Embedding, None)]}
    return {
        "Float": model,
        "torchao, linear layers": theirs,
        "Ours, linear layers": convert(prepare(model, linear, (ids[:1, :8],))),
        "Ours, the embedding too": convert(prepare(model, weights, (ids[:1, :8],))),
    }


def tokens_per_second(model: Any, prompt: Tensor) -> float:
    start, count = time.perf_counter(), {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **count).cpu()
    return NEW_TOKENS / (time.perf_counter() - start)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=arguments.dtype
    )
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model)
    # The text is Python's own language reference, which every machine has.
    texts = sorted(topics.values(), key=len)[-WINDOWS:]
    ids = tokenizer(texts, truncation=True, max_length=LENGTH, return_tensors="pt").input_ids
    models = variants(model.to(arguments.device), ids := ids.to(arguments.device))
    meters, losses = {name: SqnrMeter() for name in models}, dict.fromkeys(models, 0.0)
    for window in ids.split(1):
        results = {name: each(window, labels=window) for name, each in models.items()}
        for name, result in results.items():
            meters[name].update(results["Float"].logits, result.logits)
            losses[name] += float(result.loss) / len(ids)
    turns = [
        [tokens_per_second(x, ids[:1, :PROMPT]) for x in models.values()] for _ in range(TURNS)
    ]
    print(
        "| Model | SQNR | Perplexity | Tokens a second | Size, of float |",
        "|---" * 5 + "|",
        sep="\n",
    )
    for (name, each), speeds in zip(models.items(), zip(*turns, strict=True), strict=True):
        cells = [
            name,
            f"{meters[name].db:.2f} dB" * (each is not model),
            f"{math.exp(losses[name]):.2f}",
        ]
        cells += [f"{statistics.median(speeds):.1f}", f"{size(each) / size(model):.3f}"]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
