"""Each family of decoders' kernels against transformers, in prefill and in cached steps."""

import pytest

import kimectl
from tests.decoder_folders import assert_steps_accurate, seeded_decoder
from tests.gpu.test_models import in_parallel

YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 128}
CONFIGS = {
    "Qwen3": {"rope_parameters": YARN},
    "Qwen3Moe": {"mlp_only_layers": [0], "head_dim": 64, "norm_topk_prob": True},
    "Phi3": {"partial_rotary_factor": 0.75},
}


@pytest.mark.parametrize(
    ("dtype", "families"),
    [("bf16", "Llama Qwen3 Gemma2"), ("f16", "Mistral Qwen2 Phi3 Qwen3Moe"), ("f32", "GPT2")],
    ids=["bf16", "f16", "f32"],
)
def test_each_family_is_as_accurate_as_transformers(dtype, families, tmp_path):
    originals = {
        name: seeded_decoder(tmp_path / name, name, **CONFIGS.get(name, {})) for name in families.split()
    }

    def build(name):
        return kimectl.compile(tmp_path / name, dtype=dtype, dims={"tokens": [8, 128], "sequences": 128})

    for original, plan in zip(originals.values(), in_parallel(build, originals), strict=True):
        with kimectl.load(plan) as loaded:
            assert_steps_accurate(loaded, original, dtype, "cuda")
