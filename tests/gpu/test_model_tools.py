"""The commands on a whole model's folder and plan, the torch peer on its ops, and its calls at new sizes."""

import json

import numpy as np
import pytest

import kimectl
from kimectl.spec.check import check_spec
from kimectl.verify.reference import DeviceReference
from kimectl.verify.tools import DeviceTools
from tests.gpu.test_models import on_gpu, same
from tests.gpu.test_peers import assert_replays
from tests.model_folders import TEXTS, add_modules, assert_accurate, batch_for, model_of, seeded

PACKED = {
    "dtype": "f16",
    "inputs": {
        "ids": {"shape": [96], "dtype": "i64"},
        "positions": {"shape": [96], "dtype": "i64"},
        "ends": {"shape": [3], "dtype": "i32"},
    },
    "weights": {"words": [50, 384]},
    "ops": {
        "x": "reshape(embedding(ids, words), [96, 6, 64])",
        "q": "rope(x[:, :2], positions)",
        "a": "attention(q, x[:, 2:4], x[:, 4:], ends=ends, window=20)",
        "pooled": "mean(reshape(a, [96, 128]), ends=ends)",
    },
    "outputs": ["a", "pooled"],
}


@pytest.mark.lengthy
def test_a_text_models_commands_and_calls(tmp_path, cli):
    """Importing transformers takes each process long, so one test checks them all."""
    original = seeded(folder := tmp_path / "tiny", "BertModel", num_hidden_layers=1)
    original.half().save_pretrained(folder)
    add_modules(folder, "Normalize")
    kimectl.compile(folder, dims={"tokens": 128}).save(plan := tmp_path / "tiny.kime")

    with kimectl.load_model(plan) as model:
        for lengths in ((1,), (77,), (20,) * 3, (50,) * 5, (9, 0, 30), (100, 3, 120)):
            batch = batch_for(original, lengths)
            assert same(model(**on_gpu(batch)), model(**batch)), lengths
            ids = batch["input_ids"]
            assert same(model(input_ids=ids.cuda().int()), model(input_ids=ids)), lengths

    done = cli("run", plan, "--text", TEXTS[0], "--text", TEXTS[1], "--json")
    found = [each["embedding"] for each in json.loads(done.stdout)]
    np.testing.assert_allclose(found, model_of(folder).embed(TEXTS[:2]), atol=3e-3)

    done = cli("bench", folder, "--serving", "--json", "serving.json")
    assert done.returncode == 0, done.stderr
    costs = {
        each["name"]: each["us"] for each in json.loads((tmp_path / "serving.json").read_text())["costs"]
    }
    assert {"call with out=, new buffers", "enqueue from C, new buffers and size"} <= costs.keys()
    assert all(0 < us < np.inf for us in costs.values())

    done = cli("gate", plan, folder, "--max-slowdown", "50%", "--max-processes", 6)
    assert done.returncode == 0 and "cases measured" in done.stderr, done.stdout + done.stderr


def test_an_image_model_at_any_batch_of_its_bucket(tmp_path):
    for architecture in ("ViTModel", "ResNetModel"):
        original = seeded(tmp_path / architecture, architecture)
        plan = kimectl.compile(tmp_path / architecture, dtype="f16", dims={"batch": 16})
        batch = batch_for(original, [1] * 16)
        with kimectl.load_model(plan) as model:
            assert_accurate(whole := model(**on_gpu(batch)), original, batch, "f16", "cuda")
            pixels = batch["pixel_values"].cuda()
            for count in (1, 7, 15):
                model(pixel_values=pixels * np.nan)  # which the rows past the true ones then hold
                found = model(pixel_values=pixels[:count])
                assert same(found, {name: each[:count] for name, each in whole.items()}), (plan.name, count)


def test_the_torch_peer_on_lookups_and_attention(monkeypatch):
    import torch

    from kimectl.bench.peers.pytorch import TorchPeer

    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", False)  # to have it restored
    tools = DeviceTools()
    reference = DeviceReference(tools, check_spec(PACKED, "packed"), {})
    assert_replays(tools, TorchPeer(tools, compiled=False).side(reference, 1))
