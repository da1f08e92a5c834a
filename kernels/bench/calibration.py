"""Five Triton cases, bound by launches, by memory and by arithmetic. Each can spin for DELAYS' cycles."""

import torch
import triton
import triton.language as tl

import kimectl

DELAYS = [0, 0, 0, 0, 0]


@triton.jit
def spin(CYCLES: tl.constexpr):
    if CYCLES:
        tl.inline_asm_elementwise(
            """{
            .reg .b32 start;
            .reg .pred more;
            mov.u32 start, %clock;
            AGAIN:
            mov.u32 $0, %clock;
            sub.u32 $0, $0, start;
            setp.lt.u32 more, $0, $1;
            @more bra AGAIN;
            }""",
            "=&r,r",
            [tl.full((), CYCLES, tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def softmax_kernel(x, y, WIDTH: tl.constexpr, CYCLES: tl.constexpr):
    places = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(x + places).to(tl.float32)
    spin(CYCLES)
    powers = tl.exp(values - tl.max(values))
    tl.store(y + places, powers / tl.sum(powers))


@triton.jit
def product_kernel(x, w, y, SIDE: tl.constexpr, TILE: tl.constexpr, CYCLES: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    spin(CYCLES)
    sums = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, SIDE, 64):
        depth = first + tl.arange(0, 64)
        left, right = tl.load(x + rows * SIDE + depth[None, :]), tl.load(w + columns * SIDE + depth[:, None])
        sums = tl.dot(left, right, sums)
    tl.store(y + rows * SIDE + columns, sums)


def random(rows, columns, device):
    return torch.randn(rows, columns, dtype=torch.bfloat16, device=device)


ROWS, SIDES = [128, 1024, 8192], [1024, 4096]


@kimectl.case(
    sizes={"rows": ROWS},
    inputs=lambda rows, device: {"x": random(rows, 4096, device)},
    expect=lambda x: x.double().softmax(-1),
)
def softmax(x, rows):
    y = torch.empty_like(x)
    softmax_kernel[(rows,)](x, y, 4096, DELAYS[ROWS.index(rows)], num_warps=8)
    return y


@kimectl.case(
    sizes={"side": SIDES},
    inputs=lambda side, device: {"x": random(side, side, device), "w": random(side, side, device)},
    expect=lambda x, w: x.double() @ w.double().T,
    flops=lambda side: 2 * side**3,
)
def product(x, w, side):
    y, cycles = torch.empty_like(x), DELAYS[len(ROWS) + SIDES.index(side)]
    product_kernel[(side // 128, side // 128)](x, w, y, side, 128, cycles, num_warps=8)
    return y
