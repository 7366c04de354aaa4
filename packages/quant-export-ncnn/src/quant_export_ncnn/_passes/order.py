"""The float passes, in the order in which they run."""

from collections.abc import Callable

from .._ncnn.graph import Graph
from .affine_as_batch_norm import affine_as_batch_norm
from .context import Context
from .conv1d_as_conv2d import conv1d_as_conv2d
from .convolution_as_inner_product import convolution_as_inner_product
from .crops_as_slice import crops_as_slice
from .deconvolution_as_convolution import deconvolution_as_convolution
from .drop_squeeze_pairs import drop_squeeze_pairs
from .fold_constants import fold_constants
from .fuse_activations import fuse_activations
from .fuse_padding import fuse_padding
from .gemm_as_inner_product import gemm_as_inner_product
from .keep_indices_exact import keep_indices_exact
from .literal_sizes import literal_sizes
from .mark_rows import mark_rows
from .on_three_axes import on_three_axes
from .reshape_as_flatten import reshape_as_flatten
from .scale_as_batch_norm import scale_as_batch_norm
from .separate_pad_values import separate_pad_values
from .split_expand_dims import split_expand_dims
from .split_mask_factors import split_mask_factors

PASSES: tuple[Callable[[Graph, Context], Graph], ...] = (
    gemm_as_inner_product,
    convolution_as_inner_product,
    fold_constants,
    # Layers that have no static int8 form become layers that have one.
    conv1d_as_conv2d,
    deconvolution_as_convolution,
    drop_squeeze_pairs,
    # Less work, and int8 that can pass from layer to layer.
    affine_as_batch_norm,
    fuse_activations,
    fuse_padding,
    crops_as_slice,
    separate_pad_values,
    reshape_as_flatten,
    # These change nothing on x86, and keep the model right on other devices and releases.
    scale_as_batch_norm,
    split_expand_dims,
    split_mask_factors,
    keep_indices_exact,
    literal_sizes,
    on_three_axes,
    mark_rows,
)


def run_passes(graph: Graph, context: Context) -> Graph:
    """Rewrite a float graph for int8 and for every target. Each pass keeps the result."""
    for rewrite in PASSES:
        graph = rewrite(graph, context := context.knowing(graph))
    return graph
