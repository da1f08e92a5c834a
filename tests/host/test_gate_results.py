"""NEW's outputs against BASE's, on the CPU reference."""

import copy
import time

import numpy as np
import pytest

from kimectl.base.files import PLANS
from kimectl.gate import results
from kimectl.gate.maths import Given, Part, exact_graph
from kimectl.gate.verdicts import Verdict
from kimectl.ir.evaluation import run_graph
from kimectl.spec.check import check_spec
from kimectl.spec.document import parse_yaml
from kimectl.verify.samples import distributions
from tests.random_specs import KINDS, random_spec
from tests.state_cases import cached, mixture, sampler, updating

MLP = """
dtype: bf16
dims: {tokens: [1, 64]}
inputs: {x: [tokens, 64], r: [tokens, 64]}
weights:
  up: {shape: [64, 64], from: l.up}
  down: {shape: [64, 64], from: l.down}
ops:
  h: gelu(linear(x, up))
  y: linear(h, down) + r
"""
# Its weights alone would take minutes to draw.
DEEP = """
dtype: bf16
dims: {tokens: [16, 4096], layers: 80}
inputs: {x: [tokens, 8192]}
ops:
  layer:
    repeat: layers
    weights: {gain: [8192], up: [28672, 8192], down: [8192, 28672]}
    ops:
      n: rms_norm(x, gain)
      h: gelu(linear(n, up))
      x: linear(h, down) / 4 + x
  y: x
"""


def compare(base, new, seconds=results.PLAN_SECONDS):
    specs = [check_spec(document, "spec") for document in (base, new)]
    return results.compare_specs(*specs, specs[1].buckets[-1], seconds)


def edited(text, edits, **options):
    changed = text
    for old, new in edits.items():
        assert old in changed
        changed = changed.replace(old, new)
    return compare(*(parse_yaml(each.encode(), "spec") for each in (text, changed)), **options)


@pytest.mark.parametrize(
    "edits",
    [
        {"gelu": "relu"},
        {"+ r": "- r"},
        {"+ r": "* 1.02 + r"},
        {"(x, up)": "(r, up)", "+ r": "+ x"},
        {"(x, up)": "(x, down)", "(h, down)": "(h, up)"},
        {"from: l.up}": "from: l.up, transpose: true}"},
        {"from: l.up}": "from: l.up, quantize: int4}"},
        {"gelu(linear(x, up))": "cast(cast(gelu(linear(x, up)), e5m2), bf16)"},
        {"+ r": "+ sqrt(r)"},
    ],
    ids=str,
)
def test_other_maths_is_seen(edits):
    verdict, reason = edited(MLP, edits)
    assert verdict is Verdict.CHANGED and reason.startswith("y differs from BASE's")


@pytest.mark.parametrize(
    "edits",
    [
        {"h: gelu(linear(x, up))": "a: linear(x, up)\n  h: gelu(a)"},
        {"  h: gelu(linear(x, up))\n": "", "(h, down)": "(gelu(linear(x, up)), down)"},
        {"{x:": "{z:", "(x,": "(z,", "  y:": "  out:", "  up:": "  first:", " up)": " first)"},
        {"l.up": "model.l.up"},
        {"ops:": "batch_invariant: true\nops:"},
    ],
    ids=str,
)
def test_names_lines_and_roundings_need_no_arithmetic(edits):
    assert edited(MLP, edits, seconds=0) is None


@pytest.mark.parametrize(
    "edits",
    [
        {"linear(h, down) + r": "r + linear(h, down)"},
        {"linear(h, down)": "matmul(h, down.T)"},
        {"h: gelu(linear(x, up))": "h: 2 * gelu(linear(x, up))", "(h, down)": "(h, down) / 2"},
        {"gelu": "gelu_tanh"},
    ],
    ids=str,
)
def test_the_same_maths_in_another_form_passes(edits):
    assert edited(MLP, edits)[0] is Verdict.PASS


def test_the_tolerance_is_the_outputs_own_rounding():
    assert edited(MLP.replace("bf16", "f32"), {"gelu": "gelu_tanh"})[0] is Verdict.CHANGED


def test_a_change_that_only_a_long_call_shows_is_seen_or_left_undecided():
    text = """
    dtype: bf16
    dims: {n: [256]}
    inputs: {q: [1, n, 2, 16]}
    ops: {y: "attention(q, q * 0.1, q, causal=True, window=128)"}
    """
    assert edited(text, {"window=128": "window=64"})[0] is Verdict.CHANGED
    assert compare(cached("causal=True, window=4096"), cached("causal=True"))[0] is Verdict.UNDECIDED


