import pytest

from kimectl.base.dtypes import DType
from kimectl.base.sizes import evaluate
from kimectl.base.targets import TARGETS
from kimectl.passes.pipeline import lower
from tests.documents import typed
from tests.host.product_specs import (
    CASES,
    E4M3,
    GATED_GROUPS,
    SCALED,
    Case,
    document,
    grouped,
    matmul,
    narrow,
    ragged,
)
from tests.host.test_passes import check_fits_one_kernel, check_passes
from tests.selections import lower_exactly


def layouts(spec, lowering=lower):
    lowered = lowering(spec)
    return {each.buffer: each.layout for task in lowered.tasks for each in task.operands}


@pytest.mark.parametrize("name", CASES)
def test_a_product_keeps_its_value_in_few_launches(name):
    case = CASES[name]
    spec = case.spec
    assert len(lower(spec).tasks) == case.launches
    check_passes(spec, case.sizes[-1 if len(case.sizes) == 1 else 1])


@pytest.mark.parametrize(
    ("name", "weight", "layout", "size"),
    [
        ("fp8: odd K", "w", "tiled", 67 * 256),
        ("fp8: experts", "w", "stacked", 5 * 136 * 256),
        ("matmul: tf32 linear", "w", "tiled", 131 * 128 * 4),
        ("matmul: weight as [K, N]", "w", "padded", 136 * 192 * 2),
        ("matmul: weight as [N, K]", "v", "tiled", 131 * 192 * 2),
        ("grouped: f32", "w", "dense", 5 * 67 * 44 * 4),
        ("grouped: ragged", "w4", "tiled", 131 * 128 * 2),
    ],
)
def test_a_weight_is_held_as_its_product_reads_it(name, weight, layout, size):
    stored = lower(CASES[name].spec).graph.buffers[weight]
    assert (stored.layout, stored.bytes) == (layout, size)


def test_an_8_bit_weight_is_transposed_once_and_not_by_each_call():
    lowered = lower(CASES["fp8: weight as [K, N]"].spec)
    assert [str(task.op) for task in (*lowered.folds, *lowered.tasks)] == ["transpose", "linear"]
    assert len(lowered.folds) == 1


@pytest.mark.parametrize(
    ("name", "arch", "copied"),
    [
        ("tf32 nn", "sm_90a", []),
        ("tf32 tt", "sm_90a", []),
        ("tf32 tn, copying a", "sm_90a", ["a"]),
        ("tf32 tn, copying b", "sm_90a", ["b"]),
        ("tf32 nn", "sm_80", ["b"]),
        ("tf32 tt", "sm_80", ["a"]),
        ("tf32 tn, copying a", "sm_80", ["a", "b"]),
    ],
)
def test_only_hopper_reads_a_tf32_operand_across_k(name, arch, copied):
    *copies, _ = lower(CASES[f"matmul: {name}"].spec, TARGETS[arch]).tasks
    assert [source for task in copies for source in task.reads] == copied


def test_a_ragged_list_is_all_tiled_or_not_at_all():
    spec = ragged(40, ((8, 16), (24, 8)))
    spec["ops"] = {"z": "w0 * 2", **spec["ops"]}
    found = layouts(Case(spec | {"outputs": ["y", "z"]}).spec)
    assert found["w0"] == found["w1"] == "dense"


def test_cublaslt_needs_weights_in_rows():
    spec = document("linear(x, w)", {"x": [8, 64]}, {"w": [64, 64]})
    assert [layouts(Case(spec | {"cublaslt": each}).spec)["w"] for each in (False, True)] == [
        "tiled",
        "dense",
    ]


@pytest.mark.parametrize(
    ("spec", "real"),
    [
        (narrow(SCALED, "i8", "i8", 8, 16, 16), DType.F32),
        (narrow("cast(linear(x, w), i32)", "i8", "i8", 8, 16, 16), DType.F64),
        (narrow("cast(linear(x, w), f64)", "i8", "i8", 8, 16, 16), DType.F64),
        (narrow(SCALED, "i32", "i32", 8, 16, 16), DType.F64),
        (grouped(GATED_GROUPS, 8, 4, 16, 16), DType.F32),
    ],
)
def test_arithmetic_is_f64_only_where_f32_would_lose_an_integer(spec, real):
    assert lower(Case(spec).spec).tasks[-1].real is real


@pytest.mark.parametrize(
    ("spec", "flops", "least"),
    [
        (matmul("tn", 8, 16, 32, batches=((3,), ())), 2 * 3 * 8 * 16 * 32, 2 * (3 * 256 + 512 + 3 * 128)),
        (narrow("linear(x, w)", E4M3, E4M3, 8, 16, 32), 2 * 8 * 16 * 32, 256 + 512 + 2 * 128),
        # Three rows read about three of the ten experts.
        (grouped(GATED_GROUPS, 3, 10, 16, 32), 4 * 3 * 16 * 32, 2 * (96 + 2 * 3 * 512 + 16 + 48) + 40),
        (ragged(4, ((8, 16), (24, 8))), 2 * 4 * (128 + 192) // 2, 2 * (64 + 128 + 192 + 24 + 96) + 8),
    ],
)
def test_a_task_counts_its_work(spec, flops, least):
    checked = Case(spec).spec
    (task,) = lower(checked).tasks
    assert [evaluate(size, checked.buckets[0]) for size in (task.flops, task.bytes)] == [flops, least]


@pytest.mark.parametrize("experts", [1, 8, 128, 1024])
def test_a_grouped_task_counts_the_experts_that_a_random_routing_reads(experts):
    (task,) = lower(Case(grouped("grouped_linear(x, w, ends)", 2**20, experts, 8, 8)).spec).tasks
    for rows in (0, 1, 5, experts, 3 * experts, 2**20):
        counted = (evaluate(task.bytes, {"m": rows}) - 32 * rows - 4 * experts) / 128
        expected = experts * (1 - (1 - 1 / experts) ** rows)
        assert 0.95 * expected <= counted < expected + 1


@pytest.mark.parametrize(
    ("line", "arch", "ops"),
    [
        ("linear(x, w) * linear(x, v)", "sm_80", ["dequantize", "dequantize", "linear"]),
        ("linear(x, w) + w", "sm_90a", ["dequantize", "linear"]),
        ("linear(w, x)", "sm_90a", ["dequantize", "linear"]),
        ("x @ w", "sm_90a", ["dequantize", "matmul"]),
        ("w.T * 2", "sm_90a", ["dequantize", "transpose"]),
        ("grouped_linear(x, experts, ends)", "sm_80", ["dequantize", "grouped_linear"]),
    ],
)
def test_a_quantised_weight_is_expanded_for_a_reader_that_cannot_decode_it(line, arch, ops):
    shapes = {"w": [128, 128], "v": [128, 128], "experts": [4, 128, 128]}
    weights = {name: {"shape": shape, "quantize": "int4"} for name, shape in shapes.items()}
    spec = Case(document(line, {"x": [128, 128], "ends": typed("i32", 4)}, weights)).spec
    fast, exact = lower(spec, TARGETS[arch]), lower_exactly(spec, TARGETS[arch])
    assert ([str(task.op) for task in fast.tasks], fast.folds) == (ops, ())
    assert [task.output for task in exact.tasks] == [task.output for task in fast.tasks]
    assert not any(each.quantization for task in exact.tasks for each in task.operands)
    for task in (*fast.tasks, *exact.tasks):
        check_fits_one_kernel(task)
