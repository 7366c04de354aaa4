"""What the files must be for the machine and the release of ncnn that will run them."""

from .._errors import QuantizeError
from .._model.float_model import FloatModel
from .._ncnn.graph import Graph
from .._options import Options
from .._report.schema import Estimate
from .._targets.releases import Need, greatest_need
from .._targets.target import WITH_COSTS
from .._targets.work import by_layer, estimate


def require_release(graph: Graph, model: FloatModel, options: Options) -> Need | None:
    """What the model, or a graph made from it, needs. It is an error if --min-ncnn is older."""
    if (need := greatest_need(graph, model.shapes)) and not options.has(need.release):
        fix = "Give --shape for one size, or" if need.is_for_sizes else "Change that layer, or"
        raise QuantizeError(
            f"The model cannot run on ncnn {options.min_ncnn}: {need}, which came with "
            f"{need.release}. {fix} upgrade ncnn and --min-ncnn."
        )
    return need


def estimates(model: FloatModel, floats: Graph, shipped: Graph) -> dict[str, Estimate]:
    shapes = by_layer(model.graph, model.shapes)
    return {
        target.name: Estimate(
            unit=target.unit or "",
            float_work=round(estimate(floats, shapes, target).total),
            int8_work=round(estimate(shipped, shapes, target).total),
        )
        for target in WITH_COSTS
    }
