"""One call of a plan under compute-sanitizer's memcheck.

The runtime keeps many tensors in one allocation, inside which memcheck sees no bounds. Here each has its own.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import CheckError, InputError, MachineError
from kimectl.plan.file import read_plan
from kimectl.runtime.arrays import host_view
from kimectl.runtime.call import check_names, resolve_request
from kimectl.runtime.core.device import Gpu, context_of, find_gpu, program_for
from kimectl.tensorio.safetensors import read_tensors
from kimectl.verify.by_lines import Allocations, bind_bucket
from kimectl.verify.once import random_inputs, with_random_weights
from kimectl.verify.tooling import Watched, call_under

_OPTIONS = (
    # Padding keeps an overrun from landing in the next allocation.
    *("--tool", "memcheck", "--padding", "4096", "--print-limit", "3", "--show-backtrace", "device"),
    # Some driver calls are questions, whose failure is an answer.
    *("--report-api-errors", "no"),
)

# A plan's file, its inputs, and their sizes.
PlanCall = tuple[Path, Mapping[str, Array], Mapping[str, int]]


def sanitize(path: Path, inputs: Path | None, device: str, sizes: Mapping[str, int]) -> None:
    """Raises a CheckError that quotes the first findings, if there are any."""
    plan = read_plan(path)
    arrays = random_inputs(plan, sizes) if inputs is None else read_tensors(inputs)
    try:
        check_names(plan, arrays, ())
        dims = resolve_request(plan, {name: host_view(array) for name, array in arrays.items()}).dims
    except InputError as error:
        raise InputError(f"{inputs or path}: {error}") from None
    if 0 in dims.values():
        raise InputError("a size of 0 launches nothing, so there is nothing to sanitize")
    gpu = find_gpu(device)
    program_for(plan, gpu)
    copies = {name: np.array(array, order="C") for name, array in arrays.items()}
    judge(memcheck([(path.absolute(), copies, dims)], gpu), path)


def memcheck(calls: Sequence[PlanCall], gpu: Gpu) -> Watched:
    return call_under("compute-sanitizer", _OPTIONS, _call_each, calls, gpu.ordinal)


def judge(watched: Watched, path: Path) -> None:
    """A finding names a place in a kernel. The tool counts its own troubles as errors too."""
    report = re.sub(r"(?m)^=+ ?(COMPUTE-SANITIZER)?", "", watched.log).strip()
    if re.search(r"(?m)^\s+(at \S|by thread )", report):
        raise CheckError(f"{path}: memcheck found errors:\n{report}")
    if watched.error:
        raise type(watched.error)(f"{path}: under compute-sanitizer, {watched.error}\n{report}".strip())
    if not watched.finished or "ERROR SUMMARY: 0 errors" not in report:
        raise MachineError(
            f"compute-sanitizer could not check {path}; it needs a version that knows this GPU and driver:\n"
            f"{watched.last_words}"
        )


def _call_each(calls: Sequence[PlanCall], ordinal: int) -> None:
    gpu, memory = find_gpu(ordinal), Allocations()
    with context_of(gpu):
        for path, inputs, dims in calls:
            bind_bucket(with_random_weights(read_plan(path)), inputs, dims, gpu, memory).run()
