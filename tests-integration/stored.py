"""What a release stores and offers, recorded so that every later one can be held to it.

With a release's packages installed: python tests-integration/stored.py releases/COMMIT

The networks here must not be edited: the recorded files name places in their source.
"""

import contextlib
import importlib
import inspect
import itertools
import json
import os
import shutil
import sys
import tempfile
import typing
from pathlib import Path

import numpy as np
import onnx
import torch
import typer
from PIL import Image
from torch import nn

import quant_dbr
import quant_export_ncnn
import quant_qat_modules as qat
from quant_calib_runner import calibrate, collect_stats, save_stats
from quant_observers import FakeQuantize, HistogramObserver, get_qconfig

PACKAGES = (
    *("quant_observers", "quant_observers.algorithms", "quant_qat_modules"),
    *("quant_calib_runner", "quant_dbr", "quant_export_ncnn"),
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.weight = nn.Parameter(torch.zeros(5, 4))

    def forward(self, x):
        x = self.bn(self.conv(x)).relu()
        return nn.functional.linear((x + x * x).mean((2, 3)), self.weight)


def batches():
    """Without a random generator, whose stream could change."""
    values = torch.arange(6 * 2 * 3 * 8 * 8) * 7919 % 1009
    return list((values / 256 - 2).view(6, 2, 3, 8, 8))


def filled(module):
    for index, (name, tensor) in enumerate(module.named_parameters()):
        if "log2_gain" not in name:
            values = (torch.arange(tensor.numel()) * 37 + 11 * index) % 64
            tensor.data.copy_((values / 64 - 0.375).view_as(tensor))
    return module.eval()


def prepared(net, method="mse"):
    config = get_qconfig("x86", method=method, per_token=False)
    rules = {"": config, "object_type": [(torch.add, config)]}
    return quant_dbr.prepare(net.eval(), rules, (batches()[0],))


def quantizer():
    return FakeQuantize(HistogramObserver(), learnable=True)


def folding_layer():
    return qat.ConvBn2d(3, 4, 3, qconfig=get_qconfig("ncnn", method="moving_average"))


def calibrated_layer():
    """With few quantizers, since each histogram takes 192 KiB."""
    return filled(qat.Conv2d(3, 4, 3, qconfig=get_qconfig("ncnn")))


def photo(index):
    return Image.fromarray((batches()[index][0].permute(1, 2, 0) * 64 + 128).byte().numpy())


def deep_net():
    """Its first convolution's channels differ widely in size, so that a search has work to do."""
    net = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.ReLU()),
        *(nn.Conv2d(8, 6, 1), nn.ReLU(), nn.Conv2d(6, 6, 1), nn.Flatten(), nn.Linear(216, 5)),
    )
    for index, tensor in enumerate(net.parameters()):
        tensor.data.copy_(torch.sin(torch.arange(tensor.numel()) ** 2 + index).view_as(tensor) / 2)
    gains = 2.0 ** (torch.arange(8) % 5)
    for tensor in net[0].parameters():
        tensor.data.transpose(0, -1).div_(gains)
    net[2].weight.data.transpose(0, -1).mul_(gains)
    return net.eval()


def prepared_deep_net(**options):
    config = get_qconfig("x86", method="max", per_token=False, **options)
    return quant_dbr.prepare(deep_net(), {"": config}, (batches()[0],))


