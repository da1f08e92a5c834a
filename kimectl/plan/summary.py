"""What `kimectl inspect` says of a plan, as JSON data."""

from collections.abc import Iterable, Mapping
from typing import Any

from kimectl.base.records import to_data
from kimectl.base.sizes import MULTIPROCESSORS, evaluate, format_size, resolve, round_up
from kimectl.base.targets import TARGETS
from kimectl.base.tensors import Tensor, Weight
from kimectl.plan.file import FORMAT
from kimectl.plan.model import Bucket, Kernel, Memory, Plan, Program
from kimectl.tensorio.values import quantization_error, values_sha256

_ALIGNMENT = 256


def summarise(plan: Plan) -> dict[str, Any]:
    kernels = [(program, kernel) for program in plan.programs for kernel in program.kernels]
    return {
        "format": FORMAT,
        "name": plan.name,
        "key": plan.key,
        "versions": to_data(plan.versions),
        "archs": [program.arch for program in plan.programs],
        "stripped": bool(plan.weights) and not plan.values,
        "missing": plan.missing,
        "inputs": list(map(_tensor, plan.inputs)),
        "outputs": list(map(_tensor, plan.outputs)),
        "state": [{**_tensor(each), "bytes": each.bytes(plan.state_dims)} for each in plan.state],
        "state_dims": dict(plan.state_dims),
        "weights": [_weight(plan, weight) for weight in plan.weights],
        "kernels": [_kernel(program, kernel) for program, kernel in kernels if not kernel.is_library],
        "libraries": sorted({kernel.name for _, kernel in kernels if kernel.is_library}),
        "buckets": [
            _bucket(plan, program, bucket) for program in plan.programs for bucket in program.buckets
        ],
        "memory": to_data(predict_memory(plan, plan.programs[0])),
        "device_sizes": any(program.movers for program in plan.programs),
        "assets": {name: len(content) for name, content in plan.assets.items()},
        "spec": to_data(plan.spec),
    }


def predict_memory(plan: Plan, program: Program) -> Memory:
    """Device bytes with every bucket built, on one stream, with device tensors and the default state."""
    return Memory(
        weights=program.weight_bytes,
        plans=max((bucket.arena_bytes for bucket in program.buckets), default=0),
        scratch=max((bucket.scratch_bytes for bucket in program.buckets), default=0),
        state=sum(tensor.bytes(plan.state_dims) for tensor in plan.state),
    )


def _staging_bytes(tensors: Iterable[Tensor], dims: Mapping[str, int]) -> int:
    return sum(round_up(tensor.bytes(dims), _ALIGNMENT) for tensor in tensors)


def _tensor(tensor: Tensor) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else format_size(size) for size in tensor.shape]
    return {**to_data(tensor), "shape": shape}


def _weight(plan: Plan, weight: Weight) -> dict[str, Any]:
    values = plan.values.get(weight.name)
    slot = next((each for each in plan.programs[0].slots if each.weight == weight.name), None)
    return {
        **to_data(weight),
        "bytes": weight.bytes,
        "layout": slot.layout if slot else None,
        "device_bytes": slot.bytes if slot else 0,
        "sha256": values_sha256(weight, values) if values else None,
        "quantization_error": quantization_error(values),
    }


def _kernel(program: Program, kernel: Kernel) -> dict[str, Any]:
    resources = ("function", "sha256", "registers", "spill_bytes", "stack_bytes", "shared_bytes")
    return {"name": kernel.name, "arch": program.arch} | {name: getattr(kernel, name) for name in resources}


def _bucket(plan: Plan, program: Program, bucket: Bucket) -> dict[str, Any]:
    sizes = {**bucket.dims, **plan.state_dims, MULTIPROCESSORS: TARGETS[program.arch].multiprocessors}
    return {
        "arch": program.arch,
        "dims": dict(bucket.dims),
        "launches": len(bucket.steps),
        "arena_bytes": bucket.arena_bytes,
        "scratch_bytes": bucket.scratch_bytes,
        "staging_bytes": 0 if program.movers else _staging_bytes(plan.inputs + plan.outputs, bucket.dims),
        "steps": [
            {
                "line": step.line,
                "kernel": step.launch.kernel,
                "choice": step.choice,
                "tuned": step.tuned,
                "grid": list(resolve(step.launch.grid, sizes)),
                "block": list(resolve(step.launch.block, sizes)),
                "flops": evaluate(step.flops, sizes),
                "bytes": evaluate(step.bytes, sizes),
            }
            for step in bucket.steps
        ],
    }
