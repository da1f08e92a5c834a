"""An export's C computes, for every launch, exactly the numbers that Python's runtime gives the driver."""

import json
from dataclasses import replace

import pytest

import kimectl
from kimectl.base.files import PLANS
from kimectl.base.sizes import MULTIPROCESSORS, OPERATORS, ceil_div, evaluate, resolve
from kimectl.base.targets import TARGETS
from kimectl.plan import wire
from kimectl.plan.file import read_plan
from kimectl.plan.launch import Integer, Launch, Pointer, Real
from kimectl.plan.model import Kernel
from kimectl.runtime.core.binding import AddressOf, bind_arguments
from tests.decoder_folders import seeded_decoder
from tests.exported_plans import PROGRAMS, build, export, run
from tests.host.sample_plans import sample_plan
from tests.host.test_golden import GOLDEN
from tests.model_folders import seeded

H100 = 9, 0, 227 << 10
# print_bindings.c puts each base at its number, shifted.
WEIGHTS, ARENA, SCRATCH, FAULT, FLAG, LOGICAL, FIRST_STATE = (number << 40 for number in range(1, 8))
FIRST, ROWS = 1, 2
SPECS = [*sorted(PLANS.glob("*.yaml")), *sorted(PLANS.glob("matmul/*.yaml"))]


def ask(plan, folder, questions):
    """The cubins are left out, since they take time to compile and are never read here."""
    programs = tuple(
        replace(one, kernels=tuple(emptied(kernel) for kernel in one.kernels)) for one in plan.programs
    )
    project = export(replace(plan, programs=programs), folder)
    program = build(project, "print", ["binding", "errors", "tables", "code"], PROGRAMS / "print_bindings.c")
    text = "\n".join(" ".join(map(str, question)) for question in questions)
    return [json.loads(line) for line in run(program, input=text).splitlines()]


def emptied(kernel):
    return Kernel(kernel.name, kernel.function, 0, 0, 0, kernel.shared_bytes, b"", "", "")


def argument(bound, addresses, callers):
    if not isinstance(bound, AddressOf):
        return [0, int.from_bytes(bound, "little")]
    found = bound.find(addresses)
    if layout := bound.layout:
        walk = layout.im2col
        steps = (1, *walk.steps, 1) if walk else (1,) * len(layout.box)
        corners = (walk.lower, walk.upper) if walk else ((), ())
        lists = map(list, (layout.extents, layout.strides, layout.box, *corners, steps))
        found = [found, *lists, layout.element_bytes, layout.swizzle, layout.tf32]
    return [bound.buffer in callers, found]


def wanted(plan, program, sizes, others):
    bucket = next(each for each in program.buckets if all(sizes[dim] <= each.dims[dim] for dim in sizes))
    names = [wire.given(each.name) if program.movers else each.name for each in plan.inputs + plan.outputs]
    own = enumerate([*(each.name for each in plan.state), *names])
    addresses = {each.name: (SCRATCH if each.scratch else ARENA) + each.offset for each in bucket.buffers}
    addresses |= {wire.FAULT: FAULT, wire.FLAG: FLAG, wire.LOGICAL: LOGICAL}
    addresses |= {each.weight: WEIGHTS + each.offset for each in program.slots}
    addresses |= {each.name: WEIGHTS + each.offset for each in program.folds}
    addresses |= {name: FIRST_STATE + (index << 40) for index, name in own}
    placed = addresses | {each.name: ARENA + each.offset for each in bucket.fixed}

    weights, launches = {each.name: each for each in plan.weights}, []
    for slot in program.slots:
        weight = weights[slot.weight]
        code = wire.SMALL_FORM if weight.quantization else wire.DTYPE_CODES[weight.dtype]
        rows = {wire.FIRST: FIRST, wire.COUNT: ROWS, wire.ROW_STRIDE: weight.held.columns}
        launches.append(
            (slot.pack, rows | {wire.COLUMN_STRIDE: 1, wire.DTYPE: code, wire.CHECK: 0}, addresses)
        )
    launches += [(fold.launch, {}, addresses) for fold in program.folds]
    if movers := program.movers:
        launches.append((movers.inward.launch, sizes, placed))
        launches += [(step.launch, bucket.dims, placed) for step in (*bucket.steps, movers.outward)]
    else:
        launches += [(step.launch, sizes, placed) for step in bucket.steps]

    functions = {kernel.name: kernel.function for kernel in program.kernels}
    for launch, dims, places in launches:
        if all(resolve(launch.grid, dims := {**dims, **others})):
            yield [
                functions[launch.kernel],
                *(list(resolve(sides, dims)) for sides in (launch.grid, launch.block, launch.cluster)),
                evaluate(launch.shared_bytes, dims),
                launch.overlap,
                *(argument(each, places, names) for each in bind_arguments(launch, dims)),
            ]


