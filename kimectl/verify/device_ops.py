"""A line's value on the device, in f64, one op at a time and as it is written.

Nothing here comes from the planner or the families, so a fault of theirs cannot also be the reference's.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from kimectl.base.dtypes import DType
from kimectl.base.sizes import resolve
from kimectl.ir import ops
from kimectl.ir.geometry import taps
from kimectl.ir.node import Node, Op
from kimectl.runtime.arrays import download
from kimectl.verify.device_arrays import DeviceArray, DeviceMath

_ALL = slice(None)
# Which of the forward convolution's tensors are an op's two operands and its result.
_ROLES: Mapping[type, str] = {ops.Forward: "xwy", ops.DataGradient: "ywx", ops.WeightGradient: "xyw"}
_LEADING = "ABCDEFGH"  # subscripts for axes that an op only carries along


@dataclass(frozen=True)
class DeviceEvaluator:
    math: DeviceMath
    tensors: Mapping[str, DeviceArray]
    dims: Mapping[str, int]

    def evaluate(self, node: Node) -> DeviceArray:
        """Only casts and the outputs of users' kernels are rounded."""
        if node.op is ops.TENSOR:
            return self.tensors[node.name]
        if node.op is ops.NUMBER:
            return DeviceArray.constant(node.value)
        shape = resolve(node.shape, self.dims)
        if node.call or node.op is ops.CAST:
            value = self.evaluate(node.reference or node.args[0])
            return self.math.map("copy", value, out=self.math.empty(shape, node.dtype))
        arguments = [self.evaluate(argument) for argument in node.args]
        if isinstance(node.op, ops.Elementwise):
            return self.math.map(node.op.name, *arguments, out=self.math.empty(shape))
        if node.op is ops.TRANSPOSE:
            (x,) = arguments
            return x.broadcast((*shape[:-2], shape[-1], shape[-2])).moved(-1, -2)
        if node.op is ops.CHANNELS_LAST:
            return arguments[0].moved(1, -1)
        if node.op in _ALONG_AXES:
            result = _ALONG_AXES[node.op](self.math, node, *arguments)
            return DeviceArray.dense(result.address, result.dtype, shape, result)
        y = self.math.zeros(shape)
        (_convolution if isinstance(node.op, ops.Convolution) else _INTO_ZEROS[node.op])(
            self.math, node, y, *arguments
        )
        return y


def _mean(on: DeviceMath, node: Node, x: DeviceArray) -> DeviceArray:
    axes = node.axes or (-1,)
    return on.map("div", on.reduce(x, axes), math.prod(x.shape[axis] for axis in axes))


def _softmax(on: DeviceMath, node: Node, x: DeviceArray) -> DeviceArray:
    powers = on.map("exp", on.map("sub", x, on.reduce(x, (-1,), maximum=True)))
    return on.map("div", powers, on.reduce(powers, (-1,)))


def _rms_norm(
    on: DeviceMath, node: Node, x: DeviceArray, gamma: DeviceArray, eps: DeviceArray
) -> DeviceArray:
    root = on.map("sqrt", on.map("add", _mean(on, node, on.map("mul", x, x)), eps))
    return on.map("mul", on.map("div", x, root), gamma)


def _layer_norm(
    on: DeviceMath, node: Node, x: DeviceArray, gamma: DeviceArray, beta: DeviceArray, eps: DeviceArray
) -> DeviceArray:
    return on.map("add", _rms_norm(on, node, on.map("sub", x, _mean(on, node, x)), gamma, eps), beta)


def _linear(on: DeviceMath, node: Node, y: DeviceArray, x: DeviceArray, w: DeviceArray) -> None:
    rows = _LEADING[: len(x.shape) - 1]
    on.add_product(f"{rows}k,nk->{rows}n", x, w, y)


def _matmul(on: DeviceMath, node: Node, y: DeviceArray, a: DeviceArray, b: DeviceArray) -> None:
    a, b = (each.broadcast((*y.shape[:-2], *each.shape[-2:])) for each in (a, b))
    batch = _LEADING[: len(y.shape) - 2]
    on.add_product(f"{batch}mk,{batch}kn->{batch}mn", a, b, y)


