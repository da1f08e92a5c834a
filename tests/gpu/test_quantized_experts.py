"""`grouped_linear` with quantised experts, which Hopper decodes in registers."""

import pytest

import kimectl
from kimectl.verify.once import random_inputs, with_random_weights
from tests.gpu.checks import assert_every_kind_is_right
from tests.gpu.product_checks import fault
from tests.gpu.test_grouped import routings
from tests.host.product_specs import GATED_GROUPS, GROUPED, grouped


def experts(line, m, count, n, k, scheme, dtype="bf16"):
    spec = grouped(line, m, count, n, k, dtype)
    spec["weights"] |= {name: {"shape": [count, n, k], "quantize": scheme} for name in "wv"}
    return spec


@pytest.mark.parametrize(
    ("line", "m", "count", "n", "k", "scheme"),
    [(GATED_GROUPS, 40, 37, 192, 512, "int4"), (GROUPED, 900, 5, 320, 288, "uint8")],
)
def test_every_kind_of_configuration_is_right(write_spec, gpu, line, m, count, n, k, scheme):
    assert_every_kind_is_right(write_spec(**experts(line, m, count, n, k, scheme)), gpu, m)


@pytest.mark.parametrize(("n", "family"), [(192, "decode"), (200, "dequantize")])
def test_every_routing_is_right(compile_spec, n, family):
    plan = with_random_weights(compile_spec(**experts(GATED_GROUPS, [20, 700], 5, n, 160, "uint4", "f16")))
    assert all(bucket.steps[0].choice.startswith(family) for bucket in plan.programs[0].buckets)
    wrong = {}
    with kimectl.load(plan) as device, kimectl.load(plan, "cpu") as host:
        for rows in (19, 699):
            for routing, ends in routings(rows).items():
                inputs = random_inputs(plan, {"m": rows}) | {"ends": ends}
                wrong[rows, routing] = fault(plan, device(inputs), host(inputs))
    assert {key: found for key, found in wrong.items() if found} == {}
