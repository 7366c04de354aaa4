"""`quant-ncnn table`. The expected tensors are made with slices and with Pillow."""

import json
from pathlib import Path

import mmengine
import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from quant_export_ncnn import QuantizeError, QuantizeWarning, get_table
from quant_export_ncnn._mmdeploy.config import Config, input_size, load_config
from quant_export_ncnn._mmdeploy.photos import loader_photos
from quant_export_ncnn._mmdeploy.recipe import ConfigRecipe
from toys import Toy, in_onnx, noise, photo_folder, picture, quantize, shipped_sqnr, sqnr

MEAN, STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
NORMAL = f"mean={MEAN}, std={STD}"
CONFIGS = {
    "_base_/imagenet.py": f"""
data_preprocessor = dict(num_classes=10, {NORMAL}, to_rgb=True)
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='ResizeEdge', scale=20, edge='short', backend='pillow', interpolation='bicubic'),
    dict(type='CenterCrop', crop_size=16),
    dict(type='PackInputs'),
]
val_dataloader = dict(dataset=dict(
    type='ImageNet', data_root='data/imagenet', split='val', pipeline=test_pipeline))
""",
    "mmpretrain.py": """
_base_ = ['_base_/imagenet.py']
custom_imports = dict(imports=['mmpretrain.models'], allow_failed_imports=False)
model = dict(type='ImageClassifier')
""",
    "mmdet.py": """
model = dict(data_preprocessor=dict(
    type='DetDataPreprocessor', mean=[10, 20, 30], std=[2, 4, 8], pad_size_divisor=32, pad_value=7))
test_pipeline = [
    dict(type='LoadImageFromFile', backend_args=None),
    dict(type='Resize', scale=(100, 80), keep_ratio=True),
    dict(type='mmdet.Pad', pad_to_square=True, pad_val=dict(img=(114.0, 113.0, 112.0))),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(type='PackDetInputs', meta_keys=('img_id',)),
]
""",
    # In the style with imports, which must not be carried out.
    "mmseg.py": f"""
from mmengine.config import read_base
from mmcv.transforms import LoadImageFromFile, Resize
from mmseg.datasets import PackSegInputs
from mmseg.models import SegDataPreProcessor
model = dict(data_preprocessor=dict(
    type=SegDataPreProcessor, {NORMAL}, bgr_to_rgb=True, size=(512, 1024), pad_val=0))
test_pipeline = [
    dict(type=LoadImageFromFile),
    dict(type=Resize, scale=(2048, 1024), keep_ratio=True),
    dict(type=PackSegInputs),
]
""",
    "mmpose.py": f"""
codec = dict(type='MSRAHeatmap', input_size=(12, 16))
model = dict(data_preprocessor=dict(type='PoseDataPreprocessor', {NORMAL}, bgr_to_rgb=True))
val_pipeline = [
    dict(type='LoadImage'),
    dict(type='GetBBoxCenterScale'),
    dict(type='TopdownAffine', input_size=codec['input_size']),
    dict(type='PackPoseInputs'),
]
test_dataloader = val_dataloader = dict(dataset=dict(pipeline=val_pipeline))
""",
    "_base_/onnx.py": "onnx_config = dict(type='onnx', input_shape=None)",
    "static.py": "_base_ = ['_base_/onnx.py']\nonnx_config = dict(input_shape=[64, 48])",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("_base_").mkdir()
    for name, text in CONFIGS.items():
        Path(name).write_text(text)
    picture(0).save("photo.png")  # 40 wide and 30 high.


def tensor(config, deploy="_base_/onnx.py", box=None):
    size = input_size(load_config(deploy, "deploy_cfg"))
    recipe = ConfigRecipe(load_config(config, "model_cfg"), size)
    return recipe.tensor(Path("photo.png"), box).transpose(1, 2, 0)


def enlarged(size):
    """Pillow's bilinear filter is OpenCV's where it does not shrink."""
    return np.asarray(picture(0).resize(size, Image.Resampling.BILINEAR), np.float32)


def test_mmpretrain_resizes_the_short_edge_and_cuts_the_centre():
    expected = np.asarray(picture(0).resize((26, 20), Image.Resampling.BICUBIC))[2:18, 5:21]
    assert tensor("mmpretrain.py") == pytest.approx((expected - MEAN) / STD, abs=1e-5)


def test_mmdet_pads_before_and_after_normalizing_and_keeps_blue_first():
    square = np.full((100, 100, 3), [114, 113, 112], np.float32)
    square[:75] = enlarged((100, 75))[..., ::-1]
    actual = tensor("mmdet.py")
    assert actual.shape == (128, 128, 3)
    assert actual[:100, :100] * [2, 4, 8] + [10, 20, 30] == pytest.approx(square, abs=1)
    assert {*actual[100:].ravel(), *actual[:, 100:].ravel()} == {7}


def test_mmseg_takes_its_size_from_the_deploy_config_width_first():
    assert tensor("mmseg.py", "static.py") * STD + MEAN == pytest.approx(
        enlarged((64, 48)), abs=1.01
    )


def test_mmpose_widens_the_box_to_the_aspect_ratio_and_by_a_quarter():
    # Centred on (4, 16) and 25.6 high, it becomes 24 x 32: every other pixel, and black outside.
    actual = tensor("mmpose.py", box=np.array([2, 3.2, 6, 28.8])) * STD + MEAN
    expected = np.pad(np.asarray(picture(0)), [(0, 2), (8, 0), (0, 0)])[0:32:2, 0:24:2]
    assert actual == pytest.approx(expected, abs=0.01)


def test_mmocr_scales_a_line_of_text_to_a_height_and_pads_it():
    steps = [
        {"type": "LoadImageFromFile"},
        {"type": "RescaleToHeight", "height": 60, "min_width": 32, "width_divisor": 16},
        {"type": "PadToWidth", "width": 96},
        {"type": "PackTextRecogInputs"},
    ]
    preprocessor = {"type": "TextRecogDataPreprocessor", "mean": [127], "std": [127]}
    actual = tensor({"test_pipeline": steps, "model": {"data_preprocessor": preprocessor}})
    expected = np.pad(enlarged((80, 60))[..., ::-1], [(0, 0), (0, 16), (0, 0)])
    assert actual * 127 + 127 == pytest.approx(expected, abs=1.01)


def test_mmagic_loads_its_input_and_not_its_target():
    steps = [
        {"type": "LoadImageFromFile", "key": "img", "channel_order": "rgb"},
        {"type": "LoadImageFromFile", "key": "gt"},
        {"type": "Resize", "keys": ["gt"], "scale": (8, 8)},
        {"type": "PackInputs"},
    ]
    config = {
        "test_dataloader": [{"dataset": {"pipeline": steps}}],
        "model": {"data_preprocessor": {"type": "DataPreprocessor", "mean": [0], "std": [255]}},
    }
    assert tensor(config) * 255 == pytest.approx(np.asarray(picture(0)), abs=1e-3)


def test_opencv_shrinks_without_antialiasing():
    steps = [{"type": "Resize", "scale": (8, 6)}]
    assert np.array_equal(
        tensor({"test_pipeline": steps}), np.asarray(picture(0))[2::5, 2::5, ::-1]
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"test_pipeline": [{"type": "mmyolo.LetterResize"}]}, "the transform 'LetterResize'"),
        ({"test_pipeline": [{"type": "Resize", "img_scale": 8}]}, "apply Resize.*'img_scale'"),
        ({"test_pipeline": [{"type": "Resize", "scale": 8, "interpolation": "area"}]}, "'area'"),
        ({"test_pipeline": [{"type": "Resize", "scale": 10**6}]}, "would become 1000000 x"),
        ({"test_pipeline": [{"type": "Pad"}], "data_preprocessor": {"type": "My"}}, "'My'"),
        ({"data": {}}, "has no test_pipeline"),
        ("none.py", "There is no config none.py"),
        ("broken.py", r"Cannot load the config broken\.py.*gone\.py"),
    ],
)
def test_what_we_cannot_follow_is_named(config, message):
    Path("broken.py").write_text("_base_ = ['gone.py']")
    with pytest.raises(QuantizeError, match=message):
        tensor(config)