def test_state_caches_routing_and_draws_are_compared():
    def counter(update):
        return updating({"y": "x + s", **update})

    assert compare(counter({"s": "s + x", "z": "x"}), counter({"s": "x + s", "z": "x"}))[0] is Verdict.PASS
    for base, new in (
        (counter({"s": "s + x", "z": "x"}), counter({"s": "s - x", "z": "x"})),
        (counter({"s": "s + x", "z": "x"}), counter({"z": "x"})),
        (cached(), cached("causal=True, scale=1")),
        (mixture("top_k=2"), mixture("top_k=3")),
        (sampler(100), sampler(100, ops={"ids": "sample(-logits, temperature, top_k, top_p, seeds)"})),
    ):
        assert compare(base, new)[0] is Verdict.CHANGED


def test_a_users_kernel_stands_for_its_reference():
    text = (PLANS / "custom-rms-norm.yaml").read_text()
    assert edited(text, {"my_norm(x, gamma)": "rms_norm(x, gamma, eps=1e-5)"}) is None
    assert edited(text, {"eps=1e-5": "eps=1"})[0] is Verdict.CHANGED


def test_a_model_too_large_to_run_is_judged_line_by_line_in_bounded_time():
    started = time.process_time()
    verdict, reason = edited(DEEP, {"gelu": "relu"}, seconds=3)
    assert verdict is Verdict.CHANGED and reason.startswith("layer.0.h differs")
    assert edited(DEEP, {"/ 4": "* 0.25"}, seconds=3)[0] is Verdict.PASS
    assert edited(DEEP, {"linear(h, down) / 4": "linear(h / 4, down)"}, seconds=3)[0] is Verdict.UNDECIDED
    assert time.process_time() - started < 60


@pytest.mark.parametrize(
    "edits",
    [
        {"h: gelu(linear(n, up))": "h: gelu(linear(n, up)) / 4", "down) / 4": "down)"},
        {"linear(h, down)": "linear(clamp(h, -1, 1e30), down)"},
    ],
    ids=["a later line undoes it", "it holds for the values that a line can have"],
)
def test_line_by_line_a_difference_that_reaches_no_output_passes(edits):
    narrow = DEEP.replace("8192", "512").replace("28672", "2048").replace("4096", "16")
    verdict, reason = edited(narrow, edits, seconds=1)
    assert verdict is Verdict.PASS and "each rewritten line" in reason


@pytest.mark.parametrize("seed", range(2 * len(KINDS)))
def test_on_random_specs_the_exact_graph_is_the_reference_and_a_change_is_told_from_none(seed):
    document, (dims, _) = random_spec(seed)
    spec = check_spec(document, "spec")
    drawn = distributions(spec)
    given = {each.name: Given(each.name, each, drawn[each.name]) for each in (*spec.inputs, *spec.weights)}
    exact = Part(exact_graph(spec).definitions, given).values(spec.graph.outputs, dims)
    rounded = run_graph(spec.graph, {name: each.draw(dims) for name, each in given.items()})
    last = spec.outputs[-1]
    got, wanted = (side[last.name].astype(np.float64) for side in (exact, rounded))
    if not last.dtype.is_float:
        return
    assert np.linalg.norm(got - wanted) <= 0.1 * np.linalg.norm(wanted)

    def followed_by(formula):
        changed = copy.deepcopy(document)
        changed["ops"]["final"] = f"cast({formula.format(last.name)}, f32)"
        return changed | {"outputs": ["final"]}

    assert compare(followed_by("{0} * 2"), followed_by("{0} + {0}"))[0] is Verdict.PASS
    assert compare(followed_by("{0} * 2"), followed_by("{0} * 2.1 + 0.1"))[0] is Verdict.CHANGED


def test_state_that_no_output_reads_is_compared_even_if_it_does_not_pair_up():
    base = updating({"s": "s + x", "y": "x"}, state={"s": [16, 16]})
    narrow = base | {"state": {"s": {"shape": [16, 16], "dtype": "f16"}}}
    without = updating({"y": "x"}, state={})
    assert compare(base, narrow) == (Verdict.CHANGED, "the state s has another shape or dtype than BASE's")
    for sides in ((base, without), (without, base)):
        assert compare(*sides) == (Verdict.CHANGED, "only one side updates the state s")
