"""What a cluster's workers have, and which of them may do what."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import kimectl
from kimectl.base.errors import InputError, MachineError, suggest
from kimectl.base.libraries import find_library
from kimectl.base.targets import Target, best_target
from kimectl.runtime.core.device import Gpu

RESOURCE = "GPU"
ONE_WORKER_A_GPU = (
    f"start one worker for each GPU, with its own CUDA_VISIBLE_DEVICES and --resources {RESOURCE}=1"
)


@dataclass(frozen=True)
class WorkerInfo:
    name: str
    host: str
    gpu_slots: float  # how much of the resource it declares
    gpu: Gpu | None = None  # known only when tuning


def versions() -> dict[str, str]:
    """All that decides a cubin's bytes, beside its source and headers."""
    return {
        "kimectl": kimectl.__version__,
        "NVRTC": find_library("nvrtc").version,
        "nvJitLink": find_library("nvJitLink").version,
    }


def check_versions(name: str, theirs: Mapping[str, str]) -> None:
    for part, version in versions().items():
        if theirs.get(part) != version:
            raise MachineError(
                f"the worker {name} has {part} {theirs.get(part)}, and this machine has {version}; "
                "install the same on both, or stop that worker"
            )


def check_gpus(members: Collection[WorkerInfo]) -> None:
    """Two jobs on one GPU would time each other."""
    owners: dict[tuple[str, str], WorkerInfo] = {}
    for member in members:
        if not member.gpu:
            continue
        if member.gpu_slots != 1:
            raise MachineError(
                f"the worker {member.name} declares {RESOURCE}={member.gpu_slots:g}; {ONE_WORKER_A_GPU}"
            )
        if (owner := owners.setdefault((member.host, member.gpu.bus_id), member)) is not member:
            raise MachineError(f"the workers {owner.name} and {member.name} share a GPU; {ONE_WORKER_A_GPU}")


def choose_models(
    gpus: Collection[Gpu], targets: Sequence[Target], wanted: Sequence[str]
) -> dict[Target, str]:
    """The one GPU model that tunes each target, if any can. With no `targets`, the GPUs' own."""
    known = {gpu.name: gpu for gpu in sorted(gpus, key=lambda gpu: (gpu.capability, gpu.name))}
    for name in wanted:
        if name not in known:
            raise MachineError(f"no worker of the cluster has the GPU '{name}'{suggest(name, known)}")
    usable = [gpu for name, gpu in known.items() if name in wanted or not wanted]
    models: dict[Target, str] = {}
    for gpu in usable:
        target = best_target(gpu.capability, list(targets)) if targets else gpu.target
        if target and (first := models.setdefault(target, gpu.name)) != gpu.name:
            raise InputError(
                f"both the {first} and the {gpu.name} could tune {target.name}, and a plan is tuned on one "
                f"model; choose with --gpu '{first}' or --gpu '{gpu.name}'"
            )
    if not models:
        raise MachineError(f"tuning runs on the {usable[0].name}, which needs --arch {usable[0].target.name}")
    return models
