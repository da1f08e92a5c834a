"""Seeded weights with a trained model's exponents, and how much of a weight the lossless code must mend.

python -m tests.perf.exponents CHECKPOINT

It prints COUNTS for a bf16 safetensors file, and the rates of escapes and spills in it and in drawn weights.
"""

import argparse
from functools import cache
from pathlib import Path

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.tensors import LOSSLESS
from kimectl.tensorio.safetensors import read_tensors

# The elements of all the matrices of SmolLM2-360M-Instruct (Hugging Face, Apache 2.0), by their magnitude
# over their row's root mean square. Each count is of half an octave, from 2**_LOWEST up.
COUNTS = (
    4, 1, 1, 4, 6, 7, 17, 21, 32, 39, 63, 85, 115, 179, 233, 329, 470, 703, 980, 1451, 1938, 2643, 3755,
    5570, 7654, 10700, 15463, 21773, 30678, 43445, 61394, 86264, 122547, 173599, 245316, 346928, 491696,
    694705, 981023, 1388519, 1961679, 2774092, 3921955, 5534144, 7811777, 10998937, 15421987, 21461789,
    29479338, 39411292, 50110068, 57840714, 55595471, 38127193, 14317858, 2048038, 137978, 29208, 23084,
    11409, 314, 44, 1, 0,
)  # fmt: skip
_LOWEST, _HIGHEST = -26, 6
_POOL = 1 << 22
_WINDOW, _MOST_POWER, _MOST_ESCAPES, _TRIED_POWERS = 15, 127, 2, 16
_ROWS_AT_ONCE = 1024


@cache
def pool() -> Array:
    """Values to draw from, in f32, whose root mean square is 1."""
    random = np.random.default_rng(0)
    bins = random.choice(len(COUNTS), _POOL, p=np.array(COUNTS) / sum(COUNTS))
    values = 2.0 ** (_LOWEST + (bins + random.random(_POOL)) / 2) * random.choice((-1, 1), _POOL)
    return np.asarray(values / np.sqrt(np.mean(values**2)), np.float32)


def trained(shape: tuple[int, ...], seed: int = 0) -> Array:
    """A bf16 weight that keeps activations near 1."""
    values = (pool() * shape[-1] ** -0.5).astype(DType.BF16.numpy)
    return np.asarray(values[np.random.default_rng(seed).integers(_POOL, size=shape, dtype=np.int32)])


def escapes(weight: Array) -> Array:
    """Each group's, under the power that kernels/portable/pack_lossless.cuh gives it. Over two is a spill."""
    bits = weight.view(np.uint16).reshape(-1, weight.shape[-1]) & 0x7FFF
    groups = np.pad(bits, ((0, 0), (0, -bits.shape[1] % LOSSLESS.group))).reshape(-1, LOSSLESS.group)
    exponents = (groups >> 7).astype(np.int16)
    top = np.clip((exponents % 0xFF).max(-1, keepdims=True) - _WINDOW, 1, _MOST_POWER)
    counts = np.full(len(groups), _MOST_ESCAPES + 1)
    for lower in range(_TRIED_POWERS):
        left = counts > _MOST_ESCAPES
        above = exponents[left] - np.maximum(top[left] - lower, 1)
        is_whole = (groups[left] & 0x7F | 0x80) % (1 << np.clip(1 - above, 0, 8)) == 0
        fits = (groups[left] == 0) | ((above <= _WINDOW) & (exponents[left] > 0) & is_whole)
        counts[left] = (~fits).sum(-1)
    return counts


def spills(weight: Array) -> int:
    return int((escapes(weight) > _MOST_ESCAPES).sum())


def _rates(counts: Array) -> str:
    one, two, more = (np.mean(each) for each in (counts == 1, counts == 2, counts > _MOST_ESCAPES))
    return f"of {len(counts):,} groups, {one:.3%} have one escape, {two:.4%} two, and {more:.5%} spill"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    matrices = [each for each in read_tensors(parser.parse_args().checkpoint).values() if each.ndim == 2]
    if any(each.dtype != DType.BF16.numpy for each in matrices):
        parser.error("the checkpoint's matrices must be bf16")
    counts, found = np.zeros(2 * (_HIGHEST - _LOWEST), int), []
    for rows in (
        each[at : at + _ROWS_AT_ONCE] for each in matrices for at in range(0, len(each), _ROWS_AT_ONCE)
    ):
        values = rows.astype(np.float64)
        ratios = np.abs(values) / np.maximum(np.sqrt(np.mean(values**2, -1, keepdims=True)), 1e-300)
        bins = (2 * (np.log2(ratios[ratios > 0]) - _LOWEST)).astype(int).clip(0, len(counts) - 1)
        counts += np.bincount(bins, minlength=len(counts))
        found.append(escapes(rows))
    print(f"COUNTS = {tuple(counts.tolist())}")
    print(f"checkpoint: {_rates(np.concatenate(found))}")
    print(f"drawn: {_rates(escapes(trained((4096, 14336))))}")


if __name__ == "__main__":
    main()
