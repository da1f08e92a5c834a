import pytest

from kimectl.bench.report import CUBLASLT, OURS
from kimectl.planner.lock import read_entries
from kimectl.spec.product import product_spec
from tests.perf.groups import Group
from tests.perf.measuring import measure_groups


@pytest.mark.alone
def test_a_group_is_tuned_into_a_lock_and_raced_beside_its_untuned_plan(gpu, tmp_path):
    group = Group("small", "", lambda: [product_spec(16, 256, 512)], (CUBLASLT,), held_out=True)
    warnings = []
    ((_, report),) = measure_groups([group], gpu, tmp_path, True, warnings.append)
    (case,) = report.cases
    assert (case.failure, case.notes, warnings) == ("", (), [])
    assert [each.side for each in case.timings] == [OURS, CUBLASLT]
    assert len(case.untuned.samples) == len(case.untuned.apart) == report.method.rounds
    entries = read_entries(tmp_path / "locks" / gpu.target.name / "16x256x512.lock")
    assert tuple(entry.choice for entry in entries) == case.choices
