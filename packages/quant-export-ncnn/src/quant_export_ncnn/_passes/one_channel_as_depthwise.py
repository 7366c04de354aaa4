"""Writes a convolution from one channel to one as a depthwise layer, which has a faster kernel."""

from collections.abc import Iterator
from dataclasses import replace

from .._ncnn import weighted as w
from .._ncnn.graph import Layer
from .wiring import Rewrite, Wiring


def one_channel_as_depthwise(layer: Layer, wiring: Wiring) -> Iterator[Rewrite]:
    if wiring.is_dense(layer) and w.input_channels(layer) == w.outputs(layer) == 1:
        depthwise = replace(layer, type="ConvolutionDepthWise").with_params(group=1)
        yield Rewrite([layer], [depthwise], {})
