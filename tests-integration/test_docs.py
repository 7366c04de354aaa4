"""The Python and the `quant-ncnn` commands of every page run, on small stand-ins."""

import re
import shlex
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf
from torch import nn

from quant_calib_runner import calibrate
from quant_dbr import prepare
from quant_export_ncnn import quantize
from quant_export_ncnn._cli.main import main
from quant_observers import get_qconfig

ROOT = Path(__file__).parent.parent
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")])
STREAMING = """
<ir_version: 10, opset_import: ["": 17]>
step (float[1, 2] x, float[1, 2] cache) => (float[1, 2] y, float[1, 2] cache_out)
<float[2, 2] weight = {0.5, 0.1, -0.2, 0.4}>
{ both = Add(x, cache) cache_out = MatMul(both, weight) y = Tanh(cache_out) }
"""
CONFIG = """
data_preprocessor = dict(mean=[124, 116, 104], std=[58, 57, 57], to_rgb=True)
test_pipeline = [dict(type='LoadImageFromFile'), dict(type='Resize', scale=(224, 224))]
"""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 8, 8, stride=8), nn.Linear(8, 4)

    def forward(self, x, mask=None):
        return self.head(self.stem(x).relu().mean((2, 3)))

    def generate(self, x, max_new_tokens):
        return [self(x) for _ in range(max_new_tokens)]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    found = (re.match(r"(?:uv run )?quant-ncnn (.*)", line) for line in lines)
    # This machine stands in for the reader's board.
    here = f"--on {shlex.quote(shlex.join([sys.executable]))}"
    lines = [re.sub("--on '[^']*'", lambda _: here, x[1]) for x in found if x]
    return [shlex.split(re.sub(r"timm/\S+", "timm", line)) for line in lines]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Everything that the pages name."""
    folder = tmp_path_factory.mktemp("files")
    torch.manual_seed(0)
    (folder / "photos").mkdir()
    for index, coarse in enumerate(np.random.default_rng(0).integers(0, 256, (4, 5, 5, 3), "u1")):
        Image.fromarray(coarse).resize((300, 260)).save(folder / f"photos/{index}.jpg")
    (folder / "list.txt").write_text("".join(f"photos/{index}.jpg\n" for index in range(4)))
    (folder / "deploy.py").write_text("onnx_config = dict(input_shape=None)")
    (folder / "model.py").write_text(CONFIG)
    x = torch.randn(1, 3, 224, 224)
    rounding = prepare(Net().eval(), {"": get_qconfig("ncnn")}, (x,))
    calibrate(rounding, [x], progress=False)
    with warnings.catch_warnings(action="ignore"):
        for name, model in {"model.onnx": Net(), "qdq.onnx": rounding}.items():
            torch.onnx.export(model.eval(), (x,), folder / name, external_data=False, verbose=False)
    quantize(folder / "model.onnx", [x], folder / "made", effort="fast")
    copies = {
        "cat.jpg": "photos/0.jpg",
        "end2end.onnx": "model.onnx",
        "net.table": "made/model.table",
    }
    for new, old in {"net": "float", "float": "float", "int8": "model"}.items():
        copies |= {f"{new}.{end}": f"made/{old}.{end}" for end in ("param", "bin")}
    for new, old in copies.items():
        shutil.copy(folder / old, folder / new)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "packages/quant-export-ncnn/tests")
        import toy_decoders
        import toy_detector
    (folder / "smol").mkdir()
    toy_decoders.decoder(toy_decoders.Llama, folder / "smol/model.onnx")
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(0, 100, (4, 9)))
    save_for_hf(timm.create_model("test_resnet"), folder / "timm", safe_serialization=True)
    onnx.save(onnx.parser.parse_model(STREAMING), folder / "denoiser.onnx")
    np.save(folder / "frames.npy", np.random.default_rng(0).standard_normal((80, 2), "f"))
    toy_detector.model(folder / "yolo11n.onnx")
    toy_detector.dataset(folder, train=4, val=4)
    return folder


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    model(torch.randn(2, 3, 224, 224)).square().mean().backward()
    optimizer.step()


def names_for(page):
    """What a page leaves to its reader. A README's example must do without."""
    if page.name == "README.md":
        return {}
    images, model = torch.randn(16, 2, 3, 224, 224), Net().eval()
    loader = [(batch, torch.zeros(2)) for batch in images]
    if page.name == "calibration.md":
        model = prepare(model, {"": get_qconfig("ncnn")}, (images[0],))
    return {
        "model": model,
        "build_float_model": Net,
        "float_checkpoint": Net().state_dict(),
        "example_inputs": (images[0],),
        "sample": images[0, 0],
        "train": train,
        **dict.fromkeys(("loader", "masked_loader", "more_data"), loader),
        "prompts": [{"x": images[0]}],
    }


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") or commands(page)],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_the_code_of_a_page_runs(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    for arguments in commands(page):
        with pytest.raises(SystemExit, match=r"^[03]$"):  # Four samples prove no budget.
            main(arguments)
    names = names_for(page)
    for block in blocks(page, "python"):
        exec(block, names)


def test_no_code_hides_under_another_language():
    fences = {x for page in PAGES for x in re.findall(r"(?m)^```(\w*)", page.read_text())}
    assert fences == {"", "python", "sh", "cpp", "cmake", "toml"}
