"""The figures' plans, built by a pool of processes."""

from contextlib import ExitStack

import kimectl
from kimectl.bench.figures.groups import GROUPS
from kimectl.bench.figures.sharing import GpuLock
from kimectl.bench.figures.workshop import SuiteBuilder
from kimectl.runtime.core.device import Gpu
from kimectl.spec.load import load_spec


def test_a_pooled_plan_is_the_ordinary_one(write_spec, tmp_path):
    path = write_spec(inputs={"x": [16, 256]}, weights={"w": [512, 256]}, ops={"y": "linear(x, w)"})
    gpu, warnings = Gpu(0, "a Hopper GPU", (9, 0), 132, 80 << 30, ""), []
    with ExitStack() as cleanup:
        workshop = SuiteBuilder(gpu, GpuLock(), tmp_path, False, warnings.append, cleanup)
        made = workshop.make(GROUPS["random"], load_spec(path), gpu.target)
    (ordinary,) = kimectl.compile(path, arch="sm_90a").programs
    for (program,) in (made.plan.programs, made.untuned.programs):
        assert program.buckets == ordinary.buckets
        assert [each.sha256 for each in program.kernels] == [each.sha256 for each in ordinary.kernels]
    assert (made.notes, warnings) == (("not tuned",), [])
