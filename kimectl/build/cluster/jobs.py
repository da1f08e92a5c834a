"""What runs on a cluster's workers. Each job is whole in itself, so a lost one can be run again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from kimectl.base.errors import InputError
from kimectl.base.targets import Target
from kimectl.build.cluster.source_bundle import SourceBundle, pack, unpack
from kimectl.families.table import Choice
from kimectl.families.task import Dims, KernelJob
from kimectl.passes.pipeline import lower
from kimectl.planner.kernels import Built, build
from kimectl.planner.selection import Selection, Site
from kimectl.runtime.core.device import find_gpu
from kimectl.spec.model import Spec


@dataclass(frozen=True)
class RemoteCompile:
    """One kernel, checked against each launch that wants it."""

    bundle: SourceBundle
    requests: Sequence[tuple[KernelJob, Dims]]

    def __call__(self) -> list[Built | InputError]:
        with TemporaryDirectory(prefix="kimectl-") as root:
            job = unpack(self.bundle, root)
            results = build([(replace(recipe, job=job), dims) for recipe, dims in self.requests])
        return [
            type(each)(str(each).replace(root, "")) if isinstance(each, InputError) else each
            for each in results
        ]


@dataclass(frozen=True)
class _Chosen:
    choice: Choice
    built: Built
    tuned: bool
    bundle: SourceBundle


@dataclass(frozen=True)
class RemoteTuning:
    """One bucket's sites. A site is timed among its neighbours, which are all in its own bucket."""

    spec: Spec
    target: Target
    bucket: str
    chosen: Mapping[str, _Chosen]  # for all of the bucket, by signature
    wanted: Sequence[str]

    @classmethod
    def of(cls, selection: Selection, sites: Sequence[Site]) -> "RemoteTuning":
        chosen = {
            site.signature: _Chosen(
                choice,
                selection.built[site],
                site in selection.tuned,
                pack(choice.kernel(site.task, selection.target).job),
            )
            for site, choice in selection.choices.items()
            if site.bucket == sites[0].bucket
        }
        return cls(
            selection.spec, selection.target, sites[0].bucket, chosen, [site.signature for site in sites]
        )

    def restore(self, root: str) -> tuple[Selection, list[Site]]:
        """The sender's selection for this bucket, with users' sources under `root`, and its sites."""
        kernels = dict(self.spec.kernels)
        chains = Selection(self.spec, lower(self.spec, self.target), self.target).chains
        for site in next(chain for chain in chains if chain[0].bucket == self.bucket):
            source = unpack(self.chosen[site.signature].bundle, root).source
            if (kernel := site.task.kernel) and source.folder:
                kernels[kernel.name] = replace(kernel, source=Path(source.folder, source.name))
        spec = replace(self.spec, kernels=kernels)
        selection = Selection(spec, lower(spec, self.target), self.target)
        sites = {site.signature: site for site in selection.sites if site.bucket == self.bucket}
        for signature, each in self.chosen.items():
            selection.choose(sites[signature], each.choice, each.built, each.tuned)
        return selection, [sites[signature] for signature in self.wanted]

    def __call__(self) -> tuple[list[tuple[Choice, Built]], list[str]]:
        """The winners, in the order of `wanted`, and the tuner's warnings."""
        from kimectl.base.processes import Worker
        from kimectl.tune.tuner import Tuner
        from kimectl.tune.worker import TuningWorker

        warnings: list[str] = []
        with TemporaryDirectory(prefix="kimectl-") as root:
            selection, sites = self.restore(root)
            with Worker(TuningWorker, f"cuda:{find_gpu().ordinal}") as worker:
                tuned = Tuner(worker, warnings.append).tune(selection, sites)
                return [(selection.choices[site], selection.built[site]) for site in tuned], warnings
