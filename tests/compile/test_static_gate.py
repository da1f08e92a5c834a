"""The static gate notices every change in what a compiled plan does, and no other."""

from dataclasses import fields, replace

import pytest

import kimectl
from kimectl.base.files import PLANS
from kimectl.gate.static import judge_static
from kimectl.plan.launch import Integer, Launch, LibraryCall, MapArgument, Matrix, Product, Real, Traversal
from tests.host.sample_plans import sample_plan

SPEC = """
dtype: f16
inputs: {a: [8, 128], b: [8, 128]}
weights:
  first: {shape: [128, 128], from: l.0.w}
  second: {shape: [128, 128], from: l.1.w}
ops:
  left: linear(a, first)
  right: linear(b, second)
  y: softmax(left) - right
"""
FOLDED = """
dtype: f16
inputs: {x: [1, 8, 8, 64]}
weights: {w: [64, 64, 1, 1], mean: [64], var: [64], gain: [64], shift: [64]}
ops:
  y: batch_norm(conv2d(x, w), mean, var, gain, shift)
"""


def judge(base, new):
    check = judge_static({"p": base}, {"p": new}, ()).checks[0]
    same = check.footprints["base"].code == check.footprints["new"].code
    assert same == check.reason.startswith("same code") == (not check.changes)
    return check


@pytest.fixture
def edited(write_spec):
    def compare(text, edits):
        base = kimectl.compile(write_spec(text), arch="sm_90a")
        for old, new in edits.items():
            assert old in text
            text = text.replace(old, new)
        return judge(base, kimectl.compile(write_spec(text, file="other.yaml"), arch="sm_90a"))

    return compare


@pytest.mark.parametrize(
    ("edits", "change"),
    [
        ({"l.1.w": "l.2.w"}, "weight 'l.1.w' → weight 'l.2.w'"),
        ({"(a, first)": "(a, second)", "(b, second)": "(b, first)"}, "weight 'l.0.w' → weight 'l.1.w'"),
        ({"(a, first)": "(b, first)", "(b, second)": "(a, second)"}, "input a → input b"),
        ({"softmax(left) - right": "softmax(right) - left"}, "left → right"),
        ({"l.1.w": "l.1.w, transpose: true"}, "transpose no → yes"),
        ({"- right": "+ right"}, "line y: kernel "),
        ({"  y: softmax(left)": "  z: softmax(left)\n  y: softmax(z)"}, "line z: a launch is added"),
    ],
)
def test_a_change_is_named(edited, edits, change):
    assert change in edited(SPEC, edits).reason


@pytest.mark.parametrize(
    ("edits", "reason"),
    [
        ({"left": "z", "right": "c"}, "same code"),
        ({"first": "z", "second": "c"}, "same code"),
        ({"{a: [8, 128], b: [8, 128]}": "{b: [8, 128], a: [8, 128]}  # swapped"}, "same code"),
        (
            {
                "  first: {shape: [128, 128], from: l.0.w}\n": "",
                "ops:": "  first: {shape: [128, 128], from: l.0.w}\nops:",
            },
            "same code",
        ),
        ({"{a:": "{z:", "(a,": "(z,", "  y:": "  out:"}, "same code, a is renamed z, y is renamed out"),
    ],
)
def test_names_and_the_order_of_declarations_are_no_change(edited, edits, reason):
    assert edited(SPEC, edits).reason == reason


def test_folds_are_compared(edited):
    swapped = edited(FOLDED, {"mean, var, gain, shift)": "shift, var, gain, mean)"})
    assert any(each.startswith("fold ") and "'mean' → weight 'shift'" in each for each in swapped.changes)
    assert edited(FOLDED, {"  y:": "  z:"}).reason == "same code, y is renamed z"


def test_the_arguments_of_a_users_kernel_are_compared(edited):
    text = (PLANS / "custom-rms-norm.yaml").read_text().replace("source: ", f"source: {PLANS}/")
    assert (
        edited(text, {"[out, x, gamma": "[out, gamma, x"}).changes[0].startswith("line y: argument 2 input x")
    )


def with_program(**changes):
    plan = sample_plan()
    return replace(plan, programs=(replace(plan.programs[0], **changes),))


BUCKET = sample_plan().programs[0].buckets[0]
LAUNCH = BUCKET.steps[0].launch
MATRIX = Matrix("f16", 1, 1, 1)
LAUNCH_CHANGES = {
    "kernel": "copy",
    "grid": ("tokens", 1, 1),
    "block": (64, 1, 1),
    "arguments": LAUNCH.arguments[:-1],
    "shared_bytes": 16,
    "cluster": (2, 1, 1),
    "overlap": False,
    "library": LibraryCall(Product(MATRIX, MATRIX, MATRIX), 1),
}
MAP_CHANGES = {
    "over": "y",
    "element_bytes": 4,
    "extents": (5, 1),
    "strides": (32,),
    "box": (8, 16),
    "swizzle": 32,
    "im2col": Traversal((0,), (0,), (1,)),
    "tf32": True,
    "offset": 16,
}


def launch_reason(**changes):
    step = replace(BUCKET.steps[0], launch=replace(LAUNCH, **changes))
    return judge(with_program(), with_program(buckets=(replace(BUCKET, steps=(step,)),))).reason


@pytest.mark.parametrize("name", [field.name for field in fields(Launch)])
def test_each_field_of_a_launch_is_compared(name):
    assert f"line y: {name.removesuffix('s')}" in launch_reason(**{name: LAUNCH_CHANGES[name]})


@pytest.mark.parametrize("name", [field.name for field in fields(MapArgument)])
def test_each_field_of_a_tensor_map_is_compared(name):
    first, *rest = LAUNCH.arguments
    assert "line y: argument 1" in launch_reason(
        arguments=(replace(first, **{name: MAP_CHANGES[name]}), *rest)
    )


@pytest.mark.parametrize(
    ("scalars", "change"),
    [
        ((Integer(1), Real(0.1)), "(line y: argument 3 i32 tokens → i32 1)"),
        ((Integer("tokens", "u32"), Real(0.1)), "(line y: argument 3 i32 tokens → u32 tokens)"),
        ((Integer("tokens"), Real(0.10000001)), "(line y: argument 4 f32 0.1 → f32 0.10000001)"),
    ],
)
def test_scalars_are_compared(scalars, change):
    assert launch_reason(arguments=(*LAUNCH.arguments[:2], *scalars)).endswith(change)


def test_a_weights_layout_and_a_buffers_place_are_compared(write_spec):
    base = kimectl.compile(write_spec(SPEC), arch="sm_90a")
    (program,) = base.programs
    (bucket,), (slot, *others) = program.buckets, program.slots
    overlapping = tuple(replace(each, offset=0) for each in bucket.buffers)
    for changes, text in (
        ({"slots": (replace(slot, layout="other"), *others)}, f"layout {slot.layout} → other"),
        ({"slots": (replace(slot, pack=replace(slot.pack, block=(1, 1, 1))), *others)}, "packing"),
        ({"buckets": (replace(bucket, buffers=overlapping),)}, "lie elsewhere"),
    ):
        assert text in judge(base, replace(base, programs=(replace(program, **changes),))).reason
