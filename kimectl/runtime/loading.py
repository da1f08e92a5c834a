"""`kimectl.load`."""

from functools import partial

import ml_dtypes  # noqa: F401 (slow to import, so not left to a server's first call)

from kimectl.base.errors import MachineError
from kimectl.base.files import StrPath
from kimectl.plan.file import read_plan
from kimectl.plan.model import Plan
from kimectl.runtime.core.device import find_gpu
from kimectl.runtime.cpu_plan import CpuPlan
from kimectl.runtime.gpu_plan import GpuPlan
from kimectl.runtime.loaded import LoadedPlan


def load(plan: StrPath | Plan, device: object = "cuda") -> LoadedPlan:
    """Loads a plan, or a plan file, onto `cuda`, `cuda:N` or `cpu`. On the CPU it runs the NumPy reference.

    A plan holds executable code, so load only those that you trust.
    """
    opened = plan if isinstance(plan, Plan) else read_plan(plan)
    if str(device) == "cpu":
        from kimectl.ir.evaluation import run_graph
        from kimectl.spec.check import check_spec

        return CpuPlan(opened, partial(run_graph, check_spec(opened.spec, opened.name).graph))
    try:
        gpu = find_gpu(str(device))
    except MachineError as error:
        raise MachineError(f"{error}; the device 'cpu' runs the NumPy reference instead") from None
    return GpuPlan(opened, gpu)
