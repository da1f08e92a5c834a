import numpy as np
import pytest

import kimectl
from kimectl import InputError
from kimectl.checkpoints.refit import refit
from kimectl.tensorio.safetensors import write_tensors
from tests.adapters import write_adapter
from tests.gpu.serving_plans import assert_right, captured, compiled, inputs, on_gpu, poisoned, weights

pytest_plugins = ["tests.gpu.serving_fixtures"]

# One weight is stored transposed, one is quantised, and one is part of a fold.
SPEC = """
dtype: f16
dims: {tokens: [64], hidden: 256, inner: 512}
inputs:
  x: [tokens, hidden]
weights:
  gate: {shape: [inner, hidden], from: gate.weight}
  up: {shape: [inner, hidden], from: up.weight, transpose: true}
  down: {shape: [hidden, inner], from: down.weight, quantize: int8}
ops:
  h: silu(linear(x, gate * 0.5)) * linear(x, up)
  y: linear(h, down) + x
"""
LAYERS = {"gate": (512, 256), "up": (512, 256), "down": (256, 512)}
SUMS = """
dtype: f32
inputs: {x: [4]}
weights: {w: [4]}
state: {total: [4]}
ops:
  total: total + x * w
  y: total * 2
"""


def test_adapters_are_swapped_under_a_captured_graph(torch, tmp_path):
    base = weights(SPEC)
    by_source = {f"{name}.weight": array for name, array in base.items()}
    write_tensors(path := tmp_path / "base.safetensors", by_source)
    changes = {
        tmp_path / "all": write_adapter(tmp_path / "all", LAYERS),
        tmp_path / "one": write_adapter(tmp_path / "one", {"up": LAYERS["up"]}, 2),
        None: {},
    }
    write_adapter(tmp_path / "stray", LAYERS | {"elsewhere": (8, 8)})
    given, out = on_gpu(inputs(SPEC, 40)), poisoned(SPEC, 40)
    with kimectl.load(refit(compiled(SPEC), path)) as plan:
        plan(**given, out=out)
        graph = captured(lambda: plan(**given, out=out))
        for source in (path, on_gpu(by_source)):
            for lora, change in changes.items():
                before = out["y"].clone()
                plan.refit(source, lora=lora)
                with pytest.raises(InputError, match="reach no weight"):
                    plan.refit(source, lora=tmp_path / "stray")
                graph.replay()
                wanted = dict(base)
                for name in (key.removesuffix(".weight") for key in change):
                    added = change[f"{name}.weight"]
                    wanted[name] = base[name] + (added.T if name == "up" else added)
                assert_right(SPEC, out, given, wanted)
                assert not torch.equal(out["y"], before)
        plan.refit(path, lora=tmp_path / "all")
        plan.save(tmp_path / "online.kime")
        del graph
    refit(compiled(SPEC), path, lora=tmp_path / "all").save(tmp_path / "offline.kime")
    assert (tmp_path / "online.kime").read_bytes() == (tmp_path / "offline.kime").read_bytes()


def test_no_call_or_replay_meets_stale_state_unnoticed(torch):
    ones = np.ones(4, np.float32)
    x, out = torch.ones(4, device="cuda"), {"y": torch.zeros(4, device="cuda")}
    with kimectl.load(compiled(SUMS)) as plan:
        for gain in (1, 3):
            plan.refit({"w": gain * ones})
            if gain > 1:
                for _ in range(2):
                    with pytest.raises(InputError, match="was refitted"):
                        plan(x=x, out=out)
                plan.reset()
            for _ in range(4):
                plan(x=x, out=out)
            assert out["y"].tolist() == [8 * gain] * 4
        graph = captured(lambda: plan(x=x, out=out))
        with pytest.raises(InputError, match="keep_state=True"):
            plan.refit({"w": 5 * ones})
        graph.replay()
        assert out["y"].tolist() == [30] * 4
        plan.refit({"w": 5 * ones}, keep_state=True)
        graph.replay()
        assert (out["y"].tolist(), plan.refits) == ([40] * 4, 3)
        del graph
