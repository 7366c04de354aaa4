"""Small models that between them have every form of layer that we write, each with its samples."""

import numpy as np
from onnx import TensorProto

from toys import Toy, noise

COUNT = 24


def convolutions(path):
    toy = Toy((1, 3, 16, 16))

    def relu6(x):
        return toy.op("Clip", x, 0.0, 6.0)

    y = relu6(toy.conv(relu6(toy.conv(toy.x, 3, 16)), 16, 16, group=16))
    y = toy.conv(y, 16, 16, 1)
    y = stem = toy.op("Relu", toy.op("Add", toy.conv(y, 16, 16, 1), y))
    y = toy.op("HardSwish", toy.conv(y, 16, 24, strides=[2, 2]))
    y = toy.op("Relu", toy.conv(toy.op("Relu", toy.conv(y, 24, 24, 5, group=24)), 24, 32, group=2))
    y = toy.op("LeakyRelu", toy.conv(toy.conv(y, 32, 6, 1), 6, 12, group=6))
    up = toy.op("ConvTranspose", y, toy.random(12, 4, 2, 2), strides=[2, 2])
    line = toy.op("Conv", toy.op("Reshape", y, [1, 12, 64]), toy.random(8, 12, 3))
    pooled = toy.op("GlobalAveragePool", toy.conv(stem, 16, 16))
    scores = toy.linear(toy.op("Flatten", toy.op("GlobalMaxPool", y)), 12, 10)
    return toy.save(path, up, line, pooled, scores), noise(COUNT, 3, 16, 16)


