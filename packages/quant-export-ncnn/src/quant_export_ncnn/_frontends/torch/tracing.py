"""A calibrated or trained PyTorch model as Q/DQ ONNX. Its quantizers are known by the protocol."""

import copy
import logging
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quant_observers import ObserverError, Quantizer, QuantizerTraits, QuantSpec

from ..._errors import QuantizeError, one_line
from ..._support.extras import require_extra

_HIDDEN = "quant_ncnn"  # A domain whose ops the optimizer does not know.
_USE_PRESET = "Prepare and calibrate the model with get_qconfig('ncnn')."


@dataclass(frozen=True, kw_only=True)
class Traced:
    """Two copies of a model, `rounding` and with `floats` only, and their ONNX files.

    Attributes:
        keywords: The names of its arguments, in the order of the ONNX inputs, if it takes any so.
        example: The example inputs, as data.
    """

    title: str
    rounding: nn.Module
    floats: nn.Module
    qdq_path: Path
    float_path: Path
    keywords: list[str]
    example: list[Any]

    def call(self, model: nn.Module, tensors: Sequence[Tensor]) -> Any:
        return _call(model, self.keywords, *tensors)


def trace(model: nn.Module, example: Any, dynamic_shapes: Any, folder: Path) -> Traced:
    """Export a model with quantizers to ONNX. `model` is not changed."""
    require_extra("torch", "onnxscript", "export()")
    names, inputs = _arguments(example)
    rounding, floats = _copy(model), _copy(model)
    for quantizer in (x for x in floats.modules() if isinstance(x, Quantizer)):
        quantizer.enable_observer(False)
        quantizer.enable_fake_quant(False)
    paths = folder / "qdq.onnx", folder / "float.onnx"
    with torch.no_grad():
        _settle(rounding, partial(_call, rounding, names, *inputs))
        first = _first_sample(partial(_call, rounding, names), inputs)
        args, kwargs = ((), dict(zip(names, first, strict=True))) if names else (first, {})
        for copied, path in zip((rounding, floats), paths, strict=True):
            program = _export(copied, args, kwargs, dynamic_shapes)
            program.save(path, external_data=False)
    order = [value.name for value in program.model.graph.inputs]
    by_name = bool(names) and set(order) <= set(names)
    return Traced(
        title=type(model).__name__,
        rounding=rounding,
        floats=floats,
        qdq_path=paths[0],
        float_path=paths[1],
        keywords=order if by_name else names,
        example=[dict(zip(names, inputs, strict=True)) if by_name else inputs],
    )


def float_copy(model: Any) -> nn.Module:
    """A copy of a float model, for `quantize` to trace."""
    if not isinstance(model, nn.Module):
        raise QuantizeError(
            f"The model is a {type(model).__name__}. Give the path of an .onnx or .param file, or "
            "a torch.nn.Module."
        )
    require_extra("torch", "onnxscript", "Quantizing a PyTorch model")
    if any(isinstance(x, Quantizer) for x in model.modules()):
        raise QuantizeError(
            f"{type(model).__name__} has quantizers, and quantize() finds scales of its own. Ship "
            "those of the model with export(), or give the float model."
        )
    return _copy(model)


def trace_float(
    model: nn.Module,
    example: Any,
    dynamic: Sequence[Collection[int]],
    folder: Path,
    outputs: Sequence[str] = (),
) -> Traced:
    """Export a float model to ONNX. `model` is our own copy, and `example` is one sample.

    `dynamic` has the axes of each input that may have other sizes, and `outputs` may name those.
    """
    names, inputs = _arguments(example)
    shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for tensor, axes in zip(inputs, dynamic, strict=True):
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    args, kwargs = ((), dict(zip(names, inputs, strict=True))) if names else (inputs, {})
    dynamic_shapes = shapes.dynamic_shapes(model, args, kwargs) if any(dynamic) else None
    with torch.no_grad():
        program = _export(model, args, kwargs, dynamic_shapes)
    for value, name in zip(program.model.graph.outputs, outputs, strict=False):
        value.name = name
    return _saved(program, model, names, example, folder)


