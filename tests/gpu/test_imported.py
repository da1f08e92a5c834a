"""Exported models' kernels in f16, against PyTorch in f32."""

import pytest

import kimectl
from tests.exported_cases import exported, randn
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


@pytest.mark.parametrize("is_added", [True, False])
def test_a_moderate_fill_gives_the_models_result(is_added):
    def attend(q, k, v, mask):
        scores = q @ k.mT
        return (scores + ~mask * -1e9 if is_added else scores.masked_fill(~mask, -1e9)).softmax(-1) @ v

    q, k, v = (randn(3, 8, 16, seed=seed) for seed in range(3))
    q[0], k[0, :5] = 1, -1e9  # these visible scores are lower than the fill
    mask = (torch.arange(8) < torch.tensor([[5], [0], [3]]))[:, None]
    with kimectl.load(kimectl.compile(exported(attend, q, k, v, mask))) as plan:
        got = plan(q=q.numpy(), k=k.numpy(), v=v.numpy(), mask=mask.numpy())
    assert_close(got, attend(q, k, v, mask), 1e-5)


def test_an_exported_model_is_tuned_and_locked(tmp_path):
    layers = torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64)
    module, x = torch.nn.Sequential(*layers).cuda().half(), torch.randn(32, 64).cuda().half()
    program, lock = torch.export.export(module, (x,)), tmp_path / "model.lock"
    kimectl.compile(program, tune=True, lock=lock)
    plan = kimectl.compile(program, lock=lock, warn=pytest.fail)
    assert all(step.tuned for step in plan.programs[0].buckets[0].steps)
    with kimectl.load(plan) as loaded:
        found = loaded({plan.inputs[0].name: x})
    assert_close(as_array(found.cpu()), module.float()(x.float()).detach().cpu(), 6e-3, "y")
