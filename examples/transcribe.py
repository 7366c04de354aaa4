"""English speech to text with whisper-tiny in int8. Each sound is a WAV file of up to 30 seconds.

usage: python examples/transcribe.py CALIBRATION_SOUNDS FOLDER SOUND.wav
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ncnn
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import WhisperProcessor

from quant_export_ncnn import quantize
from stepping import Decoder, load

START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
RATE, MOST_TOKENS = 16000, 200
PROCESSOR: Any = WhisperProcessor.from_pretrained("openai/whisper-tiny")
PROMPT = PROCESSOR.tokenizer.convert_tokens_to_ids(START)
END = PROCESSOR.tokenizer.eos_token_id


def features(sound: Path) -> NDArray[np.float32]:
    rate, samples = wavfile.read(sound)
    mono = samples.reshape(len(samples), -1).mean(1)
    mono = resample_poly(mono / max(np.abs(mono).max(), 1e-9), RATE, rate)
    return np.asarray(PROCESSOR(mono, sampling_rate=RATE).input_features[0])


def onnx_file(name: str) -> str:
    return str(hf_hub_download("Xenova/whisper-tiny", f"onnx/{name}.onnx"))


def transcribed(spectra: Sequence[NDArray[np.float32]]) -> Iterator[dict[str, Any]]:
    """The decoder's data: each sound's encoding, with the tokens that the float model hears."""
    encoder, decoder = (
        onnxruntime.InferenceSession(onnx_file(x))
        for x in ("encoder_model", "decoder_model_merged")
    )
    unused = {
        x.name: np.zeros((1, 6, 0, 64), "f") for x in decoder.get_inputs() if "past" in x.name
    }
    for spectrum in spectra:
        [encoded] = encoder.run(["last_hidden_state"], {"input_features": spectrum[None]})
        sample = {"encoder_hidden_states": encoded, "input_ids": np.array([PROMPT])}
        while sample["input_ids"][0, -1] != END and sample["input_ids"].size < MOST_TOKENS:
            [logits] = decoder.run(["logits"], {**sample, **unused, "use_cache_branch": [False]})
            sample["input_ids"] = np.append(sample["input_ids"], [[logits[0, -1].argmax()]], 1)
        yield sample | {"input_ids": sample["input_ids"][:, :-1]}


def build(sounds: Sequence[Path], folder: Path) -> None:
    spectra = list(map(features, sounds))
    encoder = onnx_file("encoder_model")
    quantize(encoder, spectra, folder / "encoder", outputs="last_hidden_state")
    quantize(onnx_file("decoder_model_merged"), transcribed(spectra), folder / "decoder")


class Whisper:
    """Both parts in stock ncnn. `name` is model.param, or float.param."""

    def __init__(self, folder: Path, name: str = "model.param", threads: int | None = None) -> None:
        self.encoder = load(folder / "encoder" / name, threads)
        self.decoder = Decoder(folder / "decoder" / name, threads)

    def transcribe(self, sound: Path) -> str:
        spectrum = np.ascontiguousarray(features(sound))  # A Mat does not keep its array alive.
        with self.encoder.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(spectrum).clone())
            encoded = np.array(extractor.extract("out0")[1])
        tokens = self.decoder.generate(PROMPT, END, MOST_TOKENS, encoder_hidden_states=encoded)
        return str(PROCESSOR.tokenizer.decode(list(tokens))).strip()


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    sounds, folder, sound = map(Path, sys.argv[1:])
    if not (folder / "decoder/model.param").exists():
        build(sorted(sounds.glob("*.wav")), folder)
    print(Whisper(folder).transcribe(sound))
