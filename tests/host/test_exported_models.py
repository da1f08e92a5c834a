"""Whole models from torch.export, on the reference, against PyTorch."""

import pytest

from kimectl.build.sources import read_source
from tests.imported_checks import assert_close, launches, results
from tests.imported_models import EAGER, MODELS, build, by_name

# In f16: the most launches, and the most of those that are elementwise work alone.
LAUNCHES = {
    "resnet50": (26, 0),
    "mobilenet_v3": (74, 9),
    "efficientnet_b0": (32, 4),
    "convnext_tiny": (21, 0),
    "whisper_encoder": (18, 0),
    "dinov2": (18, 1),
    "t5_encoder": (20, 5),
    "bert": (17, 1),
    "llama": (22, 6),
    "whisper_encoder_eager": (18, 0),
    "bert_eager": (18, 1),
    "llama_eager": (24, 8),
}


def compare(case, imported, inputs, error):
    wanted, got = by_name(case.expected(inputs)), results(imported, inputs)
    assert list(got) == list(wanted)
    for name, tensor in wanted.items():
        assert_close(got[name], tensor, error, name)


@pytest.mark.parametrize("name", [*MODELS, *EAGER])
def test_a_model_matches_at_other_sizes_in_f32_and_f16(name):
    case = build(name)
    program = case.export(dynamic=True)
    exact, narrow = (read_source(program, pytest.fail, dtype=each).imported for each in (None, "f16"))
    for batch, length in (1, 5), (3, 40):
        inputs = case.inputs(batch, length)
        if batch > 1 and "attention_mask" in inputs:  # one text is all padding, and one is padded on the left
            inputs["attention_mask"][1], inputs["attention_mask"][2, :3] = 0, 0
        compare(case, exact, inputs, 3e-6)
    compare(case, narrow, inputs, 3e-3)
    tasks = launches(narrow.spec)
    assert len(tasks) <= LAUNCHES[name][0] and sum(not task.op for task in tasks) <= LAUNCHES[name][1]


@pytest.mark.parametrize("name", ["t5_encoder", "llama_eager"])
def test_a_mask_that_would_be_a_huge_bias_stays_a_mask_and_still_matches(name):
    case = build(name)
    imported = read_source(case.export(dynamic=True, longest=2100), pytest.fail).imported
    inputs = case.inputs(3, 9)
    inputs["attention_mask"][1], inputs["attention_mask"][2, :3] = 0, 0
    assert "mask=" in imported.text
    compare(case, imported, inputs, 3e-6)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_in_16_bits_matches_at_a_fixed_batch_of_one(name):
    case = build(name)
    case.module.bfloat16()
    imported, inputs = read_source(case.export(batch=1), pytest.fail).imported, case.inputs(1)
    assert {str(each.dtype) for each in imported.spec.outputs} == {"bf16"}
    assert len(launches(imported.spec)) <= LAUNCHES[name][0]
    case.module.float()
    compare(
        case, imported, {key: x.float() if x.is_floating_point() else x for key, x in inputs.items()}, 2e-2
    )
