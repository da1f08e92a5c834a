"""Where the passes and the arena put what users' kernels update in place, and their scratch."""

import random

import numpy as np
import pytest

from kimectl.base.sizes import evaluate, resolve
from kimectl.base.targets import DEFAULT_TARGET
from kimectl.ir.evaluation import run_definitions, run_graph
from kimectl.passes import joins, pipeline
from kimectl.planner.arena import extent, place_buffers
from kimectl.spec.load import load_spec
from tests.kernel_specs import LAYERS, ROWS, write_kernel_spec


def run_in_memory(spec, given, dims):
    """The outputs, inputs, weights and state after each launch's reference has run on the plan's memory."""
    lowered, bucket = pipeline.lower(spec), spec.buckets[-1]
    (tasks,) = joins.bucket_tasks(lowered, [bucket], DEFAULT_TARGET)
    placed = place_buffers(tasks, spec.graph.outputs, bucket, shares_scratch=False, shared=lowered.shared)
    arena, whole = np.full(extent(placed, False), 0xFF, np.uint8), lowered.graph.buffers
    memory = {each.name: arena[each.offset : each.offset + each.bytes] for each in placed}
    memory |= {name: array.copy().reshape(-1).view(np.uint8) for name, array in given.items()}
    for name in (*spec.graph.outputs, *(task.name for task in lowered.folds)):
        memory[name] = np.full(evaluate(whole[name].bytes, dims), 0xFF, np.uint8)

    def array(name):
        shape, dtype = resolve(whole[name].shape, dims), whole[name].dtype
        content = memory[lowered.memories.get(name, name)][: int(np.prod(shape)) * dtype.bytes]
        return content.view(dtype.numpy).reshape(shape)

    for task in (*lowered.folds, *tasks):
        for part in task.parts if task.kernel else ():
            # It shares memory with the one argument that it overwrites, and with nothing else.
            names = [each.name for each in task.value.args] + [
                each for each in task.writes if each != part.name
            ]
            shared = [name for name in names if np.shares_memory(array(name), array(part.name))]
            assert shared == ([old.buffer] if (old := part.value.overwritten) else []), task
            assert part.name not in task.scratch or not old or not array(part.name).any()
        for name, value in dict(
            run_definitions([task], {each: array(each).copy() for each in task.reads}, dims)
        ).items():
            array(name)[...] = np.nan if name in task.scratch else value
    return {name: array(name) for name in (*spec.graph.outputs, *given)}


def differences(spec):
    dims, generator, graph = {"rows": 3}, np.random.default_rng(0), spec.graph
    given = {
        each.buffer: generator.normal(size=resolve(each.shape, dims)).astype(each.dtype.numpy)
        for each in (*graph.inputs, *graph.weights, *graph.state)
    }
    found = run_in_memory(spec, given, dims)
    wanted = given | run_graph(graph, given)
    return [name for name, each in wanted.items() if not np.array_equal(found[name].ravel(), each.ravel())]


def launches(spec):
    return [
        "kernel" if task.kernel else "copy" if task.value.source else "other"
        for task in pipeline.lower(spec).tasks
    ]


STATE = {"inputs": {"x": ROWS, "step": [64]}, "state": {"s": [64]}, "outputs": ["y"]}
CASES = {
    "an input": ({"ops": {"y": "blend(x, x + 1)"}}, "other copy kernel"),
    "a spent line": ({"ops": {"h": "x + 1", "y": "blend(h, x)"}}, "other kernel"),
    "a computed argument": ({"ops": {"y": "blend(blend(x + 1, x), x)"}}, "other kernel kernel"),
    "a line read later": ({"ops": {"h": "x + 1", "y": "blend(h, x) + h"}}, "other copy kernel other"),
    "a view read later": ({"ops": {"h": "x + 1", "y": "blend(h, x) + h[:, :1]"}}, "other copy kernel other"),
    "an output": ({"ops": {"h": "x + 1", "y": "blend(h, x)"}, "outputs": ["h", "y"]}, "other copy kernel"),
    "a line given twice": ({"ops": {"h": "x + 1", "y": "blend(h, h)"}}, "other copy kernel"),
    "a weight": ({**STATE, "weights": {"g": [64]}, "ops": {"y": "blend_row(g, step)"}}, "copy kernel"),
    "a fold": ({**STATE, "weights": {"g": [64]}, "ops": {"y": "blend_row(2 * g, step)"}}, "copy kernel"),
    "state that stays": ({**STATE, "ops": {"y": "blend_row(s, step)"}}, "copy kernel"),
    "state that is updated": ({**STATE, "ops": {"s": "blend_row(s, step)", "y": "x + s"}}, "kernel other"),
    "state whose old value is needed": (
        {**STATE, "ops": {"old": "s", "s": "blend_row(s, step)", "y": "x + s - old"}},
        "copy kernel other",
    ),
    "state given twice": ({**STATE, "ops": {"s": "blend_row(s, s)", "y": "x + s"}}, "copy kernel other"),
    "state from another value": (
        {**STATE, "ops": {"s": "blend_row(step, s)", "y": "x + s"}},
        "copy kernel copy other",
    ),
    "a dropped output": ({"ops": {"_, y": "signs(x)"}}, "kernel"),
    "two like calls": (
        {"ops": {"a, _": "signs(x)", "b, c": "signs(x)", "y": "a + b * c"}},
        "kernel kernel other",
    ),
    "scratch": ({"ops": {"y": "row_sums(x)"}}, "other kernel"),
}


