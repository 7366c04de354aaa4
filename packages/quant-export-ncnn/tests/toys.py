"""Small ONNX models to quantize, and ways to look at the result without the product's help."""

import functools

import ncnn
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

import quant_export_ncnn

# Toys are too small to gain speed by int8, and most tests are about their int8 layers.
ALL_INT8 = {"target": "cpu", "prefer": "size"}
searched = functools.partial(quant_export_ncnn.quantize, **ALL_INT8)
quantize = functools.partial(searched, effort="fast")


class Toy:
    """Builds a model op by op. Each method returns the name of its output."""

    def __init__(self, shape=(1, 3, 16, 16), name="x", dtype=TensorProto.FLOAT):
        self.rng = np.random.default_rng(0)
        self.nodes, self.constants, self.inputs = [], [], []
        self.x = self.input(name, shape, dtype)

    def input(self, name, shape, dtype=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def random(self, *shape):
        return (self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    def op(self, kind, *inputs, name=None, outputs=1, **attributes):
        name = name or f"{kind}{len(self.nodes)}"
        inputs = list(inputs)
        for index, value in enumerate(inputs):
            if not isinstance(value, str):
                value = np.asarray(value)
                value = value.astype(np.float32) if value.dtype == np.float64 else value
                inputs[index] = f"{name}.input{index}"
                self.constants.append(numpy_helper.from_array(value, inputs[index]))
        names = [f"{name}:{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, name, **attributes))
        return names[0] if outputs == 1 else names

    def conv(self, x, inputs, outputs, size=3, *, group=1, weight=None, bias=True, **attributes):
        weight = self.random(outputs, inputs // group, size, size) if weight is None else weight
        if bias is True:
            bias = self.random(outputs) / 10
        attributes = {
            "pads": [size // 2] * 4,
            "kernel_shape": [size] * 2,
            "group": group,
        } | attributes
        return self.op("Conv", x, weight, *([] if bias is None else [bias]), **attributes)

    def linear(self, x, inputs, outputs, name=None):
        return self.op(
            "Gemm", x, self.random(outputs, inputs), self.random(outputs), transB=1, name=name
        )

    def save(self, path, *outputs, opset=17, **options):
        values = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "toy", self.inputs, values, self.constants)
        versions = {node.domain: 1 for node in self.nodes} | {"": opset}
        imports = [helper.make_opsetid(*pair) for pair in versions.items()]
        model = helper.make_model(graph, opset_imports=imports, ir_version=10)
        onnx.save(onnx.shape_inference.infer_shapes(model), path, **options)
        return path


def classifier(path, shape=(1, 3, 16, 16), names=("stem", "body", "head"), **options):
    toy = Toy(shape)
    y = toy.op("Relu", toy.conv(toy.x, shape[1], 8, name=names[0]))
    y = toy.op("Relu", toy.conv(y, 8, 16, name=names[1], strides=[2, 2]))
    y = toy.op("Flatten", toy.op("GlobalAveragePool", y))
    return toy.save(path, toy.linear(y, 16, 10, name=names[2]), **options)


def numbers(path, outlier=0.0, name="output"):
    """Ten coordinates far from zero. With an `outlier`, int8 loses all that moves them."""
    toy = Toy((1, 16))
    weight = toy.random(10, 16) * (np.arange(16) > 0)
    read = toy.op("Add", toy.op("Tanh", toy.x), np.eye(16)[0] * outlier)
    y = toy.op("Gemm", read, weight, np.linspace(200, 900, 10), transB=1, name=name)
    return toy.save(path, y)


def noise(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def picture(seed, size=(40, 30)):
    """Smooth, like a photo, so that two ways to resize it nearly agree."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def photo_folder(folder, count=5):
    folder.mkdir(parents=True)
    for index in range(count):
        picture(index).save(folder / f"photo {index}.png")
    return folder


def in_ncnn(param, sample, blob="out0", source="in0"):
    """One sample, without its batch axis, through the stock wheel with its default options."""
    with ncnn.Net() as net:
        assert net.load_param(str(param)) == 0
        assert net.load_model(str(param.with_suffix(".bin"))) == 0
        with net.create_extractor() as extractor:
            sample = np.ascontiguousarray(sample)
            extractor.input(source, ncnn.Mat(sample).clone())
            status, output = extractor.extract(blob)
            assert status == 0
            return np.array(output)


def in_onnx(path, *arrays):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {v.name: a for v, a in zip(session.get_inputs(), arrays, strict=True)})


def sqnr(expected, actual):
    expected = np.asarray(expected, np.float64).ravel()
    return 10 * np.log10(
        np.sum(expected**2) / (np.sum((expected - np.ravel(actual)) ** 2) + 1e-300)
    )


def shipped_sqnr(model, out, sample):
    return sqnr(in_onnx(model, sample[None])[0], in_ncnn(out / "model.param", sample))


def unseen_sqnr(model, out, samples):
    expected = [in_onnx(model, x[None])[0] for x in samples]
    return sqnr(expected, [in_ncnn(out / "model.param", x) for x in samples])


def param_lines(param):
    """(type, {id: text}) for each layer."""
    rows = [line.split() for line in param.read_text().splitlines()[2:]]
    return [(row[0], dict(word.split("=") for word in row if "=" in word)) for row in rows]


def table_rows(out):
    rows = [line.split(" ") for line in (out / "model.table").read_text().splitlines()]
    return {row[0]: np.array(row[1:], np.float32) for row in rows}


def contents(out):
    """The bytes of the files that must not vary."""
    names = ("model.param", "model.bin", "model.table", "float.param", "float.bin")
    return {name: (out / name).read_bytes() for name in names}
