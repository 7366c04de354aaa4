"""The `Metadata` of a module of timm or of Hugging Face's transformers."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from ..._options import PhotoOptions, TaskName
from ..metadata import Metadata
from .pretrained import PROCESSOR

_BICUBIC = 3  # As Pillow numbers it.
_TASKS: dict[str, TaskName] = {
    "ForImageClassification": "classify",
    "ForSemanticSegmentation": "segment",
    "ForDepthEstimation": "regress",
}


def metadata_of(model: nn.Module, size: Sequence[int] | None) -> Metadata | None:
    """`size` is the height and the width that the user asks for, in place of the model's own."""
    if isinstance(config := getattr(model, "pretrained_cfg", None), Mapping):
        return _of_timm(model, config, size) if config.get("input_size") else None
    if getattr(model, "main_input_name", None) == "pixel_values":
        return _of_transformers(model, size)
    return None


def _metadata(
    task: TaskName | None,
    names: Sequence[str],
    shape: Sequence[int],
    kept_share: float | None,
    **photos: Any,
) -> Metadata:
    """A crop keeps that share of the photo's short side. Without one, the photo is stretched."""
    for name in ("mean", "std"):
        photos[name] = [float(f"{x:.7g}") for x in np.ravel(photos[name])]
    if kept_share:
        photos |= {"resize": math.floor(max(shape[1:]) / kept_share + 1e-6), "crop": shape[1:]}
    return Metadata(
        task=task,
        names=names,
        photos=PhotoOptions(**photos),
        shape=(1, *shape),
        has_outputs=task is not None,
    )


def _of_timm(model: Any, config: Mapping[str, Any], size: Sequence[int] | None) -> Metadata | None:
    channels = next((x.shape[1] for x in model.parameters() if x.ndim == 4), 3)
    if channels != len(config["mean"]):  # It was built for other images than it was trained on.
        return None
    own = getattr(getattr(model, "patch_embed", None), "img_size", None) or config["input_size"][1:]
    count, crops = getattr(model, "num_classes", None), config.get("crop_mode") != "squash"
    return _metadata(
        None if count is None else "classify" if count > 1 else "regress" if count else "embed",
        _timm_names(config, count or 0),
        (channels, *(size or own)),
        min(config.get("crop_pct") or 0.875, 1) if crops else None,
        mean=255 * np.array(config["mean"]),
        std=255 * np.array(config["std"]),
        resample="bicubic" if config.get("interpolation") == "bicubic" else "pillow",
    )


def _timm_names(config: Mapping[str, Any], count: int) -> list[str]:
    from timm.data import ImageNetInfo, infer_imagenet_subset  # type: ignore[attr-defined]

    if len(labels := config.get("label_names") or ()) == count:
        descriptions = config.get("label_descriptions") or {}
        return [str(descriptions.get(x, x)) for x in labels]
    is_as_trained = count == config.get("num_classes") and bool(
        config.get("hf_hub_id") or config.get("file")
    )
    if not (is_as_trained and (subset := infer_imagenet_subset({"num_classes": count}))):
        return []
    known = ImageNetInfo(subset)
    return [known.index_to_description(index).split(",")[0] for index in range(count)]


def _processor(model: Any) -> Any:
    """The one that was saved with the model, if it is at hand."""
    from huggingface_hub import try_to_load_from_cache
    from transformers import AutoImageProcessor

    with contextlib.suppress(OSError, ValueError, ImportError):
        path: Any = Path(model.name_or_path, PROCESSOR)
        path = path if path.is_file() else try_to_load_from_cache(model.name_or_path, PROCESSOR)
        source = Path(path).parent if isinstance(path, str | Path) else model.name_or_path
        return AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    return None


def _of_transformers(model: Any, size: Sequence[int] | None) -> Metadata | None:
    if not model.name_or_path or not (processor := _processor(model)):
        return None
    setting = processor.to_dict().get
    resized, crop = setting("size") or {}, setting("do_center_crop") and setting("crop_size")
    short = resized.get("shortest_edge") or resized.get("height") or model.config.image_size
    own, share = (short, resized.get("width") or short), None
    if crop:
        own, share = (crop["height"], crop["width"]), min(crop["height"] / short, 1)
    elif setting("crop_pct") and (short < 384 or "ConvNext" not in type(processor).__name__):
        share = setting("crop_pct")  # ConvNeXt's own code stretches from that size on.
    top = 1 / setting("rescale_factor", 1 / 255) if setting("do_rescale", True) else 1
    normalizes = setting("do_normalize") and setting("image_mean") is not None
    task = next((x for name, x in _TASKS.items() if name in type(model).__name__), None)
    labels = model.config.id2label or {}
    is_named = "For" in type(model).__name__ and labels.get(0) != "LABEL_0"
    return _metadata(
        task,
        [str(labels.get(i, i)).split(",")[0] for i in range(len(labels) if is_named else 0)],
        (getattr(model.config, "num_channels", 3), *(size or own)),
        share,
        mean=top * np.array(setting("image_mean") if normalizes else 0),
        std=top * np.array(setting("image_std") if normalizes else 1),
        bgr=bool(setting("do_flip_channel_order")),
        resample="bicubic" if setting("resample") == _BICUBIC else "pillow",
    )


class Results(nn.Module):
    """A model of transformers that gives only its results, and none of its inner states."""

    _NAMES = ("logits", "pred_boxes"), ("predicted_depth",), ("image_embeds",), ("pooler_output",)

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.names = model, list[str]()

    def forward(self, pixel_values: Any) -> tuple[Any, ...]:
        outputs = self.model(pixel_values)
        found = ([x for x in some if x in outputs] for some in self._NAMES)
        names = next(filter(None, found), [*outputs][:1])
        if not self.names:  # The first call is not traced.
            self.names += names
        return tuple(outputs[name] for name in names)
