"""Photo folders and list files as people have them, and the tensors made from them."""

import numpy as np
import pytest
from PIL import Image

import toys
from quant_export_ncnn import QuantizeError, QuantizeWarning, run
from quant_export_ncnn._data.files import find_files
from quant_export_ncnn._data.images import read_photo
from quant_export_ncnn._data.preprocess import PhotoOptions, plan_preprocess
from quant_export_ncnn._ncnn.ports import Input
from toys import Toy, contents, photo_folder, picture, quantize, shipped_sqnr, sqnr

OPTIONS = {"resize": 20, "crop": 16, "mean": (120, 110, 100), "std": (60, 50, 40)}


def plan(shape=(1, 3, 16, 16), warn=lambda message: None, dtype="float32", **options):
    spec = Input(name="x", shape=shape, dtype=dtype, batch_axis=0)
    options = ({"std": 1} if dtype == "float32" else {}) | options
    return plan_preprocess(PhotoOptions(**options), [spec], warn)


def found(path):
    return find_files(path, pytest.fail)


def test_a_real_folder_gives_the_same_model_as_a_clean_one(classifier, tmp_path):
    clean, messy = tmp_path / "clean", tmp_path / "messy"
    for folder in (clean, messy / "sub/deeper", messy / ".cache", messy / "__MACOSX"):
        folder.mkdir(parents=True)
    rgb = [picture(seed) for seed in range(9)]
    grey, wide, palette = rgb[1].convert("L"), rgb[2].convert("L"), rgb[3].quantize(64)
    rgb[0].convert("RGBA").save(messy / "alpha.PNG")
    grey.save(messy / "sub/grey.png")
    Image.fromarray(np.asarray(wide, np.uint16) * 257).save(messy / "16 bit.png")
    palette.save(messy / "sub/deeper/palette.png", transparency=bytes([128] * 64))
    rgb[4].convert("CMYK").save(messy / "cmyk.tif")
    rgb[5].save(messy / "wéb.webp", lossless=True)
    exif = Image.Exif()
    exif[0x0112] = 6
    rgb[6].transpose(Image.Transpose.ROTATE_90).save(messy / "rotated.png", exif=exif)
    rgb[7].save(messy / "camera.JPG")
    rgb[8].save(messy / "misnamed.jpg", "PNG")
    junk = [".DS_Store", "Thumbs.db", "alpha.txt", "._camera.JPG", ".cache/a.png", "__MACOSX/b.jpg"]
    for name in junk:
        (messy / name).write_bytes(b"\0junk")
    (messy / "sub/loop").symlink_to(messy)
    with Image.open(messy / "camera.JPG") as decoded:
        for index, image in enumerate([rgb[0], grey, wide, palette, *rgb[4:7], decoded, rgb[8]]):
            image.convert("RGB").save(clean / f"{index}.png")
    for folder in (clean, messy):
        report = quantize(classifier, folder, folder.with_suffix(".out"), **OPTIONS)
        assert report["calibration"]["samples"] == 9
    assert contents(messy.with_suffix(".out")) == contents(clean.with_suffix(".out"))


def test_photos_paths_and_labelled_pairs_in_python_equal_the_folder(classifier, tmp_path, out):
    folder = photo_folder(tmp_path / "photos", 4)
    quantize(classifier, folder, tmp_path / "expected", **OPTIONS)
    items = [picture(0), (picture(1), 7), folder / "photo 2.png", str(folder / "photo 3.png")]
    quantize(classifier, iter(items), out, **OPTIONS)
    assert contents(out) == contents(tmp_path / "expected")


def test_a_folder_is_read_in_sorted_order(tmp_path):
    names = ["a/z.png", "b.png", "c/a/a.png", "c/b.png"]
    for name in reversed(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert found(tmp_path) == [tmp_path / name for name in names]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("my photos/a 1.png\nmy photos/é.png", "utf-8"),
        ("my photos/a 1.png\r\n\r\n  my photos/é.png \t\r\n\r\n", "utf-8-sig"),
        ("my photos\\a 1.png\r\n.\\my photos\\é.png\r\n", "utf-16"),
        ("my photos/a 1.png\rmy photos/é.png\r", "utf-8"),
        ('# chosen\n"my photos/a 1.png"\n"{root}/my photos/é.png"\n', "utf-8"),
        ("my photos/a 1.png 281\nmy photos/e\u0301.png,7\n", "utf-8"),
    ],
)
def test_a_list_file_names_the_same_files_as_the_folder(tmp_path, text, encoding):
    (tmp_path / "my photos").mkdir()
    for name in ("a 1.png", "é.png"):
        (tmp_path / "my photos" / name).touch()
    (tmp_path / "list.txt").write_bytes(text.format(root=tmp_path).encode(encoding))
    assert found(tmp_path / "list.txt") == found(tmp_path / "my photos")


