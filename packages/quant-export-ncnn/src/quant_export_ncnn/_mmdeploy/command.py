"""The stages of `quant-ncnn table`."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from .._data.files import find_files
from .._errors import QuantizeError, file_errors, one_line
from .._frontends.files import open_file
from .._frontends.ncnn import load_float_graph
from .._frontends.onnx.read.source import holds_scales, load_onnx
from .._inputs.job import Job
from .._ncnn.graph import Array
from .._ncnn.ports import format_shape
from .._ncnn.table import format_table
from .._options import Options
from .._pipeline.build import build
from .._pipeline.convert import open_job
from .._report.schema import Report
from .._scales.ppq.source import MOST_SAMPLES
from .._support.events import Events
from .._support.output import Outputs, publish
from .config import Config, input_size, load_config
from .graphs import cut_for_calibration, prepare_for_table
from .keying import Scales, as_in_a_table, require_keys
from .photos import Shot, loader_photos
from .recipe import ConfigRecipe


@dataclass(frozen=True, kw_only=True)
class TableJob:
    onnx: Path
    deploy_cfg: Any
    model_cfg: Any
    out_onnx: Path
    out_table: Path
    image_dir: Path | None
    dataset_type: str
    ncnn_param: Path | None
    options: Options


def write_table(job: TableJob, events: Events) -> Report:
    with file_errors(), tempfile.TemporaryDirectory(prefix="quant-ncnn-") as name:
        if job.out_onnx.resolve() == job.out_table.resolve():
            raise QuantizeError(f"--out-onnx and --out-table are both {job.out_table}. Change one.")
        outputs = Outputs({job.out_onnx: "--out-onnx", job.out_table: "--out-table"})
        events.stage("Reading the configs")
        deploy = load_config(job.deploy_cfg, "deploy_cfg")
        config = load_config(job.model_cfg, "model_cfg")
        outputs.protect(*deploy.files, *config.files)
        target = load_float_graph(job.ncnn_param) if job.ncnn_param else None
        if target and job.ncnn_param:
            outputs.protect(job.ncnn_param, job.ncnn_param.with_suffix(".bin"))
            require_keys(target, job.ncnn_param)
        keyed, cut, table = (Path(name, file) for file in ("keyed.onnx", "cut.onnx", "table"))
        model, files = load_onnx(job.onnx)
        outputs.protect(*files[1:])
        # The written ONNX model computes the same, so the user may have it replace the given one.
        Outputs({job.out_table: "--out-table"}).protect(job.onnx)
        onnx = _write_graphs(model, job.onnx, keyed, cut)
        data = _tensors(job, deploy, config, onnx.inputs[0], events, outputs)
        opener = partial(open_file, cut, None, str(job.onnx))
        inner = Job(model=opener, data=data, options=job.options)
        with open_job(inner, lambda _: outputs, events) as given:
            built = build(inner, given, events, partial(as_in_a_table, onnx))
        scales = Scales(built.model, built.plan)
        if target and job.ncnn_param:
            rows = scales.by_layer(onnx, target, job.ncnn_param, events.warn)
        else:
            rows = scales.by_node(onnx)
        table.write_bytes(format_table(rows).encode())
        publish({job.out_onnx: keyed, job.out_table: table})
    return {**built.report, "warnings": list(events.warnings)}


def _write_graphs(model: ir.Model, given: Path, keyed: Path, cut: Path) -> ir.Graph:
    """Returns the graph of `keyed`."""
    if holds_scales(model, given):
        raise QuantizeError(f"{given} has its own scales. Give it to `quant-ncnn quantize`.")
    try:
        model.graph.sort()
        prepare_for_table(model)
        ir.save(model, keyed)
        copy = model.clone()
        cut_for_calibration(copy)
        ir.save(copy, cut)
    except (ValueError, RuntimeError) as error:
        raise QuantizeError(
            f"Cannot make a table for {given}: {one_line(error)}. Export it with standard ONNX ops."
        ) from error
    return model.graph


def _tensors(
    job: TableJob, deploy: Config, config: Config, value: ir.Value, events: Events, outputs: Outputs
) -> Iterator[Array]:
    takes = [x if isinstance(x, int) and x > 0 else None for x in value.shape or ()][-3:]
    size = input_size(deploy)
    if size and len(takes) == 3 and not _fits(size[::-1], takes[1:]):
        # mmdeploy exports a classifier or a pose model at its pipeline's size, whatever this says.
        events.warn(
            f"onnx_config.input_shape is {list(size)}, but {job.onnx} takes {format_shape(takes)}. "
            "The pipeline's own size is used."
        )
        size = None
    recipe = ConfigRecipe(config, size)
    if job.image_dir:
        shots = [Shot(path) for path in find_files(job.image_dir, events.warn)]
    else:
        loader = f"{job.dataset_type}_dataloader"
        shots = loader_photos(
            config, loader, recipe.library == "mmpose", events.warn, outputs.protect
        )
    outputs.protect(*filter(None, [job.image_dir]), *(shot.path for shot in shots))
    count = min(len(shots), MOST_SAMPLES)  # As many as mmdeploy takes, but from all over the data.

    def read(shot: Shot) -> Array:
        tensor = recipe.tensor(*shot)
        if len(takes) == 3 and not _fits(tensor.shape, takes):
            raise QuantizeError(
                f"The pipeline of {config.title} makes {format_shape(tensor.shape)} of "
                f"{shot.path}, and {job.onnx} takes {format_shape(takes)}. Set "
                f"onnx_config.input_shape in {deploy.title} to the model's [width, height]."
            )
        return tensor

    return (read(shots[index * len(shots) // count]) for index in range(count))


def _fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return all(size in (None, given) for given, size in zip(shape, wanted, strict=True))
