"""Specs whose products cuBLASLt can do whole, and their plans with that choice made."""

from kimectl.base.targets import DEFAULT_TARGET
from kimectl.passes.pipeline import lower
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.selection import Selection
from kimectl.spec.check import check_spec
from kimectl.verify.once import with_random_weights


def product(line, dtype="bf16", weights=None, **inputs):
    return {"dtype": dtype, "inputs": inputs, "weights": weights or {}, "ops": {"y": line}}


LAYER = {"w": [72, 136], "b": [72]}
PRODUCTS = {
    "plain": product("linear(x, w)", weights=LAYER, x=["m", 136]),
    "bias": product("b + linear(x, w)", "f16", LAYER, x=["m", 136]),
    "relu": product("relu(linear(x, w))", "f16", LAYER, x=["m", 136]),
    "bias and relu": product("relu(linear(x, w) + b)", weights=LAYER, x=["m", 3, 136]),
    "f32 output": product("cast(linear(x, w), f32)", weights=LAYER, x=["m", 136]),
    "f32": product("linear(x, w) + b", "f32", LAYER, x=["m", 136]),
    "tf32": product("linear(x, w, precision=tf32)", "f32", LAYER, x=["m", 136]),
    "f64": product("linear(x, w)", "f64", LAYER, x=["m", 136]),
    "padded": product("linear(x, w)", weights={"w": [33, 45]}, x=["m", 45]),
    "transposed": product("matmul(p.T, q)", p=[40, 24], q=[40, 56], unused=["m"]),
    "batched": product("matmul(p, q.T)", p=["m", 24, 40], q=["m", 56, 40]),
    "one batched": product("matmul(p, q)", p=[24, 40], q=["m", 40, 56]),
    "batched and transposed": product("matmul(p.T, q)", p=["m", 40, 24], q=[40, 56]),
}


def draft_of(document, target=DEFAULT_TARGET):
    spec = check_spec({"cublaslt": True, "dims": {"m": [70]}, **document}, "library")
    return Selection(spec, lower(spec, target), target)


def library_plan(document, target=DEFAULT_TARGET, rank=0):
    """With random weights, and the library wherever it is a candidate."""
    selection = draft_of(document, target)
    for site in selection.sites:
        for choice in selection.library_choices(site)[rank:][:1]:
            selection.choose(site, choice, *selection.build([(site, choice)]))
    selection.choose_by_model()
    plan = assemble_plan(selection.spec, [selection], {})
    assert any(step.launch.library for step in plan.programs[0].buckets[0].steps)
    return with_random_weights(plan)
