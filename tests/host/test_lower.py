import random

import numpy as np
import pytest

from kimectl.base.files import PLANS
from kimectl.base.sizes import evaluate as size_of
from kimectl.base.sizes import resolve
from kimectl.families.quantized import DEQUANTIZE
from kimectl.families.task import PRODUCTS
from kimectl.families.window import PAD_CHANNELS, SPACE_TO_DEPTH, WGRAD_PARTS
from kimectl.ops.node import CHANNELS_LAST, NUMBER, TENSOR, TRANSPOSE
from kimectl.ops.reference import evaluate
from kimectl.ops.rounding import round_to
from kimectl.ops.table import OPS, REDUCTIONS
from kimectl.planner.arena import extent, place_buffers
from kimectl.planner.lower import lower, lower_exactly
from kimectl.planner.signature import signature
from kimectl.spec.load import load_spec
from kimectl.spec.reference import run_reference
from kimectl.verify.samples import distributions, random_array
from kimectl.verify.tolerance import compare_arrays
from tests.host.awkward_specs import AWKWARD, random_lines, spec_of
from tests.tolerances import output_tolerance


def check_fits_one_kernel(task):
    def outside(node):
        if node not in task.anchors:
            yield node
            for argument in node.args:
                yield from outside(argument)

    def is_light(node):
        return node.op in (TENSOR, NUMBER) or (node.op in OPS and OPS[node.op].kind == "elementwise")

    def is_read_in_place(node):
        copies_an_image = task.op in (SPACE_TO_DEPTH, PAD_CHANNELS) and node.op == CHANNELS_LAST
        return copies_an_image or (task.op == "matmul" and node.op == TRANSPOSE)

    inside = [node for anchor in task.anchors for argument in anchor.args for node in argument.walk()]
    assert all(map(is_light, outside(task.value)))
    assert all(is_light(node) or is_read_in_place(node) for node in inside)
    for anchor in task.anchors:
        assert task.output.shape in (anchor.shape, anchor.op in REDUCTIONS and anchor.args[0].shape)
    assert len(task.anchors) <= (2 if task.op in ("linear", "grouped_linear") else 1)
    if task.op in PRODUCTS:
        x, ws = task.factors
        assert len({anchor.args[0] for anchor in task.anchors}) == len({w.is_packed for w in ws}) == 1
        assert not x.is_packed and not (task.op == "matmul" and ws[0].is_packed)
        assert task.exact or all(each.is_aligned for each in (x, *ws))
        if task.op == "matmul" and x.dtype.bytes == 1:
            assert task.transposed == (False, True)
        assert not task.anchors[0].tf32 or task.transposed != (True, False)
    read = [*outside(task.value), *inside * (task.op not in PRODUCTS and not task.op.startswith("conv"))]
    layouts = {task.operands[node.name].layout for node in read if node.op == TENSOR}
    assert layouts <= {"dense", {DEQUANTIZE: "blocks", WGRAD_PARTS: "strips"}.get(task.op)}


def check_lowering(spec, lowered, dims=None):
    spread, dims = distributions(spec), dims or {"b": 2, "t": 5}
    given = {each.name: random_array(each, spread[each.name], dims) for each in (*spec.inputs, *spec.weights)}
    values = dict(given)
    for task in lowered.folds + lowered.tasks:
        check_fits_one_kernel(task)
        assert task.output.name not in values
        seen = {
            name: values[name].reshape(resolve(stored.shape, dims)) for name, stored in task.operands.items()
        }
        result = evaluate(task.value, seen)
        values[task.output.name] = round_to(result, task.output.dtype)
    for name, wanted in run_reference(spec, given).items():
        assert (values[name].shape, values[name].dtype) == (wanted.shape, wanted.dtype)
        assert not compare_arrays(values[name], wanted, output_tolerance(spec, name)).fault
    return values, given


@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_spec_keeps_its_value_in_few_launches(name):
    ops, launches = AWKWARD[name]
    spec = spec_of(ops)
    assert len(lower(spec).tasks) == launches
    check_lowering(spec, lower(spec))
    check_lowering(spec, lower_exactly(spec))


@pytest.mark.parametrize("seed", range(60))
def test_a_random_spec_keeps_its_value(seed):
    spec = spec_of(random_lines(seed))
    check_lowering(spec, lower(spec))
    check_lowering(spec, lower_exactly(spec))


@pytest.mark.parametrize("path", sorted(PLANS.glob("*.yaml")), ids=lambda path: path.stem)
def test_the_exact_tasks_write_all_that_the_fast_ones_do_with_no_users_kernel(path):
    spec = load_spec(path)
    exact = lower_exactly(spec).tasks
    assert {task.output.name for task in exact} >= {task.output.name for task in lower(spec).tasks}
    for task in exact:
        check_fits_one_kernel(task)


def test_splitting_a_line_adds_no_rounding_below_f32():
    spec = spec_of({"y": "cast(linear(x, u) - linear(r, v), f32)"})
    values, given = check_lowering(spec, lower(spec))
    np.testing.assert_allclose(values["y"], run_reference(spec, given)["y"], atol=1e-6)


def test_only_weights_that_nothing_but_products_read_are_tiled():
    tensors = lower(spec_of({"h": "linear(u, v)", "y": "linear(linear(x, u), h) * g"})).tensors
    assert [name for name, stored in tensors.items() if stored.layout == "tiled"] == ["v"]


def test_tasks_share_a_signature_only_if_they_share_a_kernel():
    def of(line):
        return signature(lower(spec_of({"y": line})).tasks[-1])

    assert of("linear(x, u) + r") == of("linear(r, v) + x")
    lines = [
        "x + r",
        "x + x",
        "x - r",
        "x + row",
        "x + g",
        "x + 1",
        "x + 2",
        "x + single",
        "cast(x + r, f16)",
    ]
    assert len({*map(of, lines)}) == len(lines)


@pytest.mark.parametrize("seed", range(60))
def test_buffers_that_are_alive_together_never_overlap(seed):
    tasks = lower(spec_of(random_lines(seed))).tasks
    dims = {"b": random.Random(seed).randint(1, 9), "t": 33}
    buffers = {buffer.name: buffer for buffer in place_buffers(tasks, {"y", "z"}, dims)}
    assert buffers.keys() == {task.output.name for task in tasks} - {"y", "z"}
    # Each byte remembers who wrote it last, and a launch writes before it has finished reading.
    pools = {scratch: np.full(extent(list(buffers.values()), scratch), -1) for scratch in (False, True)}
    written = {}
    for index, task in enumerate(tasks):
        if buffer := buffers.get(task.output.name):
            assert buffer.offset % 256 == 0
            assert buffer.bytes >= size_of(task.output.bytes, dims)
            written[buffer.name] = index, pools[buffer.scratch][buffer.offset :][: buffer.bytes]
            written[buffer.name][1][:] = index
        for writer, memory in (written[name] for name in task.operands if name in buffers):
            assert (memory == writer).all()


def test_a_long_chain_needs_two_buffers():
    ops = {"h0": "x"} | {f"h{index + 1}": f"linear(h{index}, u)" for index in range(50)} | {"y": "h50"}
    buffers = place_buffers(lower(spec_of(ops)).tasks, {"y"}, {"t": 40})
    assert (extent(buffers, scratch=False), extent(buffers, scratch=True)) == (2 * 40 * 64 * 2, 0)
