"""The kernels that verify, and the runtime's own, which are in no plan."""

import pytest

from kimectl.bench.device_arrays import reference_job
from kimectl.compiler.build import compile_source
from kimectl.compiler.model import Job, Source
from kimectl.dtypes import DType
from kimectl.plan.casts import bands
from kimectl.runtime.census import census_ptx
from kimectl.targets import TARGETS


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_the_reference_compiles(arch):
    functions = compile_source(reference_job(TARGETS[arch])).functions
    assert {each.name for each in functions} == {"map", "reduce", "contract"}


@pytest.mark.parametrize("dtype", [each for each in DType if each.is_float])
def test_the_census_assembles(dtype):
    source = Source(census_ptx(dtype, bands(dtype, DType.E4M3).bounds), "census.ptx")
    (function,) = compile_source(Job(source, TARGETS["sm_80"])).functions
    assert function.parameter_bytes == (8,) * 6