def assert_binds_alike(plan, folder):
    (program,) = plan.programs
    cases = []
    for bucket in program.buckets:
        for percent, multiprocessors, more in (100, 132, 0), (70, 114, 5), (1, 132, 1), (0, 132, 0):
            sizes = {dim: ceil_div(size * percent, 100) for dim, size in bucket.dims.items()}
            state = {dim: size + more for dim, size in plan.state_dims.items()}
            if all(evaluate(each.holds, sizes) for each in plan.conditions):
                cases.append((sizes, state | {MULTIPROCESSORS: multiprocessors}))
    questions = [
        (*H100, others[MULTIPROCESSORS], FIRST, ROWS, *sizes.values(), *map(others.get, plan.state_dims))
        for sizes, others in cases
    ]
    answers = ask(plan, folder, questions)
    for (sizes, others), (_, *found) in zip(cases, answers, strict=True):
        assert found == list(wanted(plan, program, sizes, others)), sizes
    assert len(answers[0]) > 1


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.stem)
def test_a_bundled_spec(spec, tmp_path):
    assert_binds_alike(kimectl.compile(spec, arch="sm_90a"), tmp_path)


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("*.kime")), ids=lambda path: path.stem)
def test_a_stored_plan(path, tmp_path):
    assert_binds_alike(read_plan(path), tmp_path)


def test_a_whole_encoder(tmp_path):
    pytest.importorskip("transformers")
    seeded(tmp_path / "model", "BertModel")
    plan = kimectl.compile(tmp_path / "model", arch="sm_90a", dtype="f16", dims={"tokens": [32, 256]})
    assert plan.programs[0].movers
    assert_binds_alike(plan, tmp_path)


def test_a_whole_quantised_decoder(tmp_path):
    pytest.importorskip("transformers")
    seeded_decoder(tmp_path / "model")
    dims = {"tokens": [8, 128], "sequences": [8, 128]}
    plan = kimectl.compile(tmp_path / "model", arch="sm_90a", dtype="f16", quantize="int4", dims=dims)
    assert plan.state_dims
    assert_binds_alike(plan, tmp_path)


def with_arguments(*arguments):
    plan = sample_plan()
    program = plan.programs[0]
    launch = Launch(
        "gemm", (1, 1, 1), (32, 1, 1), (Pointer(wire.SIZES, 8), *arguments), cluster=(4, "tokens", 1)
    )
    steps = (replace(program.buckets[0].steps[0], launch=launch),)
    buckets = tuple(replace(bucket, steps=steps) for bucket in program.buckets)
    return replace(plan, programs=(replace(program, arch="sm_90a", buckets=buckets),))


def test_every_operator_and_scalar_on_either_side_of_zero(tmp_path):
    left = ("-", "tokens", 23)
    computed = [
        Integer((symbol, left, right), ctype)
        for symbol in OPERATORS
        for right in (-22, -4, 3, 9)
        for ctype in ("i32", "i64")
    ]
    constants = (
        Integer(2**64 - 1, "u64"),
        Integer(-1),
        Integer(2**32 - 1, "u32"),
        Real(-0.1),
        Real(1e300, "f64"),
    )
    assert_binds_alike(
        with_arguments(*computed, *constants, Integer(("*", "tokens", 2**40), "u64")), tmp_path
    )


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        (("*", "tokens", 2**26), "in the launch of 'y', 2147483648 does not fit i32"),
        (("*", "tokens", 2**62), "divides by zero or overflows"),
        (("//", 5, ("-", "tokens", 32)), "divides by zero or overflows"),
    ],
)
def test_an_argument_with_no_value_is_an_error(tmp_path, size, cause):
    with pytest.raises(AssertionError, match=cause):
        ask(with_arguments(Integer(size)), tmp_path, [(*H100, 132, 0, 0, 32)])


def test_a_gpu_gets_the_newest_program_that_fits_it(tmp_path):
    plan = sample_plan()
    program = plan.programs[0]

    def made_for(arch):
        shared = TARGETS[arch].block_shared_bytes
        return replace(
            program, arch=arch, kernels=tuple(replace(each, shared_bytes=shared) for each in program.kernels)
        )

    choices = {
        (7, 5, 64): "none",
        (8, 0, 163): "sm_80",
        (8, 7, 163): "sm_86",
        (8, 9, 99): "sm_86",
        (8, 0, 99): "none",
        (9, 0, 227): "sm_90a",
        (9, 0, 163): "sm_86 from PTX",
        (9, 1, 227): "sm_90",
        (10, 0, 227): "sm_90 from PTX",
        (12, 0, 99): "sm_86 from PTX",
    }
    plan = replace(plan, programs=tuple(map(made_for, ("sm_86", "sm_90a", "sm_80", "sm_90"))))
    answers = ask(
        plan, tmp_path, [(major, minor, shared << 10, 132, 0, 0, 1) for major, minor, shared in choices]
    )
    assert [answer[0] for answer in answers] == list(choices.values())
