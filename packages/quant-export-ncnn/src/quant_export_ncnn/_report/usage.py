"""The lines with which an application uses the class that `quant-ncnn bundle` writes."""

import re
from collections.abc import Sequence

from .schema import InputEntry, TaskEntry

BUNDLE_NAME = "quantmodel"  # Of the namespace, the packages and the libraries, by default.
# By the kind of task: the list in the result, and what C++ and Python print of each item.
_SHOWN = {
    "classes": ("classes", "x.name << ' ' << x.score", "x.name, x.score"),
    "boxes": ("boxes", "x.name << ' ' << x.left << ' ' << x.top", "x.name, x.corners"),
}
_WHOLE = {"mask": "mask.values", "matte": "mask.values", "embedding": "embedding"}


def ncnn_usage(
    inputs: Sequence[InputEntry], takes_photos: bool, task: TaskEntry | None, has_boxes: bool
) -> dict[str, list[str]]:
    """The lines in each language. `has_boxes` says that ncnn's own layers list them."""
    cpp = [
        f"{BUNDLE_NAME}::Model model;",
        f"{BUNDLE_NAME}::Result result;",
    ]
    python = [f"model = {BUNDLE_NAME}.Model()"]
    if takes_photos:
        cpp.append(f"{BUNDLE_NAME}::Picture given{{rgb.data(), rgb.size(), width, height}};")
        python.append("result = model.run(rgb)  # uint8 [height, width, 3]")
    else:
        given = [(i, x) for i, x in enumerate(inputs) if x["ncnn_name"] and not x["state_from"]]
        cpp.append(f"std::vector<{BUNDLE_NAME}::Tensor> given;")
        for index, entry in given:
            name, sizes = (
                quoted(entry["onnx_name"]),
                " x ".join(str(n or "any") for n in entry["shape"]),
            )
            cpp.append(f"given.push_back({{{name}, shape{index}, x{index}}}); // {sizes}")
        named = ", ".join(f"{x['onnx_name']!a}: x{index}" for index, x in given)
        python.append(f"result = model.run({{{named}}})")
    cpp.append('if (!model.load("app") || !model.run(given, result)) std::cerr << model.error();')
    settings = (task["settings"] if task else None) or {}
    is_decoded = has_boxes or settings.get("decoder", True) is not None
    kind = settings.get("kind", "") if is_decoded else ""
    if kind in _SHOWN:
        field, in_cpp, in_python = _SHOWN[kind]
        cpp.append(f"for (const auto& x : result.{field}) std::cout << {in_cpp} << '\\n';")
        python += [f"for x in result.{field}:", f"    print({in_python})"]
    elif kind in _WHOLE:
        cpp.append(f"std::cout << result.{_WHOLE[kind]}.size() << '\\n';")
        python.append(f"print(result.{_WHOLE[kind]}.shape)")
    else:
        cpp.append(
            "for (auto& x : result.tensors) std::cout << x.name << ' ' << x.values[0] << '\\n';"
        )
        python += ["for name, x in result.tensors.items():", "    print(name, x.shape)"]
    return {"cpp": cpp, "python": python}


def quoted(text: str) -> str:
    """A string literal in C++. All but the plainest characters are written as octal bytes."""
    data = text.replace("\0", " ").encode(errors="replace")
    escaped = re.sub(rb"[^\w .,:;/()\[\]<>=+*%-]", lambda x: b"\\%03o" % x[0][0], data)
    return f'"{escaped.decode()}"'
