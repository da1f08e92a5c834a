import itertools
import math
import struct

import pytest

import kimectl
from kimectl.base.dtypes import DType
from kimectl.base.files import PLANS
from kimectl.base.sizes import MULTIPROCESSORS, resolve
from kimectl.base.targets import DEFAULT_TARGET, TARGETS
from kimectl.families.table import Choice
from kimectl.ir.node import OPS
from kimectl.ir.ops import Elementwise
from kimectl.passes.pipeline import lower
from kimectl.plan.file import check_plan
from kimectl.plan.launch import argument_bytes
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.selection import Selection
from kimectl.runtime.core.binding import AddressOf, bind_arguments, buffer_addresses, scalar_bytes
from kimectl.spec.load import load_spec
from tests.host.awkward_specs import AWKWARD, random_lines, spec_of
from tests.selections import lower_exactly, selected

pytestmark = pytest.mark.filterwarnings("ignore:.*no tensor-core kernel")


def check_tensor_map(layout, room):
    """The driver's rules for a tensor map, and that the map stays inside its buffer."""
    assert len(layout.extents) == len(layout.strides) + 1 <= 5
    if walk := layout.im2col:
        assert len(layout.box) == 2 and all(1 <= step <= 8 for step in walk.steps)
        assert len(walk.lower) == len(walk.upper) == len(walk.steps) == len(layout.extents) - 2
    else:
        assert len(layout.box) == len(layout.extents)
    assert all(1 <= extent <= 2**32 for extent in layout.extents)
    assert all(stride % 16 == 0 and 0 < stride < 2**40 for stride in layout.strides)
    assert all(1 <= side <= 256 for side in layout.box)
    inner = layout.box[0] * layout.element_bytes
    assert inner % 16 == 0
    assert layout.swizzle in (0, 32, 64, 128)
    assert inner <= (layout.swizzle or inner)
    strides = (layout.element_bytes, *layout.strides)
    last = sum((extent - 1) * stride for extent, stride in zip(layout.extents, strides, strict=True))
    assert last + layout.element_bytes <= room or not room  # nothing reads a map over an empty tensor


def check_launch(launch, sizes, room):
    grid, cluster = resolve(launch.grid, sizes), resolve(launch.cluster, sizes)
    if not math.prod(grid):
        assert 0 in sizes.values()
        return
    assert all(side % part == 0 for side, part in zip(grid, cluster, strict=True))
    for argument, bound in zip(launch.arguments, bind_arguments(launch, sizes), strict=True):
        if not isinstance(bound, AddressOf):
            assert len(bound) == argument_bytes(argument)
        elif bound.layout:
            check_tensor_map(bound.layout, room[bound.buffer])
        else:
            assert bound.buffer in room


def check_launches(plan, most_sizes=130):
    check_plan(plan)
    (program,) = plan.programs
    for bucket in program.buckets:
        assert all(address % 16 == 0 for address in buffer_addresses(bucket, 256, 1 << 40).values())
        room = {slot.weight: slot.bytes for slot in program.slots}
        room |= {each.name: each.bytes for each in (*bucket.buffers, *bucket.fixed, *program.folds)}
        ranges = [{*range(min(size, most_sizes)), size - 1 or 1, size} for size in bucket.dims.values()]
        for combination in itertools.product(*ranges):
            dims = dict(zip(bucket.dims, combination, strict=True))
            room |= {tensor.name: tensor.bytes(dims) for tensor in (*plan.inputs, *plan.outputs)}
            for step, multiprocessors in itertools.product(bucket.steps, (114, 132)):
                check_launch(step.launch, {**dims, MULTIPROCESSORS: multiprocessors}, room)


@pytest.mark.parametrize(
    "ops",
    [ops for ops, _ in AWKWARD.values()] + [random_lines(seed) for seed in range(4)],
    ids=[*AWKWARD, *range(4)],
)
def test_an_awkward_spec_compiles_to_sound_launches(ops):
    spec = spec_of(ops)
    check_launches(assemble_plan(spec, [selected(spec)], {}), most_sizes=10)
    exact = selected(spec, lower_exactly)
    assert all("using Real = f64;" in exact.built[site].kernel.source for site in exact.sites)


@pytest.mark.parametrize("path", sorted(PLANS.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_bundled_spec_has_sound_launches_and_no_spills(path):
    plan = kimectl.compile(path, arch="sm_90a")
    check_launches(plan)
    assert not [kernel.name for kernel in plan.programs[0].kernels if kernel.spill_bytes]


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (3, 127, 129), (130, 50257, 768), (5000, 72, 8)])
def test_every_candidate_obeys_the_limits_of_tma(write_spec, m, n, k):
    spec = load_spec(
        write_spec(dims={"m": [m]}, inputs={"x": ["m", k]}, weights={"w": [n, k]}, ops={"y": "linear(x, w)"})
    )
    selection = Selection(spec, lower(spec), DEFAULT_TARGET)
    site = selection.sites[-1]
    for choice in selection.ranked(site):
        launch = choice.kernel(site.task, DEFAULT_TARGET).launch
        for rows in (1, m):
            stored = selection.lowered.graph.buffers
            room = {name: resolve([each.bytes], {"m": rows})[0] for name, each in stored.items()}
            check_launch(launch, {"m": rows, MULTIPROCESSORS: 132}, room)
        assert math.prod(resolve(launch.grid, {"m": 0, MULTIPROCESSORS: 132})) == 0


