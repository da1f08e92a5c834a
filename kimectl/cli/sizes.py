"""Sizes as the command line gives them."""

import re
from collections.abc import Iterable

from kimectl.base.errors import InputError


def parse_sizes(words: Iterable[str]) -> dict[str, int]:
    """The run-time sizes in `--set DIM=V` options."""
    sizes = {}
    for word in words:
        if not (match := re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,10})\s*", word)):
            raise InputError(f"--set {word}: expected a dim and one size, such as tokens=16")
        sizes[match[1]] = int(match[2])
    return sizes


def parse_product(word: str) -> tuple[int, int, int]:
    if not (match := re.fullmatch(r"\s*([0-9]{1,10})[xX×,]([0-9]{1,10})[xX×,]([0-9]{1,10})\s*", word)):
        raise InputError(f"--gemm {word}: expected MxNxK, such as 16x4096x4096")
    return int(match[1]), int(match[2]), int(match[3])
