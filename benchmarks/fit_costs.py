"""Fit what each kind of work costs on each target, and write the exporter's costs.json.

Only random networks are measured, never a real model. Give a folder to keep the measurements in,
and any targets to fit only those.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

import counting
from quant_export_ncnn._ncnn.files import write_graph
from quant_export_ncnn._targets import target as targets
from quant_export_ncnn._targets.work import work
from random_networks import random_network

NETWORKS, FIRST_WIDE, FIRST_HEAD = 210, 150, 190
COSTS = Path(targets.__file__).with_name("costs.json")


def measured(target: targets.Target, folder: Path) -> list[tuple[Counter[str], float]]:
    """For each layer, its terms and its work."""
    rows: list[tuple[Counter[str], float]] = []
    for seed in range(NETWORKS):
        graph, shapes = random_network(seed, is_wide=seed >= FIRST_WIDE, is_head=seed >= FIRST_HEAD)
        layers = [(x, terms) for x, terms in work(graph, shapes, target) if x.type != "Input"]
        if not (kept := folder / f"{target.name}-{seed}.npy").exists():
            source = graph.layers[0]
            x = np.random.default_rng(seed).standard_normal(shapes[source.name][0][1:], np.float32)
            param, blobs = (
                write_graph(graph, folder / f"{target.name}.param"),
                [x.outputs[0] for x, _ in layers],
            )
            np.save(kept, counting.work(target.name, param, {source.outputs[0]: x}, blobs))
        for (_, terms), amount in zip(layers, np.load(kept), strict=True):
            rows.append((sum((Counter({kind: x}) for kind, x in terms), Counter()), amount))
    return rows


def fit(rows: list[tuple[Counter[str], float]]) -> tuple[dict[str, float], float]:
    """The costs, and the layers' errors over their work."""
    kinds = sorted({kind for terms, _ in rows for kind in terms})
    amounts = np.array([[terms[kind] for kind in kinds] for terms, _ in rows], float)
    found = np.array([x for _, x in rows], float)
    # Between absolute errors, which would ignore small layers, and relative ones, which guess low.
    weights, units = 1 / np.sqrt(found + np.median(found)), amounts.max(0)
    costs = nnls(amounts / units * weights[:, None], found * weights, maxiter=10**5)[0] / units
    table = {kind: float(f"{x:.3g}") for kind, x in zip(kinds, costs, strict=True)}
    # What was never measured is taken for plain C++ that moves each value once.
    table["other"] = table["Permute, unpacked"]
    return table, float(np.abs(amounts @ costs - found).sum() / found.sum())


def main(folder: Path, *names: str) -> None:
    for target in (x for x in targets.WITH_COSTS if not names or x.name in names):
        costs, error = fit(rows := measured(target, folder))
        known = json.loads(COSTS.read_bytes()) if COSTS.exists() else {}
        COSTS.write_text(json.dumps(known | {target.name: costs}, indent=1, sort_keys=True) + "\n")
        print(
            f"{target.name}: {len(costs)} costs from {len(rows)} layers, which err by {error:.0%}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch), *sys.argv[2:])
