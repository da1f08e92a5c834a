import pytest

import kimectl
from kimectl.base.files import KERNELS
from kimectl.gate.delays import delayed


@pytest.mark.parametrize(
    ("spec", "after"), [("bert-ffn", "griddepcontrol.wait;"), ("custom-scaled-add", "{")]
)
def test_only_the_buckets_kernels_spin_and_its_launches_stay(spec, after):
    plan = kimectl.compile(KERNELS.parent / f"plans/{spec}.yaml", arch="sm_90a")
    (program,) = plan.programs
    bucket = program.buckets[-1]
    (slowed,) = delayed(plan, bucket.dims, 12345).programs
    assert slowed.buckets == program.buckets
    changed = [new for old, new in zip(program.kernels, slowed.kernels, strict=True) if old != new]
    assert {each.name for each in changed} == {step.launch.kernel for step in bucket.steps}
    for kernel in changed:
        assert f"{after}\n{{\n.reg .b32 spin_start" in kernel.ptx
        assert (12345).to_bytes(4, "little") in kernel.cubin
