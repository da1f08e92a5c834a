"""What the GPU's sweeping tests need: random specs that reach every op, and a case for every family."""

import pytest

from kimectl.base.sizes import MULTIPROCESSORS
from kimectl.base.targets import TARGETS
from kimectl.families.table import FAMILIES, ranked_choices
from kimectl.ir.node import KERNEL, OPS
from kimectl.ir.ops import PYTHON
from kimectl.passes.pipeline import lower
from kimectl.runtime.core.binding import bind_arguments
from kimectl.spec.check import check_spec
from tests.family_cases import assignments
from tests.model_op_cases import EXTREMES, GROUPS
from tests.random_specs import random_spec
from tests.selections import lower_exactly
from tests.state_cases import cached, mixture, sampler


@pytest.fixture(scope="module")
def specs():
    random = [check_spec(random_spec(seed)[0], f"seed {seed}") for seed in range(200)]
    random += [group.spec(group.dtypes[0]) for group in (EXTREMES, *GROUPS.values())]
    return random + [check_spec(document, "decoding") for document in (cached(), sampler(99), mixture())]


def test_random_specs_reach_every_op(specs):
    graphs = [graph for spec in specs for graph in (spec.graph, lower(spec).graph)]
    reached = {node.op for graph in graphs for each in graph.definitions for node in each.value.walk()}
    assert reached == set(OPS.values()) - {KERNEL, PYTHON}


@pytest.mark.parametrize(
    ("arch", "lowering"), [("sm_90a", lower), ("sm_90a", lower_exactly), ("sm_89", lower)]
)
def test_every_task_of_a_random_spec_has_a_launch_at_any_size(specs, arch, lowering):
    for spec in specs:
        lowered, dims = lowering(spec, TARGETS[arch]), spec.buckets[-1]
        for task in lowered.folds + lowered.tasks:
            choices = ranked_choices(task, dims | spec.state_dims, TARGETS[arch])
            assert choices, f"{task.place}: no family takes {task.op}"
            launch = choices[0].kernel(task, TARGETS[arch]).launch
            for sizes in (dims, dict.fromkeys(dims, 1), dict.fromkeys(dims, 0)):
                bind_arguments(launch, sizes | spec.state_dims | {MULTIPROCESSORS: 132})


def test_every_family_has_a_case_for_memcheck():
    assert assignments(TARGETS["sm_90a"]).keys() == FAMILIES.keys()
