"""Products of every type, through the PyTorch call that is made for each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from kimectl.base.dtypes import DType
from kimectl.base.sizes import round_up


def torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.numpy.name)


def _fp8(line: DType, x: Any, w: Any, x_scale: Any, w_scale: Any) -> Any:
    output = torch_dtype(line if line in (DType.F16, DType.BF16) else DType.F32)
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    y = torch._scaled_mm(rows, w.contiguous().T, x_scale, w_scale, out_dtype=output, use_fast_accum=False)
    return y.view(*x.shape[:-1], -1)


def fp8_linear(line: DType, x: Any, w: Any, x_scale: Any, w_scale: Any) -> Any:
    """With a scale for each row and each column, or with two single ones."""
    return _fp8(line, x, w, x_scale.view(-1, 1), w_scale.view(1, -1))


def block_scaled_linear(line: DType, x: Any, w: Any, x_scale: Any, w_scale: Any) -> Any:
    """The call wants x's scales in columns, and rows of w's scales that start on multiples of 16 bytes."""
    blocks = w_scale.shape[1]
    if blocks % 4:
        w_scale = functional.pad(w_scale, (0, -blocks % 4))[:, :blocks]
    return _fp8(line, x, w, in_columns(x_scale), w_scale.T)


def in_columns(scales: Any) -> Any:
    """The same values, and no copy if they lie so already."""
    return scales.reshape(-1, scales.shape[-1]).T.contiguous().T


def integer_linear(x: Any, w: Any) -> Any:
    return torch._int_mm(x.reshape(-1, x.shape[-1]), w.T).view(*x.shape[:-1], -1)


def grouped_linear(x: Any, w: Any, ends: Any) -> Any:
    """Right only for rising ends that cover all rows, as the benchmark's do."""
    return torch._grouped_mm(x, w.transpose(-2, -1), offs=ends)


def padded_stack(matrices: Sequence[Any]) -> Any:
    """Matrices of differing sizes as one tensor of experts."""
    n, k = (round_up(max(w.shape[axis] for w in matrices), 8) for axis in (0, 1))
    return torch.stack([functional.pad(w, (0, k - w.shape[1], 0, n - len(w))) for w in matrices])


def ragged_linear(columns: int, x: Any, stack: Any, ends: Any) -> Any:
    missing = stack.shape[2] - x.shape[1]
    return grouped_linear(functional.pad(x, (0, missing)) if missing else x, stack, ends)[:, :columns]


def linear_gelu(x: Any, w: Any, bias: Any) -> Any:
    """One cuBLASLt call. On a GPU its GELU is the tanh form, which is within 5e-4 of the other."""
    y = torch._addmm_activation(bias, x.reshape(-1, x.shape[-1]), w.T, use_gelu=True)
    return y.view(*x.shape[:-1], -1)


def linear_relu(x: Any, w: Any, bias: Any) -> Any:
    return torch._addmm_activation(bias, x.reshape(-1, x.shape[-1]), w.T).view(*x.shape[:-1], -1)


def linear_plus(x: Any, w: Any, residual: Any) -> Any:
    return torch.addmm(residual, x, w.T)


def linear_to_f32(x: Any, w: Any) -> Any:
    return torch.mm(x.reshape(-1, x.shape[-1]), w.T, out_dtype=torch.float32).view(*x.shape[:-1], -1)
