"""The calls on images whose options are not only whole numbers, or that are written in other ops."""

import ast
import math
from dataclasses import replace

from kimectl.base.errors import InputError
from kimectl.base.sizes import fixed, format_shape
from kimectl.ir import ops
from kimectl.ir.geometry import per_axis, plain_window, read_filter, read_image, window_spans
from kimectl.ir.node import Node, number
from kimectl.ir.ops.elementwise import normalized
from kimectl.spec import moves
from kimectl.spec.calls import Call
from kimectl.spec.operands import with_stored_operands
from kimectl.spec.syntax import choose, quote

_MODES = ("nearest", "nearest_exact", "linear", "cubic", "bilinear", "trilinear", "bicubic")
_TRANSPOSED = ("bias", "stride", "padding", "output_padding", "groups", "dilation")
# Each function's required parameters, and its optional ones.
PARAMETERS = {
    "interpolate": (("x", "size"), ("mode", "align_corners", "scale")),
    "group_norm": (("x", "groups"), ("gamma", "beta", "eps")),
    "instance_norm": (("x",), ("gamma", "beta", "eps")),
    **{f"conv_transpose{rank}d": (("x", "w"), _TRANSPOSED) for rank in (1, 2, 3)},
}


class ImageCall(Call):
    def node(self) -> Node:
        if self.name == "interpolate":
            return self._interpolate()
        return self._group_norm() if self.name.endswith("norm") else self._transposed(int(self.name[-2]))

    def _interpolate(self) -> Node:
        x, mode, aligned = self._tensor("x"), choose(self.bound, "mode", _MODES), self._flag("align_corners")
        if not 1 <= (rank := len(x.shape) - 2) <= 3:
            raise InputError(
                f"x must be [N, *spatial, C], with 1 to 3 spatial axes, but it is {x.description}"
            )
        batch, extents, channels = read_image("x", x, rank)
        sizes = per_axis("size", self._option("size", 0), rank, 1)
        shape, pairs, scales = (
            (batch, *sizes, channels),
            list(zip(extents, sizes, strict=True)),
            self._scales(rank),
        )
        steps = tuple(1 / each for each in scales) or tuple(extent / size for extent, size in pairs)
        if mode.startswith("nearest"):
            if aligned:
                raise InputError("align_corners is for the modes linear and cubic")
            x, nearness = self._held(x), ops.Nearness(steps, mode == "nearest_exact")
            return Node(ops.NEAREST, (x,), shape, x.dtype, axes=tuple(range(1, rank + 1)), options=nearness)
        if aligned:
            steps = tuple((extent - 1) / (size - 1) if size > 1 else 0.0 for extent, size in pairs)
        form = ops.Interpolation(steps, mode.endswith("cubic"), aligned)
        return Node(ops.INTERPOLATE, (x,), shape, self.arithmetic, options=form)

    def _scales(self, rank: int) -> list[float]:
        if not (given := self.bound.get("scale")):
            return []
        scales = [
            self.check(each)
            for each in (given.elts if isinstance(given, ast.List | ast.Tuple) else [given] * rank)
        ]
        if len(scales) != rank or not all(
            each.op is ops.NUMBER and 2**-31 <= each.value <= 2**31 for each in scales
        ):
            raise InputError(
                f"scale must be one positive number, or a list of {rank}, but it is {quote(given)}"
            )
        return [each.value for each in scales]

    def _group_norm(self) -> Node:
        x = self._tensor("x")
        if len(x.shape) < 2 or not all(isinstance(extent, int) for extent in x.shape[1:]):
            raise InputError(f"x must be [N, *spatial, C], with only N bucketed, but it is {x.description}")
        groups = self._option("groups", channels := fixed(x.shape[-1]))
        if not isinstance(groups, int) or groups < 1 or channels % groups:
            raise InputError(f"groups={groups} does not divide the {channels} channels of {x.description}")
        defaults = {"gamma": ops.NO_SCALE, "beta": ops.NO_SHIFT, "eps": number(1e-5, self.arithmetic)}
        rest = [
            self.check(self.bound[name]) if name in self.bound else each for name, each in defaults.items()
        ]
        if rest[-1].op is not ops.NUMBER:
            raise InputError(f"eps must be a number, but it is {quote(self.bound['eps'])}")
        options = ops.Groups(groups, math.prod(map(fixed, x.shape[1:-1])))
        return Node(ops.GROUP_NORM, (x, *rest), normalized(x, *rest), self.arithmetic, options=options)

    def _transposed(self, rank: int) -> Node:
        """It is the gradient of the convolution that takes its result back to x's size."""
        x, w, gradient = self._tensor("x"), self._tensor("w"), ops.OPS[f"conv{rank}d_dgrad"]
        assert isinstance(gradient, ops.DataGradient)
        options = {name: self._option(name, 0) for name in gradient.options if name in self.bound}
        _, extents, channels = read_image("x", x, rank)
        if len(w.shape) != rank + 2 or w.shape[0] != channels:
            form = format_shape((channels, "K / groups", *"TRS"[-rank:]))
            raise InputError(f"w must be {form} to match {x.description}, but it is {w.description}")
        window = read_filter(w, plain_window(rank, **options))[2]
        extras = per_axis("output_padding", self._option("output_padding", 0), rank, 0)
        if any(
            extra >= max(pair) for extra, *pair in zip(extras, window.stride, window.dilation, strict=True)
        ):
            raise InputError(
                f"output_padding {format_shape(extras)} must be below the stride or the dilation"
            )
        axes = zip(extents, window.stride, window_spans(window), window.padding, extras, strict=True)
        size = tuple(
            (count - 1) * stride + span - 2 * padding + extra for count, stride, span, padding, extra in axes
        )
        if min(size) < 1:
            raise InputError(f"the output is empty: with this padding its size is {format_shape(size)}")
        # A whole stride of output_padding makes room for another window, whose pixel is 0.
        further = [(0, extra // stride) for extra, stride in zip(extras, window.stride, strict=True)]
        x, w = with_stored_operands(
            Node(gradient, (x, w), (), self.arithmetic, window=window), self.dtype
        ).args
        x = moves.pad(x, [(0, 0), *further, (0, 0)], "constant", 0.0, self.scope)
        y = gradient.apply((x, w), self.arithmetic, options | {"size": size})
        if "bias" not in self.bound:
            return y
        if (bias := self._tensor("bias")).shape != y.shape[-1:]:
            raise InputError(f"the bias must be [{y.shape[-1]}], but it is {bias.description}")
        return replace(y, op=ops.ADD, args=(y, bias), window=None)
