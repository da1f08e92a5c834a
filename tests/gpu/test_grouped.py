"""`grouped_linear`: experts of one shape or of many, under good routings and bad ones."""

import numpy as np
import pytest

import kimectl
from kimectl.verify.once import random_inputs, with_random_weights
from tests.gpu.checks import assert_every_kind_is_right, assert_right
from tests.gpu.product_checks import assert_plain_is_right, assert_refits, both, fault
from tests.gpu.serving_plans import captured, on_gpu, on_host
from tests.host.product_specs import GATED_GROUPS, GROUPED, GROUPS, RAGGED, grouped, ragged

SPECS = {"gated": grouped(GATED_GROUPS, [20, 700], 5, 136, 200), "ragged": GROUPS["ragged"].document}
GUARD_ROWS = 512


def routings(rows):
    """Ends for five groups."""
    third, most = rows // 3, 2**31 - 1
    ends = {
        "empty experts": [0, third, third, third, rows],
        "all to the first": [rows] * 5,
        "all to the last": [0, 0, 0, 0, rows],
        "a row each, and rows left over": [1, 2, 3, 4, 5],
        "whole tiles": np.minimum([64, 128, 256, 512, 640], rows),
        "none routed": [0] * 5,
        "decreasing": [2 * third, third, 1, rows - 1, 2],
        "negative": [-1, -most - 1, third, -third, rows],
        "past the end": [third, rows + 1, 2 * rows, rows + 300, rows],
        "huge": [1, most, -most, most, 0],
    }
    return {name: np.array(each, np.int32) for name, each in ends.items()}


@pytest.mark.parametrize("name", GROUPS)
def test_a_product_is_right(compile_spec, name):
    assert_right(compile_spec(**GROUPS[name].document), *GROUPS[name].sizes)


@pytest.mark.parametrize(
    ("line", "m", "groups", "n", "k"), [(GATED_GROUPS, 40, 37, 136, 584), (GROUPED, 2500, 9, 520, 200)]
)
def test_every_kind_of_configuration_is_right(write_spec, gpu, line, m, groups, n, k):
    assert_every_kind_is_right(write_spec(**grouped(line, m, groups, n, k)), gpu, m)


def test_every_kind_of_configuration_is_right_for_ragged_groups(write_spec, gpu):
    assert_every_kind_is_right(write_spec(**ragged(400)), gpu, 400)


@pytest.mark.parametrize("name", ["odd K", "most groups", "ragged"])
def test_the_plain_family_is_right(gpu, name):
    assert_plain_is_right(GROUPS[name], gpu.target)


@pytest.mark.parametrize("name", SPECS)
def test_a_refit_replaces_every_expert(compile_spec, name):
    assert_refits(compile_spec(**SPECS[name]), {"m": 700})


@pytest.mark.parametrize("name", SPECS)
def test_one_graph_serves_every_routing_and_none_writes_out_of_bounds(compile_spec, name):
    plan, wrong = with_random_weights(compile_spec(**SPECS[name])), {}
    with kimectl.load(plan) as device, kimectl.load(plan, "cpu") as host:
        for rows in (19, 699):
            inputs = random_inputs(plan, {"m": rows})
            room = np.zeros((rows + 2 * GUARD_ROWS, plan.outputs[0].shape[1]), np.float16)
            given, guarded = on_gpu(inputs), on_gpu({"y": room})["y"]
            out = {"y": guarded[GUARD_ROWS:-GUARD_ROWS]}
            graph = captured(lambda given=given, out=out: device(given, out=out))
            for routing, ends in routings(rows).items():
                given["ends"].copy_(on_gpu({"ends": ends})["ends"])
                guarded.fill_(np.nan)
                graph.replay()
                before, result, after = np.split(on_host(guarded), [GUARD_ROWS, -GUARD_ROWS])
                inside = np.isnan(before).all() and np.isnan(after).all()
                found = fault(plan, result, host(inputs | {"ends": ends}))
                wrong[rows, routing] = found if inside else "writes out of bounds"
    assert {key: found for key, found in wrong.items() if found} == {}


@pytest.mark.parametrize("rows", [19, 699])
def test_nan_in_what_no_group_reads_does_not_leak(compile_spec, rows):
    plan = compile_spec(**SPECS["ragged"])
    inputs = random_inputs(plan, {"m": rows})
    ends = inputs["ends"] = np.arange(1, 6, dtype=np.int32) * (rows // 6)
    for (_, depth), start, end in zip(RAGGED, (0, *ends), ends, strict=False):
        inputs["x"][start:end, depth:] = np.nan
    inputs["x"][ends[-1] :] = np.nan
    assert not fault(plan, *both(plan, {}, inputs)[0])
