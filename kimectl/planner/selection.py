"""A program in the making: a spec's tasks for one target, and the choice made so far for each."""

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kimectl.base.errors import InputError
from kimectl.base.sizes import format_dims, names_in
from kimectl.base.targets import Target
from kimectl.families.cublaslt import CUBLASLT
from kimectl.families.table import Choice, ranked_choices
from kimectl.families.task import Dims, Task
from kimectl.ir import ops
from kimectl.passes.joins import bucket_tasks
from kimectl.passes.pipeline import Lowered
from kimectl.plan.launch import Launch
from kimectl.planner.kernels import Built, Progress, build
from kimectl.planner.signature import signature
from kimectl.spec.model import Spec

# How far down the ranking to look for a kernel that does not spill, in each round of compiling.
_ROUNDS = ((0, 1), (1, 3), (3, 9), (9, 25))

Work = tuple[str | int, ...]


@dataclass(frozen=True)
class Site:
    """Where a choice is made: a task at a bucket. Tasks that differ only in names share their sites."""

    signature: str
    bucket: str
    task: Task = field(compare=False)
    dims: Dims = field(compare=False)  # the bucket's, and the defaults of those that are sized at load
    used: frozenset[str] = field(compare=False)  # the dims that the task depends on

    @property
    def work(self) -> Work:
        """The same for *twins*: sites whose buckets differ only in dims that the task does not use."""
        return self.signature, *(size for name, size in self.dims.items() if name in self.used)

    def __str__(self) -> str:
        return f"line '{self.task.line}' at {self.bucket}"


# Gives each choice's kernel, or the reason why it has none, in the order asked.
Compile = Callable[[Sequence[tuple[Site, Choice]], Target, Progress | None], list[Built | InputError]]


def compile_locally(
    wanted: Sequence[tuple[Site, Choice]], target: Target, progress: Progress | None
) -> list[Built | InputError]:
    return build([(choice.kernel(site.task, target), site.dims) for site, choice in wanted], progress)


def moved_launch(old: Task, launch: Launch, new: Task) -> Launch:
    """`old`'s launch on the tensors of `new`, which has the same signature."""
    return launch.renamed(dict(zip(old.writes + old.reads, new.writes + new.reads, strict=True)))


def _used_dims(task: Task, spec: Spec) -> frozenset[str]:
    if task.kernel:  # its launch and its constraints may name any
        return frozenset(spec.dims)
    sizes = [
        size for each in (*task.outputs, *task.operands) for size in (*each.shape, *each.strides, each.offset)
    ]
    sizes += [size for value in task.values for node in value.walk() for size in node.shape]
    return frozenset(name for size in sizes for name in names_in(size))


def twins(sites: Iterable[Site]) -> dict[Site, list[Site]]:
    """Each group under the member to measure, whose bucket's other dims are the nearest to those it uses."""

    def distance(site: Site) -> float:
        own = max((site.dims[name] for name in site.used), default=1)
        return sum(abs(math.log(size / own)) for size in site.dims.values())

    groups: dict[Work, list[Site]] = {}
    for site in sites:
        groups.setdefault(site.work, []).append(site)
    return {min(group, key=distance): group for group in groups.values()}


def _check_fp8(spec: Spec, lowered: Lowered, target: Target) -> None:
    """Any GPU can read FP8, but rounding to it is an instruction, which storing a weight uses too."""
    if target.has_fp8:
        return
    rounded = [(f"{spec.name}: the weight '{weight.name}'", weight.dtype) for weight in spec.weights]
    for task in (task for task in lowered.folds + lowered.tasks if not task.kernel):
        casts = (node for value in task.values for node in value.walk() if node.op is ops.CAST)
        dtypes = [*(output.dtype for output in task.outputs), *(node.dtype for node in casts)]
        rounded += [(f"{task.place}: the line '{task.line}'", dtype) for dtype in dtypes]
    for what, dtype in rounded:
        if dtype.is_fp8:
            raise InputError(f"{what} needs {dtype}, which {target.name} lacks; FP8 needs sm_89 or later")


