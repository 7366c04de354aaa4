"""What the files must be for the machine and the release of ncnn that will run them."""

from dataclasses import replace

from .._errors import QuantizeError
from .._frontends.frontend import Frontend
from .._int8.lower import lower
from .._int8.plan import Plan
from .._model.float_model import FloatModel
from .._ncnn.graph import Graph
from .._options import Options
from .._report.schema import Estimate
from .._targets.releases import Need, greatest_need
from .._targets.target import WITH_COSTS
from .._targets.work import by_layer, estimate


def needed_by(model: FloatModel, graph: Graph) -> Need | None:
    """`graph` is the model's own, or a lowered one."""
    return greatest_need(graph, by_layer(model.graph, model.shapes))


def frozen_for_release(frontend: Frontend, model: FloatModel, options: Options) -> Frontend | None:
    """One for the size that `--shape` gives, if the dynamic axes need a newer release."""
    source = frontend.onnx
    if not (source and source.signature.pinned and source.signature.free_axes):
        return None
    if not (need := needed_by(model, model.graph)) or options.has(need.release):
        return None
    frozen = replace(source, signature=replace(source.signature, frozen=True))
    return replace(frontend, onnx=frozen)  # type: ignore[type-var]


def require_release(model: FloatModel, options: Options) -> None:
    if (need := needed_by(model, model.graph)) and not options.has(need.release):
        fix = (
            "Give --shape for one size, or"
            if "computed sizes" in need.feature
            else "Change that layer, or"
        )
        raise QuantizeError(
            f"The model cannot run on ncnn {options.min_ncnn}: {need}, which came with "
            f"{need.release}. {fix} upgrade ncnn and --min-ncnn."
        )


def estimates(model: FloatModel, shipped: Graph) -> dict[str, Estimate]:
    shapes, floats = by_layer(model.graph, model.shapes), lower(model.graph, Plan())
    return {
        target.name: Estimate(
            unit=target.unit or "",
            float_work=round(estimate(floats, shapes, target)),
            int8_work=round(estimate(shipped, shapes, target)),
        )
        for target in WITH_COSTS
    }