def test_a_list_may_be_relative_to_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(photo_folder(tmp_path / "photos", 1))
    (tmp_path / "list.txt").write_text("photo 0.png\n")
    assert [file.resolve() for file in found(tmp_path / "list.txt")] == found(tmp_path / "photos")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n\nnope.png\n", r"list\.txt, line 3: there is no file 'nope.png'"),
        (b"x" * 5000, "line 1: there is no file"),
        (b"\r\n", "names no files"),
        (b"PK\3\4\0\0", "not a photo, an .npy"),
    ],
)
def test_a_bad_list_is_explained(tmp_path, content, message):
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(QuantizeError, match=message):
        found(tmp_path / "list.txt")


def test_an_empty_missing_or_mixed_folder_is_explained(tmp_path):
    with pytest.raises(QuantizeError, match="does not exist"):
        found(tmp_path / "nope")
    with pytest.raises(QuantizeError, match="has no photos"):
        found(tmp_path)
    (tmp_path / "a.png").touch()
    (tmp_path / "b.npy").touch()
    with pytest.raises(QuantizeError, match=r"both photos .*a\.png.* and arrays .*b\.npy"):
        found(tmp_path)


def test_photos_that_cannot_be_read_are_not_skipped_in_silence(tmp_path):
    (photo_folder(tmp_path / "photos", 1) / "IMG_1.HEIC").touch()
    warnings = []
    assert len(find_files(tmp_path / "photos", warnings.append)) == 1
    assert "IMG_1.HEIC" in warnings[0]


@pytest.mark.parametrize("keep", [0, 10, 700])
def test_a_corrupt_photo_is_named_and_nothing_is_written(classifier, tmp_path, out, keep):
    broken = photo_folder(tmp_path / "photos", 8) / "zebra.jpg"
    picture(0, (300, 300)).save(broken)
    broken.write_bytes(broken.read_bytes()[:keep])
    with pytest.raises(QuantizeError, match=r"Cannot read the photo .*zebra\.jpg"):
        quantize(classifier, broken.parent, out, **OPTIONS)
    assert not out.exists()


def test_a_photo_past_the_pixel_limit_is_refused_from_its_header(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 20000 20000 255 ")
    with pytest.raises(QuantizeError, match="178,956,970 pixels"):
        read_photo(tmp_path / "huge.ppm")


@pytest.mark.parametrize("options", [OPTIONS, {"letterbox": True, "std": 255}])
def test_all_black_photos_are_an_error(classifier, out, options):
    photos = [Image.new("RGB", (40, 20 + index)) for index in range(6)]
    with pytest.raises(QuantizeError, match="All 6 samples in data are blank"):
        quantize(classifier, photos, out, **options)
    assert not out.exists()


def test_some_black_photos_are_fine(classifier, out):
    report = quantize(classifier, [Image.new("RGB", (40, 30))] * 5 + [picture(0)], out, **OPTIONS)
    assert report["calibration"]["samples"] == 6


def test_resize_sets_the_short_side_and_crop_takes_the_centre():
    photo = picture(0, (60, 40))
    pixels = np.asarray(photo.resize((30, 20), Image.Resampling.BILINEAR), np.float32)[2:18, 7:23]
    expected = (pixels - np.float32(OPTIONS["mean"])) / np.float32(OPTIONS["std"])
    assert (plan(**OPTIONS).apply(photo, "") == expected.transpose(2, 0, 1)).all()
    assert plan(**OPTIONS | {"crop": None, "resize": np.int64(20)}) == plan(**OPTIONS)


def test_bgr_swaps_the_channels_before_the_mean_is_taken():
    tensor = plan(bgr=True, mean=(1, 2, 3)).apply(Image.new("RGB", (5, 5), (10, 20, 30)), "")
    assert tensor[:, 0, 0].tolist() == [29, 18, 7]


def test_letterbox_centres_the_photo_on_grey():
    tensor = plan((1, 3, 8, 8), letterbox=True).apply(Image.new("RGB", (40, 20), "white"), "")
    assert tensor[1, :, 3].tolist() == [114, 114, 255, 255, 255, 255, 114, 114]


@pytest.mark.parametrize(
    ("shape", "options", "made"),
    [
        ((1, 3, 8, 12), {}, (3, 8, 12)),
        ((1, 1, 8, 12), {"letterbox": True}, (1, 8, 12)),
        ((1, 8, 12, 3), {}, (8, 12, 3)),
        ((1, 3, None, None), {}, (3, 30, 40)),
        ((1, 3, None, None), {"resize": 15}, (3, 15, 20)),
        ((1, 3, None, None), {"crop": (8, 12)}, (3, 8, 12)),
        ((1, 3, 6, None), {}, (3, 6, 8)),
    ],
)
def test_the_model_settles_what_the_options_leave_open(shape, options, made):
    assert plan(shape, **options).apply(picture(0), "").shape == made


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (
            {"mean": (0.485, 0.456, 0.406), "std": 0.2},
            "--mean 123.675,116.28,103.53 --std 51,51,51",
        ),
        ({"mean": 127.5, "std": 0.5}, "--std 127.5"),
        ({"mean": 104, "std": 0.0125}, "--std 80"),
        ({"std": 255}, None),
        ({"mean": 0, "std": 1}, None),
        ({"dtype": "uint8"}, None),
    ],
)
def test_numbers_on_the_wrong_scale_get_a_warning_with_the_right_ones(options, advice):
    warnings = []
    plan(warn=warnings.append, **options)
    assert [advice in warning for warning in warnings] == ([True] if advice else [])


