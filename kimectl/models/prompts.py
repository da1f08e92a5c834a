"""From a language model's prompts to ids, and from its new ids back to text."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError
from kimectl.importers.card import Generating, read_card
from kimectl.models.batches import OnHost
from kimectl.models.steps import Limits
from kimectl.models.text import listed, open_tokenizer

if TYPE_CHECKING:
    from kimectl.models.chat import ChatTemplate

_UNFINISHED = "\ufffd"  # what decoding gives for the first bytes of a character
_LONGEST_CONTEXT = 8  # tokens
# A text with more characters than this for each position is judged by its start.
_CHARACTERS = 16
_LISTS = (list, tuple)


def as_prompts(given: Any) -> tuple[Sequence[Any], bool]:
    """The prompts, and whether one was given alone: a text, a list of ids or a list of messages."""
    if isinstance(given, str):
        return [given], True
    if not isinstance(given, _LISTS):
        if hasattr(given, "__array__"):
            given = OnHost().read(given, "prompts")
            return ([given], True) if given.ndim < 2 else (given, False)
        if isinstance(given, bytes | Mapping | set) or not isinstance(given, Iterable):
            raise InputError(
                f"a prompt is a text, a list of ids or a list of messages, not {reprlib.repr(given)}"
            )
        given = list(given)
    alone = bool(given) and not isinstance(given[0], _LISTS) and isinstance(given[0], Integral | Mapping)
    return ([given], True) if alone else (given, False)


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, _LISTS) and bool(prompt) and isinstance(prompt[0], Mapping)


def checked_ids(given: Any, name: str, vocabulary: int) -> Array:
    """A copy of them, which may be empty."""
    try:
        ids = np.array(OnHost().read(given, name) if hasattr(given, "__array__") else given)
    except ValueError:
        ids = np.array(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(f"{name} must be a list of ids, not {reprlib.repr(given)}")
    # As unsigned numbers, negative ones are the largest.
    wide = ids.astype(np.int64, copy=False)
    if ids.size and (unsigned := wide.view(np.uint64))[worst := unsigned.argmax()] >= vocabulary:
        raise InputError(f"{name} has the id {ids[worst]}, but the vocabulary is 0 to {vocabulary - 1}")
    return wide


class Prompter:
    """A language model's tokenizer, chat template and stop tokens. A refit replaces them."""

    def __init__(self, name: str, assets: Mapping[str, bytes], limits: Limits) -> None:
        card = read_card(assets)
        assert card and card.generating
        self.assets, self._name, self._card, self._limits = assets, name, card, limits
        self._generating: Generating = card.generating
        self.stop_ids = frozenset(card.generating.stop_ids)

    @cached_property
    def _tokenizer(self) -> Any:
        return open_tokenizer(self._name, self._card, self.assets)

    @cached_property
    def _template(self) -> "ChatTemplate":
        from kimectl.models.chat import ChatTemplate

        if not (source := self._generating.chat_template):
            raise InputError(f"the folder of {self._name} had no chat template; give it plain text")
        return ChatTemplate(self._name, source, self._generating.special_tokens)

    def ids(self, prompt: Any, name: str, variables: Mapping[str, Any] | None) -> Array:
        if is_chat(prompt):
            try:
                text = self._template.render(prompt, variables or {})
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
            prompt = self._encode(text, name, framed=False)
        elif variables:
            raise InputError(f"variables go to the chat template, but {name} is not a list of messages")
        elif isinstance(prompt, str):
            prompt = self._encode(prompt, name, framed=True)
        return checked_ids(prompt, name, self._limits.vocabulary)

    def stops(self, given: Any) -> frozenset[int]:
        """Of ids and tokens' texts. None stands for the folder's."""
        if given is None:
            return self.stop_ids
        items = [given] if isinstance(given, str | bytes) or not isinstance(given, Iterable) else given
        ids = [self._token(each) if isinstance(each, str) else each for each in items]
        return frozenset(checked_ids(ids, "stop", self._limits.vocabulary).tolist() if ids else ())

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def _token(self, text: str) -> int:
        (text,) = listed(text, "stop")
        if (found := self._tokenizer.token_to_id(text)) is not None:
            return int(found)
        # Some tokenizers put a space of its own before a text.
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        if len(ids := [each for each in ids if self._tokenizer.id_to_token(each) != "▁"]) != 1:
            raise InputError(f"stop takes single tokens, but {reprlib.repr(text)} is {len(ids)} of them")
        return int(ids[0])

    def _encode(self, text: str, name: str, framed: bool) -> Any:
        """`framed` adds the tokens that go round a text, which a chat template writes itself."""
        (text,) = listed(text, name)
        tokenizer, longest = self._tokenizer, self._limits.longest
        try:
            start = text[: _CHARACTERS * longest]
            ids = tokenizer.encode(start, add_special_tokens=framed).ids
            if start == text:
                return ids
            if len(ids) <= 2 * longest:
                return tokenizer.encode(text, add_special_tokens=framed).ids
        except Exception as error:  # it has no class of its own
            raise InputError(f"the tokenizer failed on {name}: {error}") from None
        raise InputError(
            f"{name} has over {2 * longest} tokens, but {self._name} has positions for {longest}; shorten it"
        )


class Pieces:
    """The text of ids that come a few at a time. What a token reads as depends on the one before it."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int]) -> None:
        self._decode, self._pending = decode, list[int]()
        tails = (prompt[-count:] for count in range(1, _LONGEST_CONTEXT + 1))
        self._before = next(
            (each for each in tails if (text := decode(each)) and _UNFINISHED not in text), []
        )

    def add(self, ids: Iterable[int], last: bool = False) -> str:
        """Unless they are the `last`, it holds back the ids of a character that is not yet whole."""
        pieces = []
        for each in ids:
            self._pending.append(each)
            if (text := self._text()) and not text.endswith(_UNFINISHED):
                pieces.append(text)
                self._before, self._pending = self._pending, []
        return "".join(pieces) + (self._text() if last and self._pending else "")

    def whole(self, ids: list[int]) -> str:
        """What `add` gives for all of them, mostly sooner."""
        self._pending = ids
        text, self._pending = self._text(), []
        return self.add(ids, last=True) if _UNFINISHED in text else text

    def _text(self) -> str:
        before, text = self._decode(self._before), self._decode(self._before + self._pending)
        return text[len(before) :] if text.startswith(before) else self._decode(self._pending)
