"""ONNX's own node tests on the NumPy reference."""

import re
from dataclasses import replace

import pytest

onnx = pytest.importorskip("onnx")

from kimectl.importers.onnx.ops import TRANSLATIONS  # noqa: E402
from kimectl.importers.traced import maths  # noqa: E402
from tests.onnx_cases import cases, outcome, published, tables  # noqa: E402


def test_none_is_wrong_most_run_the_rest_are_refused_by_name_and_the_manual_says_so():
    outcomes = [outcome(case) for case in cases()]
    assert {each.case.name: each.fault for each in outcomes if each.fault} == {}
    claimed = [each for each in outcomes if each.case.is_claimed]
    assert len(claimed) > 1000
    assert sum(not each.refusal for each in claimed) >= 0.9 * len(claimed)
    assert [each.case.name for each in outcomes if each.refusal and not each.reasons] == []

    found, stated = tables(outcomes), published()[1]
    if not stated.startswith(f"onnx {onnx.__version__} "):  # which has other cases
        found, stated = (
            re.findall(r"^\| `\w+`|^In the domain.*", each, re.MULTILINE) for each in (found, stated)
        )
    assert found == stated, "run: python -m tests.onnx_cases"


def _transposes_nothing(call):
    call.ignore("transA", "transB", "alpha", "beta", 2)
    return maths.matmul(call[0], call[1])


def _ignores_alpha(call):
    call.ignore("alpha")
    return maths.elementwise("leaky_relu", call[0])


@pytest.mark.parametrize(
    ("name", "translation", "fault"),
    [
        ("test_leakyrelu", _ignores_alpha, "y has"),
        ("test_gemm_default_vector_bias", _transposes_nothing, "y has"),
        ("test_exp", lambda call: maths.elementwise("exp", call[0]) * 1.002, "y has"),
        ("test_equal", lambda call: call[0] - call[1], "z is int32"),
        ("test_relu", lambda call: call[0].shape[9], "do not fit the op"),
        ("test_relu", lambda call: call.nothing, "AttributeError"),
    ],
)
def test_the_harness_notices_a_wrong_translation(name, translation, fault, monkeypatch):
    (case,) = (each for each in cases() if each.name == name)
    assert outcome(replace(case)).fault is None
    monkeypatch.setitem(TRANSLATIONS, ("", case.op), translation)
    assert fault in outcome(replace(case)).fault
