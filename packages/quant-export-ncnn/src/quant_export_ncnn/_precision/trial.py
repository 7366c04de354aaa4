"""Mixed precision: which layers stay float, once each has been measured in int8."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .._data.fitting import Sample
from .._frontends.onnx.qdq.rounding import Rounding
from .._int8.dynamic import as_dynamic
from .._int8.lower import unfused
from .._int8.plan import Plan
from .._measure.judge import Judge
from .._measure.kernels import KernelCheck, check_kernels
from .._measure.sensitivity import LayerSensitivity, layer_sensitivity
from .._model.conversion import Conversion
from .._ncnn.int8 import DYNAMIC_INT8
from .._runtime.engine import Net
from .._support.events import Events

_KERNEL_SAMPLES = 4
_LEAST_DYNAMIC_DB = 30.0


@dataclass(frozen=True)
class Precision:
    """The result of trying each layer in int8.

    Attributes:
        plan: Without the layers that ncnn miscomputes, and with the dynamic ones that do no harm.
        tried: The plan that `unfused` is of, with every layer that was tried in int8.
    """

    plan: Plan
    tried: Plan
    unfused: Net
    kernels: Mapping[str, KernelCheck]
    sensitivity: Mapping[str, LayerSensitivity]


def load_unfused(conversion: Conversion, plan: Plan) -> Net:
    model, engine = conversion.model, conversion.net.engine
    return model.load_variant(engine, unfused(model.graph, plan), "the unfused int8 model")


def select_precision(
    judge: Judge,
    plan: Plan,
    samples: Sequence[Sample],
    layer_samples: int,
    roundings: Mapping[str, Rounding],
    events: Events,
) -> Precision:
    conversion = judge.conversion
    on_trial = [x for x in conversion.model.graph if x.type in DYNAMIC_INT8 and plan.is_open(x)]
    tried = plan.with_dynamic(*map(as_dynamic, on_trial))
    int8 = load_unfused(conversion, tried)
    kernels = check_kernels(
        conversion, tried, int8, samples[: min(layer_samples, _KERNEL_SAMPLES)], roundings
    )
    wrong = (name for name, check in kernels.items() if check.miscomputed)
    plan = tried.with_float("ncnn's int8 kernel gave a wrong result for it on this CPU", *wrong)
    int8.engine.trim()
    sensitivity = layer_sensitivity(judge, int8, plan.names, samples[:layer_samples], events)
    for layer in on_trial:
        if not (figure := sensitivity[layer.name].effect_db) >= _LEAST_DYNAMIC_DB:
            why = f"ncnn's int8 form of it alone would take the output to {figure:.0f} dB"
            plan = plan.with_float(why, layer.name)
    return Precision(plan, tried, int8, kernels, sensitivity)