def trace_program(exported: torch.export.ExportedProgram, folder: Path) -> Traced:
    """Export what `torch.export` made to ONNX."""
    require_extra("torch", "onnxscript", "Quantizing a PyTorch model")
    return _saved(_export(exported, (), None, None), _Flattened(exported), [], None, folder)


class _Flattened(nn.Module):
    """An exported program that takes its tensors by position, as its ONNX form does."""

    def __init__(self, exported: torch.export.ExportedProgram) -> None:
        super().__init__()
        self.inner, self.spec = exported.module(check_guards=False), exported.call_spec.in_spec
        given = (x for x in exported.graph_signature.input_specs if x.kind.name == "USER_INPUT")
        self.arguments = [x.arg for x in given]

    def forward(self, *tensors: Tensor) -> Any:
        left = iter(tensors)  # Any other argument is a constant of the program.
        leaves = [x.value if hasattr(x, "value") else next(left) for x in self.arguments]
        args, kwargs = torch.utils._pytree.tree_unflatten(leaves, self.spec)
        return self.inner(*args, **kwargs)


def _saved(program: Any, model: nn.Module, names: list[str], example: Any, folder: Path) -> Traced:
    program.save(path := folder / "float.onnx", external_data=False)
    return Traced(
        title=type(model).__name__,
        rounding=model,
        floats=model,
        qdq_path=path,
        float_path=path,
        keywords=names,
        example=[example],
    )


def _call(model: nn.Module, names: Sequence[str], *tensors: Tensor) -> Any:
    return model(**dict(zip(names, tensors, strict=True))) if names else model(*tensors)


def _arguments(example: Any) -> tuple[list[str], tuple[Tensor, ...]]:
    names = list(example) if isinstance(example, Mapping) else []
    values = example.values() if names else example if isinstance(example, tuple) else [example]
    if not values or not all(isinstance(x, Tensor) for x in values):
        raise QuantizeError(
            "example_inputs must be a tensor, or a tuple or dict of tensors: ncnn takes nothing "
            "else. Wrap the model in a module that supplies its other arguments."
        )
    return names, tuple((x.float() if x.is_floating_point() else x).detach().cpu() for x in values)


