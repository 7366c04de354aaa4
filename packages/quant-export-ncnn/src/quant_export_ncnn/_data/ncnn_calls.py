"""The ncnn calls that give an application the preprocessing that calibration used."""

from dataclasses import dataclass

from .preprocess import LETTERBOX_GREY, Preprocess


@dataclass(frozen=True)
class _Language:
    """Format strings. Each listing takes the `w` x `h` RGB bytes in `rgb`, and leaves `mat`."""

    real: str
    integer: str
    least: str
    round: str
    half: str
    load: str
    cut: str
    pad: str
    normalize: tuple[str, ...]
    channels_last: tuple[str, ...]


_CPP = _Language(
    real="const double {} = {};",
    integer="const int {} = {};",
    least="std::min({}, {})",
    round="std::lrint({})",
    half="({}) / 2",
    load="ncnn::Mat {} = ncnn::Mat::from_pixels_resize(rgb, ncnn::Mat::{}, w, h, {}, {});",
    cut="ncnn::Mat mat; ncnn::copy_cut_border(scaled, mat, {});",
    pad="ncnn::Mat mat; ncnn::copy_make_border(scaled, mat, {}, ncnn::BORDER_CONSTANT, {});",
    normalize=(
        "const float mean[] = {{{0}}}, norm[] = {{{1}}};",
        "mat.substract_mean_normalize(mean, norm);",
    ),
    channels_last=(
        "ncnn::Mat chw = mat; mat = ncnn::Mat(chw.c, chw.w, chw.h);",
        "for (int c = 0; c < chw.c; c++) for (int y = 0; y < chw.h; y++)",
        "  for (int x = 0; x < chw.w; x++) mat.channel(y).row(x)[c] = chw.channel(c).row(y)[x];",
    ),
)
_PYTHON = _Language(
    real="{} = {}",
    integer="{} = {}",
    least="min({}, {})",
    round="round({})",
    half="({}) // 2",
    load="{} = ncnn.Mat.from_pixels_resize(rgb, ncnn.Mat.PixelType.{}, w, h, {}, {})",
    cut="mat = ncnn.copy_cut_border(scaled, {})",
    pad="mat = ncnn.copy_make_border(scaled, {}, ncnn.BorderType.BORDER_CONSTANT, {})",
    normalize=("mat.substract_mean_normalize([{0}], [{1}])",),
    channels_last=(
        "pixels = np.ascontiguousarray(mat.numpy().transpose(1, 2, 0))",
        "mat = ncnn.Mat(pixels).clone()",
    ),
)


def ncnn_calls(recipe: Preprocess) -> dict[str, list[str]]:
    return {"cpp": _listing(recipe, _CPP), "python": _listing(recipe, _PYTHON)}


def _listing(recipe: Preprocess, say: _Language) -> list[str]:
    lines = []
    size: tuple[object, object] = ("w", "h")
    if recipe.fit == "stretch" and recipe.width and recipe.height:
        size = recipe.width, recipe.height
    elif ratio := _ratio(recipe, say):
        size = "sw", "sh"
        lines.append(say.real.format("ratio", ratio))
        lines += [
            say.integer.format(f"s{side}", say.round.format(f"{side} * ratio")) for side in "wh"
        ]
    pixels = "PIXEL_RGB" if recipe.channels == "RGB" else f"PIXEL_RGB2{recipe.channels}"
    lines.append(say.load.format("mat" if recipe.fit == "stretch" else "scaled", pixels, *size))
    if recipe.fit != "stretch":
        for name, have, want in zip(("dw", "dh"), size, (recipe.width, recipe.height), strict=True):
            margin = f"{have} - {want}" if recipe.fit == "crop" else f"{want} - {have}"
            lines.append(say.integer.format(name, margin if want else 0))
        border = ", ".join(say.half.format(x) for x in ("dh", "dh + 1", "dw", "dw + 1"))
        lines.append((say.cut if recipe.fit == "crop" else say.pad).format(border, LETTERBOX_GREY))
    mean = ", ".join(f"{value:.9g}" for value in recipe.mean)
    norm = ", ".join(f"{1 / value:.9g}" for value in recipe.std)
    lines += [line.format(mean, norm) for line in say.normalize]
    if recipe.layout == "HWC":
        lines += say.channels_last
    return lines


def _ratio(recipe: Preprocess, say: _Language) -> str | None:
    if recipe.resize:
        return f"{recipe.resize}.0 / {say.least.format('w', 'h')}"
    sides = {"w": recipe.width, "h": recipe.height}
    ratios = [f"{wanted}.0 / {side}" for side, wanted in sides.items() if wanted]
    if recipe.fit == "crop" or not ratios:
        return None
    return say.least.format(*ratios) if len(ratios) == 2 else ratios[0]
