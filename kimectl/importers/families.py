"""Each encoder's config, as the checked values that its template takes. Defaults are transformers'."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from kimectl.checkpoints.starter import ACTIVATIONS
from kimectl.importers.card import FEATURES, IMAGES, QUESTIONS, SEQUENCES, TOKENS, Generating, Packing
from kimectl.importers.fields import Fields

MOST_LAYERS = 256
_TEXT_HEADS = {
    "Model": FEATURES,
    "ForMaskedLM": FEATURES,
    "ForPreTraining": FEATURES,
    "ForSequenceClassification": SEQUENCES,
    "ForTokenClassification": TOKENS,
    "ForQuestionAnswering": QUESTIONS,
}
_IMAGE_HEADS = {"Model": FEATURES, "ForImageClassification": IMAGES}

_BERT_NAMES = {
    "layers": "encoder.layer",
    "q": "attention.self.query",
    "k": "attention.self.key",
    "v": "attention.self.value",
    "out": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "norm2": "output.LayerNorm",
}
_MPNET_NAMES = _BERT_NAMES | {
    "q": "attention.attn.q",
    "k": "attention.attn.k",
    "v": "attention.attn.v",
    "out": "attention.attn.o",
    "norm1": "attention.LayerNorm",
}
_DISTILBERT_NAMES = {
    "layers": "transformer.layer",
    "q": "attention.q_lin",
    "k": "attention.k_lin",
    "v": "attention.v_lin",
    "out": "attention.out_lin",
    "norm1": "sa_layer_norm",
    "up": "ffn.lin1",
    "down": "ffn.lin2",
    "norm2": "output_layer_norm",
}
_VIT_NAMES = _BERT_NAMES | {
    "q": "attention.attention.query",
    "k": "attention.attention.key",
    "v": "attention.attention.value",
}
# transformers 5 calls them so in memory, and may save them so.
_NEW_VIT_NAMES = {name: f"attention.{name}_proj" for name in "qkv"} | {
    "layers": "layers",
    "out": "attention.o_proj",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}
_TIMM_RESNETS = {
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet26": ("bottleneck", [2, 2, 2, 2]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
    "resnet101": ("bottleneck", [3, 4, 23, 3]),
    "resnet152": ("bottleneck", [3, 8, 36, 3]),
}


@dataclass(frozen=True)
class Network:
    values: Mapping[str, Any]  # for the template
    packing: Packing = field(default_factory=Packing)
    generating: Generating | None = None


@dataclass(frozen=True)
class Family:
    title: str
    template: str
    # From the config, the task, and the names of the tensors under `prefix`.
    read: Callable[[Fields, str, Container[str]], Network]
    classes: str  # how transformers' names for its classes start
    heads: Mapping[str, str]  # how they end, and the task of each
    prefix: str  # of the base model's tensors, in a checkpoint with a head
    landmark: str  # a tensor that shows the prefix and the dtype
    tokenizer: str | None = None  # the class that serves where the folder names none


def read_activation(config: Fields, key: str, default: str) -> str:
    return ACTIVATIONS[config.choice(key, default, ACTIVATIONS)]


def _transformer(
    config: Fields,
    keys: tuple[str, ...] = ("hidden_size", "num_attention_heads", "intermediate_size", "num_hidden_layers"),
    defaults: tuple[int, ...] = (768, 12, 3072, 12),
) -> dict[str, Any]:
    hidden, heads, inner, layers = map(config.size, keys, defaults)
    if hidden % heads:
        raise config.error(keys[1], f"which does not divide the `{keys[0]}` of {hidden}")
    if layers > MOST_LAYERS:
        raise config.error(keys[3], f"past the limit of {MOST_LAYERS}")
    config.refuse(
        is_decoder=False,
        is_causal=False,
        add_cross_attention=False,
        pruned_heads=None,
        head_dim=hidden // heads,
        num_key_value_heads=heads,
    )
    return {"hidden": hidden, "heads": heads, "inner": inner, "layers": layers}


def _post_norm(
    config: Fields, task: str, tensors: Container[str], values: Mapping[str, Any], **packing: int
) -> Network:
    """BERT and its relatives. `summary` is the layer between the first token and a sequence's classifier."""
    config.refuse(position_embedding_type="absolute")
    places = config.size("max_position_embeddings", 512)
    longest = places - packing.get("padding_id", -1) - 1
    if longest < 1:
        raise config.error("max_position_embeddings", "which leaves no position for a token")
    pooler = task == FEATURES and "pooler.dense.weight" in tensors
    first_column = ("pooler_output",) if pooler else ("logits",) if task == SEQUENCES else ()
    return Network(
        {"places": places, "longest": longest, "pooler": pooler, "types": 0, "relative": False, **values},
        Packing(longest, packing.get("padding_id"), packing.get("hole_span"), first_column),
    )


