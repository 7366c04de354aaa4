"""Builds a bundle with apps/drive.cpp or apps/Drive.java, and gives it the Python class's calls."""

import hashlib
import json
import math
import subprocess
from pathlib import Path
from types import SimpleNamespace as Fields

import numpy as np
from PIL import Image

APPS = Path(__file__).with_name("apps")
NCNN = Path(__file__).parents[3] / ".ci/tools/ncnn"
QEMU = ["qemu-aarch64", "-cpu", "cortex-a76", "-L", "/usr/aarch64-linux-gnu"]
LIBRARY = ("model", "pixels", "results", "boxes")
_STRICT = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-Wno-missing-field-initializers"]
_SANITIZED = ["g++", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_CROSS = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
_CROSS += ["-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc", "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++"]


def with_cmake(app, machine):
    """The folder with `check`, `drive` and, on x86, the JNI library and the Java classes."""
    if not (folder := app.with_name(machine)).exists():
        (project := app.with_name("CMakeLists.txt")).write_text(
            "cmake_minimum_required(VERSION 3.18)\nproject(tests)\nadd_subdirectory(app)\n"
            f"add_executable(drive {APPS}/drive.cpp)\ntarget_link_libraries(drive quantmodel)\n"
        )
        options = [f"-Dncnn_DIR={NCNN / machine}/lib/cmake/ncnn", "-DCMAKE_BUILD_TYPE=Release"]
        options += _CROSS if machine == "arm64" else ["-DWITH_JNI=ON"]
        subprocess.run(["cmake", "-S", project.parent, "-B", folder, *options], check=True)
        subprocess.run(["cmake", "--build", folder], check=True)
        if machine == "x86":
            java = app / "java/quantmodel/Model.java", APPS / "Drive.java"
            subprocess.run(["javac", "-Xlint", "-Werror", "-d", folder, *java], check=True)
    return folder


def sanitized(app, sources, cache, release="x86"):
    """A program of these files and the library. Only model.cpp is compiled for each bundle."""
    objects, headers = [], ["-I", app / "cpp", "-isystem", NCNN / release / "include/ncnn"]
    for source in [*(app / f"cpp/{x}.cpp" for x in LIBRARY), *sources]:
        own = (app / "cpp/settings.h").read_bytes() if source.name == "model.cpp" else b""
        key = hashlib.sha256(source.read_bytes() + own + release.encode()).hexdigest()
        objects.append(made := cache / f"{key}.o")
        if not made.exists():
            subprocess.run([*_SANITIZED, *_STRICT, *headers, "-c", source, "-o", made], check=True)
    program, ncnn = app.with_name(sources[0].stem), NCNN / release / "lib/libncnn.a"
    subprocess.run([*_SANITIZED, *objects, ncnn, "-fopenmp", "-o", program], check=True)
    return program


def drive(command, folder, inputs, scratch, loading="files"):
    """A result for each input, or an error's text. None resets, and a tuple is a raw request."""
    files = [scratch / f"input{index}" for index in range(len(inputs))]
    requests = "".join(f"{_request(*pair)}\n" for pair in zip(inputs, files, strict=True))
    lines = subprocess.check_output([*command, folder, loading], input=requests, text=True)
    pairs = zip(lines.splitlines(), files, strict=False)
    return [_result(json.loads(line), file) for line, file in pairs if line]


def _request(given, file):
    if given is None:
        return "reset"
    if isinstance(given, dict):
        file.write_bytes(b"".join(x.astype("f").tobytes() for x in given.values()))
        words = (word for name, x in given.items() for word in (name, x.ndim, *x.shape))
        return " ".join(map(str, ["tensors", file, *words]))
    is_photo = isinstance(given, Image.Image)
    kind, pixels, *numbers = ("picture", given, *given.size, 0, 0) if is_photo else given
    file.write_bytes(pixels.tobytes())
    return " ".join(map(str, [kind, file, *numbers]))


def _text(numbers):
    return bytes(x % 256 for x in numbers).decode()


def _label(index, name, score):
    return {"index": index, "name": _text(name), "score": score}


def _mask(height, *rest):
    return Fields(corners=rest[:4], values=np.reshape(rest[4], (height, -1))) if height else None


def _box(label, *rest):
    places = {"corners": np.array(rest[:4]), "points": np.array(rest[5])}
    return Fields(**_label(*label), **places, angle=rest[4], mask=_mask(*rest[6]))


def _result(reply, file):
    if len(reply) != 5:
        return _text(reply[0]) if len(reply) == 1 else np.array(reply)
    classes, boxes, mask, embedding, shapes = reply
    ends = np.cumsum([math.prod(shape) for _, shape in shapes])
    parts = np.split(np.fromfile(file.with_suffix(".out"), "f"), ends[:-1])
    prepared = file.with_suffix(".in")
    return Fields(
        classes=[Fields(**_label(*x)) for x in classes],
        boxes=[_box(*x) for x in boxes],
        mask=_mask(*mask),
        embedding=np.array(embedding) if embedding else None,
        tensors={_text(name): x.reshape(n) for (name, n), x in zip(shapes, parts, strict=True)},
        input=np.fromfile(prepared, "f") if prepared.exists() else None,
    )
