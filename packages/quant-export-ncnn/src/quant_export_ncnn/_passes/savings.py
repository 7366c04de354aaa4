"""The passes that only save work, in their order. The target's costs decide on each rewrite."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from .._ncnn import weighted as w
from .._ncnn.graph import Graph, Layer, new_layer, tidy, without_splits
from .._ncnn.schema import Sizes
from .._targets.target import Target
from .._targets.work import by_layer, layer_times
from .convolve_before_upsampling import convolve_before_upsampling
from .keep_vectors import keep_vectors
from .merge_linear import merge_linear
from .merge_siblings import merge_siblings
from .one_channel_as_depthwise import one_channel_as_depthwise
from .pad_channels import pad_channels
from .split_pooling import chain_pooling, split_pooling
from .wiring import Rewrite, Wiring
from .zeros_as_padding import zeros_as_padding

# Each proposes the rewrites that begin at a layer.
SAVINGS: tuple[Callable[[Layer, Wiring], Iterator[Rewrite]], ...] = (
    keep_vectors,
    merge_linear,
    merge_siblings,
    convolve_before_upsampling,
    chain_pooling,
    split_pooling,
    one_channel_as_depthwise,
    zeros_as_padding,
    pad_channels,
)
_LEAST_GAIN = 0.02  # Of the work of the layers that change. Less could be the costs' own error.


def save_work(
    graph: Graph, outputs: Collection[str], shapes: Mapping[str, Sizes], target: Target
) -> Graph:
    """A graph that computes the same with less work, or this very one."""
    first = wiring = Wiring(without_splits(graph, outputs), outputs, shapes)
    for propose in SAVINGS:
        waiting = list(reversed(wiring.by_name))
        while waiting:
            layer = wiring.by_name.get(waiting.pop())
            if layer and (best := _best([*propose(layer, wiring)], wiring, target)):
                waiting += [x.name for x in best.new if x.name not in wiring.by_name]
                wiring = wiring.rewritten(best)
    return graph if wiring is first else tidy(wiring.graph, outputs)


def _best(rewrites: Sequence[Rewrite], wiring: Wiring, target: Target) -> Rewrite | None:
    def share(rewrite: Rewrite) -> float:
        shapes = {**wiring.shapes, **rewrite.shapes}
        return sum(
            _least_time(rewrite.new, shapes, x) / _least_time(rewrite.old, shapes, x)
            for x in target.planned_for
        ) / len(target.planned_for)

    shares = [*map(share, rewrites)]
    return rewrites[shares.index(min(shares))] if min(shares, default=1) < 1 - _LEAST_GAIN else None


def _least_time(layers: Sequence[Layer], shapes: Mapping[str, Sizes], target: Target) -> float:
    """The time of these layers, with each in float or in int8, whichever is faster."""
    made = {blob for layer in layers for blob in layer.outputs}
    given = dict.fromkeys(blob for layer in layers for blob in layer.inputs if blob not in made)
    layers = sorted(layers, key=lambda layer: bool(layer.inputs))  # Constants come first.
    floats = Graph([*(new_layer("Input", f"from+{blob}", (), [blob]) for blob in given), *layers])
    int8 = Graph(x.with_params(int8_scale_term=2) if x.type in w.STATIC_INT8 else x for x in floats)
    known = by_layer(floats, shapes)
    times = (layer_times(graph, known, target) for graph in (floats, int8))
    return sum(min(pair) for pair in zip(*times, strict=True))