def _bert_values(config: Fields, vocabulary: int) -> dict[str, Any]:
    return _transformer(config) | {
        "vocabulary": config.size("vocab_size", vocabulary),
        "activation": read_activation(config, "hidden_act", "gelu"),
        "eps": config.number("layer_norm_eps", 1e-12),
        "names": _BERT_NAMES,
        "summary": ("classifier.dense", "tanh", "classifier.out_proj"),
    }


def _bert(config: Fields, task: str, tensors: Container[str]) -> Network:
    values = _bert_values(config, 30522) | {
        "types": config.size("type_vocab_size", 2),
        "summary": ("bert.pooler.dense", "tanh", "classifier"),
    }
    return _post_norm(config, task, tensors, values)


def _roberta(config: Fields, task: str, tensors: Container[str]) -> Network:
    vocabulary = 50265 if config.get("model_type") == "roberta" else 30522
    values = _bert_values(config, vocabulary) | {"types": config.size("type_vocab_size", 2)}
    return _post_norm(config, task, tensors, values, padding_id=config.size("pad_token_id", 1, least=0))


def _mpnet(config: Fields, task: str, tensors: Container[str]) -> Network:
    config.refuse(relative_attention_num_buckets=32)
    values = _bert_values(config, 30527) | {"names": _MPNET_NAMES, "relative": True}
    # transformers' code takes 1 for the padding's id, whatever the config says.
    return _post_norm(config, task, tensors, values, padding_id=1, hole_span=0)


def _distilbert(config: Fields, task: str, tensors: Container[str]) -> Network:
    values = _transformer(config, ("dim", "n_heads", "hidden_dim", "n_layers"), (768, 12, 3072, 6))
    config.refuse(
        hidden_size=values["hidden"], num_attention_heads=values["heads"], num_hidden_layers=values["layers"]
    )
    values |= {
        "vocabulary": config.size("vocab_size", 30522),
        "activation": read_activation(config, "activation", "gelu"),
        "eps": 1e-12,
        "names": _DISTILBERT_NAMES,
        "summary": ("pre_classifier", "relu", "classifier"),
    }
    return _post_norm(config, task, tensors, values)


def _modernbert(config: Fields, task: str, tensors: Container[str]) -> Network:
    values = _transformer(config, defaults=(768, 12, 1152, 22))
    window = config.size("local_attention", 128, least=2) // 2
    # Its fine-tunes give this field various values, all of which mean RoPE.
    if config.get("position_embedding_type") not in ("rope", "sans_pos"):
        config.refuse(position_embedding_type="absolute")
    config.refuse(rope_scaling=None, partial_rotary_factor=1, sliding_window=window)
    global_theta = _theta(config, "full_attention", "global_rope_theta", 160000)
    # In transformers 4, null means the global layers' theta.
    local_default = global_theta if "local_rope_theta" in config.data else 10000
    is_global = _global_layers(config, values["layers"])
    values |= {
        "vocabulary": config.size("vocab_size", 50368),
        "activation": read_activation(config, "hidden_activation", "gelu"),
        "eps": config.number("norm_eps", 1e-5),
        "norm_bias": config.flag("norm_bias", False),
        "attention_bias": config.flag("attention_bias", False),
        "mlp_bias": config.flag("mlp_bias", False),
        "window": window,
        "global_theta": global_theta,
        "local_theta": _theta(config, "sliding_attention", "local_rope_theta", local_default),
        "is_global": layer_condition(is_global),
    }
    if task != FEATURES:
        values["head_bias"] = config.flag("classifier_bias", False)
        values["head_activation"] = read_activation(config, "classifier_activation", "gelu")
    if task == SEQUENCES:
        values["pooling"] = config.choice("classifier_pooling", "cls", ("cls", "mean"))
    first_column = ("logits",) if values.get("pooling") == "cls" else ()
    hole_span = None if all(is_global) else window + 1
    return Network(values, Packing(hole_span=hole_span, first_column=first_column))


