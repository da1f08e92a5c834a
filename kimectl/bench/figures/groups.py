"""What is measured, in named groups, and the goals that each is held to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from kimectl.base.bundled import PLANS
from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError, suggest
from kimectl.bench.report import CUBLASLT, Case
from kimectl.bench.runner import COMPILED, EAGER, UNSCALED
from kimectl.bench.shapes import random_products, read_shapes
from kimectl.families.task import Dims
from kimectl.spec.load import load_spec
from kimectl.spec.model import Spec
from kimectl.spec.product import product_spec

_SEED = 0


def _ratio(case: Case) -> float | None:
    return case.ratio


def _untuned_speed(case: Case) -> float | None:
    return case.timings[0].median / case.untuned.median if case.untuned else None


def _streaming(case: Case) -> float:
    return case.terabytes_per_second


@dataclass(frozen=True)
class Goal:
    """The least geometric mean and the least single value of a figure, over the cases of these sizes."""

    mean: float | None = None
    worst: float | None = None
    label: str = ""
    sizes: tuple[int, ...] = ()  # all, if empty
    figure: Callable[[Case], float | None] = _ratio

    @property
    def is_ratio(self) -> bool:
        return self.figure is _ratio


@dataclass(frozen=True)
class Group:
    name: str
    title: str
    specs: Callable[[], Sequence[Spec]]
    peers: tuple[str, ...]
    goals: tuple[Goal, ...] = (Goal(),)
    sizes: tuple[int, ...] = ()  # the buckets to measure; all, if empty
    portable: bool = False  # compiled without the instructions that only one architecture has
    untuned: bool = False  # the cost model's choices race too


def has_size(dims: Dims, sizes: Sequence[int]) -> bool:
    return not sizes or any(size in sizes for size in dims.values())


def _shapes(name: str, direction: str = "forward") -> Callable[[], Sequence[Spec]]:
    return partial(read_shapes, PLANS / f"{name}.csv", DType.BF16, [direction])


def _specs(pattern: str) -> Callable[[], Sequence[Spec]]:
    return lambda: [load_spec(path) for path in sorted(PLANS.glob(f"{pattern}.yaml"))]


def _random() -> list[Spec]:
    return [product_spec(*shape) for shape in random_products(_SEED)]


_LT, _TORCH, _BOTH, _COMPILERS = (CUBLASLT,), (EAGER,), (CUBLASLT, EAGER), (EAGER, COMPILED)
_LLAMA, _BERT = _specs("llama3-8b-mlp"), _specs("bert-ffn")
_RANDOM_GOALS = Goal(1.08, 0.9), Goal(1 / 1.07, label="untuned speed over tuned", figure=_untuned_speed)
_LLAMA_GOALS = Goal(1.15), Goal(None, 3, "TB/s at 1 and 16 tokens", (1, 16), _streaming)
_INT4_GOALS = (
    Goal(None, 3, "1 and 16 tokens", (1, 16)),
    Goal(None, 2.2, "64 tokens", (64,)),
    Goal(None, 0.85, "1024 tokens", (1024,)),
)
_ROWS = (
    Group("gemm-small", "Products of up to 64 rows", _shapes("gemm-small"), _LT, (Goal(1.2, 0.98),)),
    Group("gemm-medium", "Products of 128 to 512 rows", _shapes("gemm-medium"), _LT, (Goal(1.07, 0.98),)),
    Group("gemm-large", "Products of 1024 rows or more", _shapes("gemm-large"), _LT, (Goal(1.03, 0.98),)),
    Group("conv", "Convolutions", _shapes("conv"), _TORCH, (Goal(1.25, 0.97),)),
    Group(
        "fp8", "FP8 with row and channel scales", _specs("fp8-linear"), (*_BOTH, UNSCALED), (Goal(1.2, 0.97),)
    ),
    Group("int4", "4-bit weights, against bf16", _specs("int4-linear"), _LT, _INT4_GOALS),
    Group("moe", "A mixture of experts", _specs("qwen3-moe-experts"), _TORCH, (Goal(None, 1.2),)),
    Group("matmul", "Layouts, batches and tf32", _specs("matmul/*"), _LT, (Goal(None, 1 / 1.1),)),
    Group("llama", "Llama-3-8B's MLP", _LLAMA, _BOTH, _LLAMA_GOALS),
    Group("bert", "BERT's feed-forward block", _BERT, _BOTH, (Goal(1.45),)),
    Group("f32-activations", "f32 around an f16 product", _specs("f32-activations"), _BOTH, (Goal(1.1),)),
    Group("bottleneck", "A ResNet-50 bottleneck", _specs("resnet50-bottleneck"), _TORCH, (Goal(1.25),)),
    Group("dgrad", "Data gradients", _shapes("conv", "dgrad"), _TORCH, (Goal(0.9),)),
    Group("wgrad", "Weight gradients", _shapes("conv", "wgrad"), _TORCH, (Goal(0.9),)),
    Group("resnet50", "ResNet-50", _specs("resnet50"), _TORCH, (Goal(None, 1.3),), sizes=(1, 32)),
    Group("random", "Products drawn from a seed", _random, _LT, _RANDOM_GOALS, untuned=True),
    Group("portable", "The portable family", _shapes("gemm-portable"), _LT, (Goal(0.55),), portable=True),
    Group("fp8-blocks", "FP8 with block scales", _specs("fp8-block-linear"), _BOTH),
    Group("int8", "int8", _specs("int8-linear"), _BOTH),
    Group("llama-compiled", "Llama-3-8B's MLP, against torch.compile too", _LLAMA, _COMPILERS, (Goal(1.15),)),
    Group("bert-compiled", "BERT's block, against torch.compile too", _BERT, _COMPILERS, (Goal(1.45),)),
)
GROUPS = {group.name: group for group in _ROWS}


def choose_groups(names: Sequence[str]) -> list[Group]:
    """All of them, or these in this order."""
    if unknown := [name for name in names if name not in GROUPS]:
        raise InputError(f"unknown group '{unknown[0]}'{suggest(unknown[0], GROUPS)}")
    return [GROUPS[name] for name in dict.fromkeys(names or GROUPS)]
