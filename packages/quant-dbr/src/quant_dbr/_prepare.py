"""`prepare`: from a float model to one that observes and simulates."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from quant_observers import Observer

from ._compat import in_our_order
from ._errors import DbrError, warn
from ._modules import copied, parent_of, unwrapped
from ._prepared import layers
from ._prepared.dataflow import Dataflow
from ._prepared.example import Example
from ._prepared.handler import Prepared
from ._prepared.rules import Rules, Target, check_keys
from ._watch.handler import GRAPHS, outside_of
from ._watch.keys import Key
from ._watch.origin import LAYER
from ._watch.scope import PLACE

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def prepare(
    model: ModuleT,
    qconfig_dict: Mapping[str, Any],
    example_inputs: tuple[Any, ...] | Mapping[str, Any],
    inplace: bool = False,
    allow_list: Iterable[Any] | None = None,
    prepare_custom_config_dict: Mapping[str, Any] | None = None,
    fuse_modules: bool = True,
    qat: bool = False,
    *,
    observer_non_leaf_module_list: Iterable[type] | None = None,
) -> ModuleT:
    """Return the model with quantizers in it, to be calibrated or trained and then converted.

    Args:
        model: Any eager float model. It keeps its class's methods and its parameters' names.
        qconfig_dict: From the weakest key to the strongest: ``""`` with a config, and lists of
            rules under ``object_type``, ``module_name_regex``, ``module_name`` and
            ``module_name_object_type_order``. A config of None means float.
        example_inputs: A tuple of arguments, or a dict of keyword arguments. Later calls may take
            other branches, and have other shapes.
        inplace: Change `model` itself, and not a copy.
        allow_list: If given, only these classes and functions are quantized.
        prepare_custom_config_dict: ``non_traceable_module_class`` lists classes to leave wholly
            alone. ``output_dtypes`` has one dtype for all float outputs, or one for each output.
        fuse_modules: Let a converted convolution do the BatchNorm and activation after it, and hand
            int8 to the next. If not, each returns an ordinary, contiguous tensor.
        qat: Return the model in training mode, and find the ops that only training runs. If not,
            it is in eval mode.
        observer_non_leaf_module_list: As in PyTorch's prototype. It has no effect, since the inputs
            of ops are rounded here, and not the outputs of modules.
    """
    custom, fuse_modules, qat = in_our_order(
        prepare_custom_config_dict, fuse_modules, qat, observer_non_leaf_module_list
    )
    rules, example = Rules(qconfig_dict, allow_list), Example(example_inputs)
    untraceable, output_dtypes = _custom_config(custom or {})
    check_is_float(model, "prepare")
    rules.check_names([name for name, _ in model.named_modules(remove_duplicate=False)])
    root = model if inplace else copied(model)
    if any(map(nn.parameter.is_lazy, root.parameters())):
        example.run(root)

    handler = Prepared(root, rules, output_dtypes)
    handler.closed = _closed(root, untraceable)
    stock = {p for p, module in outside_of(root, handler.closed) if layers.is_layer(module)}
    stock &= {path for path, _ in outside_of(root, stock)} - set(handler.closed)
    handler.install(stock, handler.closed, eager=False)
    try:
        _watch_example(handler, example, fuse_modules, qat)
        _quantize(handler, [path for path, _ in root.named_modules() if path in stock])
    except BaseException:
        handler.uninstall()
        raise
    if not (qat and root.training):  # One that is in training may have frozen parts.
        root.train(qat)
    return root  # type: ignore[return-value]


def check_is_float(model: nn.Module, function: str, may_be_meta: bool = False) -> None:
    if unwrapped(model) is not model or isinstance(model, GRAPHS):
        raise DbrError(
            f"{function}() takes the plain eager model; got a {type(model).__name__}. Wrap or "
            "compile what it returns."
        )
    for path, module in model.named_modules():
        if PLACE in vars(module) or isinstance(module, Observer):
            raise DbrError(
                f"{function}() takes a float model, and {path or type(model).__name__!r} is "
                "quantized already. Pass the model as it was before."
            )
        if not may_be_meta and any(p.is_meta for p in module.parameters(recurse=False)):
            raise DbrError(
                f"{path or type(model).__name__!r} is on the meta device. Load its weights first."
            )


def _custom_config(config: Mapping[str, Any]) -> tuple[tuple[type, ...], Sequence[torch.dtype]]:
    keys = ("non_traceable_module_class", "output_dtypes")
    if not isinstance(config, Mapping):
        raise DbrError(f"prepare_custom_config_dict must be a dict; got {config!r}.")
    check_keys("prepare_custom_config_dict", config, keys)
    values = [config.get(key) or () for key in keys]
    classes, dtypes = (tuple(v) if isinstance(v, list | tuple | set) else (v,) for v in values)
    if not all(isinstance(kind, type) for kind in classes):
        raise DbrError(f"non_traceable_module_class takes classes; got {classes!r}.")
    for dtype in dtypes:
        if not isinstance(dtype, torch.dtype) or str(dtype).startswith("torch.q"):
            raise DbrError(
                f"output_dtypes takes ordinary dtypes such as torch.float32; got {dtype!r}. "
                "Outputs are never quantized tensors."
            )
    return classes, dtypes


def _closed(model: nn.Module, untraceable: tuple[type, ...]) -> dict[str, str]:
    reasons = [
        (untraceable, "its class is in non_traceable_module_class"),
        (GRAPHS, "it is in a scripted or traced module"),
        (nn.utils.parametrize.ParametrizationList, "it is parametrized; remove that"),
    ]
    for kind in untraceable:
        if not any(isinstance(module, kind) for module in model.modules()):
            warn(f"non_traceable_module_class has {kind.__name__}, of which the model has none.")
    return {
        path: why
        for path, module in model.named_modules()
        for kinds, why in reasons
        if isinstance(module, kinds)  # type: ignore[arg-type]
    }


def _watch_example(handler: Prepared, example: Example, fuse: bool, qat: bool) -> None:
    handler.dataflow = dataflow = Dataflow(handler.root)
    chains = dataflow.chains(example.run(handler.root))
    handler.chains = chains if fuse and not dataflow.needs_plain_layout else None
    if qat:
        handler.dataflow = Dataflow(handler.root)
        with suppress(Exception):  # Training may need targets, which the example need not have.
            example.run(handler.root, training=True)
    handler.dataflow = None


def _quantize(handler: Prepared, stock: list[str]) -> None:
    root = handler.root
    orders = {
        member: (caller, kind, index)
        for (caller, kind), members in reversed(handler.called.items())
        for index, member in enumerate(members)
    }
    targets: list[Target] = []
    swaps = []
    for path in _layers_to_keep(handler, stock, {m for m in orders if isinstance(m, str)}):
        layer = root.get_submodule(path)
        kind = layers.class_of(layer)
        order = orders.get(path) or handler.index(parent_of(path), kind, path)
        targets.append(replace(handler.target(path, order), op=layer))
        qconfig, handler.layers[path] = handler.rules.resolve(targets[-1])
        if kind in layers.NO_INT8_FORM:
            handler.layers[path] = "it has no int8 form"
        elif qconfig is not None:
            swaps.append((layer, layers.quantized_form(layer, qconfig)))
    for key in orders:
        if isinstance(key, Key):
            targets.append(handler.target_of(key))
            handler.add_site(key)
    for key in list(handler.floats):
        handler.rules.resolve(handler.target_of(key))  # So that a rule for it counts as matched.
    handler.rules.report_unmatched(targets)
    if not swaps and not any(handler.sites()):
        warn("Nothing in the model is quantized. summary() gives the reason for each op.")
    for layer, quantized in swaps:  # Last, so that an error leaves the model as it was.
        layers.swap(layer, quantized)


def _layers_to_keep(handler: Prepared, stock: list[str], called: set[str]) -> list[str]:
    """A layer that is never called, but whose weight is used, only holds that weight."""
    root = handler.root
    used = {id(root.get_parameter(name)) for name in handler.usage.used}
    used |= {id(p) for path in called for p in root.get_submodule(path).parameters()}
    kept = []
    for path in stock:
        layer = root.get_submodule(path)
        if path in called or used.isdisjoint(id(p) for p in layer.parameters() if p.ndim > 1):
            kept.append(path)
        else:
            del vars(layer)[LAYER]
    return kept
