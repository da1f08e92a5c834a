"""The anchor of `pointwise` for average pooling, interpolation, and dilated or 3-D max pooling."""

from kimectl.base.sizes import fixed
from kimectl.families.codegen.source import KernelSource
from kimectl.ir import ops
from kimectl.ir.node import Node
from kimectl.plan.launch import Pointer

_SINGLE = "Sliding<Axis<1, 1, 1, 1, 0, 1>, true>", ""


def _axis(node: Node, axis: int) -> tuple[str, str]:
    """Its type in kernels/portable/resample.cuh, and its members."""
    sizes, options = f"{node.args[0].shape[axis]}, {node.shape[axis]}", node.options
    if node.op is ops.INTERPOLATE:
        return (
            f"Interpolated<{sizes}, {4 if options.cubic else 2}>",
            f"{options.steps[axis - 1]!r}, {options.origin(axis)!r}",
        )
    if isinstance(node.op, ops.AdaptivePool):
        return f"Adaptive<{sizes}, {node.op.taps(node, axis)[0].shape[1]}>", ""
    window = node.window or options.window
    form = ", ".join(
        str(each[axis - 1]) for each in (window.taps, window.stride, window.padding, window.dilation)
    )
    return f"Sliding<Axis<{sizes}, {form}>, {str(bool(options and options.counts_padding)).lower()}>", ""


def resampling_source(node: Node) -> tuple[KernelSource, str]:
    """The source so far, and an instance of the anchor."""
    x, rank = node.args[0].operand, len(node.shape) - 2
    code = KernelSource(
        node.op.name,
        "portable/resample.cuh",
        Element=x.dtype,
        CHANNELS=fixed(x.columns),
        ALIGNMENT=x.alignment,
        MAXIMUM=isinstance(node.op, ops.MaxPool),
    )
    types, members = zip(
        *[_SINGLE] * (3 - rank), *(_axis(node, axis + 1) for axis in range(rank)), strict=True
    )
    given = [code.parameter("const Element*", Pointer(x.buffer)), *(f"{{{each}}}" for each in members)]
    return code, f"Resample<{', '.join(types)}>{{{', '.join(given)}}}"
