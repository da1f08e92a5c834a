"""A folder's tokenizer as one tokenizer.json that gives the ids of transformers' AutoTokenizer.

transformers takes only the vocabulary from the folder's tokenizer.json. The rest comes from the tokenizer's
class and tokenizer_config.json, and where the two disagree, the file is ignored. This is all data, so
compiling does not need the `tokenizers` package.
"""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kimectl.base.errors import InputError
from kimectl.base.files import read_file
from kimectl.importers.card import Tokenizing
from kimectl.importers.fields import LARGEST_FILE, Fields, shown

Document = dict[str, Any]

FILES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "sentencepiece.bpe.model",
    "spiece.model",
    "tokenizer.model",
)

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_ANGLED = dict(zip(_ROLES, ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"), strict=True))
# Each class's special tokens, by its name without "Tokenizer". "PreTrained" takes tokenizer.json as it is.
_SPECIAL = {
    "Bert": {role: f"[{role.upper()}]" for role in _ROLES[2:]},
    "MPNet": _ANGLED | {"unk": "[UNK]"},
    "Roberta": _ANGLED,
    "XLMRoberta": _ANGLED,
    "GPT2": dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>"),
    "Qwen2": dict.fromkeys(("eos", "unk", "pad"), "<|endoftext|>"),
    "Llama": {role: _ANGLED[role] for role in ("bos", "eos", "unk")},
    "Gemma": {role: f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "PreTrained": {},
}
_SAME_AS = {"DistilBert": "Bert", "Electra": "Bert", "TokenizersBackend": "PreTrained"}
# AutoTokenizer gives these types of model their usual class, whatever the folder names.
_INSISTENT = ("mistral", "phi3", "qwen2")
_NEEDING_JSON = ("PreTrained", "XLMRoberta", "Llama", "Gemma")
_QWEN_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Made(NamedTuple):
    settings: Tokenizing
    file: bytes | None = None
    special: Mapping[str, str] = {}  # `bos_token` and the like


def has_tokenizer(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in FILES)


def read_tokenizer(folder: Path, config: Fields, usual_class: str) -> Made:
    """A model is of use without its tokenizer, so one that cannot be made is refused only when text comes."""
    if not has_tokenizer(folder):
        return Made(Tokenizing(f"{folder} has no tokenizer.json, vocab.txt or vocab.json"))
    try:
        return _read(folder, config, usual_class)
    except InputError as error:
        return Made(Tokenizing(str(error)))
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        return Made(Tokenizing(f"the tokenizer's files in {folder} are malformed ({error!r})"))


def _read(folder: Path, config: Fields, usual_class: str) -> Made:
    settings = Fields.of(folder / "tokenizer_config.json", optional=True)
    settings.refuse(auto_map=None, init_inputs=None)
    naming = settings if settings.get("tokenizer_class") else config
    named = str(naming.get("tokenizer_class", usual_class)).removesuffix("Fast").removesuffix("Tokenizer")
    if config.get("model_type") in _INSISTENT:
        named = usual_class
    if (kind := _SAME_AS.get(named, named)) not in _SPECIAL:
        raise naming.error("tokenizer_class", "which kimectl does not implement")
    if kind in _NEEDING_JSON and not os.path.lexists(folder / "tokenizer.json"):
        raise InputError(
            f"{folder} has no tokenizer.json; "
            "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER) adds one"
        )
    saved = Fields.of(folder / "tokenizer.json", optional=True)
    steps = json.dumps([saved.get("pre_tokenizer"), saved.get("decoder")])
    if kind == "Llama" and '"ByteLevel"' in steps:  # as in DeepSeek's folders, which name the wrong class
        kind = "PreTrained"
    if _takes_regex_fix(config, saved) and "{Lu}" not in steps:  # the mark of a pattern that is already fixed
        settings.refuse(fix_mistral_regex=False)
    special, added = _added_tokens(folder, settings, saved, kind)
    document: Document = {"version": "1.0", **saved.data, "truncation": None, "padding": None}
    if kind in ("Bert", "MPNet"):
        document |= _word_pieces(folder, settings, saved, special["unk"])
    elif kind in ("Roberta", "GPT2", "Qwen2"):
        document |= _byte_pairs(folder, settings, saved, kind)
    elif kind in ("Llama", "Gemma"):
        document |= _sentence_pieces(settings, saved, kind, special.get("unk"))
    elif kind == "XLMRoberta":
        document |= _unigrams(settings, saved)
    document["added_tokens"], ids = _numbered(added, document["model"]["vocab"])
    if kind in ("Bert", "MPNet", "Roberta", "XLMRoberta"):
        document["post_processor"] = _framing(kind, settings, special, ids)
    elif not saved.data:
        document["post_processor"] = _asked_framing(settings, special, ids)
    length = settings.get("model_max_length", settings.get("max_len"))
    side = saved.part("truncation").text("direction", "Right").lower()
    inputs = settings.get("model_input_names", ["token_type_ids"] if named in ("Bert", "Electra") else [])
    tokenizing = Tokenizing(
        # transformers writes 1e30 for no limit.
        max_length=int(length) if type(length) in (int, float) and 0 < length < 2**31 else None,
        truncation_side=settings.choice("truncation_side", side, ("left", "right")),
        token_types="token_type_ids" in inputs,
        split_special_tokens=settings.flag("split_special_tokens", False),
    )
    file = json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()
    return Made(tokenizing, file, {f"{role}_token": token for role, token in special.items()})


def _takes_regex_fix(config: Fields, saved: Fields) -> bool:
    """transformers ignores `fix_mistral_regex` in any other folder, and GPTQModel writes it into all."""
    return (
        config.get("model_type") == "mistral"
        and int(str(config.get("transformers_version") or 0).split(".")[0]) < 5
        and len(saved.part("model").get("vocab", ())) > 100_000
    )


def _lines(path: Path) -> list[str]:
    """Tokens may hold the other characters at which `splitlines` cuts."""
    text = read_file(path, LARGEST_FILE, "a vocabulary").decode()
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n")


def _saved_model(saved: Fields, kind: str) -> Fields:
    model = saved.part("model")
    if model.get("type", kind) != kind:
        raise model.error("type", f"but the tokenizer's class needs {kind}")
    return model


def _word_pieces(folder: Path, settings: Fields, saved: Fields, unknown: str) -> Document:
    if saved.data:
        vocabulary = _saved_model(saved, "WordPiece").data["vocab"]
    else:
        vocabulary = {token.rstrip(): index for index, token in enumerate(_lines(folder / "vocab.txt"))}
    accents = None if settings.get("strip_accents") is None else settings.flag("strip_accents", False)
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.flag("tokenize_chinese_chars", True),
            "strip_accents": accents,
            "lowercase": settings.flag("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    }


def _byte_pairs(folder: Path, settings: Fields, saved: Fields, kind: str) -> Document:
    if saved.data:
        vocabulary, merges = (_saved_model(saved, "BPE").data[key] for key in ("vocab", "merges"))
    else:
        vocabulary = Fields.of(folder / "vocab.json").data
        merges = [line for line in _lines(folder / "merges.txt") if line and not line.startswith("#version")]
    prefix = settings.flag("add_prefix_space", False)
    to_bytes = {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True}
    document: Document = {
        "normalizer": None,
        "pre_tokenizer": to_bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
        "decoder": to_bytes,
    }
    if kind == "Qwen2":
        split = {"type": "Split", "pattern": {"Regex": _QWEN_PIECES}, "behavior": "Isolated", "invert": False}
        steps = [split, to_bytes | {"use_regex": False}]
        document |= {
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        }
    return document


def _sentence_pieces(settings: Fields, saved: Fields, kind: str, unknown: str | None) -> Document:
    """SentencePiece's byte pairs, in which "▁" stands for a space."""

    def replacing(old: str, new: str) -> Document:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    model = {key: _saved_model(saved, "BPE").data[key] for key in ("vocab", "merges")}
    model |= {"type": "BPE", "fuse_unk": True, "byte_fallback": True}
    decoders: list[Document] = [replacing("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    document: Document = {"model": model, "decoder": {"type": "Sequence", "decoders": decoders}}
    if kind == "Gemma":
        model["unk_token"] = unknown
        return document | {"normalizer": replacing(" ", "▁"), "pre_tokenizer": None}
    scheme = "always" if settings.flag("legacy", False) else "first"
    if settings.flag("add_prefix_space", True):
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    else:
        scheme = "never"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return document | {"normalizer": None, "pre_tokenizer": spaces}


def _unigrams(settings: Fields, saved: Fields) -> Document:
    normalizer = saved.get("normalizer", {})
    steps = normalizer.get("normalizers", [normalizer])
    scheme = "always" if settings.flag("add_prefix_space", True) else "never"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}
    return {
        "normalizer": next((step for step in steps if step.get("type") == "Precompiled"), None),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "model": {"type": "Unigram", "unk_id": 3, "vocab": _saved_model(saved, "Unigram").data["vocab"]},
    }


def _token(given: str | Document, **flags: bool) -> Document:
    fields = ({"content": given} if isinstance(given, str) else given) | flags
    if not isinstance(fields["content"], str):
        raise ValueError(f"a token is {shown(given)}")
    defaults = {"normalized": not fields.get("special")}
    return {"content": fields["content"]} | {
        flag: bool(fields.get(flag, defaults.get(flag))) for flag in _FLAGS
    }


def _added_tokens(
    folder: Path, settings: Fields, saved: Fields, kind: str
) -> tuple[dict[str, str], list[Document]]:
    """The special tokens by role, and all the tokens that are matched whole, in the order of their ids."""
    named = {f"{role}_token": token for role, token in _SPECIAL[kind].items()} | dict(settings.data)
    is_old = "added_tokens_decoder" not in settings.data
    if is_old:
        named |= Fields.of(folder / "special_tokens_map.json", optional=True).data
    extra = named.get("extra_special_tokens") or named.get("additional_special_tokens") or []
    roles = {role: named[f"{role}_token"] for role in _ROLES if named.get(f"{role}_token")}
    roles |= {
        key.removesuffix("_token"): token
        for key, token in named.items()
        if key.endswith("_token") and token and isinstance(token, str)
    }
    special = {role: _token(token, special=True) for role, token in roles.items()}
    if kind == "MPNet" and isinstance(roles["mask"], str):
        special["mask"]["lstrip"] = True
    others = [_token(token, special=True) for token in (extra.values() if isinstance(extra, dict) else extra)]
    texts = {token["content"] for token in (*special.values(), *others)}

    listed = {token["id"]: _token(token) for token in saved.get("added_tokens", [])}
    if is_old:
        loose = Fields.of(folder / "added_tokens.json", optional=True).data
        listed = {index: _token(text, special=text in texts) for text, index in loose.items()} | listed
    else:
        decoder = {
            int(index): _token(token) for index, token in settings.data["added_tokens_decoder"].items()
        }
        listed = (listed if kind == "PreTrained" else {}) | decoder
    by_text: dict[str, Document] = {}
    for token in (*(listed[index] for index in sorted(listed)), *special.values(), *others):
        by_text.setdefault(token["content"], token)
    if kind == "Qwen2":  # it adds them again, with no flags
        by_text |= {text: _token(text, special=True) for text in texts}
    elif kind != "PreTrained":
        by_text |= {
            each["content"]: by_text[each["content"]] | {"special": True} for each in special.values()
        }
    return {role: token["content"] for role, token in special.items()}, list(by_text.values())


def _numbered(tokens: Iterable[Document], vocabulary: Any) -> tuple[list[Document], dict[str, int]]:
    """A token that the vocabulary lacks takes the next id, as it does when `tokenizers` reads the file."""
    pairs = (
        vocabulary.items() if isinstance(vocabulary, dict) else ((v[0], i) for i, v in enumerate(vocabulary))
    )
    ids = dict(pairs)
    return [{"id": ids.setdefault(token["content"], len(ids)), **token} for token in tokens], ids


def _framing(kind: str, settings: Fields, special: dict[str, str], ids: dict[str, int]) -> Document:
    """The tokens that go round a text or a pair."""
    first, last = (special[role] for role in (("bos", "eos") if kind == "XLMRoberta" else ("cls", "sep")))
    tokens = {"cls": [first, ids[first]], "sep": [last, ids[last]]}
    if kind == "Bert":
        return {"type": "BertProcessing", **tokens}
    prefix = kind == "Roberta" and settings.flag("add_prefix_space", False)
    return {
        "type": "RobertaProcessing",
        "trim_offsets": kind == "Roberta",
        "add_prefix_space": prefix,
    } | tokens


def _asked_framing(settings: Fields, special: dict[str, str], ids: dict[str, int]) -> Document:
    """That of a decoder's tokenizer with no tokenizer.json, which otherwise decides."""
    asked = {role: special[role] for role in special if settings.get(f"add_{role}_token") is True}

    def framed(text: str, type_id: int) -> list[Document]:
        before, after = (
            [{"SpecialToken": {"id": asked[role], "type_id": type_id}}] if role in asked else []
            for role in ("bos", "eos")
        )
        return [*before, {"Sequence": {"id": text, "type_id": type_id}}, *after]

    return {
        "type": "TemplateProcessing",
        "single": framed("A", 0),
        "pair": framed("A", 0) + framed("B", 1),
        "special_tokens": {
            each: {"id": each, "ids": [ids[each]], "tokens": [each]} for each in asked.values()
        },
    }
