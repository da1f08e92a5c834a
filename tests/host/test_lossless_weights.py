"""To all but the device, a lossless weight is a plain bf16 one."""

import re

import numpy as np
import pytest

from kimectl import InputError
from kimectl.base.files import KERNELS
from kimectl.base.sizes import evaluate
from kimectl.base.tensors import CELL_BYTES, SLOT_TABLE_BYTES
from kimectl.passes.pipeline import lower
from kimectl.spec.load import spec_from_dict
from tests.lossless_cases import BF16, every_pattern, lossless, product
from tests.perf.exponents import escapes, spills, trained


def test_only_the_device_holds_fewer_bytes():
    spec = spec_from_dict(product(100, 200, [1]))
    (weight,), (operand,) = spec.weights, lower(spec).graph.weights
    assert (weight.held, weight.bytes, weight.quantization) == (weight, 100 * 200 * 2, None)
    assert (operand.layout, evaluate(operand.bytes, {})) == (
        "lossless",
        SLOT_TABLE_BYTES + 128 * 256 * 49 // 32,
    )
    (task,) = lower(spec_from_dict(product(64, 1024, [1]))).tasks
    assert evaluate(task.bytes, {"m": 1}) == 64 * 1024 * 12.25 / 8 + 2 * (1024 + 64)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (lossless(8, 8) | {"dtype": "f16"}, "only bf16 weights can be lossless, and this one is f16"),
        (lossless(8, 128, group=128), "takes no `group`"),
        (lossless(128), "only a matrix or a stack"),
        (lossless(1 << 16, 1 << 15), "at most 16,777,215 groups"),
    ],
)
def test_what_cannot_be_lossless_is_refused(weight, message):
    with pytest.raises(InputError, match=message):
        spec_from_dict(product(8, 8, [1]) | {"weights": {"w": weight}})


def test_it_is_shared_only_with_its_like():
    source = {"from": "a"}
    weights = {"w": lossless(8, 8) | source, "same": lossless(8, 8) | source}
    weights |= {"turned": lossless(8, 8, transpose=True) | source, "plain": {"shape": [8, 8]} | source}
    spec = spec_from_dict(
        product(8, 8, [1], " + ".join(f"linear(x, {each})" for each in weights), weights=weights)
    )
    assert [(each.name, each.aliases) for each in spec.weights] == [
        ("w", ("same",)),
        ("turned", ()),
        ("plain", ()),
    ]


def test_the_kernels_and_the_runtime_agree_on_a_slots_table():
    sizes = dict(re.findall(r"(\w+) = (\d+)\b", (KERNELS / "common/lossless.cuh").read_text()))
    assert (4 * int(sizes["CELL_WORDS"]), int(sizes["SLOT_CELLS"]) * CELL_BYTES) == (
        CELL_BYTES,
        SLOT_TABLE_BYTES,
    )


def test_drawn_weights_escape_as_often_as_a_trained_models():
    counts = escapes(trained((1024, 4096)))
    assert 0.008 < np.mean(counts > 0) < 0.012 and counts.max() <= 2


def test_zeros_never_escape_and_an_outlier_spills_no_group():
    w = trained((3, 128))
    w[0], w[1, ::2], w[2, 5] = 0, -0.0, 3000
    assert (escapes(w[:2]).tolist(), spills(w)) == ([0, 0], 0)
    assert spills(np.full((1, 128), np.inf, BF16)) == 1


def test_the_tests_patterns_take_every_way():
    w = every_pattern()
    assert len(np.unique(w.view(np.uint16))) == 1 << 16
    assert np.bincount(escapes(w).clip(max=3)).min() > 256
