"""sentence-transformers' modules: the steps after the transformer, and how texts are prepared."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kimectl.base.errors import InputError
from kimectl.checkpoints.starter import ACTIVATIONS
from kimectl.importers.card import FEATURES, SEQUENCES, Sentences
from kimectl.importers.fields import Fields, read_json, shown

# The old flag of each mode, in the order in which their results are joined.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_TORCH_ACTIVATIONS = {
    "torch.nn.modules.linear.Identity": "{0}",
    **{
        f"torch.nn.modules.activation.{name}": ACTIVATIONS[name.lower()]
        for name in ("Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
    },
}
_OLD_NAMES = ("bert", "roberta", "distilbert", "xlm-roberta")
_SETTINGS = "config_sentence_transformers.json"
_EMBEDDING = "sentence_embedding"


@dataclass
class Modules:
    task: str | None = None  # None leaves it to the config
    settings: Sentences = field(default_factory=Sentences)
    modes: list[str] = field(default_factory=list)
    steps: list[dict[str, Any]] = field(default_factory=list)  # after the pooling, for the template
    maths: dict[str, Any] = field(default_factory=dict)


def read_modules(folder: Path) -> Modules:
    if not os.path.lexists(path := folder / "modules.json"):
        return Modules()
    if not isinstance(listed := read_json(path), list):
        raise InputError(f"{path} holds {shown(listed)}, not a list of modules")
    entries = [Fields(f"{path}: module {index}", entry) for index, entry in enumerate(listed)]
    kinds = list(map(_kind, entries))
    if not re.fullmatch("Transformer( Pooling( Dense| Normalize)*)?", " ".join(kinds)):
        raise InputError(
            f"{path} lists {', '.join(kinds) or 'nothing'}; kimectl implements a Transformer, "
            "a Pooling, and then any Dense and Normalize modules"
        )
    entries[0].refuse(path="")
    files = (folder / f"sentence_{name}_config.json" for name in _OLD_NAMES)
    transformer = Fields.of(next(filter(os.path.lexists, files), folder / "sentence_bert_config.json"), True)
    task = transformer.choice("transformer_task", FEATURES, (FEATURES, SEQUENCES))
    modules, pools_prompt = Modules(task), True
    for entry, kind in zip(entries[1:], kinds[1:], strict=True):
        if task != FEATURES:
            raise transformer.error("transformer_task", f"which cannot go with a {kind} module")
        if not re.fullmatch(r"\w[\w-]*", name := entry.text("path", ""), re.ASCII):
            raise entry.error("path", "but must be the plain name of a folder beside it")
        config = Fields.of(folder / name / "config.json", optional=kind == "Normalize")
        config.refuse(module_input_name=_EMBEDDING, module_output_name=_EMBEDDING, use_residual=False)
        if kind == "Pooling":
            pools_prompt = config.unrecorded().flag("include_prompt", True)
            modules.modes = _modes(config)
            config.taken = {"pooling_mode": modules.modes}
        else:
            modules.steps.append({"kind": kind, "folder": name} | (_dense(config) if kind == "Dense" else {}))
        modules.maths |= {f"{key} of {name}": value for key, value in config.taken.items()}
    if task == FEATURES:
        modules.maths = {"modules": kinds} | modules.maths
    modules.settings = _settings(transformer, Fields.of(folder / _SETTINGS, optional=True), pools_prompt)
    return modules


def _kind(entry: Fields) -> str:
    """The classes have moved between the library's versions."""
    package, _, kind = entry.text("type", "").rpartition(".")
    if package.partition(".")[0] != "sentence_transformers" or "sparse" in package:
        raise entry.error("type", f"a {kind} that is not sentence-transformers' own; kimectl runs no code")
    return kind


def _modes(config: Fields) -> list[str]:
    if (modes := config.get("pooling_mode")) is None:
        config.refuse(
            **{key: False for key in config.data if key.startswith("pooling_") and key not in _MODES.values()}
        )
        return [mode for mode, key in _MODES.items() if config.flag(key, False)] or ["mean"]
    modes = modes if isinstance(modes, list) else [modes]
    if not modes or not all(isinstance(mode, str) and mode in _MODES for mode in modes):
        raise config.error("pooling_mode", f"which kimectl does not implement; it has {', '.join(_MODES)}")
    return modes


def _dense(config: Fields) -> dict[str, Any]:
    activation = config.choice("activation_function", "torch.nn.modules.activation.Tanh", _TORCH_ACTIVATIONS)
    return {
        "inputs": config.size("in_features"),
        "outputs": config.size("out_features"),
        "bias": config.flag("bias", True),
        "activation": _TORCH_ACTIVATIONS[activation],
    }


def _settings(transformer: Fields, model: Fields, pools_prompt: bool) -> Sentences:
    transformer.refuse(
        **dict.fromkeys(("model_args", "tokenizer_args", "config_args", "tokenizer_name_or_path")),
        **dict.fromkeys(("model_kwargs", "processor_kwargs", "config_kwargs", "processing_kwargs")),
        **dict.fromkeys(("query_length", "document_length", "query_expansion")),
    )
    if transformer.taken["transformer_task"] == FEATURES:
        transformer.part("modality_config").part("text").refuse(
            method="forward", method_output_name="last_hidden_state"
        )
    listed = model.part("prompts")
    prompts = {name: listed.text(name, "") for name in listed.data}
    default = prompts[model.choice(name, None, prompts)] if model.get(name := "default_prompt_name") else ""
    if default and not pools_prompt:
        raise model.error(name, "and pooling with `include_prompt` false, which kimectl does not implement")
    return Sentences(
        max_length=transformer.size("max_seq_length") if transformer.get("max_seq_length") else None,
        lower_case=transformer.flag("do_lower_case", False),
        prompts=prompts,
        default_prompt=default,
        pools_prompt=pools_prompt,
        width=model.size("truncate_dim") if model.get("truncate_dim") else None,
    )


def reranker_scores(folder: Path, config: Fields) -> str | None:
    """What a cross-encoder applies to its logits, if it says so in one of the places that it has had."""
    known = {"torch.nn.modules.linear.Identity": "none", "torch.nn.modules.activation.Sigmoid": "sigmoid"}
    for fields, key in (
        (Fields.of(folder / _SETTINGS, optional=True), "activation_fn"),
        (config.part("sentence_transformers"), "activation_fn"),
        (config.unrecorded(), "sbert_ce_default_activation_function"),
    ):
        if fields.get(key):
            return known[fields.choice(key, None, known)]
    return None
