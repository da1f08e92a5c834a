"""Exported models' kernels in f16, against PyTorch in f32."""

import pytest

import kimectl
from tests.imported_checks import as_array, assert_close
from tests.imported_models import MODELS, build, by_name, seeded, torch


def compare(case, plan, inputs):
    got = by_name(plan({name: x.half() if x.is_floating_point() else x for name, x in inputs.items()}))
    wanted = by_name(case.expected(inputs))
    for array, (name, tensor) in zip(got.values(), wanted.items(), strict=True):
        assert_close(as_array(array.cpu()), tensor.cpu(), 6e-3, name)


@pytest.mark.parametrize("name", [*MODELS, "bert_eager"])
def test_a_model_matches_torch_before_and_after_a_refit(name):
    case = build(name)
    case.module.cuda()
    dims = {"batch": [4], **({"length": [40]} if case.length else {})}
    with kimectl.load(kimectl.compile(case.export(dynamic=True), dims=dims, dtype="f16")) as plan:
        inputs = case.inputs(3, 33)
        if name in ("t5_encoder", "bert_eager"):  # whose fully padded texts attend to all keys alike
            inputs["attention_mask"][1] = 0
        # PyTorch's fused attention on a GPU has rules of its own for those.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            compare(case, plan, inputs)
            plan.refit(seeded(case.module, seed=7).state_dict())
            compare(case, plan, case.inputs(1, 9))
