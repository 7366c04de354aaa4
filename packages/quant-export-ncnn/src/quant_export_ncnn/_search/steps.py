"""The search. Each of its steps helps some models and hurts others, so each must prove itself."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .._data.fitting import Sample
from .._int8.flow import never_negative
from .._int8.lower import unfused
from .._int8.plan import Int8Layer, Plan, round_filters
from .._int8.qparams import InputGrid
from .._measure.evaluator import Bench
from .._ncnn.graph import Array, Graph, Layer, up_to
from .._ncnn.qspec import INT8
from .._report.schema import SearchStep
from .equalize import Shaping, Site, find_sites, grids_by_layer
from .gptq import compensated, debiased, regridded
from .hessian import Mean, Moments, matrix_bytes
from .ranges import search_ranges

_MATRIX_BYTES, _PASS_BYTES = 2**27 * 3 // 2, 2**29  # For one layer, and for one pass over the data.
_LEAST_GAIN_DB = 0.05
_TWIN = "int8_"  # Starts the names of an int8 model that shares a graph with the float one.


@dataclass(frozen=True)
class Effort:
    """Attributes:
    samples: How many are kept for the search, within `sample_bytes`.
    layer_samples: On how many each layer's effect is measured.
    candidates: How many ranges are tried for each input.
    runs: How often, per sample, part of the model runs to try them.
    in_turn: Whether layers are also fitted one after another, to the errors before them.
    """

    samples: int
    sample_bytes: int
    layer_samples: int = 4
    candidates: int = 0
    runs: int = 0
    in_turn: bool = False


EFFORTS = {
    "fast": Effort(32, 2**27, layer_samples=2),
    "default": Effort(128, 2**28, candidates=4, runs=32),
    "best": Effort(512, 2**29, candidates=6, runs=200, in_turn=True),
}


class Search:
    """Attributes:
    plan: The best so far.
    steps: What was tried.
    """

    def __init__(self, bench: Bench, start: Plan, effort: Effort, pad_values: bool) -> None:
        self._bench, self._effort, self._graph = bench, effort, bench.model.graph
        self._layers = [layer for layer in self._graph if layer.name in start.int8]
        self._unsigned = never_negative(self._graph)
        self._shaping = Shaping(pad_values=pad_values)
        self._sites = find_sites(self._graph, start.int8)
        self._reaches = {
            x: INT8.qmax / start.int8[x.layers[0].name].input_scale for x in self._sites
        }
        self.plan, self._best = start, bench.sqnr(start)
        self.steps = [
            SearchStep(step="the ranges of one pass", sqnr_db=round(self._best, 2), kept=True)
        ]

    def run(self, keep_ranges: bool) -> None:
        bench, effort, first = self._bench, self._effort, self._reaches
        # The weights go first, since their error would hide what the grids gain.
        bench.events.stage("Rounding the weights", len(self._layers))
        self._try(
            "error-compensating rounding",
            self._rounded({x.name: self.plan.int8[x.name].grid for x in self._layers}),
        )

        bench.events.stage("Shaping the grids")
        for blobs in self._trace([site.blob for site in self._sites]):
            for site in self._sites:
                site.observe(blobs[site.blob])
        if not keep_ranges:
            self._reshape("ranges that clip nothing", {x: max(x.peaks) or first[x] for x in first})
        self._reshape("the photos' own levels", self._reaches, pixels=True)
        self._try_free_shapings()

        found = first
        if not keep_ranges:
            bench.events.stage("Searching ranges against the output")
            runs = effort.runs * (len(bench.fitting) + len(bench.judged))
            found = search_ranges(bench, first, self._shaping, effort.candidates, runs)
            if self._reshape("ranges searched against the output", found):
                self._try_free_shapings()  # What did not help may do so with better ranges.

        bench.events.stage("Equalizing and correcting")
        self._reshape("equalized channels", self._reaches, dense=True)
        if self._reaches != found:  # Wide ranges gain the most from that.
            self._reshape("searched ranges with equalized channels", found, dense=True)
        self._correct_biases()
        for refit in (False, True)[: 2 * effort.in_turn]:
            bench.events.stage("Fitting the layers in turn", len(self._layers))
            self._fit_in_turn(refit)

    def _try(self, step: str, int8: Mapping[str, Int8Layer]) -> bool:
        plan = replace(self.plan, int8={}, float_reasons=dict(self.plan.float_reasons))
        for layer in self._layers:
            plan.add(layer, int8[layer.name], layer.inputs[0] in self._unsigned)
        figure = self._bench.sqnr(plan)
        if kept := figure > self._best + _LEAST_GAIN_DB and len(plan.int8) == len(self._layers):
            self.plan, self._best = plan, figure
        self.steps.append(SearchStep(step=step, sqnr_db=round(figure, 2), kept=kept))
        return kept

    def _try_free_shapings(self) -> None:
        """Those that leave the integers as they are."""
        self._reshape("shifted activations", self._reaches, shift=True)
        self._reshape("equalized depthwise channels", self._reaches, depthwise=True)

    def _reshape(self, step: str, reaches: Mapping[Site, float], **changes: bool) -> bool:
        shaping, now = replace(self._shaping, **changes), self.plan.int8
        grids = grids_by_layer(reaches, shaping)
        if all(_same(grid, now[name].grid) for name, grid in grids.items()):
            return False
        moved = {x.name: regridded(x, now[x.name], grids[x.name]) for x in self._layers}
        anew = self._rounded({name: grids[name] for name, x in moved.items() if x is None})
        if kept := self._try(step, {name: x or anew[name] for name, x in moved.items()}):
            self._shaping, self._reaches = shaping, dict(reaches)
        return kept

    def _trace(self, blobs: Sequence[str]) -> Iterator[Mapping[str, Array]]:
        bench = self._bench
        return bench.map(lambda x: bench.model.trace(bench.floats, x, blobs), bench.fitting)

    def _rounded(self, grids: Mapping[str, InputGrid]) -> dict[str, Int8Layer]:
        """Each of these layers by itself, on the input that it has in the float model."""
        bench, layers = self._bench, [x for x in self._layers if x.name in grids]
        # As for a signed input, which a shift would make of any.
        int8 = {x.name: round_filters(x, grids[x.name], unsigned=False) for x in layers}
        for some in _passes(layers):
            moments = {x.name: Moments(x, len(bench.fitting)) for x in some}
            for blobs in self._trace([layer.inputs[0] for layer in some]):
                for layer in some:
                    moments[layer.name].update(blobs[layer.inputs[0]])
            for layer in bench.events.count(some):
                int8[layer.name] = compensated(layer, int8[layer.name], moments.pop(layer.name))
        return int8

    def _correct_biases(self) -> None:
        int8, means = self.plan.int8, {x.name: (Mean(x), Mean(x)) for x in self._layers}
        for blobs in self._trace([site.blob for site in self._sites]):
            for site in self._sites:
                for layer in site.layers:
                    (exact, seen), grid = means[layer.name], int8[layer.name].grid
                    # What is clipped off a few values must not be spread over all the others.
                    exact.update(grid.clipped(blobs[site.blob]))
                    seen.update(grid.rounded(blobs[site.blob]))
        self._try(
            "bias correction",
            {x.name: debiased(x, int8[x.name], means[x.name]) for x in self._layers},
        )

    def _fit_in_turn(self, refit: bool) -> None:
        """Each bias, and with `refit` each filter, to what the int8 layers before it give."""
        bench, plan = self._bench, self.plan.copy()
        for layer in bench.events.count(self._layers):
            chosen, means = plan.int8[layer.name], (Mean(layer), Mean(layer))
            fits = refit and matrix_bytes(layer) <= _MATRIX_BYTES
            moments = Moments(layer, len(bench.fitting)) if fits else None
            for exact, seen in self._both_inputs(layer, plan):
                exact, seen = chosen.grid.clipped(exact), chosen.grid.rounded(seen)
                means[0].update(exact)
                means[1].update(seen)
                if moments:
                    moments.update(seen, exact)
            chosen = compensated(layer, chosen, moments) if moments else chosen
            plan.add(layer, debiased(layer, chosen, means), layer.inputs[0] in self._unsigned)
        if len(plan.int8) == len(self._layers):
            self._try(f"{'filters' if refit else 'biases'} fitted in turn", plan.int8)

    def _both_inputs(self, layer: Layer, plan: Plan) -> Iterator[tuple[Array, Array]]:
        """For each sample, the layer's input in the float and in the int8 model."""
        bench, blob = self._bench, layer.inputs[0]

        def run(sample: Sample) -> tuple[Array, Array]:
            feed = bench.model.feed(sample)
            feed = {**feed, **{_TWIN + name: x for name, x in feed.items()}}
            blobs = net.run(feed, [blob, _TWIN + blob], sample.name)
            return blobs[blob], blobs[_TWIN + blob]

        twin = (x.renamed(_TWIN) for x in up_to(unfused(self._graph, plan), blob))
        with bench.loaded(Graph([*up_to(self._graph, blob), *twin])) as net:
            yield from bench.map(run, bench.fitting)


def _same(a: InputGrid, b: InputGrid) -> bool:
    return (a.scale, a.zero) == (b.scale, b.zero) and np.array_equal(a.gain, b.gain)  # type: ignore[arg-type]


def _passes(layers: Sequence[Layer]) -> Iterator[list[Layer]]:
    """As many at a time as memory allows. A layer with too many taps keeps its nearest integers."""
    group: list[Layer] = []
    for layer in (x for x in layers if matrix_bytes(x) <= _MATRIX_BYTES):
        if sum(map(matrix_bytes, [*group, layer])) > _PASS_BYTES:
            yield group
            group = []
        group.append(layer)
    if group:
        yield group