def _theta(config: Fields, kind: str, old_key: str, default: float) -> float:
    """It is recorded under transformers 4's name, so that a refit compares either spelling with the other."""
    kinds = config.part("rope_parameters")
    kinds.refuse(**dict.fromkeys(kinds.data.keys() - {"full_attention", "sliding_attention"}))
    rope = kinds.part(kind)
    rope.refuse(**dict.fromkeys(rope.data.keys() - {"rope_theta"}, "default"))
    theta = config.taken[old_key] = rope.number("rope_theta", config.number(old_key, default))
    return theta


def _global_layers(config: Fields, layers: int) -> list[bool]:
    period = 1 if config.get("layer_types") else config.unrecorded().size("global_attn_every_n_layers", 3)
    return full_layers(config, [layer % period == 0 for layer in range(layers)])


def full_layers(config: Fields, usual: list[bool]) -> list[bool]:
    """Which layers attend with no window."""
    kinds, layers = ("sliding_attention", "full_attention"), len(usual)
    types = config.get("layer_types", [kinds[each] for each in usual])
    if not isinstance(types, list) or len(types) != layers or not all(each in kinds for each in types):
        raise config.error("layer_types", f"but must be {' or '.join(kinds)} for each of {layers} layers")
    config.taken["layer_types"] = types
    return [each == kinds[1] for each in types]


def layer_condition(holds: list[bool]) -> str:
    """An expression of `layer` that is true for these layers."""
    chosen = [layer for layer, each in enumerate(holds) if each]
    if not chosen:
        return "layer < 0"
    first, count = chosen[0], len(holds)
    if first and chosen == list(range(first, count)):
        return f"layer >= {first}"
    if len(chosen) < count and chosen == list(range(len(chosen))):
        return f"layer < {len(chosen)}"
    for period in range(first + 1, count + 1):
        if chosen == list(range(first, count, period)):
            return f"layer % {period} == {first}"
    if 2 * len(chosen) > count:
        return " and ".join(f"layer != {layer}" for layer, each in enumerate(holds) if not each)
    return " or ".join(f"layer == {layer}" for layer in chosen)


