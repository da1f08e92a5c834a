"""Which buckets fold a norm into their product, and that its kernels compile."""

import pytest

import kimectl
from kimectl.base.targets import DEFAULT_TARGET, TARGETS
from kimectl.passes.explain import explain_program
from kimectl.passes.joins import bucket_tasks
from kimectl.passes.pipeline import lower
from tests.folded_norms import FOLDED, RESIDUAL, spec_of


def launches(spec, target=DEFAULT_TARGET):
    return [len(tasks) for tasks in bucket_tasks(lower(spec, target), spec.buckets, target)]


@pytest.mark.parametrize("name", FOLDED)
def test_it_is_one_launch_that_does_not_spill(name):
    spec = spec_of(*FOLDED[name])
    (program,) = kimectl.compile(spec.document, arch="sm_90a").programs
    (step,) = program.buckets[0].steps
    assert step.choice.startswith("tile_norm") and not any(kernel.spill_bytes for kernel in program.kernels)
    assert program.buckets[0].work(spec.buckets[0])[0] == 2 * 136 * FOLDED[name][1] * FOLDED[name][2]
    explanation = explain_program(spec, program)
    assert (
        explanation.current and "shares its reader's launch at m=" in explanation.launches[0].stores[0].reason
    )


@pytest.mark.parametrize(
    ("lines", "more"),
    [
        (RESIDUAL, {"outputs": ["s", "y"]}),
        (RESIDUAL, {"batch_invariant": True}),
        (RESIDUAL, {"device_sizes": False}),
        (RESIDUAL | {"y": "layer_norm(s, g, b) + s"}, {}),
        (RESIDUAL | {"y": "cast(layer_norm(s, g, b), f32)"}, {}),
    ],
)
def test_it_stays_apart_where_its_product_is_needed_or_its_bits_must_not_change(lines, more):
    assert launches(spec_of(lines, 8000, 384, "f16", **more)) == [2]


def test_it_stays_apart_on_other_gpus_and_for_rows_that_no_cluster_covers():
    assert launches(spec_of(*FOLDED["two blocks"]), TARGETS["sm_89"]) == [2]
    assert (
        launches(spec_of(RESIDUAL, 8000, 2048, "f16")) == launches(spec_of(RESIDUAL, 8000, 390, "f16")) == [2]
    )
