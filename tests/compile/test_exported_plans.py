"""Plans of exported programs: compiling, saving, refitting, and the spec as a file."""

import numpy as np
import pytest

import kimectl
from kimectl.tensorio.safetensors import write_tensors
from tests.exported_cases import exported, nn, randn, torch
from tests.imported_checks import assert_close
from tests.imported_models import seeded


class Model(nn.Module):
    """It has tied weights, a batch norm, work on weights, an unused parameter and an unsaved buffer."""

    def __init__(self, table=16):
        super().__init__()
        self.words, self.head = nn.Embedding(32, 16), nn.Linear(16, 32)
        self.head.weight, self.head.spare = self.words.weight, nn.Parameter(torch.zeros(3))
        self.norm, self.gain = nn.BatchNorm1d(16), nn.Parameter(torch.zeros(16))
        self.register_buffer("places", randn(table, 16, seed=5), persistent=False)

    def forward(self, ids):
        x = self.words(ids) + self.places[ids.flip(0)]
        return self.head(self.norm(x) * (1 + self.gain))


IDS = torch.tensor([3, 1, 15, 0])


def saved(model, path):
    """As safetensors are, with each tied weight once."""
    tensors = {name: each.numpy() for name, each in model.state_dict().items() if name != "head.weight"}
    write_tensors(path, tensors)
    return path


def assert_runs(plan, model):
    assert_close(plan(ids=IDS.numpy()), model(IDS))


@pytest.mark.parametrize("table", [16, 2000])
def test_a_plan_holds_its_own_weights_and_refits_from_the_model(table, tmp_path):
    first, second, third = (seeded(Model(table), seed) for seed in range(3))
    built, wanted = kimectl.compile(exported(first, IDS)), first(IDS)
    assert [each.source for each in built.weights if "weight" in each.source] == [
        "words.weight",
        "norm.weight",
    ]
    first.gain.data += 1
    built.save(tmp_path / "model.kime")
    plan = kimectl.load(tmp_path / "model.kime", device="cpu")
    assert_close(plan(ids=IDS.numpy()), wanted)
    plan.refit(second.state_dict())
    assert_runs(plan, second)
    plan.refit(saved(third, tmp_path / "third.safetensors"))
    assert_runs(plan, third)


def test_the_text_of_a_spec_gives_the_same_plan(tmp_path):
    model = seeded(Model())
    program, path = exported(model, IDS), tmp_path / "model.yaml"
    path.write_text(kimectl.spec_text(program))
    plan = kimectl.compile(path, weights=saved(model, tmp_path / "model.safetensors"))
    assert plan.key == kimectl.compile(program).key
    assert_runs(kimectl.load(plan, device="cpu"), model)


def test_a_large_unsaved_buffer_reaches_the_text_of_a_spec_as_the_error_says(tmp_path):
    model, path, weights = seeded(Model(2000)), tmp_path / "model.yaml", tmp_path / "model.safetensors"
    path.write_text(kimectl.spec_text(exported(model, IDS)))
    with pytest.raises(kimectl.InputError, match=r"'places'.*add the tensor to the checkpoint") as refused:
        kimectl.compile(path, weights=saved(model, weights))
    model.register_buffer(str(refused.value).split("'")[-2], model.places)
    assert_runs(kimectl.load(kimectl.compile(path, weights=saved(model, weights)), device="cpu"), model)


def test_a_dynamic_model_compiles_in_16_bits():
    layer, x = seeded(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)), randn(3, 7, 64)
    program = exported(layer, randn(2, 5, 64), dynamic=True)
    plan = kimectl.load(kimectl.compile(program, dims={"batch": 4, "length": 16}, dtype="f16"), device="cpu")
    assert_close(plan(src=x.numpy().astype(np.float16)), layer(x), 2e-3)