def _vit(config: Fields, task: str, tensors: Container[str]) -> Network:
    values = _transformer(config)
    config.refuse(position_embedding_type="absolute")
    image, patch = config.sizes("image_size", [224, 224], 2), config.sizes("patch_size", [16, 16], 2)
    values |= {
        "activation": read_activation(config, "hidden_act", "gelu"),
        "eps": config.number("layer_norm_eps", 1e-12),
        "channels": config.size("num_channels", 3),
        "image": image,
        "patch": patch,
        "patches": (image[0] // patch[0]) * (image[1] // patch[1]),
        "qkv_bias": config.flag("qkv_bias", True),
        "masks": "embeddings.mask_token" in tensors,
        "names": _NEW_VIT_NAMES if "layers.0.mlp.fc1.weight" in tensors else _VIT_NAMES,
        "pooler": task == FEATURES and "pooler.dense.weight" in tensors,
    }
    if task == FEATURES:
        values["pooled"] = config.size("pooler_output_size", values["hidden"])
        values["pooler_activation"] = read_activation(config, "pooler_act", "tanh")
    return Network(values)


def _stages(kind: str, stem: int, widths: list[int], depths: list[int], first_stride: int) -> list[Any]:
    strides = [first_stride] + [2] * (len(widths) - 1)
    return [
        {"inputs": inputs, "width": width, "depth": depth, "stride": stride}
        | {"narrow": width // 4 if kind == "bottleneck" else 0}
        for inputs, width, depth, stride in zip([stem, *widths[:-1]], widths, depths, strides, strict=True)
    ]


def _resnet(config: Fields, task: str, tensors: Container[str]) -> Network:
    count = len(depths) if isinstance(depths := config.get("depths"), list) else 4
    kind, stem = (
        config.choice("layer_type", "bottleneck", ("basic", "bottleneck")),
        config.size("embedding_size", 64),
    )
    widths = config.sizes("hidden_sizes", [256, 512, 1024, 2048], count)
    depths = config.sizes("depths", [3, 4, 6, 3], count)
    first_stride = 2 if config.flag("downsample_in_first_stage", False) else 1
    values = {
        "timm": False,
        "channels": config.size("num_channels", 3),
        "stem": stem,
        "stages": _stages(kind, stem, widths, depths, first_stride),
        "early_stride": config.flag("downsample_in_bottleneck", False),
        "activation": read_activation(config, "hidden_act", "relu"),
    }
    return Network(values)


def _timm_resnet(config: Fields, task: str, tensors: Container[str]) -> Network:
    kind, depths = _TIMM_RESNETS[config.choice("architecture", None, _TIMM_RESNETS)]
    config.refuse(model_args=None, global_pool="avg")
    channels, *image = config.part("pretrained_cfg").sizes("input_size", [3, 224, 224], 3)
    widths = [(256 if kind == "bottleneck" else 64) << stage for stage in range(4)]
    values = {
        "timm": True,
        "channels": channels,
        "image": image,
        "stem": 64,
        "stages": _stages(kind, 64, widths, depths, 1),
        "early_stride": False,
        "activation": ACTIVATIONS["relu"],
    }
    return Network(values)


def _text(title: str, read: Any, classes: str, prefix: str, tokenizer: str) -> Family:
    landmark = "embeddings.word_embeddings.weight"
    return Family(title, "bert", read, classes, _TEXT_HEADS, prefix, landmark, tokenizer)


# By `model_type`.
ENCODERS = {
    "bert": _text("BERT", _bert, "Bert", "bert.", "Bert"),
    "roberta": _text("RoBERTa", _roberta, "Roberta", "roberta.", "Roberta"),
    "xlm-roberta": _text("XLM-RoBERTa", _roberta, "XLMRoberta", "roberta.", "XLMRoberta"),
    "distilbert": _text("DistilBERT", _distilbert, "DistilBert", "distilbert.", "Bert"),
    "mpnet": _text("MPNet", _mpnet, "MPNet", "mpnet.", "MPNet"),
    "modernbert": Family(
        "ModernBERT",
        "modernbert",
        _modernbert,
        "ModernBert",
        _TEXT_HEADS,
        prefix="model.",
        landmark="embeddings.tok_embeddings.weight",
        tokenizer="PreTrained",
    ),
    "vit": Family(
        "ViT",
        "vit",
        _vit,
        "ViT",
        _IMAGE_HEADS | {"ForMaskedImageModeling": FEATURES},
        prefix="vit.",
        landmark="embeddings.patch_embeddings.projection.weight",
    ),
    "resnet": Family(
        "ResNet",
        "resnet",
        _resnet,
        "ResNet",
        _IMAGE_HEADS,
        prefix="resnet.",
        landmark="embedder.embedder.convolution.weight",
    ),
}
# timm's configs name an `architecture`, and no `model_type`.
TIMM_RESNET = Family("ResNet", "resnet", _timm_resnet, "", {}, prefix="", landmark="conv1.weight")
