"""From texts to ids, and from logits back to labels and pieces of the text."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError, MachineError
from kimectl.importers.card import TOKENIZER, Card

Texts = str | Iterable[str]
Found = dict[str, Any]

_LONGEST_ANSWER = 30  # tokens


def listed(texts: Texts, name: str) -> list[str]:
    items = [texts] if isinstance(texts, str | bytes) or not isinstance(texts, Iterable) else list(texts)
    for item in items:
        if not isinstance(item, str):
            raise InputError(f"{name} takes a string or a list of strings, not {reprlib.repr(item)}")
        try:
            item.encode()
        except UnicodeEncodeError:
            raise InputError(f"the text {reprlib.repr(item)} is not valid Unicode") from None
    return items


def open_tokenizer(name: str, card: Card, assets: Mapping[str, bytes]) -> Any:
    if TOKENIZER not in assets:
        raise InputError(f"{name} has no tokenizer, so it takes only ids: {card.tokenizing.absent}")
    try:
        import tokenizers
    except ImportError:
        raise MachineError("texts need the tokenizers package; run: pip install 'tokenizers<1'") from None
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(assets[TOKENIZER])
    except Exception as error:  # it has no class of its own
        raise InputError(f"the tokenizer of {name} cannot be read: {error}") from None
    tokenizer.encode_special_tokens = card.tokenizing.split_special_tokens
    return tokenizer


class Tokenizer:
    def __init__(self, name: str, card: Card, assets: Mapping[str, bytes]) -> None:
        self._tokenizer = tokenizer = open_tokenizer(name, card, assets)
        if card.sentences.lower_case:
            from tokenizers import normalizers

            steps = [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
            tokenizer.normalizer = normalizers.Sequence(steps)
        limits = card.sentences.max_length or card.tokenizing.max_length, card.packing.longest
        self.max_length = min(filter(None, limits))
        tokenizer.enable_truncation(self.max_length, direction=card.tokenizing.truncation_side)

    def encode(self, texts: Sequence[str], pairs: Sequence[str] | None = None) -> list[Any]:
        """An encoding that was truncated has `overflowing`."""
        if pairs is not None and len(pairs) != len(texts):
            raise InputError(f"there are {len(texts)} texts, but {len(pairs)} to pair them with")
        try:
            return list(
                self._tokenizer.encode_batch(texts if pairs is None else [*zip(texts, pairs, strict=True)])
            )
        except Exception as error:
            raise InputError(f"the tokenizer failed: {error}") from None


def scores_of(logits: Array, function: str) -> Array:
    values = logits.astype(np.float64)
    if function == "softmax":
        return np.asarray(np.exp(values - np.logaddexp.reduce(values, axis=-1, keepdims=True)))
    return np.exp(-np.logaddexp(0, -values)) if function == "sigmoid" else values


def ranked(scores: Array, labels: Sequence[str]) -> list[Found]:
    order = np.argsort(-scores, kind="stable")
    return [{"label": labels[index], "score": float(scores[index])} for index in order]


def _words(encoding: Any) -> Iterator[tuple[int, int, int]]:
    """Each one's first token, and its start and end in the text."""
    tokens: dict[int, list[int]] = {}
    for index, word in enumerate(encoding.word_ids):
        if word is not None:
            tokens.setdefault(word, []).append(index)
    offsets = encoding.offsets
    return ((each[0], offsets[each[0]][0], offsets[each[-1]][1]) for each in tokens.values())


def _piece(text: str, start: int, end: int, score: float) -> Found:
    """Some tokenizers count the space before a word as part of it."""
    start = end - len(text[start:end].lstrip())
    return {"text": text[start:end], "start": start, "end": end, "score": score}


def entities(text: str, encoding: Any, logits: Array, labels: Sequence[str]) -> list[Found]:
    """A word has its first token's label. It joins the word before if its label says that it goes on."""
    scores, groups, last = scores_of(logits, "softmax"), [], ""
    for token, start, end in _words(encoding):
        label = labels[int(scores[token].argmax())]
        place, kind = (
            label.split("-", 1) if label[:2] in ("B-", "I-", "E-", "L-", "S-", "U-") else ("B", label)
        )
        if not (place in "IEL" and kind == last):
            groups.append((kind, list[tuple[int, int, float]]()))
        groups[-1][1].append((start, end, scores[token].max()))
        last = kind if place in "BI" else ""
    return [
        {"label": kind} | _piece(text, words[0][0], words[-1][1], float(np.mean([word[2] for word in words])))
        for kind, words in groups
        if kind != "O"
    ]


def best_answer(context: str, encoding: Any, start_logits: Array, end_logits: Array) -> Found:
    inside = np.flatnonzero([part == 1 for part in encoding.sequence_ids])
    if not len(inside):
        return _piece(context, 0, 0, 0.0)
    # The first token takes part in the softmax: that is where a model points if there is no answer.
    starts, ends = (scores_of(each[[0, *inside]], "softmax")[1:] for each in (start_logits, end_logits))
    spans = np.tril(np.triu(np.outer(starts, ends)), _LONGEST_ANSWER - 1)
    first, last = np.unravel_index(spans.argmax(), spans.shape)
    offsets = encoding.offsets
    return _piece(context, offsets[inside[first]][0], offsets[inside[last]][1], float(spans[first, last]))
