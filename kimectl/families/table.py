"""All families, and the ranking of their candidates for a task."""

from dataclasses import dataclass

from kimectl.base.targets import Target
from kimectl.families.across import ACROSS
from kimectl.families.attention.append import APPEND, PREPARE
from kimectl.families.attention.hopper import ATTENTION
from kimectl.families.attention.portable import PLAIN_ATTENTION, PORTABLE_ATTENTION
from kimectl.families.attention.split import SPLIT_ATTENTION
from kimectl.families.channelwise import CHANNELWISE
from kimectl.families.cublaslt import CUBLASLT
from kimectl.families.depthwise import DEPTHWISE
from kimectl.families.direct import DIRECT
from kimectl.families.norm import NORM
from kimectl.families.plain_gemm import PLAIN_GEMM
from kimectl.families.pointwise import POINTWISE
from kimectl.families.portable.gemm import PORTABLE
from kimectl.families.quantized import EXPAND
from kimectl.families.routing import ROUTING
from kimectl.families.row import ROW
from kimectl.families.sample import SAMPLE
from kimectl.families.sm90.decode import DECODE
from kimectl.families.sm90.gemm import STREAM, TILE
from kimectl.families.sm90.gemv import GEMV
from kimectl.families.sm90.norm import TILE_NORM
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task
from kimectl.families.transpose import TRANSPOSER
from kimectl.families.user import USER
from kimectl.ir import ops

_MOST_DIGITS = 8
_PRODUCTS = (STREAM, TILE, TILE_NORM, GEMV)
_SEQUENCES = (ATTENTION, SPLIT_ATTENTION, APPEND, SAMPLE, ROUTING)
# A tier is asked only if those before it have no candidate.
_TIERS = (
    (*_PRODUCTS, *_SEQUENCES, NORM, ROW, ACROSS, POINTWISE, CHANNELWISE, DEPTHWISE, TRANSPOSER, USER),
    (PORTABLE, PORTABLE_ATTENTION),
    (PLAIN_GEMM, DIRECT, PLAIN_ATTENTION),
)
# The only families that can read a quantised weight.
_DECODERS = (DECODE, GEMV, EXPAND)
# The only ones that can compute an operand of a product or of a cache, rather than read it.
_JOINED = (GEMV, SPLIT_ATTENTION, PREPARE)
LAST_RESORTS = [family.name for family in _TIERS[-1]]
# cuBLASLt is in no tier: a selection adds its choices where the spec allows them.
FAMILIES = {family.name: family for tier in (*_TIERS, _DECODERS, _JOINED, (CUBLASLT,)) for family in tier}


@dataclass(frozen=True)
class Choice:
    family: str
    settings: Settings

    def __str__(self) -> str:
        return " ".join([self.family, *(f"{name}={value}" for name, value in self.settings.items())])

    def kernel(self, task: Task, target: Target) -> KernelJob:
        return FAMILIES[self.family].kernel(task, self.settings, target)

    def variants(self, task: Task, dims: Dims) -> list["Choice"]:
        return [
            Choice(self.family, each) for each in FAMILIES[self.family].variants(task, dims, self.settings)
        ]

    def with_hints(self, text: str) -> "Choice":
        """With those of the choice that is spelt `text`."""
        hints = _settings_in(text).items()
        own = {name: value for name, value in hints if name in FAMILIES[self.family].hints}
        return Choice(self.family, {**self.settings, **own})


def _settings_in(text: str) -> Settings:
    pairs = (word.partition("=") for word in text.split())
    return {key: int(value) for key, _, value in pairs if value.isdecimal() and len(value) <= _MOST_DIGITS}


def ranked_choices(task: Task, dims: Dims, target: Target, count: int | None = None) -> list[Choice]:
    """The best first, by the cost models: all, or the first `count`."""
    scored: list[tuple[float, str, Settings]] = []
    for tier in _tiers_for(task):
        scored = scored or [
            (cost, family.name, settings)
            for family in tier
            for cost, settings in best_scored(family, task, dims, target, count)
        ]
    scored.sort(key=lambda entry: entry[0])
    return [Choice(family, settings) for _, family, settings in scored[:count]]


def choices_like(task: Task, dims: Dims, target: Target, text: str) -> list[Choice]:
    """The ranked choices that the one spelt `text` may be a variant of, where they can be found unranked."""
    name, *_ = text.split() or [""]
    family = next((each for each in _tiers_for(task)[0] if each.name == name), None)
    search = family.search(task, dims, target) if family else None
    return [Choice(name, each) for each in search.like(_settings_in(text))] if search else []


def best_scored(
    family: Family, task: Task, dims: Dims, target: Target, count: int | None
) -> list[tuple[float, Settings]]:
    search = family.search(task, dims, target)
    return search.best(count) if search else family.candidates(task, dims, target)


def _accepts(family: Family, task: Task, dims: Dims, target: Target) -> bool:
    search = family.search(task, dims, target)
    return not search.is_empty() if search else bool(family.candidates(task, dims, target))


def speed_tier(task: Task, dims: Dims, target: Target) -> int:
    """0 if one of the fastest families accepts it, more for the slower ones, and the most if none does."""
    accepting = (any(_accepts(family, task, dims, target) for family in tier) for tier in _tiers_for(task))
    return next((index for index, accepts in enumerate(accepting) if accepts), len(_TIERS))


def _tiers_for(task: Task) -> tuple[tuple[Family, ...], ...]:
    readers = (each for each in task.anchors if each.op is ops.LINEAR or isinstance(each.op, ops.CacheOp))
    if not all(argument.source for each in readers for argument in each.args):
        return (_JOINED,)
    return (_DECODERS,) if any(operand.quantization for operand in task.operands) else _TIERS