def _parameters(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # An exception class without a constructor of its own.
        return []
    return [f"{x.kind.name} {x.replace(annotation=x.empty)}" for x in parameters]


def signatures():
    """The parameters of each public name, and of the methods that our own classes define."""
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            found[path] = _parameters(value)
            own = (x for x in getattr(value, "__mro__", ()) if x.__module__.startswith("quant_"))
            for member in sorted({key for kind in own for key in vars(kind) if key[0] != "_"}):
                method = getattr(value, member)
                found[f"{path}.{member}"] = _parameters(method) if inspect.isroutine(method) else []
    return found


def _choices(hint):
    inner = typing.get_args(hint)
    return [hint] if isinstance(hint, str) else [x for part in inner for x in _choices(part)]


def options(app):
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        hints = typing.get_type_hints(command.callback)
        positions = itertools.count()
        for x in command.params:
            key = x.opts[0] if x.opts[0].startswith("-") else f"argument {next(positions)}"
            found[f"{name} {key}"] = {
                "required": x.required,
                "default": x.default,
                "flag": bool(getattr(x, "is_flag", False)),
                "multiple": x.multiple,
                "choices": _choices(hints[x.name]),
            }
    return found


def _write_folder(out):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        torch.onnx.export(filled(Net()), (batches()[0][:1],), "net.onnx", verbose=False)
        photos = [photo(index) for index in range(6)]
        quant_export_ncnn.quantize("net.onnx", photos, "out", mean=128, std=64, min_sqnr=10)
        shutil.copytree("out", out)  # So that its config names no path of the machine.
    return quant_export_ncnn.run(out, photo(0))[0].popitem()[1]


def _write_project(folder):
    """An ONNX file and its samples, and two output folders: one with layers that are kept float."""
    folder.mkdir()
    with contextlib.chdir(folder):
        model = torch.onnx.export(deep_net(), (batches()[0][:1],), verbose=False).model_proto
        graph = model.graph
        for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
            del item.metadata_props[:]  # They hold paths of the machine.
        onnx.save(model, "net.onnx")
        np.save("samples.npy", torch.cat(batches()))
        report = quant_export_ncnn.quantize("net.onnx", "samples.npy", "whole", effort="fast")
        names = [layer["ncnn_name"] for layer in report["layers"]]
        patterns = [names[0], f"{names[-1][:-1]}*", report["layers"][2]["onnx_nodes"][0]]
        quant_export_ncnn.quantize("net.onnx", "samples.npy", "kept", keep_float=patterns)
        for page in Path().glob("*/report.html"):
            page.unlink()  # The other folder has one.


def _write_searched(folder):
    """The states that hold what a search fitted, and weights whose inputs stay float."""
    models = {
        "searched": prepared_deep_net(),
        "weight_only": prepared_deep_net(activation_bits=None),
    }
    results = {}
    for name, model in models.items():
        calibrate(model, batches(), effort="default")
        torch.save(model.state_dict(), folder / f"{name}.pt")
        quant_dbr.save(converted := quant_dbr.convert(model), folder / f"{name}.safetensors")
        results |= {name: model(batches()[0]), f"{name}_converted": converted(batches()[0])}
    return results


def _write_statistics(folder):
    def interrupted():
        yield from batches()[:3]
        raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        calibrate(calibrated_layer(), interrupted(), checkpoint=folder / "checkpoint.safetensors")
    collect_stats(layer := calibrated_layer(), batches())
    save_stats(layer, folder / "statistics.safetensors")
    calibrate(layer := calibrated_layer(), batches())
    return layer(batches()[0])


def record(folder, app):
    x, results = batches()[0], {}
    results["folder"] = _write_folder(folder / "folder")
    _write_project(folder / "project")
    results |= _write_searched(folder)
    results["statistics"] = _write_statistics(folder)
    modules = {
        "quantizer": quantizer(),
        "folding_layer": filled(folding_layer()),
        "prepared": prepared(filled(Net()), "max"),
    }
    modules["folding_layer"].train()(x)  # So that its BatchNorm has statistics of its own.
    for name, module in modules.items():
        calibrate(module.eval(), batches())
        if name == "quantizer":
            module.log2_gain.data += 0.25  # As if it had been trained.
        torch.save(module.state_dict(), folder / f"{name}.pt")
        results[name] = module(x)
    converted = quant_dbr.convert(modules["prepared"])
    quant_dbr.save(converted, folder / "converted.safetensors")
    torch.save(converted.state_dict(), folder / "converted.pt")
    results["converted"] = converted(x)
    np.savez(folder / "results.npz", **{k: torch.as_tensor(y).detach() for k, y in results.items()})
    surface = {"signatures": signatures(), "options": options(app)}
    (folder / "surface.json").write_text(json.dumps(surface) + "\n")


if __name__ == "__main__":
    from quant_export_ncnn._cli.commands import app

    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    record(Path(__file__).resolve().parent / sys.argv[1], app)
