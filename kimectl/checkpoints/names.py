"""The spellings that one tensor's name has in different checkpoints."""

import hashlib
import re
from collections.abc import Collection, Iterable

from kimectl.base.dtypes import Array
from kimectl.checkpoints.config import ModelConfig
from kimectl.tensorio.mapped import as_bytes

# torch.compile, activation checkpointing and FSDP put these before the names of the module that they wrap.
_TOOLS = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# Attributes that hold a whole model, inside DistributedDataParallel, PEFT or a model with a head.
_WRAPPERS = frozenset(
    ("_orig_mod", "module", "model", "base_model", "transformer", "backbone", "net", "network", "")
) | {"bert", "roberta", "distilbert", "deberta", "electra", "gpt_neox", "vit"}
_OTHER_LEAVES = {"weight": "gamma", "gamma": "weight", "bias": "beta", "beta": "bias"}

_HEADS = (
    "lm_head.weight",
    "lm_head.decoder.weight",
    "cls.predictions.decoder.weight",
    "embed_out.weight",
    "proj_out.weight",
    "vocab_projector.weight",
)
_EMBEDDINGS = (
    "embed_tokens.weight",
    "encoder.embed_tokens.weight",
    "decoder.embed_tokens.weight",
    "embeddings.word_embeddings.weight",
    "word_embeddings.weight",
    "embed_in.weight",
    "wte.weight",
)
# With `tie_word_embeddings`, each name stands for the tensors of the first group that is present.
_TIES: dict[str, tuple[tuple[str, ...], ...]] = {
    **dict.fromkeys(_HEADS, (("shared.weight",), _EMBEDDINGS)),
    **dict.fromkeys(_EMBEDDINGS, (("shared.weight",), _HEADS)),
    "cls.predictions.decoder.bias": (("cls.predictions.bias",),),
    "lm_head.decoder.bias": (("lm_head.bias",),),
}
_TIED_ENDS = (*_TIES, "shared.weight", "cls.predictions.bias", "lm_head.bias")


def constant_name(values: Array) -> str:
    """The `from:` of a model's constant that is too large for a spec, and so is held as a weight."""
    digest = hashlib.sha256(f"{values.dtype.name} {values.shape}".encode())
    digest.update(as_bytes(values))
    return f"constant_{digest.hexdigest()[:16]}"


def is_constant(name: str) -> bool:
    """No checkpoint need have such a tensor, and a refit keeps it."""
    return name.startswith("constant_") and bool(re.fullmatch(r"constant_[0-9a-f]{16}", name))


def without_tools(name: str) -> str:
    return _TOOLS.sub("", name) if "_mod" in name else name


def without_wrappers(name: str, *more: str) -> str:
    first, dot, rest = name.partition(".")
    while dot and (first in _WRAPPERS or first in more):
        name = rest
        first, dot, rest = name.partition(".")
    return name


def without_numbers(name: str) -> str:
    """The same for every layer and expert."""
    return re.sub(r"(?<![^.])[0-9]+(?![^.])", "0", name)


def wraps_model(prefix: str, config: ModelConfig) -> bool:
    """Whether a prefix says nothing of which part of a model is meant."""
    return not (without_wrappers(prefix) and without_wrappers(prefix, config.model_type))


def other_spelling(name: str) -> str | None:
    """Older checkpoints call a norm's weight and bias `gamma` and `beta`."""
    layer, dot, leaf = name.rpartition(".")
    return layer + dot + _OTHER_LEAVES[leaf] if leaf in _OTHER_LEAVES else None


def tied_name(name: str, names: Iterable[str], config: ModelConfig) -> str | None:
    """The one tensor that a model's head and its embedding share, if it is stored under the other's name."""
    if not (name.endswith(_TIED_ENDS) and config.ties_embeddings):
        return None
    wrappers = (config.model_type, "language_model")
    roles = {each: without_wrappers(each, *wrappers) for each in names if each.endswith(_TIED_ENDS)}
    if (role := without_wrappers(name, *wrappers)) in roles.values():
        return None
    for group in _TIES.get(role, ()):
        if found := [each for each in roles if roles[each] in group]:
            return found[0] if len(found) == 1 else None
    return None


def respelling(name: str, names: Iterable[str]) -> str:
    """The tail of a message, if one of `names` is `name` but for a slip of the fingers.

    Names that are merely alike, such as q_proj and k_proj or two layers, are other tensors of the same shape.
    """
    words = re.split(r"[._]", name)
    for other in names:
        if abs(len(other) - len(name)) < 2 and len(others := re.split(r"[._]", other)) == len(words):
            differing = [pair for pair in zip(words, others, strict=True) if pair[0] != pair[1]]
            if other != name and len(differing) < 2 and all(_is_slip(*pair) for pair in differing):
                return f"; did you mean {other!r}?"
    return ""


def _is_slip(first: str, second: str) -> bool:
    short, long = sorted((first.lower(), second.lower()), key=len)
    if short == long:
        return True
    if len(long) < 4 or short[:1] != long[0] or not (short + long).isalpha():
        return False
    return sorted(short) == sorted(long) or short in (long[:at] + long[at + 1 :] for at in range(len(long)))


def neighbourhood(name: str, names: Collection[str], prefix: str = "") -> str:
    """The tail of a message: what there is where `name` parts from all of `names`."""
    words = name.split(".")
    for count in reversed(range(len(words))):
        stem = "".join(f"{word}." for word in words[:count])
        if below := {each[len(stem) :].partition(".")[0] for each in names if each.startswith(stem)}:
            place = f"under {prefix + stem!r}" if prefix + stem else "at the top"
            return f"; {place} there is {listing(sorted(below, key=natural_order))}"
    return f"; nothing starts with {prefix!r}" if prefix else ""


def natural_order(name: str) -> str:
    """A key that sorts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def listing(names: Collection[str]) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown if len(shown) <= 6 else [*shown[:4], "...", shown[-1]])