def _copy(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise QuantizeError(
            f"export() takes a torch.nn.Module; got {type(model).__name__}. For an ONNX file, use "
            "quantize()."
        )
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _copy(model.module)
    if "_orig_mod" in model._modules:  # From torch.compile.
        return _copy(model._modules["_orig_mod"])
    values = (x for module in model.modules() for x in vars(module).values())
    memo = {id(x): x.detach() for x in values if isinstance(x, Tensor) and not x.is_leaf}
    try:
        with torch.inference_mode(False):
            return copy.deepcopy(model, memo).cpu().float().eval()
    except (TypeError, RuntimeError, copy.Error) as error:
        raise QuantizeError(
            f"{type(model).__name__} cannot be copied: {one_line(error)}. Remove what it holds "
            "that cannot be pickled."
        ) from error


def _settle(model: nn.Module, run: Any) -> None:
    """Fix every scale, and check those of the quantizers that the example reaches."""
    members: dict[str, Any] = {n: m for n, m in model.named_modules() if isinstance(m, Quantizer)}
    weights: dict[str, list[Tensor]] = {}
    reached = []

    def before(name: str, quantizer: Any, _: Any) -> None:
        reached.append(name)
        _require_ncnn_grid(name, quantizer)
        try:
            if not QuantizerTraits.of(quantizer).for_weight:
                quantizer.enable_observer(False)
                quantizer.calculate_qparams()
        except ObserverError as error:
            raise QuantizeError(
                f"{name!r} has no scale: {one_line(error)}. Calibrate the model before export()."
            ) from error

    def after(name: str, quantizer: Any, _: Any, output: Tensor) -> None:
        if QuantizerTraits.of(quantizer).for_weight:
            weights.setdefault(name, []).append(output)

    hooks = []
    for name, quantizer in members.items():
        if quantizer.fake_quant_enabled:
            hooks.append(quantizer.register_forward_pre_hook(partial(before, name)))
            hooks.append(quantizer.register_forward_hook(partial(after, name)))
        else:
            quantizer.enable_observer(False)
    try:
        run()
    except Exception as error:
        error.add_note("This happened as export() ran the model on example_inputs.")
        raise
    for hook in hooks:
        hook.remove()
    if not reached:
        raise QuantizeError(
            "The model has no quantizer that rounds. Pass the calibrated or trained model, not the "
            "float or the converted one."
        )
    # ONNX would round a weight that is halfway to the even step, and fold a BatchNorm with other
    # float errors. Given weights that are rounded already, it keeps the very integers.
    for name, (rounded, *later) in weights.items():
        if all(torch.equal(rounded, other) for other in later):
            members[name].enable_observer(False)
            members[name].rounding_offset = None  # It has done its work.
            members[name].register_buffer("rounded", rounded.contiguous())
            members[name].register_forward_pre_hook(lambda quantizer, _: (quantizer.rounded,))


def _require_ncnn_grid(name: str, quantizer: Any) -> None:
    spec = getattr(quantizer, "spec", None)
    if not isinstance(spec, QuantSpec):
        return  # Its Q/DQ nodes will tell.
    traits = QuantizerTraits.of(quantizer)
    faults = {
        "a scale per token": traits.per_token,
        "a float input for int8 weights": traits.weight_only,
        "a scale per channel": spec.axis is not None and not traits.for_weight,
    }
    if found := [fault for fault, present in faults.items() if present]:
        raise QuantizeError(f"{name!r} has {found[0]}, which ncnn cannot run. {_USE_PRESET}")


def _first_sample(call: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """ncnn takes one sample. The first axis is a batch if the first output follows it."""
    sizes = {len(x) if x.ndim > 1 else 0 for x in inputs}
    if len(sizes) > 1 or (size := sizes.pop()) < 2:
        return inputs
    first = tuple(x[:1] for x in inputs)
    try:
        leaves = torch.utils._pytree.tree_leaves
        whole, alone = (leaves(call(*tensors))[0] for tensors in (inputs, first))
    except Exception:
        return inputs
    return first if whole.shape == (size, *alone.shape[1:]) and len(alone) == 1 else inputs


def _export(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> Any:
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            options = {"dynamic_shapes": dynamic_shapes, "optimize": False, "verbose": False}
            program: Any = torch.onnx.export(model, args, kwargs=kwargs, **options)
            _optimize(program)
            _name_by_module(program.model.graph)
            return program
    except torch.onnx.OnnxExporterError as error:
        raise QuantizeError(
            f"torch cannot export {type(model).__name__}: {one_line(error.__cause__ or error)}. "
            "ncnn runs a fixed graph, so export a part without branches that depend on the data."
        ) from error
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _optimize(program: Any) -> None:
    """Simplify the graph, without merging a quantizer's clip into the activation before it."""
    graph = program.model.graph
    readers = (x for x in graph if x.op_type == "QuantizeLinear")
    clips = [x for reader in readers if (x := reader.inputs[0].producer()) and x.op_type == "Clip"]
    program.model.opset_imports[_HIDDEN] = 1
    for clip in clips:
        clip.domain = _HIDDEN
    program.optimize()
    for node in (x for x in program.model.graph if x.domain == _HIDDEN):
        node.domain = ""
    program.model.opset_imports.pop(_HIDDEN, None)


def _name_by_module(graph: Any) -> None:
    """Name the nodes after their modules, which the user knows."""
    counts: Counter[str] = Counter()
    for node in graph:
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul", "QuantizeLinear"):
            scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes", "").split("', '")
            if len(scopes) > 2:
                counts[path := scopes[-2]] += 1
                node.name = path if counts[path] == 1 else f"{path}#{counts[path]}"
