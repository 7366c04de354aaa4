"""Quantized models in other libraries' own training loops and methods."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import timm.utils
import torch
import transformers

import quant_qat_modules as qat
from quant_calib_runner import calibrate
from quant_dbr import DbrError, convert, prepare
from quant_observers import ObserverError, get_qconfig
from shipping import DEVICES, Small, stripes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("start", ["uncalibrated", "fast", "default"])
def test_timms_average_without_decay_is_the_model(start, device):
    torch.manual_seed(0)
    images, labels = (x.to(device) for x in stripes(32, 0))
    method = "moving_average" if start == "uncalibrated" else "mse"
    config = get_qconfig("ncnn", method=method, learnable=start != "uncalibrated")
    model = prepare(Small().to(device), {"": config}, (images,), qat=True)
    if start != "uncalibrated":
        calibrate(model, [images], effort=start)
    average = timm.utils.ModelEmaV3(model, decay=0)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for step in range(5):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        average.update(model, step=step)
    assert torch.equal(average.module(images), model.eval()(images))


def bert():
    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 32}
    return transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))


IDS = torch.randint(30, (32, 8), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("effort", ["fast", "default"])
def test_hugging_faces_trainer_resumes_to_the_very_same_model(effort, device, tmp_path):
    def train(checkpoint=None):
        rules = {"": get_qconfig("x86", per_token=False, learnable=True)}
        model = prepare(bert(), rules, (IDS[:2],), qat=True)
        if checkpoint is None:  # Otherwise every scale must come from there.
            calibrate(model, [{"input_ids": IDS}], effort=effort)
        options = transformers.TrainingArguments(
            str(tmp_path),
            max_steps=6,
            save_steps=3,
            learning_rate=0.01,
            use_cpu=device == "cpu",
            report_to=[],
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row[0] % 2} for row in IDS]
        transformers.Trainer(model, options, train_dataset=data).train(checkpoint)
        return model.eval()

    whole, resumed = train(), train(str(tmp_path / "checkpoint-3"))
    assert whole.classifier.input_quantizer.log2_gain.any()
    ids = IDS.to(whole.device)
    torch.testing.assert_close(resumed(ids).logits, whole(ids).logits)
    torch.testing.assert_close(convert(resumed)(ids).logits, whole(ids).logits, atol=1e-3, rtol=0)


def test_what_transformers_could_not_do_rightly_is_refused(tmp_path):
    prepared = prepare(bert(), {"": get_qconfig("x86", activation_bits=None)}, (IDS,))
    int8 = convert(prepared)
    for part in (int8, int8.distilbert):
        with pytest.raises(DbrError, match=r"quant_dbr\.save"):
            part.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    for model in (prepared, int8):
        with pytest.raises(DbrError, match=r"float model, before prepare"):
            model.resize_token_embeddings(40)
    with qat.switch_on_quantization(qconfig=get_qconfig("x86")):
        switched = bert()
    switched.resize_token_embeddings(40)
    with pytest.raises(ObserverError, match="before the model is quantized"):
        switched(IDS)


TINY_YOLO = """
nc: 3
backbone: [[-1, 1, Conv, [8, 3, 2]], [-1, 1, Conv, [16, 5, 4]]]
head: [[[1], 1, Detect, [nc]]]
"""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "config", ["tiny.yaml", pytest.param("yolo11n.yaml", marks=pytest.mark.long)]
)
def test_ultralytics_trains_and_its_average_ships(config, device, tmp_path):
    (tmp_path / "tiny.yaml").write_text(TINY_YOLO)
    command = [sys.executable, Path(__file__).with_name("ultralytics_training.py"), tmp_path]
    done = subprocess.run([*command, config, device], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    # Its decay starts near zero, so that after a few steps the average is nearly the model.
    assert found["lag"] < found["trained"] / 20
    assert found["saved"] < found["trained"] / 1000
    assert (found["predicted"], found["converted"]) == (1, 1)
    assert found["int8"] >= 8
    assert found["shipped_db"] > (40 if config == "tiny.yaml" else 20)
