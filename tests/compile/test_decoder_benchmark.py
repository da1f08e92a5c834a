"""The decoders' benchmark, on its tiny model and the CPU."""

import pytest

from kimectl.base.errors import CheckError
from kimectl.build.builder import Builder
from tests.model_folders import relative_error
from tests.perf.decoders import CASES, MODELS, build_plan
from tests.perf.decoding import Sides

torch, transformers = map(pytest.importorskip, ("torch", "transformers"))


@pytest.mark.parametrize("tied", [False, True])
def test_the_peer_is_transformers_llama(tied):
    from tests.perf.llama import Llama

    config = MODELS["tiny"] | {"tie_word_embeddings": tied}
    config["rope_scaling"] = config["rope_scaling"] | {"original_max_position_embeddings": 64}
    peer, ids = Llama(config, "cpu"), torch.randint(512, (2, 40), generator=torch.manual_seed(0))
    original = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))
    assert original.load_state_dict(peer.named, strict=False) == (["lm_head.weight"] if tied else [], [])
    wanted = original(ids).logits.detach()
    assert relative_error(peer.logits(ids, 40, torch.float32, {}), wanted) < 1e-5

    caches, last = peer.caches(2, 40), ids[:, -1:].clone()
    assert relative_error(peer.step(ids.clone(), caches, 0, "eager")(), wanted[:, -1]) < 0.02
    for each in (each for cache in caches for each in cache):
        each[:, :, -1] = torch.nan
    assert relative_error(logits := peer.step(last, caches, 39, "eager")(), wanted[:, -1]) < 0.02
    assert last[:, 0].equal(logits.argmax(-1))


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoders")
    with Builder(print, arch="sm_90a") as builder:
        build_plan("tiny-batch:int4", folder, builder).save(folder / "tiny.kime")
    return folder / "tiny.kime"


def test_a_plan_is_timed_only_if_its_logits_are_right(plan):
    with torch.no_grad():  # to have it restored
        sides, case = Sides(MODELS["tiny"], "cpu"), CASES["tiny-batch"]
        result = sides.race(case, plan, ["eager"], rounds=1, unchecked=False)
        assert result["ratio"] == result["peer µs"] / result["µs"] > 0
        assert 0.5 < result["error over eager's"] < 1.25
        sides.llama.config = sides.llama.config | {"rope_theta": 10000.0}
        with pytest.raises(CheckError, match="errors over eager's"):
            sides.race(case, plan, [], rounds=1, unchecked=False)
