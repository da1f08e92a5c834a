"""Each pass keeps the meaning of a graph, and together they leave one launch for each definition."""

import math
import pickle
import random

import numpy as np
import pytest

from kimectl.base.files import PLANS
from kimectl.base.sizes import evaluate as size_of
from kimectl.base.targets import DEFAULT_TARGET, TARGETS
from kimectl.ir import ops
from kimectl.ir.evaluation import run_graph
from kimectl.passes import fuse
from kimectl.passes.fuse import reasons_for_storing
from kimectl.passes.pipeline import PASSES, Lowered, exact_tasks, lower, stages
from kimectl.planner.arena import extent, place_buffers
from kimectl.planner.signature import signature
from kimectl.spec.check import check_spec
from kimectl.spec.load import load_spec
from kimectl.verify.samples import distributions, random_array
from kimectl.verify.tolerance import compare_arrays
from tests.fused_specs import FUSED, random_graph
from tests.host.awkward_specs import AWKWARD, random_lines, spec_of
from tests.random_specs import random_spec
from tests.tolerances import output_tolerance


def check_fits_one_kernel(task):
    def outside(node):
        if node not in task.anchors:
            yield node
            for argument in node.args:
                yield from outside(argument)

    def is_light(node):
        return node.op in (ops.TENSOR, ops.NUMBER) or isinstance(node.op, ops.Elementwise | ops.Lookup)

    def is_read_in_place(node):
        copies_an_image = isinstance(task.op, ops.Copy) and node.op is ops.CHANNELS_LAST
        return copies_an_image or (task.op is ops.MATMUL and node.op is ops.TRANSPOSE)

    inside = [node for anchor in task.anchors for argument in anchor.args for node in argument.walk()]
    assert all(is_light(node) or is_read_in_place(node) for node in inside)
    for part in task.parts:
        assert len(part.anchors) <= (2 if task.op in (ops.LINEAR, ops.GROUPED_LINEAR) else 1)
        for anchor in part.anchors:
            assert part.output.shape in (
                anchor.shape,
                isinstance(anchor.op, ops.Reduction) and anchor.args[0].shape,
            )
    if isinstance(task.op, ops.MatrixProduct):
        x, ws = task.factors
        assert len({anchor.args[0] for anchor in task.anchors}) == len({w.is_packed for w in ws}) == 1
        assert not x.is_packed and not (task.op is ops.MATMUL and ws[0].is_packed)
        assert task.exact or all(each.is_aligned for each in (x, *ws))
        if task.op is ops.MATMUL and x.dtype.bytes == 1:
            assert task.transposed == (False, True)
        assert not task.anchors[0].tf32 or task.transposed != (True, False)
    read = [node for value in task.values for node in outside(value)]
    read += [] if isinstance(task.op, ops.Product) else inside
    tables = [
        node.args[1] for node in read if node.op is ops.EMBEDDING and node.args[1].operand.layout == "tiled"
    ]
    layouts = {node.operand.layout for node in read if node.op is ops.TENSOR and node not in tables}
    assert layouts <= ({"dense", "blocks"} if task.op is ops.DEQUANTIZE else {"dense", "view"})


def sample(spec, dims):
    spread = distributions(spec)
    return {each.name: random_array(each, spread[each.name], dims) for each in (*spec.inputs, *spec.weights)}


def differences(spec, name, before, after):
    """Storing part of a line in f32, or adding in another order, may turn a rounding the other way."""
    for output, wanted in before.items():
        # The launch that writes a reshaped output sees it in its own shape.
        assert after[output].shape == wanted.shape or name == "views"
        assert (after[output].size, after[output].dtype) == (wanted.size, wanted.dtype)
        if name in ("layouts", "expand", "fuse", "merge"):
            if after[output].tobytes() != wanted.tobytes():
                yield f"{name} changes the bits of '{output}'"
        elif fault := compare_arrays(after[output], wanted, output_tolerance(spec, output)).fault:
            yield f"after {name}, '{output}' {fault}"