def _scaled_linear(
    on: DeviceMath,
    node: Node,
    y: DeviceArray,
    x: DeviceArray,
    w: DeviceArray,
    x_scale: DeviceArray,
    w_scale: DeviceArray,
) -> None:
    def scaled(codes: DeviceArray, scales: DeviceArray) -> DeviceArray:
        blocks = scales.shape[-1]
        values = on.map("mul", codes.split(-1, blocks), scales.split(-1, blocks))
        return DeviceArray.dense(values.address, DType.F64, codes.shape, values)

    rows = scaled(x, x_scale)
    for block in range(w_scale.shape[0]):
        part = slice(block * ops.SCALE_BLOCK, (block + 1) * ops.SCALE_BLOCK)
        _linear(on, node, y[(*[_ALL] * (len(y.shape) - 1), part)], rows, scaled(w[part,], w_scale[block,]))


def _grouped_linear(
    on: DeviceMath, node: Node, y: DeviceArray, x: DeviceArray, w: DeviceArray, ends: DeviceArray
) -> None:
    _ragged_linear(on, node, y, x, *(w[group,] for group in range(w.shape[0])), ends)


def _ragged_linear(on: DeviceMath, node: Node, y: DeviceArray, x: DeviceArray, *rest: DeviceArray) -> None:
    *matrices, ends = rest
    on_device, on_host = on.map("copy", ends), np.empty(ends.shape)
    download(on_host, on_device.address, on.stream.handle)
    stops = np.maximum.accumulate(on_host).clip(0, x.shape[0]).astype(int).tolist()
    for w, start, stop in zip(matrices, (0, *stops), stops, strict=False):
        _linear(on, node, y[start:stop, : w.shape[0]], x[start:stop, : w.shape[1]], w)


def _convolution(on: DeviceMath, node: Node, out: DeviceArray, a: DeviceArray, b: DeviceArray) -> None:
    """The forward op and its gradients are one product for each tap, solved for another of its tensors."""
    assert node.window
    pixels, groups = _LEADING[: len(node.window.taps) + 1], node.window.groups
    subscripts = {"x": f"{pixels}gc", "w": "gkc", "y": f"{pixels}gk"}
    roles = _ROLES[type(node.op)]
    whole = dict(zip(roles, (a, b, out), strict=True))
    for tap, read, written in taps(node.window, whole["x"].shape, whole["y"].shape):
        parts = {
            "x": whole["x"][read].split(-1, groups),
            "w": whole["w"][(_ALL, _ALL, *tap)].split(0, groups),
            "y": whole["y"][written].split(-1, groups),
        }
        on.add_product("{},{}->{}".format(*map(subscripts.get, roles)), *(parts[role] for role in roles))


def _max_pool(on: DeviceMath, node: Node, y: DeviceArray, x: DeviceArray) -> None:
    assert node.window
    on.map("copy", -math.inf, out=y)
    for _, read, written in taps(node.window, x.shape, y.shape):
        on.map("maximum", y[written], x[read], out=y[written])


# These give a dense result, in which reduced axes remain.
_ALONG_AXES: Mapping[Op, Callable[..., DeviceArray]] = {
    ops.SUM: lambda on, node, x: on.reduce(x, (-1,)),
    ops.AMAX: lambda on, node, x: on.reduce(x, (-1,), maximum=True),
    ops.MEAN: _mean,
    ops.ROW_MEAN: _mean,
    ops.SOFTMAX: _softmax,
    ops.RMS_NORM: _rms_norm,
    ops.LAYER_NORM: _layer_norm,
}
# These fill a result that starts as zeros, as convolutions do.
_INTO_ZEROS: Mapping[Op, Callable[..., None]] = {
    ops.LINEAR: _linear,
    ops.MATMUL: _matmul,
    ops.SCALED_LINEAR: _scaled_linear,
    ops.GROUPED_LINEAR: _grouped_linear,
    ops.RAGGED_LINEAR: _ragged_linear,
    ops.MAX_POOL: _max_pool,
}
