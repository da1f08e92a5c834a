"""Convolutions as cuDNN runs them best: channels-last, with batch norm folded ahead of time."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from kimectl.base.sizes import resolve
from kimectl.bench.peers.layers import Layer
from kimectl.ir import ops
from kimectl.ir.node import Node


def fold(layer: Layer, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors that `layer.names` names."""
    w = tensors[layer.convolution.args[1].name]
    folded = w.double()
    bias = tensors[layer.bias[0]].double() if layer.bias else folded.new_zeros(len(w))
    if layer.norm:
        mean, var, gamma, beta = (tensors[name].double() for name in layer.norm)
        scale = gamma / torch.sqrt(var + layer.eps)
        folded, bias = folded * scale.view(-1, *[1] * (w.dim() - 1)), (bias - mean) * scale + beta
    return dict(zip(layer.names, (_filter(folded.to(w.dtype)), bias.to(w.dtype)), strict=True))


def layer_function(layer: Layer, fuse: bool) -> Callable[..., Any]:
    """Takes the prepared filter and bias, and then the layer's operands. `fuse` needs a GPU."""
    node, relu, biased = layer.convolution, layer.relu, bool(layer.bias or layer.norm)
    if not isinstance(node.op, ops.Forward):
        gradient = _data_gradient(node)
        return lambda w, _bias, dy: gradient(dy, w)
    options, rank = _options(node), len(node.shape) - 2
    convolve = functional.conv3d if rank == 3 else functional.conv2d

    def fused(w: Any, bias: Any, x: Any, residual: Any = None) -> Any:
        if residual is None:
            return _from_torch(torch.cudnn_convolution_relu(_to_torch(x), w, bias, *options), rank)
        z = _to_torch(residual.to(x.dtype))
        return _from_torch(torch.cudnn_convolution_add_relu(_to_torch(x), w, z, 1.0, bias, *options), rank)

    def separate(w: Any, bias: Any, x: Any, residual: Any = None) -> Any:
        y = convolve(_to_torch(x), w, bias if biased else None, *options)
        if residual is not None:
            y.add_(_to_torch(residual))
        return _from_torch(y.relu_() if relu else y, rank)

    return fused if fuse and relu else separate


def window_function(node: Node) -> Callable[..., Any]:
    """A convolution or a change of layout, alone. Takes its operands as the spec holds them."""
    rank = len(node.shape) - 2
    if node.op is ops.CHANNELS_LAST:
        return lambda x: x.movedim(1, -1).contiguous()
    assert node.window
    taps, options = node.window.taps, _options(node)
    if isinstance(node.op, ops.Forward):
        convolve = functional.conv3d if rank == 3 else functional.conv2d
        return lambda x, w: _from_torch(convolve(_to_torch(x), _filter(w), None, *options), rank)
    if isinstance(node.op, ops.DataGradient):
        gradient = _data_gradient(node)
        return lambda dy, w: gradient(dy, _filter(w))
    shape = resolve((node.shape[0], *taps, node.shape[1]), {})

    def weight_gradient(x: Any, dy: Any) -> Any:
        dw = _backward(_to_torch(dy), _to_torch(x), _to_torch(x.new_empty(shape)), options, 1)
        return dw.squeeze(2) if rank == 1 else dw

    return weight_gradient


def _data_gradient(node: Node) -> Callable[[Any, Any], Any]:
    options, image = _options(node), resolve(node.shape[1:], {})

    def gradient(dy: Any, w: Any) -> Any:
        x = _to_torch(dy.new_empty((len(dy), *image)))
        return _from_torch(_backward(_to_torch(dy), x, w, options, 0), len(image) - 1)

    return gradient


def _backward(dy: Any, x: Any, w: Any, options: tuple[Any, ...], wanted: int) -> Any:
    """Of the operand whose gradient is wanted, only the shape and the layout are read."""
    stride, padding, dilation, groups = options
    mask = [wanted == 0, wanted == 1, False]
    return torch.ops.aten.convolution_backward(
        dy, x, w, None, stride, padding, dilation, False, [0] * len(stride), groups, mask
    )[wanted]


def _options(node: Node) -> tuple[Any, ...]:
    """PyTorch's conv1d copies its image to channels-first, so one axis is run as two, with a height of 1."""
    window = node.window
    assert window
    extra = len(window.taps) == 1
    stride, padding = (1,) * extra + window.stride, (0,) * extra + window.padding
    return stride, padding, (1,) * extra + window.dilation, window.groups


def _to_torch(image: Any) -> Any:
    return (image.unsqueeze(1) if image.dim() == 3 else image).movedim(-1, 1)


def _from_torch(image: Any, rank: int) -> Any:
    return image.movedim(1, -1).squeeze(1) if rank == 1 else image.movedim(1, -1)


def _filter(w: Any) -> Any:
    layout = torch.channels_last_3d if w.dim() == 5 else torch.channels_last
    return (w.unsqueeze(2) if w.dim() == 3 else w).to(memory_format=layout)
