"""The process in which ppq runs. It is given a JSON request, and writes an .npz of scales.

Each key is ``<node>/<what>``: the scales of the `input` and the `weight`, each filter's `amax`, and
what equalization multiplied the weights and the bias by, as `factor0` and `factor1`.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import shims

_LEAST_STEPS = 8  # ppq refuses fewer, and goes through the samples again to reach them.


class _Samples:
    def __init__(self, inputs: list[str], files: list[str], device: str) -> None:
        self._inputs, self._files, self._device = inputs, files, device

    def __len__(self) -> int:
        return len(self._files)

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        for file in self._files:
            with np.load(file) as arrays:
                yield {
                    name: torch.from_numpy(x).to(self._device)
                    for name, x in zip(self._inputs, arrays.values(), strict=True)
                }


def find_scales(
    model: str,
    inputs: list[str],
    samples: list[str],
    method: str | None,
    equalize: bool,
    device: str,
    threads: int,
) -> dict[str, Any]:
    shims.before_import()
    import ppq
    import ppq.api

    shims.after_import()
    torch.set_num_threads(threads)
    platform, graph = ppq.TargetPlatform.NCNN_INT8, ppq.api.load_onnx_graph(model)
    setting = ppq.QuantizationSettingFactory.default_setting()
    setting.dispatcher, setting.equalization = "conservative", equalize
    setting.quantize_activation_setting.calib_algorithm = "minmax" if method == "max" else method
    setting.quantize_parameter_setting.baking_parameter = False  # We round the weights ourselves.
    before = {}
    for name, op in graph.operations.items():
        if op.type in ("Conv", "Gemm") and op.inputs[1].is_parameter:
            before[name] = [x.value.clone() for x in op.parameters]
            # The dispatcher alone would leave out a layer that ends the model.
            setting.dispatching_table.append(name, platform)
        elif op.type in ("Conv", "Gemm"):
            setting.dispatching_table.append(name, ppq.TargetPlatform.FP32)
    data = _Samples(inputs, samples, device)
    graph = ppq.api.quantize_native_model(
        model=graph,
        calib_dataloader=data,
        calib_steps=max(len(data), _LEAST_STEPS),
        input_shape=None,
        inputs=next(iter(data)),
        setting=setting,
        platform=platform,
        device=device,
    )
    found = {}
    for name, originals in before.items():
        op = graph.operations[name]
        for what, config in zip(
            ("input", "weight"), op.config.input_quantization_config, strict=False
        ):
            found[f"{name}/{what}"] = config.scale.cpu().numpy()
        values = [x.value.cpu() for x in op.parameters]
        found[f"{name}/amax"] = values[0].flatten(1).abs().amax(1).numpy()
        for index, (old, new) in enumerate(zip(originals, values, strict=True)):
            if not torch.equal(old, new):
                found[f"{name}/factor{index}"] = torch.where(old != 0, new / old, 1).numpy()
    return found


if __name__ == "__main__":
    request = json.loads(Path(sys.argv[1]).read_bytes())
    np.savez(sys.argv[2], **find_scales(**request))
