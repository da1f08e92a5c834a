import json
from pathlib import Path

import pytest

import kimectl
from kimectl.base.files import PLANS
from kimectl.base.libraries import find_library

LOCKS_NVRTC = "13.0.88"  # another compiler makes other cubins, of which a lock warns
GOLDEN = Path(__file__).parents[1] / "golden"


def choices(plan):
    return {step.choice for bucket in plan.programs[0].buckets for step in bucket.steps if step.tuned}


@pytest.mark.parametrize("lock", sorted(GOLDEN.glob("*.lock")), ids=lambda lock: lock.stem)
def test_a_stored_lock_still_makes_its_choices(lock):
    # Its cubins' hashes may be stale, which is reported and changes no choice.
    plan = kimectl.compile(lock.with_suffix(".yaml"), arch="sm_90a", lock=lock, warn=lambda message: None)
    assert all(step.tuned for bucket in plan.programs[0].buckets for step in bucket.steps)
    assert choices(plan) == {entry["choice"] for entry in json.loads(lock.read_text())["choices"]}


@pytest.mark.parametrize("lock", sorted(PLANS.glob("*.lock")), ids=lambda lock: lock.stem)
def test_a_bundled_lock_covers_its_spec_with_no_warning(lock):
    warnings = []
    plan = kimectl.compile(lock.with_suffix(".yaml"), arch="sm_90a", lock=lock, warn=warnings.append)
    if find_library("nvrtc").version == LOCKS_NVRTC:
        assert not warnings
    assert all(step.tuned for bucket in plan.programs[0].buckets for step in bucket.steps)


def test_a_lock_that_is_no_path_is_refused():
    with pytest.raises(kimectl.InputError, match="lock takes the path of a file or a folder, not True"):
        kimectl.compile(GOLDEN / "format-1.yaml", arch="sm_90a", lock=True)


def test_a_stored_lock_keeps_the_parts_of_its_weight_gradient():
    def parts(lock):
        plan = kimectl.compile(GOLDEN / "format-1-wgrad.yaml", arch="sm_90a", lock=lock, warn=len)
        return plan.programs[0].buckets[0].scratch_bytes // (128 * 512 * 4)

    assert (parts(None), parts(False)) == (66, 16)