def test_the_report_shows_the_preprocessing_and_the_range_it_made(classifier, out):
    photo = Image.fromarray(np.arange(768).reshape(16, 16, 3).astype(np.uint8))
    with pytest.warns(QuantizeWarning, match="0..1 scale"):
        report = quantize(classifier, [photo], out, mean=0.5, std=0.25, bgr=True)
    assert report["inputs"][0]["range"] == [-2, 1018]
    assert report["preprocessing"]["channels"] == "BGR"
    assert len(report["warnings"]) == 1


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 3, 16, 16), {"crop": 20}, r"--crop gives photos 20 high.*\[16, 16\]"),
        ((1, 3, 16, 16), {"crop": (1, 2, 3)}, "--crop needs"),
        ((1, 3, 16, 16), {"resize": 8}, "too small for a crop.*--resize 16"),
        ((1, 3, 16, 16), {"resize": 0}, "--resize needs"),
        ((1, 3, 16, 16), {"resize": 10**6}, "past the limit"),
        ((1, 3, 16, 16), {"letterbox": True, "crop": 16}, "--letterbox cannot go with"),
        ((1, 3, 16, 16), {"mean": (1, 2)}, "--mean needs one or three"),
        ((1, 3, 16, 16), {"mean": float("nan")}, "--mean needs"),
        ((1, 3, 16, 16), {"std": 0}, "--std must be above 0"),
        ((1, 3, 16, 16), {"std": 255, "dtype": "uint8"}, "normalizes them itself"),
        ((1, 1, 16, 16), {"mean": (1, 2, 3)}, "one number, for a grey model"),
        ((1, 1, 16, 16), {"bgr": True}, "--bgr does not apply"),
        ((1, 3, None, None), {"letterbox": True}, "Add --shape"),
        ((1, 80), {}, r"Photos fit a model.*\[1, 80\]"),
    ],
)
def test_options_that_cannot_hold_are_explained(shape, options, message):
    with pytest.raises(QuantizeError, match=message):
        plan(shape, **options).apply(picture(0), "photo")


def test_a_grey_model_takes_colour_photos(path, out):
    quantize(toys.classifier(path, (1, 1, 16, 16)), map(picture, range(4)), out, mean=128, std=64)
    grey = picture(0).convert("L").resize((16, 16), Image.Resampling.BILINEAR)
    assert shipped_sqnr(path, out, (np.asarray(grey, np.float32)[None] - 128) / 64) > 30


def test_a_model_that_takes_bytes_with_the_channels_last(path, out):
    toy = Toy((1, 30, 40, 3), dtype=2)
    y = toy.op("Transpose", toy.op("Div", toy.op("Cast", toy.x, to=1), 255.0), perm=[0, 3, 1, 2])
    quantize(toy.save(path, toy.conv(y, 3, 4, name="y")), map(picture, range(4)), out)
    expected = toys.in_onnx(path, np.asarray(picture(0))[None])[0]
    assert sqnr(expected, run(out, picture(0))[0]["y:0"]) > 30


def test_shape_gives_photos_their_size_and_leaves_the_model_dynamic(path, out):
    toys.classifier(path, (1, 3, "h", "w"))
    report = quantize(
        path, map(picture, range(4)), out, shape=(1, 3, 12, 20), letterbox=True, std=255
    )
    assert (report["preprocessing"]["height"], report["preprocessing"]["width"]) == (12, 20)
    assert report["inputs"][0]["shape"] == [1, 3, None, None]
    assert shipped_sqnr(path, out, np.asarray(picture(0), np.float32).transpose(2, 0, 1) / 255) > 30


def test_a_list_in_a_code_page_is_refused_with_its_line(tmp_path):
    (tmp_path / "list.txt").write_bytes("a.png\né.png\n".encode("cp1252"))
    with pytest.raises(QuantizeError, match="line 2 is not in UTF-8; save the file as UTF-8"):
        found(tmp_path / "list.txt")
