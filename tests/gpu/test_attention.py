"""The three attention kernels against the NumPy reference, launched on buffers between guard bands."""

from dataclasses import replace

import numpy as np
import pytest

from kimectl.base.faults import Fault
from kimectl.ir import ops
from kimectl.plan import wire
from kimectl.planner.kernels import build_all
from kimectl.runtime.arrays import download, upload
from kimectl.runtime.core.resources import DeviceMemory
from kimectl.verify.tools import DeviceTools
from tests.attention_cases import CASES, RAGGED, SPARE_ROWS, Case, choices
from tests.documents import typed
from tests.gpu.checks import assert_right, covering

GUARD = np.full(1 << 14, 0xFF, np.uint8)


@pytest.fixture(scope="module")
def tools():
    return DeviceTools()


def leaders(case, target):
    return [ranked[0] for ranked in choices(case, target).values()]


def results(tools, case, chosen, inputs, task=None):
    """Each choice's output, with NaN where it wrote nothing, or its fault record if `inputs` has one."""
    task, stream, found = task or case.task, tools.stream.handle, {}
    builds = build_all([(choice.kernel(task, tools.gpu.target), case.dims) for choice in chosen])
    for choice, built in zip(chosen, builds, strict=True):
        arrays = inputs | {"y": np.full(inputs["q"].shape, np.nan, task.output.dtype.numpy)}
        guarded = {
            name: np.concatenate([GUARD, each.ravel().view(np.uint8), GUARD]) for name, each in arrays.items()
        }
        memory = {name: DeviceMemory(each.size, name) for name, each in guarded.items()}
        for name, each in guarded.items():
            upload(memory[name].address, each, stream)
        tools.code.add(built.kernel)
        addresses = {name: each.address + GUARD.size for name, each in memory.items()}
        tools.code.launcher(built.launch, case.dims)(addresses, stream)
        for name in guarded.keys() & {"y", wire.FAULT}:
            download(guarded[name], memory[name].address, stream)
        tools.stream.synchronize()
        before, output, after = np.split(guarded["y"], [GUARD.size, -GUARD.size])
        assert (before == GUARD).all() and (after == GUARD).all(), f"{choice} writes out of bounds"
        found[str(choice)] = output.view(arrays["y"].dtype).reshape(arrays["y"].shape)
        if wire.FAULT in inputs:
            found[str(choice)] = guarded[wire.FAULT][GUARD.size : -GUARD.size].view(np.int64).tolist()
    return found


def reference(case, inputs):
    node = case.task.value
    with np.errstate(invalid="ignore"):
        return node.op.reference(node, *(inputs[name] for name in ops.attention_operands(node)))


def assert_all_close(found, wanted, allowed):
    """Row by row, so that one wrong row cannot hide among many. A row of zeros must be exact."""
    wrong = {}
    for choice, output in found.items():
        errors = np.linalg.norm(output.astype(np.float64) - wanted, axis=-1)
        if len(rows := np.argwhere(~(errors <= allowed * np.linalg.norm(wanted, axis=-1)))):
            wrong[choice] = f"{len(rows)} rows from {rows[0]} to {rows[-1]}, by up to {errors.max():.2g}"
    assert not wrong, "\n".join(f"{choice}: {fault}" for choice, fault in wrong.items())


def assert_case_is_right(tools, case, chosen, inputs=None):
    inputs = inputs or case.inputs()
    allowed = max(3 * case.task.anchors[0].args[0].dtype.roundoff, 1e-5)
    assert_all_close(results(tools, case, chosen, inputs), reference(case, inputs), allowed)


@pytest.mark.parametrize("name", CASES)
def test_each_feature_in_each_family(tools, name):
    assert_case_is_right(tools, CASES[name], leaders(CASES[name], tools.gpu.target))


@pytest.mark.parametrize("name", ["many tiles", "causal", "packed small heads", "packed keys"])
def test_each_setting(tools, name):
    case = CASES[name]
    chosen = covering(next(iter(choices(case, tools.gpu.target).values()))) or leaders(case, tools.gpu.target)
    chosen += covering([each for choice in chosen for each in choice.variants(case.task, case.dims)], chosen)
    assert_case_is_right(tools, case, chosen)


