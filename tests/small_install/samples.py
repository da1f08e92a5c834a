"""The files that uses.py reads: stored plans, and two tiny models that are written without torch."""

import shutil
from pathlib import Path

import numpy as np

from kimectl.tensorio.safetensors import write_tensors
from tests.adapters import write_adapter
from tests.decoder_folders import DECODERS, VOCABULARY, add_byte_tokenizer
from tests.model_folders import CONFIGS, WORDS, add_modules, plan_of, write_json

GOLDEN = Path(__file__).parents[1] / "golden"


def write_model(folder, seed, shapes, **config):
    random = np.random.default_rng(seed)
    write_json(folder / "config.json", **config)
    tensors = {
        name: random.normal(len(shape) == 1, shape[-1] ** -0.5, shape) for name, shape in shapes.items()
    }
    write_tensors(folder / "model.safetensors", {name: np.float32(each) for name, each in tensors.items()})


def write_encoder(folder, seed):
    config = CONFIGS["Bert"] | {"num_hidden_layers": 1, "type_vocab_size": 2}
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    layer = {f"attention.self.{name}": (hidden, hidden) for name in ("query", "key", "value")}
    layer |= {"attention.output.dense": (hidden, hidden), "attention.output.LayerNorm": (hidden,)}
    layer |= {"intermediate.dense": (inner, hidden), "output.dense": (hidden, inner)}
    layer |= {"output.LayerNorm": (hidden,)}
    modules = {f"encoder.layer.0.{name}": shape for name, shape in layer.items()}
    modules |= {"embeddings.LayerNorm": (hidden,)}
    tables = {"word": len(WORDS), "position": config["max_position_embeddings"], "token_type": 2}
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    shapes |= {f"embeddings.{name}_embeddings.weight": (rows, hidden) for name, rows in tables.items()}
    write_model(folder, seed, shapes, model_type="bert", architectures=["BertModel"], **config)
    (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n")
    write_json(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    add_modules(folder)


def write_decoder(folder, seed):
    """Its window makes `load_model` read its spec."""
    config = DECODERS["Mistral"] | {"num_hidden_layers": 1, "num_key_value_heads": 4}
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    layer = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")}
    layer |= {"mlp.down_proj": (hidden, inner)}
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
    modules = {f"model.layers.0.{name}": shape for name, shape in layer.items()} | {"model.norm": (hidden,)}
    modules |= dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, hidden))
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    write_model(folder, seed, shapes, model_type="mistral", architectures=["MistralForCausalLM"], **config)
    add_byte_tokenizer(folder)


def write_samples(folder):
    shutil.copytree(GOLDEN, folder / "golden")
    for name, write in (("encoder", write_encoder), ("decoder", write_decoder)):
        write(folder / name, seed=0)
        write(folder / f"{name}-tuned", seed=1)
        plan_of(folder / name, "bf16").save(folder / f"{name}.kime")
    hidden = CONFIGS["Bert"]["hidden_size"]
    write_adapter(folder / "adapter", {"encoder.layer.0.attention.self.value": (hidden, hidden)})
