"""Run by test_real_loops.py, in a process of its own: Ultralytics patches Pillow and torch.

usage: python ultralytics_training.py FOLDER MODEL.yaml DEVICE
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parent.parent / "benchmarks"))
import shapes
from quant_calib_runner import calibrate
from quant_dbr import convert, prepare
from quant_export_ncnn import export, run
from quant_observers import FakeQuantize, SqnrMeter, get_qconfig

SIZE = 64


def decibels(reference, actual):
    meter = SqnrMeter()
    meter.update(reference.cpu(), torch.as_tensor(actual).cpu())
    return meter.db


def gains(model):
    return torch.cat([x.log2_gain.cpu() for x in model.modules() if isinstance(x, FakeQuantize)])


def main(folder, config, device):
    yolo = shapes.ultralytics(folder)(config)
    from ultralytics.models.yolo.detect import DetectionTrainer

    pictures = [shapes.draw(seed, SIZE)[0].resize((SIZE, SIZE)) for seed in range(16)]
    images = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).contiguous() / 255

    class Trainer(DetectionTrainer):
        def get_model(self, *args, **kwargs):
            model = super().get_model(*args, **kwargs)
            with torch.no_grad():  # Random weights need statistics for anything to get through.
                for _ in range(100):
                    model.train()(images[:4])
            rules = {
                "": get_qconfig("ncnn", learnable=True),
                "module_name_regex": [(r".*dfl", None)],
            }
            model = prepare(model, rules, (images[:1],), qat=True)
            calibrate(model, images.split(8), check=False)
            return model

    data = shapes.write_dataset(folder / "data", "detect", SIZE, 16, 4)
    settings = {"batch": 4, "nbs": 4, "workers": 0, "amp": False, "plots": False, "mosaic": 0}
    settings |= {"optimizer": "AdamW", "warmup_epochs": 0, "device": device.replace("cuda", "0")}
    yolo.train(trainer=Trainer, data=str(data), imgsz=SIZE, epochs=2, project=folder, **settings)
    trained, average = gains(yolo.trainer.model), gains(yolo.trainer.ema.ema)

    model = yolo.model.cpu()  # The average, as it comes back from the checkpoint.
    found = {"trained": trained.norm().item(), "lag": (average - trained).norm().item()}
    found["saved"] = (gains(model) - average).norm().item()
    found["predicted"] = len(yolo.predict(pictures[0], imgsz=SIZE, device="cpu"))
    head = model.eval().model[-1]
    head.export, head.format = True, "ncnn"
    report = export(model, images[:2], folder / "out", jobs=1)
    with torch.no_grad():
        expected = model(images)
    outputs = np.concatenate([x.popitem()[1] for x in run(folder / "out", [images])])
    found["shipped_db"] = decibels(expected[:, 4:], outputs[:, 4:])
    found["int8"] = sum(layer["precision"] == "int8" for layer in report["layers"])
    head.export, yolo.predictor, yolo.model = False, None, convert(model)
    found["converted"] = len(yolo.predict(pictures[0], imgsz=SIZE, device="cpu"))
    (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