def test_the_reference_kernel_keeps_f64_precision(tools):
    case = replace(CASES["everything"], dtype="f64")
    inputs, task = case.inputs(), replace(case.task, exact=True)
    found = results(tools, case, leaders(case, tools.gpu.target), inputs, task)
    assert_all_close(found, reference(case, inputs), 1e-13)


def test_large_scores_and_biases(tools):
    case = Case(150, extras={"bias": ["m", "m"]}, dtype="f16")
    inputs = case.inputs()
    inputs["q"] *= 20
    inputs["bias"][:, 100:], inputs["bias"][7] = -65504, -np.inf
    found = results(tools, case, leaders(case, tools.gpu.target), inputs)
    assert_all_close(found, reference(case, inputs), 2e-3)


@pytest.mark.parametrize("case", [Case(70, 1, "causal=True"), Case((5, 0, 70), (0, 0, 0)), Case((0, 0))])
def test_a_query_that_sees_no_key_gives_zeros(tools, case):
    assert_case_is_right(tools, case, leaders(case, tools.gpu.target))


@pytest.mark.parametrize("options", ["", "window=[70, 3]"])
def test_a_sequence_has_the_same_bits_alone_and_beside_nan(tools, options):
    crowd = Case(RAGGED, options=options, settings={"batch_invariant": True})
    index, alone = RAGGED.index(300), replace(crowd, queries=(300,))
    rows, inputs, own = slice(sum(RAGGED[:index]), sum(RAGGED[: index + 1])), crowd.inputs(), alone.inputs()
    for name in "qkv":
        inputs[name][:] = np.nan
        inputs[name][rows] = own[name][:300]
    for chosen in choices(crowd, tools.gpu.target).values():
        (wanted,) = results(tools, alone, chosen[:1], own).values()
        assert np.isfinite(wanted.astype(np.float32)).all()
        found = results(tools, crowd, chosen, inputs)
        assert [text for text, each in found.items() if each[rows].tobytes() != wanted[:300].tobytes()] == []


def test_only_the_true_sizes_count(tools):
    case = Case(RAGGED, settings={"device_sizes": True})
    inputs, sequences, rows = case.inputs(), 5, sum(RAGGED[:5]) + 3
    wanted = reference(case, inputs | {"ends": inputs["ends"][:sequences]})
    inputs["ends"][sequences:] = -9
    inputs[wire.SIZES] = np.array([sequences, rows], np.int32)
    found = results(tools, case, leaders(case, tools.gpu.target), inputs)
    assert_all_close({choice: each[:rows] for choice, each in found.items()}, wanted[:rows], 0.012)
    assert all(np.isnan(each[rows:].astype(np.float32)).all() for each in found.values())


@pytest.mark.parametrize(
    ("ends", "report"),
    [
        ([40, 80, 120], [0, 0, 0]),
        ([40, 30, 120], [Fault.BAD_END, 30, 120 + SPARE_ROWS]),
        ([-(2**31), 80, 120], [Fault.BAD_END, -(2**31), 120 + SPARE_ROWS]),
        ([40, 80, 2**31 - 1], [Fault.BAD_END, 2**31 - 1, 120 + SPARE_ROWS]),
        ([40, 41, 160], [Fault.SEQUENCE_TOO_LONG, 119, 100]),
    ],
)
def test_bad_ends_are_reported(tools, ends, report):
    case = Case((40, 40, 40), extras={"bias": [1, 100, 100]})
    inputs = case.inputs() | {"ends": np.array(ends, np.int32), wire.FAULT: np.zeros(3, np.int64)}
    found = results(tools, case, leaders(case, tools.gpu.target), inputs)
    assert found == dict.fromkeys(found, report)


@pytest.mark.parametrize("shape", [[3, 4, 64], [4, 3, 64]])
def test_views_of_one_tensor_in_a_plan(compile_spec, shape):
    parts = [f"x[:, :, {index}]" if shape[0] == 3 else f"x[:, :, :, {index}]" for index in range(3)]
    plan = compile_spec(
        dims={"b": [3], "m": [200]},
        inputs={"x": typed("f16", "b", "m", *shape)},
        ops={"y": f"attention({', '.join(parts)})"},
        outputs=["y"],
        dtype="f16",
    )
    assert len(plan.programs[0].buckets[0].steps) == 1
    assert_right(plan, {"b": 3, "m": 200}, {"b": 1, "m": 33}, {"b": 2, "m": 0})