def check_passes(spec, dims=None, target=DEFAULT_TARGET):
    given = sample(spec, dims or {"b": 2, "t": 5})
    graph, before = spec.graph, run_graph(spec.graph, given)
    for name, rewritten in stages(spec, target):
        defined = {each.buffer for each in (*graph.inputs, *graph.weights)}
        for definition in rewritten.definitions:
            assert defined >= set(definition.reads) and defined.isdisjoint(definition.writes), rewritten
            defined.update(definition.writes)
        after = before if rewritten == graph else run_graph(rewritten, given)
        found = list(differences(spec, name, before, after))
        assert not found, f"{found}\n{graph}\n\n{rewritten}"
        graph, before = rewritten, after
    lowered = Lowered.of(graph, spec)
    assert all(operand.is_constant for task in lowered.folds for operand in task.operands)
    for task in (*lowered.folds, *lowered.tasks, *exact_tasks(spec, target)):
        check_fits_one_kernel(task)


@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_spec_keeps_its_value_in_few_launches(name):
    lines, launches = AWKWARD[name]
    spec = spec_of(lines)
    assert len(lower(spec).tasks) == launches
    check_passes(spec)


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("arch", ["sm_90a", "sm_89"])
def test_lines_share_launches(name, arch):
    case = FUSED[name]
    spec = check_spec(case.document, name)
    assert [task.line for task in lower(spec, TARGETS[arch]).tasks] == case.launches_on(arch)
    check_passes(spec, {"m": 9}, TARGETS[arch])


@pytest.mark.parametrize("seed", range(60))
def test_each_pass_keeps_the_value_of_long_random_lines(seed):
    check_passes(spec_of(random_lines(seed)))


@pytest.mark.parametrize("seed", range(150))
def test_each_pass_keeps_the_value_of_a_random_graph_of_short_lines(seed):
    check_passes(check_spec(random_graph(seed), "graph"), {"m": 7})


@pytest.mark.parametrize("seed", range(120))
def test_each_pass_keeps_the_value_of_a_random_spec_of_any_op(seed):
    document, sizes = random_spec(seed)
    dims = min((each for each in sizes if 0 not in each.values()), key=lambda each: math.prod(each.values()))
    check_passes(check_spec(document, "random"), dims, TARGETS[("sm_90a", "sm_89")[seed % 2]])


def test_random_graphs_give_every_pass_work():
    busy = set()
    for seed in range(40):
        graph = (spec := check_spec(random_graph(seed), "graph")).graph
        for name, rewritten in stages(spec):
            busy |= {name} if rewritten != graph else set()
            graph = rewritten
    assert busy == PASSES.keys() - {"views", "calls", "state", "in_place"}


def test_a_fusion_that_drops_a_lines_rounding_is_caught(monkeypatch):
    monkeypatch.setattr(fuse, "rounded", lambda value, output: value)
    with pytest.raises(AssertionError, match="fuse changes the bits"):
        check_passes(check_spec(FUSED["swiglu, one op a line"].document, "swiglu"), {"m": 9})


@pytest.mark.parametrize(
    ("lines", "stored", "reason"),
    [
        ({"h": "relu(x)", "y": "linear(h, u)"}, "h", "the linear of y reads its operands from memory"),
        (
            {"h": "linear(x, u)", "y": "softmax(h)"},
            "h",
            "one launch cannot do both its linear and the softmax of y",
        ),
        ({"h": "exp(x)", "y": "h + 1", "z": "h - 1"}, "h", "it has several readers: y, z"),
        ({"y": "exp(x)", "z": "y + 1"}, "y", "it is an output"),
        (
            {"h": "exp(row)", "y": "x * h"},
            "h",
            "y broadcasts it, and would compute it again for each element",
        ),
        (
            {"h": "exp(g)", "y": "x * h"},
            "h",
            "it depends on weights alone, so it is computed at load and refit",
        ),
        ({"h": "linear(x, u)", "y": "h * cast(r, f64)"}, "h", "only one of it and y computes in f64"),
    ],
)
def test_a_stored_line_has_a_reason(lines, stored, reason):
    spec = spec_of(lines)
    assert reasons_for_storing(lower(spec).graph, spec, DEFAULT_TARGET)[stored] == reason


def test_a_chain_that_reads_each_line_twice_does_not_grow_without_bound():
    lines = (
        {"h0": "x * x"}
        | {f"h{index + 1}": f"h{index} * h{index}" for index in range(200)}
        | {"y": "h200 + 1"}
    )
    tasks = lower(spec_of(lines)).tasks
    assert len(tasks) < 60 and max(task.value.terms for task in tasks) <= 256


