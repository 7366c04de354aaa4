"""Tries each layer in each of its forms: whether ncnn computes it right, and what noise it adds."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .._data.fitting import Sample
from .._frontends.onnx.qdq.rounding import Rounding
from .._int8.dynamic import as_dynamic
from .._int8.lower import unfused
from .._int8.plan import Plan
from .._measure.judge import Judge
from .._measure.kernels import KernelCheck, check_kernels
from .._measure.sensitivity import LayerSensitivity, layer_sensitivity, own_errors
from .._model.conversion import Conversion
from .._model.sqnr import Meter
from .._ncnn.int8 import DYNAMIC_INT8
from .._runtime.engine import Net
from .._support.events import Events
from .balance import part_weights
from .forms import Form, Forms
from .planner import Noises

_KERNEL_SAMPLES, _OWN_SAMPLES = 4, 4
_LEAST_DYNAMIC_DB = 30.0
_MOST_NOISE = 1e3


@dataclass(frozen=True)
class Trial:
    """The result of trying each layer in int8, or else with its table.

    Attributes:
        plan: Without the layers that ncnn miscomputes, and with the dynamic ones that do no harm.
        tried: The form that each layer was tried in.
    """

    plan: Plan
    tried: Mapping[str, Form]
    kernels: Mapping[str, KernelCheck]
    sensitivity: Mapping[str, LayerSensitivity]


def load_unfused(conversion: Conversion, plan: Plan) -> Net:
    model, engine = conversion.model, conversion.net.engine
    return model.load_variant(engine, unfused(model.graph, plan), "the unfused int8 model")


def try_layers(
    judge: Judge,
    plan: Plan,
    samples: Sequence[Sample],
    roundings: Mapping[str, Rounding],
    events: Events,
) -> Trial:
    """The plan's `tables` may include those of its int8 layers."""
    conversion = judge.conversion
    on_trial = [x for x in conversion.model.graph if x.type in DYNAMIC_INT8 and plan.is_open(x)]
    plan = plan.with_dynamic(*map(as_dynamic, on_trial))
    tried = dict.fromkeys(plan.tables, Form.TABLE) | dict.fromkeys(plan.names, Form.INT8)
    with load_unfused(conversion, plan) as net:
        kernels = check_kernels(conversion, plan, net, samples[:_KERNEL_SAMPLES], roundings)
        net.engine.trim()
        sensitivity = layer_sensitivity(judge, net, tried, samples, events)
    wrong = (name for name, check in kernels.items() if check.miscomputed)
    plan = plan.with_float("ncnn's int8 kernel gave a wrong result for it on this CPU", *wrong)
    for layer in on_trial:
        if not (figure := sensitivity[layer.name].effect_db) >= _LEAST_DYNAMIC_DB:
            why = f"ncnn's int8 form of it alone would take the output to {figure:.0f} dB"
            plan = plan.with_float(why, layer.name)
    return Trial(plan, tried, kernels, sensitivity)


def measure_forms(
    conversion: Conversion, forms: Forms, trial: Trial, samples: Sequence[Sample]
) -> dict[str, dict[Form, LayerSensitivity]]:
    """Each layer's sensitivity in each form that adds noise.

    A run of all later layers for each would take long. So the effect on the outputs is taken to be
    in proportion to the error that the layer itself makes.
    """
    found = {name: {form: trial.sensitivity[name]} for name, form in trial.tried.items()}
    others = {
        Form.SYMMETRIC: replace(forms.widest, int8=forms.symmetric, dynamic={}, tables={}),
        Form.BLOCKS: replace(forms.widest, int8=forms.blocks, dynamic={}, tables={}),
        Form.TABLE: Plan(
            tables={k: x for k, x in forms.tables.items() if Form.TABLE not in found[k]},
            float_gemm=forms.widest.float_gemm,
        ),
    }
    for form, plan in others.items():
        if names := {*plan.int8, *plan.tables}:
            with load_unfused(conversion, plan) as net:
                errors = own_errors(conversion, net, names, samples[:_OWN_SAMPLES])
            for name, error in errors.items():
                found[name][form] = _with_error(trial.sensitivity[name], error)
    return found


def _with_error(measured: LayerSensitivity, own: Meter) -> LayerSensitivity:
    effect, before = measured.effect, measured.own
    if effect and before.noise and own.signal:
        ratio = own.noise / own.signal * before.signal / before.noise
        effect = replace(effect, noises=effect.noises * ratio)
    return replace(measured, own=own, effect=effect)


def noises_of(
    judge: Judge, measured: Mapping[str, Mapping[Form, LayerSensitivity]], states: Collection[str]
) -> Noises:
    def noise(found: LayerSensitivity) -> float:
        if not (effect := found.effect):  # It gave another shape.
            return _MOST_NOISE
        shares = effect.shares() * part_weights(judge, effect.signals, states)
        return float(np.minimum(shares.sum(), _MOST_NOISE))

    return {name: {form: noise(x) for form, x in some.items()} for name, some in measured.items()}
