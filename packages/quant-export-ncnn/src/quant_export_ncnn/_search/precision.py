"""Mixed precision: which layers stay float, once each has been measured in int8."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .._data.fitting import Sample
from .._frontends.onnx.rounding import Rounding
from .._int8.dynamic import as_dynamic
from .._int8.lower import lower, unfused
from .._int8.plan import Plan
from .._measure.judge import Judge
from .._measure.kernels import KernelCheck, check_kernels
from .._measure.sensitivity import LayerSensitivity, layer_sensitivity
from .._measure.timing import Times, time_layers, time_models
from .._model.conversion import Conversion
from .._ncnn.int8 import DYNAMIC_INT8
from .._runtime.engine import Net

_KERNEL_SAMPLES = 4
_LEAST_DYNAMIC_DB = 30.0
_SPEED_ROUNDS = 20
# By these the times of all, the faster and none of the layers in int8 are weighed. A smaller lead
# could be noise, and should cost neither size nor the promise to be no slower than float.
_HANDICAPS = (1.03, 1.05, 1.0)


@dataclass(frozen=True)
class Precision:
    """Attributes:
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
) -> Precision:
    conversion = judge.conversion
    on_trial = [x for x in conversion.model.graph if x.type in DYNAMIC_INT8 and plan.is_open(x)]
    tried = plan.with_dynamic(*map(as_dynamic, on_trial))
    int8 = load_unfused(conversion, tried)
    kernels = check_kernels(conversion, tried, int8, samples[:_KERNEL_SAMPLES], roundings)
    wrong = (name for name, check in kernels.items() if check.miscomputed)
    plan = tried.with_float("ncnn's int8 kernel gave a wrong result for it on this CPU", *wrong)
    int8.engine.trim()
    sensitivity = layer_sensitivity(judge, int8, plan.names, samples[:layer_samples])
    for layer in on_trial:
        if not (figure := sensitivity[layer.name].effect_db) >= _LEAST_DYNAMIC_DB:
            why = f"ncnn's int8 form of it alone would take the output to {figure:.0f} dB"
            plan = plan.with_float(why, layer.name)
    return Precision(plan, tried, int8, kernels, sensitivity)


def fastest(
    conversion: Conversion, precision: Precision, sample: Sample
) -> tuple[Plan, dict[str, Times]]:
    """With the layers' times.

    The plans are timed whole as well, since a layer alone pays for what its neighbours would do.
    """
    model, plan, engine = conversion.model, precision.plan, conversion.net.engine
    floats = engine.load_ncnn(model.param, "the float model")  # As users load it.
    times = time_layers(model, (floats, precision.unfused), plan.names, sample, _SPEED_ROUNDS)
    slower = [name for name, x in times.items() if (x.int8_ms or 0) > x.float_ms]
    reason = "int8 makes it slower on this CPU"
    plans = [plan.with_float(reason, *names) for names in ([], slower, plan.names)]
    engine.clear()
    nets = [
        model.load_variant(engine, lower(model.graph, x), f"trial {index}")
        for index, x in enumerate(plans)
    ]
    whole = time_models(model, nets, sample, _SPEED_ROUNDS)
    engine.clear()
    weighed = [x * handicap for x, handicap in zip(whole, _HANDICAPS, strict=True)]
    return plans[weighed.index(min(weighed))], times
