"""Pooling, interpolation and group norms in PyTorch, on images that stay channels-last in memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from kimectl.base.sizes import resolve
from kimectl.ir import ops
from kimectl.ir.geometry import window_spans
from kimectl.ir.node import Node


def affine(vector: Any, x: Any) -> Any:
    """A norm's gamma or beta, which is a number where it has none."""
    return vector.to(x.dtype) if torch.is_tensor(vector) else None


def image_function(node: Node) -> Callable[..., Any] | None:
    """It takes the node's arguments as the spec holds them."""
    if not (function := _channels_first(node)):
        return None
    return lambda x, *rest: function(x.movedim(-1, 1), *rest).movedim(1, -1)


def _channels_first(node: Node) -> Callable[..., Any] | None:
    options = node.options
    if node.op is ops.GROUP_NORM:
        groups = options.count
        return lambda x, gamma, beta, eps: torch.group_norm(x, groups, affine(gamma, x), affine(beta, x), eps)
    if not isinstance(node.op, ops.MaxPool | ops.Resampling) and node.op is not ops.NEAREST:
        return None
    extents, sizes = resolve(node.args[0].shape[1:-1], {}), resolve(node.shape[1:-1], {})
    if node.op in (ops.NEAREST, ops.INTERPOLATE):
        return _resizing(node, sizes)
    pool = getattr(functional, node.op.name)
    if isinstance(node.op, ops.AdaptivePool):
        return lambda x: pool(x, sizes)
    window = node.window or options.window
    axes = zip(extents, sizes, window.stride, window.padding, window_spans(window), strict=True)
    ceil = any(
        (size - 1) * stride + span > extent + 2 * padding for extent, size, stride, padding, span in axes
    )
    rest = (window.dilation, ceil) if node.window else (ceil, options.counts_padding)
    given = (window.taps, window.stride, window.padding, *rest)
    return lambda x: pool(x, *given)


def _resizing(node: Node, sizes: tuple[int, ...]) -> Callable[[Any], Any]:
    """Only the calls behind `interpolate` take both a size and a scale."""
    options, rank = node.options, len(sizes)
    scales = [1 / step if step else None for step in options.steps]
    if node.op is ops.NEAREST:
        nearest = getattr(
            torch.ops.aten,
            f"_upsample_nearest_exact{rank}d" if options.centred else f"upsample_nearest{rank}d",
        )
        return lambda x: nearest(x, sizes, *scales)
    aligned = options.align_corners
    name = "bicubic2d" if options.cubic else ("linear1d", "bilinear2d", "trilinear3d")[rank - 1]
    resize = getattr(torch.ops.aten, f"upsample_{name}")
    if not options.cubic or rank == 2:
        return lambda x: resize(x, sizes, aligned, *scales)

    def axis_by_axis(x: Any) -> Any:
        for size, scale in zip(sizes, scales, strict=True):
            x = x.movedim(2, -1)
            x = resize(x.reshape(1, -1, 1, x.shape[-1]), (1, size), aligned, None, scale).view(
                *x.shape[:-1], size
            )
        return x

    return axis_by_axis