def tokens(path):
    """As the old exporter writes BERT, with a mask that is a product with the least float."""
    toy = Toy((1, 12), "ids", TensorProto.INT64)
    mask = toy.op("Cast", toy.input("mask", (1, 12), TensorProto.INT64), to=TensorProto.FLOAT)
    mask = toy.op("Mul", toy.op("Sub", 1.0, mask), np.finfo("f").min)
    y = toy.op("Add", *(toy.op("Gather", noise(5000, 32, seed=i), toy.x) for i in (2, 3)))

    def linear(x, inputs, outputs):
        return toy.op("Add", toy.op("MatMul", x, toy.random(outputs, inputs).T), noise(outputs) / 8)

    z = toy.op("LayerNormalization", y, 1 + noise(32) / 4, noise(32) / 4)
    q, k, v = (
        toy.op("Transpose", toy.op("Reshape", linear(z, 32, 32), [1, 12, 2, 16]), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    scores = toy.op("Div", toy.op("MatMul", q, k), 4.0)
    weights = toy.op("Softmax", toy.op("Add", scores, toy.op("Unsqueeze", mask, [1, 2])))
    z = toy.op("Transpose", toy.op("MatMul", weights, v), perm=[0, 2, 1, 3])
    y = toy.op("Add", y, linear(toy.op("Reshape", z, [1, 12, 32]), 32, 32))
    z = linear(toy.op("Gelu", linear(toy.op("Relu", linear(y, 32, 64)), 64, 48)), 48, 32)
    ids = np.random.default_rng(0).integers(0, 5000, (COUNT, 12))
    data = [{"ids": x, "mask": np.int64(np.arange(12) < 4 + i % 9)} for i, x in enumerate(ids)]
    return toy.save(path, toy.op("Add", y, z), opset=20), data


def recurrent(path):
    toy = Toy((6, 1, 8))
    outputs = [
        toy.op(
            kind,
            toy.x,
            noise(2, gates * 16, 8) / 3,
            noise(2, gates * 16, 16) / 8,
            hidden_size=16,
            direction="bidirectional",
            **more,
        )
        for kind, gates, more in (
            ("LSTM", 4, {}),
            ("GRU", 3, {"linear_before_reset": 1}),
            ("RNN", 1, {}),
        )
    ]
    return toy.save(path, *outputs), noise(COUNT, 6, 1, 8)


def movements(path):
    """What our own conversion writes, on blobs of up to four axes."""
    toy = Toy((1, 3, 16, 16))
    y = toy.conv(toy.op("Slice", toy.x, [0, 1], [99, 99], [2, 3], [2, 2]), 3, 16)
    windows = toy.op("Reshape", y, [1, 16, 2, 4, 2, 4])
    windows = toy.op("Transpose", windows, perm=[0, 2, 4, 3, 5, 1])
    rows = toy.op("MatMul", toy.op("Reshape", windows, [4, 16, 16]), toy.random(16, 8))
    cube = toy.op("Reshape", y, [1, 4, 4, 8, 8])
    outputs = [
        toy.op("Softmax", rows, axis=1),
        toy.op("ReduceMean", y, [1], keepdims=0),
        toy.op("Where", toy.op("Greater", y, 0.0), y, toy.op("Mul", y, y)),
        toy.op("Tile", toy.op("Pad", y, [0, 0, 1, 2, 0, 0, 2, 1], mode="reflect"), [1, 2, 1, 2]),
        toy.op("Resize", y, "", [1.0, 1, 2, 2], mode="linear"),
        toy.op("DepthToSpace", y, blocksize=2),
        toy.op("AveragePool", y, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
        toy.op("Softmax", toy.op("Add", cube, noise(4, 1, 8, 1)), axis=2),
        toy.op("Concat", cube, toy.op("ReduceMax", cube, [2]), axis=2),
        toy.op("Slice", toy.op("Transpose", cube, perm=[0, 3, 1, 4, 2]), [1], [3], [2]),
        toy.op("CumSum", rows, 2),
        toy.op("Erf", toy.op("CumSum", toy.op("PRelu", cube, noise(4, 1, 1, 1)), 3)),
        toy.op("InstanceNormalization", toy.op("Tile", cube, [1, 1, 2, 1, 1]), noise(4), noise(4)),
        toy.op("LayerNormalization", cube, noise(8)),
    ]
    return toy.save(path, *outputs, opset=18), noise(COUNT, 3, 16, 16)


def ncnn_layers(path):
    """As users' own ncnn models have them."""
    path = path.with_suffix(".param")
    path.write_text(
        "7767517\n5 5\nInput in0 0 1 in0 0=16 1=8\nConcat copy 1 1 in0 a\n"
        "MultiHeadAttention attention 1 1 a b 0=16 1=2 2=256\n"
        "Scale scale 1 1 b c 0=8 1=1\nInnerProduct rows 1 1 c out0 0=8 2=128 9=4\n"
    )
    tag = np.zeros(1, "f")
    arrays = [x for i in range(4) for x in (tag, noise(256, seed=i) / 4, noise(16) / 4)]
    arrays += [1 + noise(8) / 4, noise(8) / 4, tag, noise(128) / 4]
    np.concatenate(arrays).tofile(path.with_suffix(".bin"))
    return path, noise(COUNT, 8, 16)


def four_axes(path):
    """ncnn's own layers that gained a fourth axis in 2026."""
    path = path.with_suffix(".param")
    lines = ["PReLU 0=4", "InstanceNorm 0=4 2=0", "Erf", "LayerNorm 0=48 2=0", "CumulativeSum 0=2"]
    lines += ["ShuffleChannel 0=2", "LayerNorm 0=8 2=0", "GLU 0=-1", "Softplus", "Tile 0=1 1=2"]
    lines += ["Normalize 3=4", "Reshape 0=4 1=-1 2=4", "Convolution 0=8 1=1 6=32"]
    text = f"7767517\n{len(lines) + 1} {len(lines) + 1}\nInput x0 0 1 x0 0=8 1=6 11=3 2=4\n"
    for i, (kind, _, params) in enumerate(line.partition(" ") for line in lines):
        text += f"{kind} layer{i} 1 1 x{i} x{i + 1} {params}\n"
    path.write_text(text)
    arrays = [noise(4), 1 + noise(4) / 4, np.zeros(1, "f"), noise(32)]
    np.concatenate(arrays).tofile(path.with_suffix(".bin"))
    return path, noise(COUNT, 4, 3, 6, 8)


def planned(path):
    """Large enough for int8 to pay, with each rewrite that saves work."""
    toy = Toy((1, 3, 12, 12))
    y = toy.op("Relu", toy.conv(toy.x, 3, 58))
    y = toy.op("Relu", toy.conv(toy.op("Relu", toy.conv(y, 58, 58, group=58)), 58, 128, 1))
    pools = [toy.op("MaxPool", y, kernel_shape=[n, n], pads=[n // 2] * 4) for n in (5, 9)]
    y = toy.op("Gelu", toy.conv(toy.op("Concat", *pools, axis=1), 256, 192, 1))
    gate = toy.conv(
        toy.op("Relu", toy.conv(toy.op("GlobalAveragePool", y), 192, 12, 1)), 12, 192, 1
    )
    # Channels of very different sizes, to which no layer before can give their own scales.
    sizes = np.geomspace(0.05, 3, 192).reshape(1, -1, 1, 1)
    y = toy.op("Mul", toy.op("Mul", y, toy.op("Sigmoid", gate)), sizes * np.ones((1, 1, 12, 1)))
    y = toy.op("Sub", y, toy.op("MaxPool", y, kernel_shape=[1, 3], pads=[0, 1, 0, 1]))
    y = toy.op("Add", y, toy.op("Transpose", toy.op("Neg", y), perm=[0, 1, 3, 2]))
    y = toy.conv(y, 192, 128, 1, weight=toy.random(128, 192, 1, 1) / sizes)
    y = toy.op("Pad", toy.op("Relu", y), [0, 0, 0, 0, 0, 64, 0, 0])
    large = toy.op("Resize", y, "", [1.0, 1, 2, 2], mode="linear")
    heads = [toy.conv(toy.op("Relu", toy.conv(large, 192, 16, 1)), 16, 1, 1)]
    vector = toy.op("Flatten", toy.op("GlobalMaxPool", y))
    vector = toy.linear(toy.op("Relu", toy.linear(vector, 192, 1024)), 1024, 512)
    return toy.save(path, toy.conv(heads[0], 1, 1), vector, opset=20), noise(COUNT, 3, 12, 12)


FORMS = {
    x.__name__: x
    for x in (convolutions, tokens, recurrent, movements, ncnn_layers, four_axes, planned)
}
PLANNED = {"planned": {"prefer": "speed"}}  # Their options. All other models have every layer int8.