class Selection:
    def __init__(
        self, spec: Spec, lowered: Lowered, target: Target, compile: Compile = compile_locally
    ) -> None:
        _check_fp8(spec, lowered, target)
        self._compile = compile
        self.spec, self.lowered, self.target = spec, lowered, target
        sizes = [{**bucket, **spec.state_dims} for bucket in spec.buckets]
        chains = bucket_tasks(lowered, sizes, target)
        distinct = {id(task): task for tasks in chains for task in tasks}
        signatures = {key: signature(task) for key, task in distinct.items()}
        used = {signatures[key]: task for key, task in distinct.items()}
        dims_used = {key: _used_dims(task, spec) for key, task in used.items()}
        # For each bucket, each task's site.
        self.chains = [
            [Site(key := signatures[id(task)], label, task, dims, dims_used[key]) for task in tasks]
            for label, dims, tasks in zip(map(format_dims, spec.buckets), sizes, chains, strict=True)
        ]
        self.sites = list(dict.fromkeys(site for chain in self.chains for site in chain))
        self.choices: dict[Site, Choice] = {}
        self.built: dict[Site, Built] = {}
        self.tuned: set[Site] = set()
        # One task's launch for each choice. Renaming its buffers is far quicker than writing a source again.
        self._launches: dict[tuple[str, str], tuple[Task, Launch]] = {}
        self._choosing = threading.Lock()  # a site's twin may be tuned in another thread

    def ranked(self, site: Site) -> list[Choice]:
        """Our candidates by the cost models, and then the library's."""
        return ranked_choices(site.task, site.dims, self.target) + self.library_choices(site)

    def library_choices(self, site: Site) -> list[Choice]:
        """Only tuning or a lock makes one of these, since no model knows their speed."""
        offered = CUBLASLT.candidates(site.task, site.dims, self.target) if self.spec.cublaslt else []
        return [Choice(CUBLASLT.name, settings) for _, settings in offered]

    def build(
        self, wanted: Iterable[tuple[Site, Choice]], progress: Progress | None = None
    ) -> list[Built | InputError]:
        keyed = [((site.work, site.task.writes, str(choice)), (site, choice)) for site, choice in wanted]
        distinct = dict(keyed)
        built = dict(
            zip(distinct, self._compile(list(distinct.values()), self.target, progress), strict=True)
        )
        return [built[key] for key, _ in keyed]

    def choose(self, site: Site, choice: Choice, built: Built, tuned: bool = False) -> None:
        with self._choosing:
            self.choices[site], self.built[site] = choice, built
        if tuned:
            self.tuned.add(site)

    def step(self, site: Site) -> Built:
        """The chosen kernel, launched on this site's own tensors."""
        with self._choosing:
            choice, built = self.choices[site], self.built[site]
        if (key := (site.signature, str(choice))) not in self._launches:
            self._launches[key] = site.task, choice.kernel(site.task, self.target).launch
        return replace(built, launch=moved_launch(*self._launches[key], site.task))

    def choose_by_model(self, progress: Progress | None = None) -> None:
        """Gives each site that has no choice its best-ranked one that compiles without spilling."""
        groups = twins(site for site in self.sites if site not in self.choices)
        open_sites: Mapping[Site, list[Choice]] = {
            site: ranked_choices(site.task, site.dims, self.target, count=_ROUNDS[-1][1]) for site in groups
        }
        errors: dict[Site, InputError] = {}
        for start, stop in _ROUNDS:
            wanted = [(site, choice) for site, ranked in open_sites.items() for choice in ranked[start:stop]]
            for (site, choice), built in zip(wanted, self.build(wanted, progress), strict=True):
                if isinstance(built, InputError):
                    errors.setdefault(site, built)
                elif site not in self.built or built.spill_penalty < self.built[site].spill_penalty:
                    for twin in groups[site]:
                        self.choose(twin, choice, built)
            open_sites = {
                site: ranked
                for site, ranked in open_sites.items()
                if site not in self.built or self.built[site].spill_penalty
            }
        for site, error in errors.items():
            if site not in self.built:
                raise type(error)(f"{site.task.place}: {site}: {error}")
