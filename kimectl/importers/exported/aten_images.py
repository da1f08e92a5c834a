"""The ATen ops on channels-first images: convolutions, poolings, resampling and norms."""

from collections.abc import Callable
from functools import partial

from kimectl.importers.exported.table import Call, define, fixed_sizes, handles
from kimectl.importers.traced import images, maths, views
from kimectl.importers.traced.graph import Unsupported, Value

_MODES = {
    "nearest": "upsample_nearest1d upsample_nearest2d upsample_nearest3d",
    "nearest_exact": "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
    "linear": "upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
    "cubic": "upsample_bicubic2d",
}


def _batched(c: Call, spatial: int, work: Callable[[Value], Value]) -> Value:
    """PyTorch also takes one image with no axis for the batch."""
    x = maths.cast(c.x, c.dtype)
    return work(x) if x.rank == spatial + 2 else views.squeeze(work(views.unsqueeze(x, 0)), [0])


def _convolution(is_transposed: bool, c: Call) -> Value:
    w, (groups,) = c["weight"], c.integers("groups")
    spatial = w.rank - 2
    stride, dilation = c.integers("stride", spatial), c.integers("dilation", spatial)
    if isinstance(c["padding"], str):
        spans = [step * (taps - 1) for step, taps in zip(dilation, w.shape[2:], strict=True)]
        padding = [span // 2 if c["padding"] == "same" else 0 for span in spans]
        after = [span - span // 2 if c["padding"] == "same" else 0 for span in spans]
    else:
        padding = after = c.integers("padding", spatial)

    def work(x: Value) -> Value:
        if is_transposed or c["transposed"]:
            extra = c.integers("output_padding", spatial)
            return images.transposed_convolution(x, w, c["bias"], stride, padding, extra, dilation, groups)
        return images.convolution(x, w, c["bias"], stride, padding, dilation, groups, after)

    return _batched(c, spatial, work)


def _pool(kind: str, spatial: int, c: Call) -> Value:
    if c["divisor_override"] is not None:
        raise Unsupported("a spec has no divisor_override")
    sizes = [c.integers(name, spatial) for name in ("kernel_size", "stride", "padding", "dilation")]
    flags = {"ceil_mode": c["ceil_mode"], "count_include_pad": c["count_include_pad"] is not False}
    return _batched(c, spatial, lambda x: images.pool(kind, x, *sizes, **flags))  # type: ignore[arg-type]


def _adaptive_average(spatial: int, c: Call) -> Value:
    return _batched(c, spatial, lambda x: images.adaptive_average(x, fixed_sizes(c.shape[-spatial:])))


def _adaptive_maximum(spatial: int, c: Call) -> Value:
    old, new = fixed_sizes(c.x.shape[-spatial:]), fixed_sizes(c.shape[-spatial:])
    if any(extent % size for extent, size in zip(old, new, strict=True)):
        raise Unsupported("a spec has it only where the output's size divides the input's")
    kernel = [extent // size for extent, size in zip(old, new, strict=True)]
    return _batched(c, spatial, lambda x: images.pool("max", x, kernel))


def _interpolate(mode: str, c: Call) -> Value:
    scale = c["scale_factors"] or [each for name, each in c.arguments.items() if name.startswith("scales")]
    if any(isinstance(each, Value) for each in scale):
        raise Unsupported("its scale factors must be constants")
    old, size = fixed_sizes(c.x.shape[2:]), fixed_sizes(c.shape[2:])
    factors = [given or new / extent for given, new, extent in zip(scale, size, old, strict=False)]
    return images.interpolate(c.x, size, mode, bool(c["align_corners"]), factors if any(scale) else None)


define("conv1d conv2d conv3d convolution _convolution", partial(_convolution, False))
define("conv_transpose1d conv_transpose2d conv_transpose3d", partial(_convolution, True))
for _axes in (1, 2, 3):
    define(f"max_pool{_axes}d max_pool{_axes}d_with_indices", partial(_pool, "max", _axes))
    define(f"avg_pool{_axes}d", partial(_pool, "avg", _axes))
    define(f"adaptive_avg_pool{_axes}d _adaptive_avg_pool{_axes}d", partial(_adaptive_average, _axes))
    define(f"adaptive_max_pool{_axes}d", partial(_adaptive_maximum, _axes))
for _mode, _names in _MODES.items():
    define(_names, partial(_interpolate, _mode))


@handles(
    "batch_norm native_batch_norm cudnn_batch_norm _native_batch_norm_legit "
    "_native_batch_norm_legit_no_training _native_batch_norm_legit_functional _batch_norm_no_update"
)
def _batch_norm(c: Call) -> Value:
    eps = c.number("eps" if "eps" in c.arguments else "epsilon")
    if c["running_mean"] is None:  # the batch's own statistics
        axes = [0, *range(2, c.x.rank)]
        centred = c.x - maths.reduce("mean", c.x, axes, keepdims=True)
        result = centred * maths.elementwise(
            "rsqrt", maths.reduce("mean", centred * centred, axes, True) + eps
        )
        for op, vector in ("mul", c["weight"]), ("add", c["bias"]):
            if vector is not None:
                result = maths.elementwise(op, result, images.per_channel(vector, c.x.rank), dtype=c.dtype)
    elif c["training"]:
        raise Unsupported(
            "it updates its statistics in training; call the module's eval() before exporting it"
        )
    else:
        result = images.batch_norm(c.x, c["running_mean"], c["running_var"], c["weight"], c["bias"], eps)
    return result


@handles("instance_norm")
def _instance_norm(c: Call) -> Value:
    if not c["use_input_stats"]:
        return images.batch_norm(c.x, c["running_mean"], c["running_var"], c["weight"], c["bias"], c["eps"])
    if c["running_mean"] is not None:
        raise Unsupported(
            "it updates its statistics in training; call the module's eval() before exporting it"
        )
    return images.group_norm(c.x, fixed_sizes(c.x.shape[1:2])[0], c["weight"], c["bias"], c["eps"])


define("group_norm", lambda c: images.group_norm(c.x, c["num_groups"], c["weight"], c["bias"], c["eps"]))
define("native_group_norm", lambda c: images.group_norm(c.x, c["group"], c["weight"], c["bias"], c["eps"]))
