"""Run each form of ncnn layer at each rank in each release, and tabulate where it became right.

usage: python benchmarks/layer_releases.py [--write] [--targets x86 armv8.2] [--only TYPE...]

The reference is the current release on this machine. Without --write, this fails if the exporter's
table, `_targets/releases.json`, names too old a release for any form.
"""

import argparse
import itertools
import json
import math
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import emulators
from quant_export_ncnn import QuantizeError
from quant_export_ncnn._ncnn.files import write_graph
from quant_export_ncnn._ncnn.graph import Graph, Layer
from quant_export_ncnn._ncnn.layout import slots
from quant_export_ncnn._ncnn.param import parse_param
from quant_export_ncnn._options import NCNN_RELEASES
from quant_export_ncnn._runtime.remote import Remote
from quant_export_ncnn._targets import releases
from quant_export_ncnn._targets.releases import INT8, Entry, latest_entry, traits_of

Shape = tuple[int, ...]
Outputs = list[np.ndarray] | None
# Rounding stays above these, and a layer that skips its work does not.
LEAST_DB, LEAST_INT8_DB = 35, 20
# With a first axis that ncnn packs, and one that it does not.
SHAPES = [(first, *(2, 6, 8)[3 - more :]) for more in range(4) for first in (16, 6)]
PLAIN = """
    AbsVal BNLL CELU ELU Erf Exp Flatten GELU HardSigmoid HardSwish Log Mish Noop DeepCopy ReLU SELU
    Shrink Sigmoid Softplus Swish TanH Diag
"""


class Case(NamedTuple):
    layer: Layer
    shapes: list[Shape]  # Of its inputs.


def _layer(line: str, inputs: int = 1, outputs: int = 1) -> Layer:
    """The layer of a type and its params, with random weights."""
    kind, _, params = line.partition(" ")
    reads, makes = [f"in{i}" for i in range(inputs)], [f"out{i}" for i in range(outputs)]
    lines = ["7767517", f"{inputs + 1} {inputs + outputs}", *(f"Input {x} 0 1 {x}" for x in reads)]
    lines.append(" ".join([kind, "layer", str(inputs), str(outputs), *reads, *makes, params]))
    layer, random = parse_param("\n".join(lines))[-1], np.random.default_rng(0)
    arrays = {}
    for role, length, *_ in slots(layer):
        arrays[role] = random.uniform(0.2, 1.5, length).astype("f")
        if role.startswith("weight") and "scales" not in role:
            is_int8 = INT8 in traits_of(layer)
            weights = random.uniform(-0.3, 0.3, length)
            arrays[role] = (weights * 400).astype("i1") if is_int8 else weights.astype("f")
        elif "inv_scale" in role:
            arrays[role] = np.full(length, 400 if "scales" in role else 20, "f")
    return layer.with_arrays(**arrays)


def _array(key: int, values: Shape) -> str:
    return f"{-23300 - key}={','.join(map(str, (len(values), *values)))}"