def test_the_photos_of_each_kind_of_dataset():
    def listed(boxes=False, **dataset):
        dataset = {"type": "RepeatDataset", "dataset": {"data_root": "data", **dataset}}
        config = Config("c", {"val_dataloader": {"dataset": dataset}})
        shots = loader_photos(config, "val_dataloader", boxes, pytest.fail)
        assert all(shot.path.is_file() for shot in shots)
        return [shot.box.tolist() if boxes else shot.path.stem[-1] for shot in shots]

    photo_folder(Path("data/val"), 3)
    assert listed(data_prefix={"img_path": "val", "seg_map_path": "labels"}) == ["0", "1", "2"]
    assert listed(data_prefix="val", indices=2) == ["0", "1"]
    Path("data/meta").mkdir()
    Path("data/meta/val.txt").write_text("photo 2.png 7\r\n")
    assert listed(type="ImageNet", split="val") == ["2"]
    Path("data/stems.txt").write_text("photo 1\n")
    assert listed(data_prefix={"img_path": "val"}, ann_file="stems.txt") == ["1"]
    person = {"image_id": 9, "bbox": [5, 6, 50, 10], "keypoints": [7, 7, 2]}
    coco = {
        "images": [{"id": 9, "file_name": "photo 0.png", "width": 40, "height": 30}],
        "annotations": [person, person | {"iscrowd": 1}, person | {"keypoints": [0, 0, 0]}],
    }
    Path("data/coco.json").write_text(json.dumps(coco))
    assert listed(data_prefix={"img": "val/"}, ann_file="coco.json") == ["0"]
    assert listed(True, data_prefix={"img": "val/"}, ann_file="coco.json") == [[5, 6, 39, 16]]
    with pytest.raises(QuantizeError, match=r"gone\.json.*--image-dir"):
        listed(ann_file="gone.json")


