"""The kernels that verify, and the runtime's own, which are in no plan."""

import pytest

from kimectl.base.dtypes import DType
from kimectl.base.targets import TARGETS
from kimectl.nvrtc.build import compile_source
from kimectl.nvrtc.model import Job, Source
from kimectl.runtime.core.census import census_ptx
from kimectl.runtime.core.strided import copy_ptx
from kimectl.tensorio.casts import bands
from kimectl.verify.device_arrays import reference_job


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_the_reference_compiles(arch):
    functions = compile_source(reference_job(TARGETS[arch])).functions
    assert {each.name for each in functions} == {"map", "reduce", "contract", "gather", "scatter", "attend"}


@pytest.mark.parametrize("dtype", [each for each in DType if each.is_float])
def test_the_census_assembles(dtype):
    source = Source(census_ptx(dtype, bands(dtype, DType.E4M3).bounds), "census.ptx")
    (function,) = compile_source(Job(source, TARGETS["sm_80"])).functions
    assert function.parameter_bytes == (8,) * 6


@pytest.mark.parametrize("unit", [1, 2, 4, 8, 16])
def test_the_copy_of_a_view_assembles(unit):
    source = Source(copy_ptx(3, unit, outward=unit < 4), "copy.ptx")
    (function,) = compile_source(Job(source, TARGETS["sm_80"])).functions
    assert function.parameter_bytes == (8,) * 9
