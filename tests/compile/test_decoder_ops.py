"""State, cached attention, sampling and experts compile without spills, on Hopper and elsewhere."""

import pytest

from kimectl.base.targets import TARGETS
from kimectl.families.table import ranked_choices
from kimectl.passes.pipeline import exact_tasks, lower
from kimectl.planner.kernels import build_all
from kimectl.spec.load import spec_from_dict
from tests.state_cases import cached, mixture, sampler


@pytest.mark.parametrize(
    ("document", "arch", "exact"),
    [
        (cached(dtype="f32", size=21, device_sizes=True), "sm_80", False),
        (cached(), "sm_90a", True),
        (sampler(128256, rows=[1], device_sizes=True), "sm_90a", False),
        (sampler(50257, "bf16"), "sm_80", False),
        (mixture("top_k=8", experts=128, device_sizes=True), "sm_86", False),
    ],
)
def test_each_task_has_a_kernel(document, arch, exact):
    spec, target = spec_from_dict(document), TARGETS[arch]
    tasks, dims = (
        exact_tasks(spec, target) if exact else lower(spec, target).tasks,
        {**spec.buckets[0], **spec.state_dims},
    )
    jobs = [(ranked_choices(task, dims, target, 1)[0].kernel(task, target), dims) for task in tasks]
    assert [each.spill_penalty for each in build_all(jobs)] == [0] * len(tasks)


def test_no_source_holds_the_number_of_pages():
    def names(pages):
        spec, target = spec_from_dict(cached(), {"pages": pages}), TARGETS["sm_90a"]
        return [
            ranked_choices(task, {**spec.buckets[0], "pages": pages}, target, 1)[0]
            .kernel(task, target)
            .function
            for task in lower(spec).tasks
        ]

    assert names(1) == names(4096)


def test_few_rows_share_a_row_among_blocks_only_where_there_are_clusters():
    (task,) = lower(spec_from_dict(sampler(128256))).tasks
    cases = (("sm_90a", 1), ("sm_90a", 1024), ("sm_80", 1))
    best = [ranked_choices(task, {"rows": rows}, TARGETS[arch], 1)[0] for arch, rows in cases]
    assert [choice.settings["blocks"] for choice in best] == [8, 1, 1]