def network(path, as_mmdeploy=False):
    toy = Toy()
    r = toy.random
    y = toy.conv(toy.x, 3, 8, name="stem_param_0 x")
    y = toy.op("Relu", toy.op("BatchNormalization", y, r(8) * 3, r(8), r(8), r(8) ** 2 + 1))
    y = toy.conv(toy.conv(y, 8, 8, group=8, name="depthwise"), 8, 8, group=2, name="grouped")
    gamma, beta, weight, bias = r(8), r(8), r(10, 8), r(10)
    if as_mmdeploy:
        y = toy.op(
            "AdaptiveAvgPool2d", toy.op("Gelu", y, domain="mmdeploy"), [1, 1], domain="mmdeploy"
        )
        y = toy.op("LayerNorm", toy.op("Flatten", y), gamma, beta, epsilon=1e-5, domain="mmdeploy")
    else:
        y = toy.op("Flatten", toy.op("GlobalAveragePool", toy.op("Gelu", y)))
        y = toy.op("LayerNormalization", y, gamma, beta)
    y = toy.op("Gemm", y, weight, bias, transB=1, name="fc")
    y = toy.op("DetectionOutput", y, domain="mmdeploy") if as_mmdeploy else toy.op("Softmax", y)
    return toy.save(Path(path), y, opset=11 if as_mmdeploy else 20)


def rows_of(path):
    rows = [line.split(" ") for line in Path(path).read_text().splitlines()]
    return {row[0]: np.float32(row[1:]) for row in rows}


def test_the_command_keys_the_table_by_the_written_models_nodes(command, out):
    photo_folder(Path("data/imagenet/val"))
    options = ["--deploy-cfg", "_base_/onnx.py", "--model-cfg", "mmpretrain.py"]
    code, summary, _ = command(
        "table",
        "--onnx",
        network("m.onnx"),
        *options,
        "--out-onnx",
        "a/q.onnx",
        "--out-table",
        "b/q.table",
    )
    assert (code, "4 of 4 in int8" in summary) == (0, True)
    rows, written = rows_of("b/q.table"), onnx.load("a/q.onnx").graph
    nodes = [node for node in written.node if node.op_type in ("Conv", "Gemm")]
    assert list(rows) == [*(f"{x.name}_param_0" for x in nodes), *(x.name for x in nodes)]
    assert [x.name for x in nodes] == ["stem_Param_0_x", "depthwise", "grouped", "fc"]
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in written.initializer}
    for node, count in zip(nodes, (8, 8, 2, 10), strict=True):
        peaks = np.abs(weights[node.input[1]]).reshape(count, -1).max(1)
        assert rows[f"{node.name}_param_0"] * peaks == pytest.approx([127] * count, rel=1e-5)
    assert "BatchNormalization" not in {node.op_type for node in written.node}
    x = noise(1, 3, 16, 16)
    assert sqnr(in_onnx("m.onnx", x)[0], in_onnx("a/q.onnx", x)[0]) > 100
    quantize("a/q.onnx", None, out, table="b/q.table")
    assert shipped_sqnr("m.onnx", out, tensor("mmpretrain.py").transpose(2, 0, 1)) > 20

    # mmdeploy's own ops give the same scales, and stay in the written model.
    quiet = command(
        *(
            "table",
            "--onnx",
            network("own.onnx", as_mmdeploy=True),
            *options,
            "--log-level",
            "ERROR",
        ),
        *("--out-onnx", "own.onnx", "--out-table", "own.table", "--image-dir", "data"),
    )
    assert quiet == (0, "", "")
    for key, row in rows_of("own.table").items():
        assert row == pytest.approx(rows[key], rel=1e-2)
    assert onnx.load("own.onnx").graph.node[-1].op_type == "DetectionOutput"


