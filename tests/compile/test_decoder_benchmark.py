"""The decoders' benchmark, on its tiny model and the CPU."""

import pytest

from tests.model_folders import relative_error
from tests.perf.decoders import MODELS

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