@pytest.mark.parametrize("name", CASES)
def test_only_what_is_still_needed_is_copied(tmp_path, name):
    document, wanted = CASES[name]
    spec = load_spec(write_kernel_spec(tmp_path, **document))
    assert launches(spec) == wanted.split()
    assert differences(spec) == []


def test_a_residual_stays_in_its_output_through_a_block(tmp_path):
    spec = load_spec(write_kernel_spec(tmp_path, **LAYERS))
    assert launches(spec).count("copy") == 1
    assert {pipeline.lower(spec).shared[f"layer.{round}.r"] for round in range(3)} == {"stream"}
    assert differences(spec) == []


def test_without_the_copy_a_later_reader_is_wrong(tmp_path, monkeypatch):
    spec = load_spec(write_kernel_spec(tmp_path, **CASES["a line read later"][0]))
    monkeypatch.delitem(pipeline.PASSES, "in_place")
    assert differences(spec) == ["y"]


def test_a_norm_does_not_join_a_product_across_an_update_of_its_input(tmp_path, monkeypatch):
    lines = {"h": "linear(x, w)", "n": "rms_norm(h, g)", "b": "blend(h, x)", "y": "linear(n, w)"}
    document = {"dtype": "bf16", "dims": {"rows": [4]}, "inputs": {"x": ["rows", 1024]}, "device_sizes": True}
    document |= {"weights": {"g": [1024], "w": [1024, 1024]}, "ops": lines, "outputs": ["b", "y"]}
    spec = load_spec(write_kernel_spec(tmp_path, **document))
    assert differences(spec) == []
    monkeypatch.setattr(joins, "_can_sink", lambda join, tasks: True)
    assert differences(spec) == ["y"]


def random_lines(generator):
    rows, vectors, lines = ["x"], ["step", "g", "s", "t"], {}
    for number in range(generator.randint(3, 9)):
        (a, b), (u, v) = generator.choices(rows[-3:], k=2), generator.choices(vectors, k=2)
        new, state = f"v{number}", generator.choice("st")
        options = [
            (new, f"blend({a}, {b})", rows),
            (new, f"blend({a} + {u}, blend({b}, {a})) * 0.5", rows),
            (new, f"blend(reshape(reshape({a}, [rows, 8, 8]), [rows, 64]), {b})", rows),
            (new, f"rms_norm({a}, {u})", rows),
            (new, a, rows),
            (f"{new}, {new}r", f"add_norm({a}, {b}, {u})", rows),
            (f"_, {new}", f"add_norm({a}, {b} + 1, {u})", rows),
            (f"{new}, {new}r", f"signs({a})", rows),
            (new, f"blend_row({u}, {v})", vectors),
            (new, u, vectors),
            (state, f"blend_row({generator.choice([state, u])}, {v})", []),
            ("s, t", f"add_norm({u}, {v}, g)", []),
            (f"{new}, {state}", f"add_norm({u}, {state}, {v})", vectors),
        ]
        key, line, kind = generator.choice(options)
        names = [name for name in key.split(", ") if name != "_"]
        if {name for each in lines for name in each.split(", ")}.isdisjoint(names):
            lines[key] = line
            kind += [name for name in names if name not in "st"]
    lines["y"] = f"{rows[-1]} + {generator.choice(vectors)}"
    return lines, ["y", *generator.sample(rows[1:], min(2, len(rows) - 1))]


@pytest.mark.parametrize("seed", range(120))
def test_random_specs_keep_their_values_and_their_callers_tensors(tmp_path, seed):
    lines, outputs = random_lines(random.Random(seed))
    document = {**STATE, "state": {"s": [64], "t": [64]}, "weights": {"g": [64]}, "outputs": outputs}
    assert differences(load_spec(write_kernel_spec(tmp_path, **document, ops=lines))) == [], lines