def test_mmdeploys_attention_pooling_and_gemm_on_three_axes_get_torchs_ranges():
    torch.manual_seed(0)
    conv, attention = torch.nn.Conv2d(3, 8, 1), torch.nn.MultiheadAttention(8, 2, batch_first=True)
    own = (*attention.in_proj_weight.chunk(3), attention.out_proj.weight)
    toy = Toy()
    y = toy.conv(toy.x, 3, 8, 1, weight=conv.weight.detach(), bias=conv.bias.detach(), name="stem")
    y = toy.op("AdaptiveAvgPool2d", y, [3, 5], domain="mmdeploy")
    y = toy.op("Transpose", toy.op("Reshape", y, [1, 8, 15]), perm=[0, 2, 1])
    weights = [x for weight in own for x in (weight.detach(), np.zeros(8))]
    y = toy.op("MultiHeadAttention", y, y, y, *weights, embed_dim=8, num_heads=2, domain="mmdeploy")
    toy.save(Path("m.onnx"), toy.linear(y, 8, 4, name="fc"), opset=11)
    Path("one").mkdir()
    picture(0).save("one/photo.png")
    get_table("m.onnx", "_base_/onnx.py", "mmpretrain.py", "q.onnx", "q.table", "one", method="max")

    x = conv(torch.tensor(tensor("mmpretrain.py")).permute(2, 0, 1)[None])
    x = torch.nn.functional.adaptive_avg_pool2d(x, (3, 5)).flatten(2).mT
    rows = rows_of("q.table")
    assert list(rows) == ["stem_param_0", "fc_param_0", "stem", "fc"]
    assert 127 / rows["fc"][0] == pytest.approx(attention(x, x, x)[0].abs().max().item(), rel=0.01)


def test_the_table_can_be_keyed_for_an_ncnn_model(classifier, baseline, out):
    configs = [
        mmengine.Config.fromfile(x, import_custom_modules=False)
        for x in ("static.py", "mmpretrain.py")
    ]
    photos = photo_folder(Path("photos"))
    with pytest.warns(
        QuantizeWarning, match=r"input_shape is \[64, 48\], but .* takes \[3, 16, 16\]"
    ):
        get_table(
            classifier, *configs, "q.onnx", "q.table", photos, ncnn_param=baseline / "float.param"
        )
    assert list(rows_of("q.table")) == list(rows_of(baseline / "model.table"))
    quantize(baseline / "float.param", None, out, table="q.table")
    assert shipped_sqnr(classifier, out, tensor("mmpretrain.py").transpose(2, 0, 1)) > 25

    toy = Toy()
    other = toy.save(Path("other.onnx"), toy.conv(toy.x, 3, 5))
    with pytest.raises(QuantizeError, match=r"No layer of .*float\.param has the weights"):
        get_table(
            *(other, "_base_/onnx.py", configs[1], "r.onnx", "r.table", photos),
            ncnn_param=baseline / "float.param",
        )
    assert not list(Path().glob("r.*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("_base_/onnx.py", "mmpretrain.py", "q", "q"), "are both q"),
        (("_base_/onnx.py", "mmpretrain.py", "q", "m.onnx"), "m.onnx would be written over"),
        (("mmpretrain.py", "_base_/onnx.py", "q", "t"), "mmpretrain.py has no onnx_config"),
        (("_base_/onnx.py", "mmpretrain.py", "q", "t"), "imagenet/val does not exist.*--image-dir"),
        (("_base_/onnx.py", "mmdet.py", "q", "t", "."), r"makes \[3, 128, 128\].*input_shape"),
    ],
)
def test_what_cannot_work_writes_nothing(arguments, message):
    with pytest.raises(QuantizeError, match=message):
        get_table(network("m.onnx"), *arguments)
    assert not Path("q").exists()