def test_a_scalar_that_does_not_fit_is_refused():
    assert scalar_bytes(-2, "i64") == struct.pack("<q", -2)
    for value, ctype in ((2**31, "i32"), (-1, "u32"), (1e39, "f32")):
        with pytest.raises(kimectl.InputError, match=f"does not fit {ctype}"):
            scalar_bytes(value, ctype)


@pytest.mark.parametrize("dtype", ["bf16", "f64"])
def test_every_elementwise_op_compiles(compile_spec, dtype):
    written = {"add": "x + x", "sub": "x - x", "mul": "x * x", "div": "x / x", "neg": "-x"}
    written |= {"less": "x < 1", "less_equal": "x <= 1", "equal": "x == 1", "not_equal": "x != 1"}
    written |= {"both": "(x < 1) & (x > 0)", "either": "(x < 1) | (x > 0)", "where": "where(x < 1, x, 2)"}
    written |= {"cast": "cast(x, f16)", "whole_power": "x ** 3"}
    names = [name for name, op in OPS.items() if isinstance(op, Elementwise)]
    terms = [written.get(name) or f"{name}({', '.join('x' * len(OPS[name].operands))})" for name in names]
    plan = compile_spec(dtype=dtype, inputs={"x": [24]}, ops={"y": " + ".join(f"({each})" for each in terms)})
    (kernel,) = plan.programs[0].kernels
    assert not [name for name in names if f"op::{name}" not in kernel.source.replace("exact_", "")]


def test_no_name_from_a_spec_reaches_the_compiler(compile_spec):
    plan = compile_spec(
        name='zebra */ "#error',
        dims={"zebra_rows": [4]},
        inputs={"zebra_x": ["zebra_rows", 64]},
        weights={"zebra_w": {"shape": [64, 64], "from": "zebra.w"}, "zebra_g": [64]},
        ops={"zebra_h": "linear(rms_norm(zebra_x, zebra_g), zebra_w) + zebra_g", "zebra_y": "-zebra_h"},
    )
    kernels = plan.programs[0].kernels
    assert len(kernels) == 4
    assert not any("zebra" in kernel.source + kernel.ptx + kernel.name for kernel in kernels)


def every_kind_of_line(write_spec, dtype):
    ops = {"y": f"linear(cast(rms_norm(x, g) * 2, {dtype}), w) + x", "z": "y * 2"}
    weights = {"w": [16, 16], "g": [16]}
    return write_spec(dtype=dtype, inputs={"x": [3, 16]}, weights=weights, ops=ops, outputs=list(ops))


@pytest.mark.parametrize(
    ("dtype", "arch"),
    sorted(
        {(str(dtype), "sm_90a") for dtype in set(DType) - {DType.I64, DType.BOOL}}
        | {("bf16", arch) for arch in TARGETS}
    )
    + [("fp8_e4m3", arch) for arch in ("sm_89", "sm_120")],
)
def test_every_dtype_and_target_compiles(write_spec, dtype, arch):
    (program,) = kimectl.compile(every_kind_of_line(write_spec, dtype), arch=arch).programs
    assert (program.arch, len(program.buckets[0].steps)) == (arch, 3)
    assert all(kernel.cubin.startswith(b"\x7fELF") for kernel in program.kernels)


@pytest.mark.parametrize(
    ("line", "weights", "message"),
    [
        ("cast(x, fp8_e4m3)", {}, r"spec.yaml:\d+: the line 'y' needs fp8_e4m3"),
        ("cast(x, fp8_e5m2) + 1", {}, r"spec.yaml:\d+: the line 'y' needs fp8_e5m2"),
        ("x * w", {"w": {"shape": [8], "dtype": "fp8_e4m3"}}, "the weight 'w' needs fp8_e4m3"),
    ],
)
def test_fp8_is_refused_where_the_gpu_lacks_it(write_spec, line, weights, message):
    path = write_spec(inputs={"x": [8]}, weights=weights, ops={"y": line})
    with pytest.raises(kimectl.InputError, match=f"{message}, which sm_80 lacks; FP8 needs sm_89"):
        kimectl.compile(path, arch="sm_80")


def test_a_slow_product_is_reported(write_spec):
    warnings = []
    path = write_spec(dtype="i32", inputs={"x": [8, 8]}, weights={"w": [8, 8]}, ops={"y": "linear(x, w)"})
    kimectl.compile(path, arch="sm_90a", warn=warnings.append)
    assert ["no tensor-core kernel for this i32 linear" in each for each in warnings] == [True]


def test_a_long_spec_writes_each_source_once_and_launches_it_on_each_lines_tensors(write_spec, monkeypatch):
    ops = {f"h{index + 1}": f"linear(h{index}, {'uv'[index % 2]}) + h0" for index in range(2000)}
    weights = {"u": [64, 64], "v": [64, 64]}
    spec = load_spec(write_spec(dims={"t": [4]}, inputs={"h0": ["t", 64]}, weights=weights, ops=ops))
    selection, written, recipe = selected(spec), [], Choice.kernel
    monkeypatch.setattr(Choice, "kernel", lambda *arguments: written.append(1) or recipe(*arguments))
    (bucket,) = assemble_plan(spec, [selection], {}).programs[0].buckets
    assert len(written) == len(selection.sites) == 2
    for site, step in list(zip(selection.chains[0], bucket.steps, strict=True))[::333]:
        assert step.launch == selection.choices[site].kernel(site.task, DEFAULT_TARGET).launch
