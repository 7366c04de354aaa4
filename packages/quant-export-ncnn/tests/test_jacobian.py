"""The range search must see what a detector's decoded boxes suffer."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quant_export_ncnn._data.fitting import Sample
from quant_export_ncnn._tasks.decoders import Layout, UserDecoder
from quant_export_ncnn._tasks.detect import Detect
from quant_export_ncnn._tasks.jacobian import decoded_gradients
from quant_export_ncnn._tasks.masks import LikelyMasks

SAMPLE = Sample("photo", (np.zeros((1, 3, 64, 64), np.float32),))


def on_a_grid(outputs):
    cells = outputs["y"].reshape(6, -1)
    boxes = [*(cells[:2] - cells[2:4] / 2), *(cells[:2] + cells[2:4] / 2)]
    return np.stack([*boxes, cells[4] * cells[5], 0 * cells[4]], 1)


DECODERS = {
    (1, 6, 12): Layout(
        boxes="y", scores="y", form="centres", classes=2, candidates_last=True, start=4
    ),
    (1, 6, 3, 4): UserDecoder(on_a_grid),
}


@pytest.mark.parametrize("shape", DECODERS)
@settings(max_examples=5)
@given(seed=st.integers(0, 99), part=st.integers(0, 1))
def test_the_squared_projection_of_an_error_is_its_decoded_noise(shape, seed, part):
    random, decoder = np.random.default_rng(seed), DECODERS[shape]
    y = np.concatenate([random.uniform(8, 40, (4, 12)), random.random((2, 12))])
    y = y.reshape(shape).astype(np.float32)
    error = y * random.normal(0, 1e-3, shape)
    task = Detect(decoder=decoder, min_score=0.25, nms_iou=0.5, names=[])
    noise = task.energies(SAMPLE, {"y": y}, {"y": y + error})[1][part]
    draws = (
        decoded_gradients(decoder, {"y": y}, (64, 64), np.eye(2)[part], random)["y"]
        for _ in range(300)
    )
    assert np.mean([(x * error).sum() ** 2 for x in draws]) == pytest.approx(noise, rel=0.3)


def test_a_decoder_that_drops_candidates_adds_nothing():
    y = np.random.default_rng(0).uniform(0.1, 0.5, (1, 6, 3, 4)).astype(np.float32)
    for count in (0, 5):
        decoder = UserDecoder(lambda outputs, count=count: on_a_grid(outputs)[:count])
        found = decoded_gradients(decoder, {"y": y}, (64, 64), np.ones(2), np.random.default_rng(0))
        assert not found["y"].any()


def test_the_masks_gradient_gives_their_noise_on_average():
    random, size = np.random.default_rng(0), (32, 32)
    layout = Layout(
        boxes="rows",
        scores="rows",
        form="corners",
        classes=1,
        candidates_last=True,
        start=4,
        prototypes="planes",
    )
    boxes = np.array([[2, 2, 20, 28], [10, 6, 30, 22.0]]).repeat(5, 0)
    rows = np.hstack([boxes, random.uniform(0.3, 1, (10, 1)), random.standard_normal((10, 3))])
    outputs = {"rows": rows.T[None].copy(), "planes": random.standard_normal((1, 3, 8, 8))}
    errors = {name: 1e-3 * random.standard_normal(x.shape) for name, x in outputs.items()}
    moved = {name: x + errors[name] for name, x in outputs.items()}
    masks = LikelyMasks(layout, outputs, size)

    def projected():
        gradients = {name: np.zeros_like(x) for name, x in outputs.items()}
        masks.add_gradients(gradients, 1, random)
        return sum((gradients[name] * errors[name]).sum() for name in outputs)

    noise = masks.energies(moved, layout.candidates(moved, size))[1]
    assert np.mean([projected() ** 2 for _ in range(2000)]) == pytest.approx(noise, rel=0.1)
