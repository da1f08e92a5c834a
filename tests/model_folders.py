"""Seeded checkpoints that transformers writes, and comparisons of a model's outputs with its own."""

import copy
import json
import os
import string
from pathlib import Path

import numpy as np

import kimectl
from kimectl.build.sources import read_source
from kimectl.plan.model import Bucket, Plan, Program

# How much further from f32 than transformers, in the same 16-bit type, a model may be.
ERROR_RATIO = 1.25
F32_ERROR = 2e-5

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_letters, ".", "?"]
WORDS += [f"##{letter}" for letter in string.ascii_letters]
TEXTS = ["A cat sleeps on the warm roof.", "Why?", "", "Plans load with no compiler", "x"]

_SIZES = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96, "num_hidden_layers": 2}
_TEXT = _SIZES | {"vocab_size": len(WORDS), "max_position_embeddings": 160}
_SPECIAL_IDS = {"pad_token_id": 0} | dict.fromkeys(("bos_token_id", "cls_token_id"), 2)
_SPECIAL_IDS |= dict.fromkeys(("eos_token_id", "sep_token_id"), 3)
CONFIGS = {
    "Bert": _TEXT,
    "Roberta": _TEXT | {"type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "XLMRoberta": _TEXT,
    "MPNet": _TEXT,
    "DistilBert": {"dim": 64, "n_heads": 2, "hidden_dim": 96, "n_layers": 2, "vocab_size": len(WORDS)},
    "ModernBert": _TEXT | _SPECIAL_IDS | {"num_hidden_layers": 4, "local_attention": 16},
    "ViT": _SIZES | {"image_size": 32, "patch_size": 8},
    "ResNet": {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 2]},
}


def seed_weights(model, seed=0):
    """Activations stay near 1, and every bias, gain and statistic matters."""
    import torch

    generator = torch.Generator(model.device).manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator, device=tensor.device)
        if tensor.ndim == 1:
            tensor.copy_(0.1 * noise + name.endswith(("weight", "running_var")))
        elif ("embeddings" in name and "projection" not in name) or "relative" in name:
            tensor.copy_(noise)
        else:
            tensor.copy_(noise * tensor[0].numel() ** -0.5)
    return model.eval()


def seeded(folder, architecture, seed=0, **config):
    """Saves a small model of one of transformers' classes, with a tokenizer if it reads text."""
    import transformers

    transformers.logging.disable_progress_bar()
    kind = getattr(transformers, architecture)
    family = kind.config_class.__name__.removesuffix("Config")
    labels = {"num_labels": 24} if "Classification" in architecture and "id2label" not in config else {}
    model = seed_weights(kind(kind.config_class(**CONFIGS[family] | labels | config)), seed)
    model.save_pretrained(folder)
    if "vocab_size" in CONFIGS[family]:
        Path(folder, "vocab.txt").write_text("\n".join(WORDS) + "\n")
        write_json(Path(folder, "tokenizer_config.json"), tokenizer_class="BertTokenizer")
    else:
        write_json(Path(folder, "preprocessor_config.json"), size={"shortest_edge": 32})
    return model


def write_json(path, **fields):
    """Adds the fields to those that the file has."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def add_modules(folder, *kinds, **pooling):
    """Makes it a sentence-transformers model: a Pooling, and then `kinds`."""
    modules = [("Transformer", ""), *((kind, f"{i}_{kind}") for i, kind in enumerate(("Pooling", *kinds), 1))]
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in modules]
    Path(folder, "modules.json").write_text(json.dumps(listed))
    write_json(Path(folder, "1_Pooling/config.json"), **pooling or {"pooling_mode_mean_tokens": True})


def downloaded(name):
    if name == MINILM and (path := os.environ.get("KIMECTL_TEST_MODEL")):
        return Path(path)
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "vocab.txt", "merges.txt", "model.safetensors"]
    return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["onnx/*", "openvino/*"]))


def plan_of(folder, dtype="f32", weights=None, **dims):
    """As `kimectl.compile` gives it, but with no kernels."""
    source = read_source(folder, print, dims, dtype=dtype).with_weights(weights, print)
    spec = source.spec
    program = Program("sm_90a", (), (), tuple(Bucket(sizes, (), (), 0, 0) for sizes in spec.buckets))
    return Plan(
        spec.name,
        spec.document,
        spec.inputs,
        spec.outputs,
        spec.weights,
        (program,),
        source.values(),
        source.assets,
        state=spec.state,
        state_dims=spec.state_dims,
    )


def model_of(folder, dtype="f32", **dims):
    return kimectl.load_model(plan_of(folder, dtype, **dims), device="cpu")


def batch_for(model, lengths=(120, 1, 37, 64, 5, 90), seed=0):
    """Padded on the right. For an image model, as many images."""
    import torch

    generator, config = torch.Generator().manual_seed(seed), model.config
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 32)
        height, width = (size, size) if isinstance(size, int) else size
        return {"pixel_values": torch.randn(len(lengths), 3, height, width, generator=generator)}
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(5, config.vocab_size, mask.shape, generator=generator)
    batch = {"input_ids": ids.where(mask.bool(), config.pad_token_id), "attention_mask": mask}
    if getattr(config, "type_vocab_size", 1) > 1:
        batch["token_type_ids"] = torch.randint(2, mask.shape, generator=generator)
    return batch


def outputs_of(model, batch, dtype="f32", device="cpu"):
    import torch

    kind = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[dtype]
    converted = copy.deepcopy(model).to(device)
    # As from_pretrained does, this leaves rotary frequencies in f32.
    for tensor in converted.state_dict(keep_vars=True).values():
        tensor.data = tensor.data.to(kind) if tensor.is_floating_point() else tensor.data
    given = {name: x.to(device, kind if x.is_floating_point() else None) for name, x in batch.items()}
    with torch.no_grad():
        return dict(converted(**given))


def relative_error(found, wanted, mask=None):
    """Over the real tokens, where there is a row for each."""
    assert tuple(found.shape) == tuple(wanted.shape)
    found, wanted = (
        each.astype(np.float64) if isinstance(each, np.ndarray) else each.double().cpu().numpy()
        for each in (found, wanted)
    )
    if mask is not None and found.shape[:2] == tuple(mask.shape):
        found, wanted = (each[mask.bool().cpu().numpy()] for each in (found, wanted))
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def assert_accurate(found, model, batch, dtype="f32", device="cpu"):
    """`found` has each of transformers' outputs, and is as close to f32 as the dtype should be."""
    exact, mask = outputs_of(model, batch), batch.get("attention_mask")
    peer = None if dtype == "f32" else outputs_of(model, batch, dtype, device)
    assert exact.keys() == found.keys() - {"sentence_embedding"}
    for name, wanted in exact.items():
        allowed = ERROR_RATIO * relative_error(peer[name], wanted, mask) if peer else F32_ERROR
        error = relative_error(found[name], wanted, mask)
        assert error <= allowed, f"{type(model).__name__}'s {name} is off by {error:.3g}, not {allowed:.3g}"