def test_a_long_chain_of_short_lines_is_cut_before_it_is_too_deep():
    lines = (
        {"h0": "-x"}
        | {f"h{index + 1}": f"tanh(h{index}) + {index % 3}" for index in range(400)}
        | {"y": "-h400"}
    )
    spec = spec_of(lines)
    assert len(lower(spec).tasks) < 25
    check_passes(spec)


def test_a_graph_prints_as_lines():
    graph = lower(spec_of({"h": "linear(x, u) + 1", "y": "relu(h) * exp(g)"})).graph
    assert str(graph).splitlines()[-3:] == [
        "y.1: f32[64] (fold) = exp(g)",
        "y: bf16[t, 64] (line) = relu(cast(linear(x, u) + 1, bf16)) * y.1",
        "return y",
    ]


def test_a_graph_survives_the_journey_to_another_process():
    graph = lower(spec_of(random_lines(1))).graph
    assert pickle.loads(pickle.dumps(graph)) == graph


@pytest.mark.parametrize("path", sorted(PLANS.glob("*.yaml")), ids=lambda path: path.stem)
def test_the_exact_tasks_write_all_that_the_fast_ones_do_with_no_users_kernel(path):
    spec = load_spec(path)
    exact = exact_tasks(spec, DEFAULT_TARGET)
    assert {task.name for task in exact} >= {name for task in lower(spec).tasks for name in task.writes}
    for task in exact:
        assert not task.kernel
        check_fits_one_kernel(task)


def test_splitting_a_line_adds_no_rounding_below_f32():
    spec = spec_of({"y": "cast(linear(x, u) - linear(r, v), f32)"})
    given = sample(spec, {"b": 2, "t": 5})
    np.testing.assert_allclose(
        run_graph(lower(spec).graph, given)["y"], run_graph(spec.graph, given)["y"], atol=1e-6
    )


def test_only_weights_that_nothing_but_products_read_are_tiled():
    tensors = lower(spec_of({"h": "linear(u, v)", "y": "linear(linear(x, u), h) * g"})).graph.buffers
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
    spec = check_spec(random_graph(seed), "graph") if seed % 2 else spec_of(random_lines(seed))
    tasks, outputs = lower(spec).tasks, set(spec.graph.outputs)
    dims = {"b": random.Random(seed).randint(1, 9), "t": 33, "m": 5}
    buffers = {buffer.name: buffer for buffer in place_buffers(tasks, outputs, dims)}
    assert buffers.keys() == {name for task in tasks for name in task.writes} - outputs
    # Each byte remembers who wrote it last, and a launch writes before it has finished reading.
    pools = {scratch: np.full(extent(list(buffers.values()), scratch), -1) for scratch in (False, True)}
    written = {}
    for task in tasks:
        for output in task.outputs:
            if buffer := buffers.get(output.buffer):
                assert buffer.offset % 256 == 0
                assert buffer.bytes >= size_of(output.bytes, dims)
                memory = pools[buffer.scratch][buffer.offset :][: buffer.bytes]
                memory[:] = len(written)
                written[buffer.name] = len(written), memory
        for writer, memory in (written[name] for name in task.reads if name in buffers):
            assert (memory == writer).all()


def test_a_long_chain_needs_two_buffers():
    lines = {"h0": "x"} | {f"h{index + 1}": f"linear(h{index}, u)" for index in range(50)} | {"y": "h50"}
    buffers = place_buffers(lower(spec_of(lines)).tasks, {"y"}, {"t": 40})
    assert (extent(buffers, scratch=False), extent(buffers, scratch=True)) == (2 * 40 * 64 * 2, 0)


def test_a_weight_that_is_broadcast_over_a_bucketed_batch_is_no_fold():
    inputs, weights = {"x": ["m", 24, 64]}, {"w": [1, 64, 40]}
    spec = check_spec(
        {
            "dtype": "f16",
            "dims": {"m": [3]},
            "inputs": inputs,
            "weights": weights,
            "ops": {"y": "x @ (2 * w)"},
        },
        "",
    )
    assert [task.output.shape for task in lower(spec).folds] == [(1, 64, 40)]
    check_passes(spec, {"m": 2})