def _of_one_input(shape: Shape) -> Iterator[str]:
    """The forms that may take any rank."""
    rank, first, last, size = len(shape), shape[0], shape[-1], math.prod(shape)
    yield from PLAIN.split()
    yield from (f"UnaryOp 0={kind}" for kind in range(28))
    yield from (f"BinaryOp 0={kind} 1=1 2=0.7" for kind in range(19))
    yield from ("ReLU 0=0.2", "GELU 0=1", "Clip 0=-0.2 1=0.5", "Dropout 0=0.5", "Threshold 0=0.3")
    yield from ("Power 0=2.0 1=0.5 2=1.0", "MVN 0=1", "MVN 0=1 1=1", "LRN", "LRN 0=1 1=3")
    for kind in ("BatchNorm", "Bias", "PReLU", "Scale", "InstanceNorm"):
        yield f"{kind} 0={first}"
    yield from ("PReLU 0=1", f"Scale 0={first} 1=1", f"GroupNorm 0=2 1={first}")
    for kind, count in itertools.product(("LayerNorm", "RMSNorm"), range(1, min(rank, 3) + 1)):
        yield f"{kind} 0={math.prod(shape[-count:])}"
    for spatial, channels in ((0, 1), (1, 0), (1, 1)):
        yield f"Normalize 0={spatial} 4={channels} 3={first}"
    for axis in range(-rank, rank):
        yield from (f"Softmax 0={axis} 1=1", f"CumulativeSum 0={axis}", f"GLU 0={axis}")
        yield from (f"Tile 0={axis} 1=2", f'Crop 19="1" 20="max(2,-(0w,3))" 21="{axis}"')
        yield f'Crop 19="+(1,0)" 20="max(2,-(0w,3))" 21="+({axis},0)"'
    some = [x for count in (1, 2, 3) for x in itertools.combinations(range(rank), count)]
    for axes in (*some, (-1,)):
        ones = (1,) * len(axes)
        yield f"Flip {_array(0, axes)}"
        yield from (f"ExpandDims {_array(3, tuple(x + i for x in axes))}" for i in (0, 1))
        yield f"Crop {_array(9, ones)} {_array(10, (99,) * len(axes))} {_array(11, axes)}"
        for operation, keeps in itertools.product((0, 3, 4), (0, 1)):
            yield f"Reduction 0={operation} 1=0 {_array(3, axes)} 4={keeps} 5=1"
    yield from (f"Reduction 0={kind} 1=0 {_array(3, (0,))} 4=1 5=1" for kind in range(11))
    yield from (f"ExpandDims {_array(3, x)}" for x in ((0, 1), (0, 2), (1, 2), (-2, -1), (1, 2, 3)))
    yield from (f"Tile {_array(2, (2,) * count)}" for count in range(1, 5))
    yield from (f"Reduction 0={kind}" for kind in (0, 3, 4))
    yield from (f"Permute 0={order}" for order in range(math.factorial(rank)))
    yield from (f"Reshape 0=-1 {x}" for x in ("", "1=2", "1=1 2=2", "1=1 11=1 2=2"))
    yield from ('Reshape 6="-1,//(0w,2)"', 'Reshape 6="-1,0n"', "Reshape 0=-1 1=2 12=233 13=0")
    for mode in range(3):
        yield from (f"Padding 2=1 3=2 4={mode}", f"Padding 0=1 1=1 4={mode}")
        yield f'Interp 0={mode + 1} 9="*(0w,2),+(0h,1)"'
        yield from (f"Interp 0={mode + 1} 1=2.0 2=2.0 6={corners}" for corners in (0, 1))
    yield from ("Padding 7=1 8=1 5=0.5", "ShuffleChannel 0=2", "ShuffleChannel 0=2 1=1")
    yield f"InnerProduct 0=8 1=1 2={8 * (last if rank == 2 else size)}"
    yield f"InnerProduct 0=8 1=1 2={8 * (last if rank == 2 else size)} 8=2"


def _with_a_window(shape: Shape) -> Iterator[str]:
    first, axes = shape[0], len(shape) - 1
    suffix, weights = {1: "1D", 2: "", 3: "3D"}[axes], first * 2**axes
    for kind in ("Convolution", "Deconvolution"):
        forms = ["", "3=2 4=1", "2=2 4=1", *(f"9={x} -23310=2,0.1,0.6" for x in range(1, 7))]
        forms += ["4=-233 3=2", "4=-234 3=2"] if kind == "Convolution" else ["3=2 18=1"]
        forms += ["8=1"] if (kind, axes) == ("Convolution", 2) else []
        for form in forms:
            yield f"{kind}{suffix} 0=8 1=2 5=1 6={8 * weights} {form}"
            yield f"{kind}DepthWise{suffix} 0={first} 1=2 5=1 6={weights} 7={first} {form}"
    for way in (0, 1):
        yield from (f"Pooling{suffix} 0={way} 1=2 2=2 5={mode}" for mode in range(4))
        yield from (f"Pooling{suffix} 0={way} {x}" for x in ("4=1", "7=1 8=2", "1=2 3=1 5=1 6=1"))
    if axes == 2:
        yield from (f"{x} 0=2 1={mode}" for x in ("PixelShuffle", "Reorg") for mode in (0, 1))
        yield from ("Unfold 1=2", "StatisticsPooling 0=1")


