"""What is measured, in named groups."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError, suggest
from kimectl.base.files import PLANS
from kimectl.bench.report import CUBLASLT
from kimectl.bench.runner import COMPILED, EAGER
from kimectl.bench.shapes import read_shapes
from kimectl.families.task import Dims
from kimectl.spec.check import check_spec
from kimectl.spec.load import load_spec
from kimectl.spec.model import Spec
from kimectl.spec.product import product_spec
from tests.perf.worker import UNSCALED

_SEED = 1  # take another once these shapes have guided a change
_FASTEST_SPLIT = ((16, 4096, 4096), (128, 768, 3072), (32, 768, 3072))


@dataclass(frozen=True)
class Group:
    name: str
    title: str
    specs: Callable[[], Sequence[Spec]]
    peers: tuple[str, ...]
    sizes: tuple[int, ...] = ()  # the buckets to measure; all, if empty
    # The summary gives each of these sets of token counts a row, where one mean would hide a trend.
    token_rows: tuple[tuple[int, ...], ...] = ()
    portable: bool = False  # compiled without the instructions that only one architecture has
    # Its shapes stay out of the cost model's fit, and test it: the untuned plans race too.
    held_out: bool = False


def has_size(dims: Dims, sizes: Sequence[int]) -> bool:
    return not sizes or any(size in sizes for size in dims.values())


def _shapes(name: str, direction: str = "forward") -> Callable[[], Sequence[Spec]]:
    return partial(read_shapes, PLANS / f"{name}.csv", DType.BF16, [direction])


def _specs(pattern: str) -> Callable[[], Sequence[Spec]]:
    return lambda: [load_spec(path) for path in sorted(PLANS.glob(f"{pattern}.yaml"))]


def random_products(seed: int, count: int = 30) -> list[tuple[int, int, int]]:
    """Log-uniform M from 1 to 8192, and N and K from 256 to 32768.

    In a third of them neither N nor K is a multiple of 64, and in a third of those neither is one of 8.
    """
    random = Random(seed)

    def draw(low: int, high: int, step: int, avoided: int = 0) -> int:
        while True:
            size = step * round(math.exp(random.uniform(math.log(low), math.log(high))) / step)
            if not avoided or size % avoided:
                return size

    rules = [(64, 0) if index % 3 else (8, 64) if index % 9 else (1, 8) for index in range(1, count + 1)]
    return sorted((draw(1, 8192, 1), draw(256, 32768, *rule), draw(256, 32768, *rule)) for rule in rules)


def _random() -> list[Spec]:
    return [product_spec(*shape) for shape in random_products(_SEED)]


def _invariant() -> list[Spec]:
    """Each product, and then the same with `batch_invariant`."""
    specs = []
    for shape in _FASTEST_SPLIT:
        plain = product_spec(*shape)
        name = f"{plain.name}-invariant"
        specs += [plain, check_spec({**plain.document, "name": name, "batch_invariant": True}, name)]
    return specs


_LT, _TORCH, _BOTH, _ALL = (CUBLASLT,), (EAGER,), (CUBLASLT, EAGER), (CUBLASLT, EAGER, COMPILED)
_ROWS = (
    Group("gemm-small", "Products of up to 64 rows", _shapes("gemm-small"), _LT),
    Group("gemm-medium", "Products of 128 to 512 rows", _shapes("gemm-medium"), _LT),
    Group("gemm-large", "Products of 1024 rows or more", _shapes("gemm-large"), _LT),
    Group("conv", "Convolutions", _shapes("conv"), _TORCH),
    Group("fp8", "FP8 with row and channel scales", _specs("fp8-linear"), (*_BOTH, UNSCALED)),
    Group(
        "int4",
        "4-bit weights, against bf16",
        _specs("int4-linear"),
        _LT,
        token_rows=((1, 16), (64,), (1024,)),
    ),
    Group("moe", "A mixture of experts", _specs("qwen3-moe-experts"), _TORCH),
    Group("matmul", "Layouts, batches and tf32", _specs("matmul/*"), _LT),
    Group("llama", "Llama-3-8B's MLP", _specs("llama3-8b-mlp"), _ALL),
    Group("bert", "BERT's feed-forward block", _specs("bert-ffn"), _ALL),
    Group("qkv", "An add, a norm, and Q, K and V", _specs("llama3-8b-qkv"), _BOTH),
    Group("f32-activations", "f32 around an f16 product", _specs("f32-activations"), _BOTH),
    Group("bottleneck", "A ResNet-50 bottleneck", _specs("resnet50-bottleneck"), _TORCH),
    Group("dgrad", "Data gradients", _shapes("conv", "dgrad"), _TORCH),
    Group("wgrad", "Weight gradients", _shapes("conv", "wgrad"), _TORCH),
    Group("grouped", "Grouped convolutions", _shapes("conv-grouped"), _TORCH),
    Group("resnet50", "ResNet-50", _specs("resnet50"), _TORCH, sizes=(1, 32)),
    Group("random", "Products drawn from a seed", _random, _LT, held_out=True),
    Group("portable", "The portable family", _shapes("gemm-portable"), _LT, portable=True),
    Group("fp8-blocks", "FP8 with block scales", _specs("fp8-block-linear"), _BOTH),
    Group("int8", "int8", _specs("int8-linear"), _BOTH),
    Group("invariant", "With and without batch invariance", _invariant, _LT),
)
GROUPS = {group.name: group for group in _ROWS}


def choose_groups(names: Sequence[str]) -> list[Group]:
    """All of them, or these in this order."""
    if unknown := [name for name in names if name not in GROUPS]:
        raise InputError(f"unknown group '{unknown[0]}'{suggest(unknown[0], GROUPS)}")
    return [GROUPS[name] for name in dict.fromkeys(names or GROUPS)]
