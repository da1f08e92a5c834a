"""`kimectl.load`."""

import math
import reprlib
from collections.abc import Mapping
from functools import partial
from numbers import Integral

import ml_dtypes  # noqa: F401 (slow to import, so not left to a server's first call)

from kimectl.base.errors import InputError, MachineError, suggest
from kimectl.base.files import StrPath
from kimectl.base.parameters import BY_NAME, expect
from kimectl.base.sizes import resolve
from kimectl.plan.file import read_plan
from kimectl.plan.model import Plan
from kimectl.runtime.core.device import find_gpu
from kimectl.runtime.cpu_plan import CpuPlan
from kimectl.runtime.gpu_plan import GpuPlan
from kimectl.runtime.loaded import LoadedPlan

_MOST_ROWS = 2**31 - 1


def load(
    plan: StrPath | Plan, device: object = "cuda", *, state: Mapping[str, int] | None = None
) -> LoadedPlan:
    """Loads a plan, or a plan file, onto `cuda`, `cuda:N` or `cpu`. On the CPU it runs the NumPy reference.

    `state` gives sizes to the dims of its state, such as a cache's pages, in place of their defaults.
    A plan holds executable code, so load only those that you trust.
    """
    opened = plan if isinstance(plan, Plan) else read_plan(plan)
    state_dims = _state_dims(opened, state)
    if str(device) == "cpu":
        from kimectl.ir.evaluation import run_graph
        from kimectl.spec.check import check_spec

        # A plain copy, so that not even a plan that this process built brings a Python reference.
        spec = check_spec(dict(opened.spec), opened.name)
        spec.require_references()
        return CpuPlan(opened, partial(run_graph, spec.graph), state_dims)
    try:
        gpu = find_gpu(str(device))
    except MachineError as error:
        raise MachineError(f"{error}; the device 'cpu' runs the NumPy reference instead") from None
    return GpuPlan(opened, gpu, state_dims)


def _state_dims(plan: Plan, given: Mapping[str, int] | None) -> dict[str, int]:
    expect(BY_NAME.or_none(), state=given)
    dims = dict(plan.state_dims)
    for name, size in (given or {}).items():
        if name not in dims:
            advice = suggest(name, dims) if dims else "; it has none"
            raise InputError(f"{plan.name} has no dim '{name}' that is sized at load{advice}")
        # Kernels count a tensor's rows in an i32.
        rows = (resolve(each.shape[1:-1], {}) for each in plan.state if each.shape[:1] == (name,))
        most = _MOST_ROWS // max(map(math.prod, rows), default=1)
        if isinstance(size, bool) or not isinstance(size, Integral) or not 1 <= size <= most:
            raise InputError(f"{name} takes a whole number from 1 to {most:,}, not {reprlib.repr(size)}")
        dims[name] = int(size)
    return dims
