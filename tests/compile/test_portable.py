"""The portable family: what it takes on each target, and the instructions that it compiles to."""

from dataclasses import replace

import pytest

from kimectl.base.sizes import evaluate
from kimectl.base.targets import TARGETS
from kimectl.families.table import ranked_choices
from kimectl.nvrtc.toolkit import disassemble
from kimectl.passes.pipeline import lower
from kimectl.spec.check import check_spec
from tests.portable_specs import CASES, FP8_CASES, convolution, linear, selected

PORTABLE_TARGETS = [name for name in TARGETS if not name.endswith("a")]


def product_task(document, arch):
    spec = check_spec(document, "spec")
    (task,) = (task for task in lower(spec, TARGETS[arch]).tasks if task.flops)
    return task, spec.buckets[-1]


def families(task, dims, arch):
    return {choice.family for choice in ranked_choices(task, dims, TARGETS[arch])}


@pytest.mark.parametrize(
    ("arch", "case", "instruction"),
    [
        ("sm_80", "widest tile", "HMMA.16816.F32.BF16"),
        ("sm_80", "f64", "DMMA"),
        ("sm_86", "split, gated", "HMMA.16816.F32"),
        ("sm_86", "int8", "IMMA.16832.U8.S8"),
        ("sm_86", "f64 matmul TN", "DFMA"),
        ("sm_89", "block scales", "QMMA.16832.F32.E4M3.E4M3"),
        ("sm_90", "grouped", "HMMA.16816.F32.BF16"),
        ("sm_90a", "f32", "FFMA"),
        ("sm_100", "tf32", "HMMA.1688.F32.TF32"),
        ("sm_120", "conv2d", "HMMA.16816.F32.BF16"),
    ],
)
def test_it_compiles_to_the_right_instruction_without_spilling(arch, case, instruction):
    selection, site = selected(case, arch)
    kernel = selection.built[site].kernel
    sass = disassemble(kernel.cubin)
    assert (kernel.spill_bytes, kernel.stack_bytes) == (0, 0)
    assert instruction in sass
    assert ("MMA." in sass.replace("HFMA2.MMA", "")) == ("MMA" in instruction)


@pytest.mark.parametrize("arch", PORTABLE_TARGETS)
def test_every_form_has_candidates_that_fit_the_target(arch):
    target = TARGETS[arch]
    for case, (document, _) in CASES.items():
        task, dims = product_task(document, arch)
        lacking = case in FP8_CASES and not target.has_fp8
        assert families(task, dims, arch) == {"plain" if lacking else "portable"}, case
        for choice in ranked_choices(task, dims, target):
            launch = choice.kernel(task, target).launch
            assert launch.shared_bytes <= target.block_shared_bytes, (case, choice)
            assert evaluate(launch.grid[0], dims) > 0 == evaluate(launch.grid[0], {"m": 0}), (case, choice)


def test_hopper_leaves_it_only_the_wide_types():
    found = {
        dtype: "portable"
        in families(*product_task(linear("linear(x, w)", dtype, 64, 64, 64), "sm_90a"), "sm_90a")
        for dtype in ("f16", "bf16", "f32", "f64")
    }
    assert found == {"f16": False, "bf16": False, "f32": True, "f64": True}


@pytest.mark.parametrize(("invariant", "splits"), [(False, {1, 2, 4}), (True, {1})])
def test_a_batch_invariant_product_is_never_split(invariant, splits):
    document = linear("linear(x, w)", "bf16", 16, 4096, 4096) | {"batch_invariant": invariant}
    choices = ranked_choices(*product_task(document, "sm_80"), TARGETS["sm_80"])
    assert {choice.settings.get("split", 1) for choice in choices} == splits


def test_the_reference_never_uses_it():
    task, dims = product_task(linear("linear(x, w)", "f64", 64, 64, 64), "sm_80")
    assert families(replace(task, exact=True), dims, "sm_80") == {"plain"}


def test_it_declines_a_convolution_with_groups():
    document = convolution("bf16", [9, 9], 32, 32, [3, 3], "groups=2")
    document["weights"]["w"][1] = 16
    assert "portable" not in families(*product_task(document, "sm_80"), "sm_80")


@pytest.mark.parametrize(("m", "rows"), [(1, {16}), (4096, {128, 256})])
def test_the_first_choice_suits_the_rows(m, rows):
    task, dims = product_task(linear("linear(x, w)", "bf16", m, 4096, 4096), "sm_80")
    assert ranked_choices(task, dims, TARGETS["sm_80"])[0].settings["tile_m"] in rows