def _of_matrices(shape: Shape) -> Iterator[Case]:
    rows, width = shape
    for term in (0, 2):
        gemm = f"Gemm 7={rows} 8=4 9={width} 18={term}"
        yield Case(_layer(f"{gemm} 3=1 5=1 6=1 10=4"), [shape])
        yield Case(_layer(f"Gemm 4=1 7=4 8={width} 9={rows} 18={term}"), [shape])
        yield Case(_layer(f"Gemm 3=1 18={term}", 2), [shape, shape])
        for kind, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
            for direction, count in enumerate((1, 1, 2)):
                line = f"{kind} 0=4 1={count * gates * 4 * width} 2={direction} 8={term}"
                states = [(count, 4)] * (2 if kind == "LSTM" else 1)
                yield Case(_layer(line), [shape])
                yield Case(_layer(line, 1 + len(states), 1 + len(states)), [shape, *states])
        attention = f"MultiHeadAttention 1=2 18={term} 0={width} 2={width**2}"
        own_width = f"0=4 2={4 * width} 3={width} 4={width}"
        yield from (Case(_layer(f"{attention} {x}"), [shape]) for x in ("", "6=0.05", own_width))
        yield Case(_layer(f"{attention} 5=1", 2), [shape, (rows, rows)])
        yield Case(_layer(f"{attention} 7=1", 3, 3), [shape, *[(2, 3, width // 2)] * 2])
    yield Case(_layer(f"Fold 1=1 20=2 21={width // 2}"), [shape])


def _of_images(shape: Shape) -> Iterator[Case]:
    first, height, width = shape
    for term in (0, 2):
        yield Case(_layer(f"SDPA 18={term}", 3), [shape] * 3)
        yield Case(_layer(f"SDPA 5=1 18={term}", 4), [*[shape] * 3, (height, height)])
        yield Case(_layer(f"SDPA 7=1 18={term}", 5, 3), [shape] * 5)
    yield Case(_layer("RotaryEmbed", 3), [shape, *[(height, width // 2)] * 2])
    yield Case(_layer("ROIAlign 0=2 1=2 2=4.0 3=2 4=1 5=1", 2), [shape, (4,)])
    deformed = _layer(f"DeformableConv2D 0=8 1=1 6={8 * first}", 3)
    yield Case(deformed, [shape, (2, height, width), (1, height, width)])
    yield Case(_layer("Convolution 0=8 1=1 19=1", 2), [shape, (8, first, 1, 1)])


def cases() -> Iterator[Case]:
    """Every form at every rank that it might take. Those that ncnn does not take are left out."""
    for shape in SHAPES:
        rank = len(shape)
        lines = [*_of_one_input(shape), *(_with_a_window(shape) if rank > 1 else ())]
        yield from (Case(_layer(line.strip()), [shape]) for line in dict.fromkeys(lines))
        for axis in range(-rank, rank):
            narrow = tuple(1 if i == axis % rank else size for i, size in enumerate(shape))
            yield Case(_layer(f"Concat 0={axis}", 2), [shape, narrow])
            yield Case(_layer(f"Slice -23300=2,1,-233 1={axis}", 1, 2), [shape])
            yield Case(_layer(f"Squeeze {_array(3, (axis,))}"), [narrow])
            yield from (
                Case(_layer("BinaryOp 0=1", 2), x) for x in ([shape, narrow], [narrow, shape])
            )
        yield from (Case(_layer(f"BinaryOp 0={kind}", 2), [shape] * 2) for kind in range(19))
        yield from (Case(_layer(f"Eltwise 0={kind}", 2), [shape] * 2) for kind in range(3))
        yield Case(_layer("MatMul 0=1", 2), [shape] * 2)
        yield Case(_layer("MatMul", 2), [shape, (shape[-1], 4)])
        yield Case(_layer("CopyTo", 2), [shape, (1,) * rank])
        yield Case(_layer("Dequantize 0=1"), [shape])
        if rank == 1:
            yield from (Case(_layer(f"Embed 0=8 1=9 3=72 18={x}"), [shape]) for x in (0, 2))
            yield Case(_layer("Spectrogram 0=4 2=2"), [shape])
        for mode, border in itertools.product((1, 2, 3), repeat=2) if rank > 2 else ():
            grid = (*[3] * (rank - 1), rank - 1)
            yield Case(_layer(f"GridSample 0={mode} 1={border}", 2), [shape, grid])
        yield from _of_matrices(shape) if rank == 2 else _of_images(shape) if rank == 3 else ()
    yield Case(_layer("InverseSpectrogram 0=4 1=1 2=2"), [(3, 6, 2)])


def _feed(case: Case) -> dict[str, np.ndarray]:
    layer, random = case.layer, np.random.default_rng(1)
    arrays = [random.uniform(-3, 3, (1, *shape)).astype("f") for shape in case.shapes]
    is_operation = layer.type in ("UnaryOp", "BinaryOp")
    if is_operation or layer.type in ("Log", "Reduction"):  # Within the domain of each.
        is_acosh = layer.type == "UnaryOp" and layer.integer("op_type") == 25
        arrays = [np.round(abs(x) * 2 + 1) / 8 + np.float32(0.01 + is_acosh) for x in arrays]
    if layer.type == "GridSample":
        arrays[1] /= 2.5
    if layer.type in ("Embed", "Dequantize"):
        arrays = [(abs(x) * 2.9).astype(np.int32) for x in arrays]
    if layer.type == "ROIAlign":
        arrays[1] = np.sort(abs(arrays[1])) / 3
    return dict(zip(layer.inputs, arrays, strict=True))


def run_all(command: str, some: list[Case], folder: Path) -> list[Outputs]:
    """Each case's outputs, or None where ncnn fails. After a crash it starts anew."""
    found: list[Outputs] = []
    while len(found) < len(some):
        with Remote(command, timeout=20) as remote:
            for case in some[len(found) :]:
                inputs = (Layer("Input", blob, (), (blob,)) for blob in case.layer.inputs)
                param = write_graph(Graph([*inputs, case.layer]), folder / "case.param")
                # A cache is a Mat with room to grow, which cannot be read as an array.
                blobs = case.layer.outputs[: 1 if "kv_cache=1" in traits_of(case.layer) else None]
                try:
                    with remote.load_ncnn(param, "a form") as net:
                        outputs = [*net.run(_feed(case), blobs, "noise").values()]
                except QuantizeError:
                    found.append(None)
                    break
                found.append(outputs if all(np.isfinite(x).all() for x in outputs) else None)
    return found


def agree(case: Case, expected: Outputs, actual: Outputs) -> bool:
    if expected is None or actual is None:
        return False
    share = 0.1 ** ((LEAST_INT8_DB if INT8 in traits_of(case.layer) else LEAST_DB) / 20)
    return all(
        x.shape == y.shape
        and np.linalg.norm(np.float64(x) - y) <= share * np.linalg.norm(np.float64(x))
        for x, y in zip(expected, actual, strict=True)
    )


def first_right_releases(
    every: list[Case], targets: list[str], folder: Path
) -> Iterator[tuple[Case, int]]:
    """Each form that ncnn takes, with the release from which it is right on all the targets."""
    here = emulators.command("x86")
    # A form that ncnn does not take may leave memory unwritten, which another order shows.
    runs = run_all(here, every, folder), run_all(here, every[::-1], folder)[::-1]
    valid = [(case, a) for case, a, b in zip(every, *runs, strict=True) if agree(case, a, b)]
    since = dict.fromkeys(range(len(valid)), NCNN_RELEASES[0])
    for target in targets:
        left = list(since)
        for release, later in zip(NCNN_RELEASES[::-1], (None, *NCNN_RELEASES[::-1]), strict=False):
            left = [i for i in left if since[i] <= release]
            command, wrong = emulators.command(target, release), left
            for _ in range(2):  # A wrong layer may spoil the memory of a later one.
                found = run_all(command, [valid[i][0] for i in wrong], folder)
                wrong = [i for i, x in zip(wrong, found, strict=True) if not agree(*valid[i], x)]
                wrong.reverse()
            print(f"{target}, {release}: {len(wrong)} of {len(left)} are wrong", file=sys.stderr)
            for i in wrong:
                since[i] = max(since[i], later or 0)
                if not later:
                    layer, shapes = valid[i][0]
                    print(f"  {layer.type} {dict(layer.params)} on {shapes}", file=sys.stderr)
            left = sorted(set(left) - set(wrong))
    return ((valid[i][0], release) for i, release in since.items())


def tabulate(found: list[tuple[Case, int]]) -> list[Entry]:
    """Few entries that give no form too old a release. Plainer forms come first."""
    since: dict[tuple[str, tuple[str, ...]], dict[int, int]] = defaultdict(dict)
    for (layer, shapes), release in found:
        by_rank, rank = since[layer.type, tuple(traits_of(layer))], len(shapes[0])
        by_rank[rank] = max(by_rank.get(rank, 0), release)
    entries: list[Entry] = []
    for kind, traits in sorted(since, key=lambda form: (form[0], len(form[1]), form[1])):
        by_rank = since[kind, traits]
        for release in sorted(set(by_rank.values())):
            ranks = sorted(rank for rank, x in by_rank.items() if x == release)
            if any(latest_entry(entries, kind, traits, x).release < release for x in ranks):
                is_for_all = release == min(by_rank.values()) and ranks != [4]
                entries.append(Entry(kind, list(traits), [] if is_for_all else ranks, release))
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="replace the table")
    parser.add_argument("--targets", nargs="+", default=["x86", "armv8.2"])
    parser.add_argument("--only", nargs="+", metavar="TYPE")
    arguments = parser.parse_args()
    chosen = [x for x in cases() if not arguments.only or x.layer.type in arguments.only]
    with tempfile.TemporaryDirectory() as folder:
        found = list(first_right_releases(chosen, arguments.targets, Path(folder)))
    print(f"{len(found)} cases of {len({case.layer.type for case, _ in found})} types of layer")
    if arguments.write:
        others = [x for x in releases.table() if arguments.only and x.type not in arguments.only]
        rows = ",\n".join(map(json.dumps, sorted([*others, *tabulate(found)])))
        Path(releases.__file__).with_suffix(".json").write_text(f"[\n{rows}\n]\n")
    elif missed := [
        f"{layer.type} {dict(layer.params)} on {shapes} needs {release}"
        for (layer, shapes), release in found
        if releases.first_release(layer.type, *traits_of(layer), rank=len(shapes[0])) < release
    ]:
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    main()
