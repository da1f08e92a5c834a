"""From a language model's prompts to ids, and from its new ids back to text."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError, needing_packages
from kimectl.importers.card import Generating, read_card
from kimectl.models.batches import OnHost
from kimectl.models.steps import Limits
from kimectl.models.text import listed, open_tokenizer

if TYPE_CHECKING:
    from kimectl.models.chat import ChatTemplate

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
        self._templates: dict[str, ChatTemplate] = {}  # by their source

    @cached_property
    def _tokenizer(self) -> Any:
        return open_tokenizer(self._name, self._card, self.assets)

    @cached_property
    def _special(self) -> dict[str, int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {token.content: index for index, token in added.items() if token.special}

    def _template(self, has_tools: bool) -> "ChatTemplate":
        with needing_packages("a chat", "jinja2"):
            from kimectl.models.chat import ChatTemplate

        generating = self._generating
        if not (source := (generating.tool_template if has_tools else "") or generating.chat_template):
            raise InputError(f"the folder of {self._name} had no chat template; give it plain text")
        if source not in self._templates:
            self._templates[source] = ChatTemplate(self._name, source, generating.special_tokens)
        return self._templates[source]

    def ids(self, prompt: Any, name: str, variables: Mapping[str, Any] | None) -> Array:
        variables = variables or {}
        if is_chat(prompt):
            try:
                text = self._template(variables.get("tools") is not None).render(prompt, variables)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
            prompt = self._encode(text, name, framed=False)
        elif variables:
            raise InputError(f"variables go to the chat template, but {name} is not a list of messages")
        elif isinstance(prompt, str):
            prompt = self._encode(prompt, name, framed=True)
        return checked_ids(prompt, name, self._limits.vocabulary)

    def stops(self, given: Any) -> tuple[frozenset[int], list[str]]:
        """The ids and the texts that end a result. Texts add to the folder's ids, and ids replace those."""
        if given is None:
            return self.stop_ids, []
        items = [given] if isinstance(given, str | bytes) or not isinstance(given, Iterable) else list(given)
        texts = listed([each for each in items if isinstance(each, str)], "stop")
        others = [each for each in items if not isinstance(each, str)]
        ids = set(checked_ids(others, "stop", self._limits.vocabulary).tolist())
        if not texts:
            return frozenset(ids), []
        special = self._special
        for text in texts:
            if not text:
                raise InputError("stop has an empty text, which would end every result at once")
            if text not in special and (inner := next((each for each in special if each in text), None)):
                raise InputError(
                    f"stop has {reprlib.repr(text)}, but no result's text holds the special token {inner}; "
                    "give that token alone"
                )
        spelled = {special[text] for text in texts if text in special}
        return frozenset(ids or self.stop_ids) | spelled, [text for text in texts if text not in special]

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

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
