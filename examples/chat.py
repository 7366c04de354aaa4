"""A prompt to text with SmolLM2-135M-Instruct in int8. docs/decoders.md shows how to export it.

usage: python examples/chat.py EXPORTED FOLDER PROMPT
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from quant_export_ncnn import quantize
from stepping import Decoder


def sequences(tokenizer: Any, texts: list[str], length: int = 256) -> list[Any]:
    """The start of each text that is so long, as the ids of its tokens."""
    every = (tokenizer(" ".join(text.split())).input_ids[:length] for text in texts)
    return [np.array(ids) for ids in every if len(ids) == length]


def main(exported: Path, folder: Path, prompt: str) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(exported)
    if not (folder / "model.param").exists():
        # Python's own manual is at hand. Text like that of your users is better.
        quantize(exported / "model.onnx", sequences(tokenizer, [*topics.values()]), folder)
    message = [{"role": "user", "content": prompt}]
    text = tokenizer.apply_chat_template(message, add_generation_prompt=True, tokenize=False)
    decoder = Decoder(folder / "model.param")
    tokens = decoder.generate(tokenizer(text).input_ids, tokenizer.eos_token_id, 200)
    print(tokenizer.decode(list(tokens)))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
