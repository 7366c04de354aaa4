"""One small model from each of many families, exported as its users would. Weights are random."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import shapes

SAMPLES = 4
TIMM = """
    beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny coatnet_nano_rw_224 convit_tiny
    convmixer_768_32 convnext_atto convnextv2_atto crossvit_tiny_240 cspresnet50 davit_tiny
    deit_tiny_distilled_patch16_224 dla34 dpn68 edgenext_xx_small efficientformer_l1
    efficientformerv2_s0 efficientnet_b0 efficientvit_b0 eva02_tiny_patch14_224 fastvit_t8
    focalnet_tiny_srf gcvit_xxtiny ghostnet_050 gmlp_ti16_224 hgnetv2_b0 hrnet_w18_small
    inception_next_atto levit_128s maxvit_pico_rw_256 mixer_s32_224 mobilenetv4_conv_small
    mobileone_s0 mobilevit_xxs mobilevitv2_050 nf_regnet_b0 pit_ti_224 poolformer_s12 pvt_v2_b0
    repvit_m0_9 res2net50_48w_2s resnest14d rexnet_100 sequencer2d_s swin_tiny_patch4_window7_224
    swinv2_tiny_window8_256 tf_efficientnetv2_b0 tiny_vit_5m_224 twins_svt_small
    vit_tiny_patch16_224 xcit_nano_12_p16_224
""".split()  # noqa: SIM905
TORCHVISION = """
    densenet121 googlenet mnasnet0_5 mobilenet_v3_small regnet_y_400mf shufflenet_v2_x0_5
    squeezenet1_1 lraspp_mobilenet_v3_large
""".split()  # noqa: SIM905
YOLO = ["yolo11n", "yolo11n-seg", "yolo11n-pose", "yolo11n-obb", "yolo11n-cls", "yolo26n"]
TEXT = ["bert", "distilbert", "roberta", "mpnet", "electra", "albert", "modernbert", "t5"]

Made = tuple[nn.Module, dict[str, Tensor]]


def _photos(*shape: int) -> Tensor:
    return torch.randn(SAMPLES, *shape)


def _timm(name: str) -> Made:
    import timm

    model: Any = timm.create_model(name)
    return model, {"x": _photos(*model.pretrained_cfg["input_size"])}


def _torchvision(name: str) -> Made:
    import torchvision

    options = {"weights_backbone": None} if name.startswith("lraspp") else {}
    return torchvision.models.get_model(name, **options), {"x": _photos(3, 224, 224)}


class _Hidden(nn.Module):
    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True))).last_hidden_state


def _transformers(name: str) -> Made:
    import transformers

    config: Any = transformers.AutoConfig.for_model(name)
    config.num_hidden_layers = 2
    if name in TEXT:
        lengths = torch.tensor([32, 20, 7, 27])[:, None]
        mask = (torch.arange(32) < lengths).long()
        ids = torch.randint(5, 1000, mask.shape).where(mask > 0, config.pad_token_id)
        inputs = {"input_ids": ids, "attention_mask": mask}
    else:
        inputs = {"pixel_values": _photos(3, 224, 224)}
    kind: Any = transformers.AutoModelForTextEncoding if name == "t5" else transformers.AutoModel
    return _Hidden(kind.from_config(config), [*inputs]), inputs


def _enliven(model: nn.Module, inputs: dict[str, Tensor]) -> None:
    """A fresh model has branches that are multiplied by zero, which would hide a wrong one."""
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-3:
            parameter.normal_(0, 0.1)
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.train().momentum = 1.0
    model(*inputs.values())
    model.eval()


def _export(make: Callable[[], Made], path: Path) -> dict[str, Tensor]:
    model, inputs = make()
    with torch.no_grad():
        _enliven(model, inputs)
    first = tuple(x[:1] for x in inputs.values())
    torch.onnx.export(model, first, path, input_names=[*inputs], external_data=False, verbose=False)
    return inputs


def _export_yolo(name: str, path: Path) -> dict[str, Tensor]:
    inputs = {"images": torch.rand(SAMPLES, 3, 320, 320)}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        model: Any = shapes.ultralytics(Path(folder))(f"{name}.yaml")
        with torch.no_grad():
            _enliven(model.model, inputs)
        shutil.move(model.export(format="onnx", imgsz=320, simplify=False), path)
    return inputs


EXPORTERS: dict[str, Callable[[Path], dict[str, Tensor]]] = {
    **{f"timm {x}": partial(_export, partial(_timm, x)) for x in TIMM},
    **{f"torchvision {x}": partial(_export, partial(_torchvision, x)) for x in TORCHVISION},
    **{f"ultralytics {x}": partial(_export_yolo, x) for x in YOLO},
    **{
        f"transformers {x}": partial(_export, partial(_transformers, x))
        for x in (*TEXT, "dinov2", "clip_vision_model", "segformer")
    },
}


def exported(name: str, folder: Path) -> Path:
    """The ONNX file, with its samples in an .npz beside it. One that is there already is kept."""
    path = folder.resolve() / f"{name.replace(' ', '-')}.onnx"
    if not path.with_suffix(".npz").exists():
        torch.manual_seed(0)
        inputs = {key: x.numpy() for key, x in EXPORTERS[name](path).items()}
        np.savez(path.with_suffix(".npz"), allow_pickle=False, **inputs)
    return path
