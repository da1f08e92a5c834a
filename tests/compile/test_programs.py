"""Which of a plan's programs a GPU gets."""

from dataclasses import replace

import pytest

import kimectl
from kimectl import InputError, MachineError
from kimectl.plan.file import read_plan
from kimectl.runtime.core.device import Gpu, program_for

NORM = {"inputs": {"x": [4, 64]}, "weights": {"gamma": [64]}, "ops": {"y": "rms_norm(x, gamma)"}}


def gpu(major, minor, shared_bytes=227 << 10):
    return Gpu(0, "GPU", (major, minor), 100, 0, "", shared_bytes)


@pytest.fixture
def plan_for(write_spec, tmp_path):
    def build(arch):
        kimectl.compile(write_spec(**NORM), arch=arch).save(tmp_path / "norm.kime")
        return read_plan(tmp_path / "norm.kime")

    return build


@pytest.mark.parametrize(
    ("archs", "capability", "chosen", "as_ptx"),
    [
        ("sm_80,sm_90,sm_90a", (9, 0), "sm_90a", False),
        ("sm_80,sm_90a", (8, 9), "sm_80", False),
        ("sm_80,sm_86,sm_89", (8, 7), "sm_86", False),
        ("sm_90,sm_100", (10, 3), "sm_100", False),
        ("sm_80,sm_100", (9, 0), "sm_80", True),
        ("sm_80,sm_90a", (10, 0), "sm_80", True),
        ("sm_80,sm_90,sm_90a,sm_120", (11, 0), "sm_90", True),
    ],
)
def test_a_gpu_gets_the_newest_cubins_or_else_the_newest_portable_ptx(
    plan_for, archs, capability, chosen, as_ptx
):
    program = program_for(plan_for(archs), gpu(*capability))
    assert program.arch == chosen
    for kernel in program.kernels:
        assert kernel.cubin == kernel.ptx.encode() + b"\0" if as_ptx else kernel.cubin.startswith(b"\x7fELF")
    waits = all("griddepcontrol.wait" in kernel.ptx for kernel in program.kernels if "norm" in kernel.name)
    assert program.buckets[0].steps[0].launch.overlap == waits


@pytest.mark.parametrize(
    ("archs", "capability", "message"),
    [
        ("sm_90a", (10, 0), "for sm_90a, but the GPU is sm_100; compile it again with --arch sm_100"),
        ("sm_100,sm_120", (9, 0), "for sm_100, sm_120, but the GPU is sm_90; .* --arch sm_90a"),
        ("sm_89", (8, 6), "for sm_89, but the GPU is sm_86; .* --arch sm_86"),
        ("sm_90a", (11, 0), "for sm_90a, but the GPU is sm_110; add an older --arch"),
        ("sm_80", (7, 5), "for sm_80, but the GPU is sm_75; kimectl needs sm_80 or later"),
    ],
)
def test_a_refusal_names_both_architectures(plan_for, archs, capability, message):
    with pytest.raises(MachineError, match=message):
        program_for(plan_for(archs), gpu(*capability))


@pytest.mark.parametrize("capability", [(8, 9), (12, 0)])
def test_code_that_needs_more_shared_memory_than_the_gpu_has_is_passed_over(plan_for, capability):
    plan, small = plan_for("sm_80,sm_86"), gpu(*capability, 99 << 10)
    older, newer = plan.programs
    hungry = replace(newer, kernels=tuple(replace(each, shared_bytes=150_000) for each in newer.kernels))
    assert program_for(replace(plan, programs=(older, hungry)), small).arch == "sm_80"
    with pytest.raises(
        MachineError, match="101,376 bytes of shared memory where the sm_86 code needs 150,000"
    ):
        program_for(replace(plan, programs=(hungry,)), small)


@pytest.mark.parametrize(
    ("changes", "subject"),
    [
        ({"ops": {"y": "cast(x, fp8_e5m2)"}}, "the line 'y' needs fp8_e5m2"),
        ({"weights": {"gamma": {"shape": [64], "dtype": "e4m3"}}}, "the weight 'gamma' needs fp8_e4m3"),
    ],
)
def test_a_dtype_that_one_of_the_targets_lacks_is_a_compile_error(write_spec, changes, subject):
    with pytest.raises(InputError, match=f"{subject}, which sm_86 lacks; FP8 needs sm_89 or later"):
        kimectl.compile(write_spec(**NORM | changes), arch="sm_90a,sm_86")
