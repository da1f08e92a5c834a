"""Two Triton kernels, declared as cases for `kimectl bench`, `profile` and `gate`."""

import torch
import triton
import triton.language as tl

import kimectl

EPSILON = 1e-5
SIZES = {"rows": [256, 4096], "width": 4096}


@triton.jit
def normalised(values, gamma, columns, width, epsilon):
    scale = tl.rsqrt(tl.sum(values * values) / width + epsilon)
    return values * scale * tl.load(gamma + columns, mask=columns < width).to(tl.float32)


@triton.jit
def rms_norm_kernel(x, gamma, y, width, epsilon, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    values = tl.load(x + row, mask=inside, other=0.0).to(tl.float32)
    tl.store(y + row, normalised(values, gamma, columns, width, epsilon), mask=inside)


@triton.jit
def add_rms_norm_kernel(x, residual, gamma, y, width, epsilon, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    values = tl.load(x + row, mask=inside, other=0.0).to(tl.float32)
    values += tl.load(residual + row, mask=inside, other=0.0).to(tl.float32)
    tl.store(residual + row, values, mask=inside)
    tl.store(y + row, normalised(values, gamma, columns, width, epsilon), mask=inside)


def inputs(rows, width, device):
    x, residual = (torch.randn(rows, width, dtype=torch.bfloat16, device=device) for _ in range(2))
    gamma = torch.randn(width, dtype=torch.bfloat16, device=device)
    return {"x": x, "residual": residual, "gamma": gamma, "y": torch.empty_like(x)}


def exact_norm(x, gamma):
    x = x.double()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPSILON) * gamma.double()


def exact_add_norm(x, residual, gamma):
    total = x.double() + residual.double()
    return {"y": exact_norm(total, gamma), "residual": total}


@kimectl.case(
    sizes=SIZES,
    inputs=inputs,
    expect=exact_norm,
    flops=lambda rows, width: 4 * rows * width,
    bytes=lambda rows, width: 2 * (2 * rows * width + width),
)
def rms_norm(x, gamma):
    """It returns its result."""
    (rows, width), y = x.shape, torch.empty_like(x)
    rms_norm_kernel[(rows,)](x, gamma, y, width, EPSILON, triton.next_power_of_2(width), num_warps=8)
    return y


@kimectl.case(
    sizes=SIZES,
    inputs=inputs,
    expect=exact_add_norm,
    flops=lambda rows, width: 5 * rows * width,
    writes="y",
    updates="residual",
)
def add_rms_norm(x, residual, gamma, y):
    """It writes one of its arguments, and adds to another in place."""
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    add_rms_norm_kernel[(rows,)](x, residual, gamma, y, width, EPSILON, block, num_warps=8)
