"""From a photo to the tensor that a config's test pipeline and data preprocessor give."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._data.images import read_photo
from .._errors import QuantizeError, one_line
from .._ncnn.graph import Array
from . import pixels as px
from .config import Config, find_pipeline, kind_of, library_of
from .pixels import Size
from .transforms import TRANSFORMS, WITHOUT_EFFECT, Photo, normalize, round_up

_PREPROCESSORS = {"", "ClsDataPreprocessor", "SegDataPreProcessor"} | {
    f"{kind}DataPreprocessor" for kind in ("", "Img", "Det", "Pose", "TextDet", "TextRecog")
}
_Step = tuple[str, Callable[..., None], dict[str, Any]]


class ConfigRecipe:
    def __init__(self, model: Config, size: Size | None) -> None:
        """`size` is the deploy config's, which overrides the pipeline's."""
        self._title, pipeline = model.title, find_pipeline(model)
        self.library = library_of(pipeline)
        steps = (x for x in pipeline if kind_of(x) not in WITHOUT_EFFECT and _is_for_the_input(x))
        self._steps = [self._step(x, size) for x in steps]
        if size:
            self._steps.append(("onnx_config.input_shape", _stretch, {"size": size}))
        options = model.get("model", "data_preprocessor") or model.get("data_preprocessor") or {}
        if (kind := kind_of(options)) not in _PREPROCESSORS:
            raise QuantizeError(self._unknown(f"data_preprocessor {kind!r}"))
        if kind == "DataPreprocessor":  # mmagic's.
            options = {"mean": 127.5, "std": 127.5, **options}
        self._steps.append(("data_preprocessor", _preprocess, {"options": options}))

    def _step(self, entry: Any, size: Size | None) -> _Step:
        if (kind := kind_of(entry)) not in TRANSFORMS or not isinstance(entry, Mapping):
            raise QuantizeError(self._unknown(f"transform {kind!r}"))
        options = {key: x for key, x in entry.items() if key not in ("type", "_scope_", "keys")}
        if size and kind == "ShortScaleAspectJitter":
            kind, options = "Resize", {}
        if size and kind.endswith("Resize") and self.library != "mmpretrain":
            options |= {"scale": size, "keep_ratio": False}
        elif size and kind == "Pad" and "size" in options:
            options["size"] = size
        elif size and kind == "RescaleToHeight":
            options |= {"height": size[1], "min_width": size[0], "max_width": size[0]}
        elif size and kind == "TopdownAffine":
            options["input_size"] = size
        return kind, TRANSFORMS[kind], options

    def _unknown(self, what: str) -> str:
        return (
            f"{self._title} has the {what}, which we do not know. Take it out if it leaves the "
            "pixels alone. Otherwise save the model's inputs as .npy, and give them to "
            "`quant-ncnn quantize --data`."
        )

    def tensor(self, path: Path, box: Array | None = None) -> Array:
        """float32 ``[channels, height, width]``. Without a `box`, a pose model sees it all."""
        image = read_photo(path)
        whole = np.array([0, 0, *image.size], np.float64)
        photo = Photo(np.asarray(image)[..., ::-1], whole if box is None else box)
        for name, step, options in self._steps:
            try:
                step(photo, **options)
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                raise QuantizeError(
                    f"Cannot apply {name} of {self._title} to {path}: {one_line(error)}. Check its "
                    f"arguments: {one_line(options)}."
                ) from error
        return photo.pixels.transpose(2, 0, 1).astype(np.float32)


def _is_for_the_input(entry: Any) -> bool:
    """mmagic's pipelines also load and change the target."""
    keys = entry.get("keys") or entry.get("key") if isinstance(entry, Mapping) else None
    return not keys or "img" in ([keys] if isinstance(keys, str) else keys)


def _stretch(photo: Photo, size: Size) -> None:
    """Resize the result of a pipeline whose own crop or padding ends at another size."""
    if px.size_of(photo.pixels) != size:
        photo.pixels = px.resize(photo.pixels, size, "bilinear", "cv2")


def _preprocess(photo: Photo, options: Mapping[str, Any]) -> None:
    flips = any(options.get(key) for key in ("to_rgb", "bgr_to_rgb", "rgb_to_bgr"))
    mean, std = (0, 1) if options.get("mean") is None else (options["mean"], options["std"])
    normalize(photo, mean, std, flips)
    # mmseg's own `size` is for training only, and has the height first.
    test = options.get("test_cfg") or {}
    divisor = options.get("pad_size_divisor") or test.get("size_divisor") or 1
    size = round_up(px.size_of(photo.pixels), divisor)
    if test.get("size"):
        size = test["size"][1], test["size"][0]
    photo.pixels = px.pad(photo.pixels, size, options.get("pad_value", options.get("pad_val", 0)))
