"""A value of a spec's document together with its place, and the ways to read one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError, suggest
from kimectl.spec import limits
from kimectl.spec.spellings import read_dtype

_IDENTIFIER = re.compile(rf"[A-Za-z_][A-Za-z0-9_]{{0,{limits.NAME_CHARACTERS - 1}}}")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class NumberedDict(dict[str, object]):
    """A mapping from a file, with the line of each key."""

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}


class NumberedList(list[object]):
    """A list from a file, with the line of each index."""

    def __init__(self) -> None:
        self.lines: dict[int, int] = {}


@dataclass(frozen=True)
class Entry:
    value: dict[str, Entry] | list[Entry] | str | int | float | None
    key: str  # its own key, or that of the list that holds it
    place: str

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.place}: {cause}")

    @contextmanager
    def blamed(self, detail: str = "") -> Iterator[None]:
        """Gives this place to the errors of code that knows no places."""
        try:
            yield
        except InputError as error:
            raise self.error(f"{error}{detail}") from None

    def expected(self, kind: str) -> InputError:
        kinds: dict[type, str] = {dict: "a mapping", list: "a list", type(None): "nothing"}
        found = kinds.get(type(self.value)) or f"{str(self.value)[:60]!r}"
        return self.error(f"{self.key}: expected {kind}, but found {found}")

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: entry.plain() for key, entry in self.value.items()}
        return [entry.plain() for entry in self.value] if isinstance(self.value, list) else self.value

    def mapping(self) -> dict[str, Entry]:
        if self.value is not None and not isinstance(self.value, dict):
            raise self.expected("a mapping of `name: value`")
        return self.value or {}

    def named(self) -> dict[str, Entry]:
        """A mapping whose keys are names that the spec's author chose."""
        for name, entry in self.mapping().items():
            entry.check_name(name)
        self.check_count(len(self.mapping()), limits.NAMES)
        return self.mapping()

    def check_count(self, count: int, limit: int) -> None:
        if count > limit:
            raise self.error(f"`{self.key}` has {count} entries, past the limit of {limit}")

    def fields(self, known: Sequence[str], required: Sequence[str]) -> dict[str, Entry]:
        """A mapping whose keys are the language's. One that is left out has an empty entry."""
        given = self.mapping()
        for key, entry in given.items():
            if key not in known:
                raise entry.error(f"unknown key {key[:60]!r}{suggest(key[:60].lower(), known)}")
        fields = {key: given.get(key) or Entry(None, key, self.place) for key in known}
        for key in required:
            if fields[key].value is None:
                raise fields[key].error(f"{self.key} needs `{key}:` with a value")
        return fields

    def items(self) -> list[Entry]:
        """A list, for which a single item may stand."""
        if isinstance(self.value, dict):
            raise self.expected("a list")
        if isinstance(self.value, list):
            return self.value
        return [] if self.value is None else [self]

    def text(self, kind: str) -> str:
        if self.value is None or isinstance(self.value, dict | list):
            raise self.expected(kind)
        text = str(self.value).strip()
        if len(text) > limits.TEXT_CHARACTERS:
            raise self.error(f"{self.key} passes the limit of {limits.TEXT_CHARACTERS} characters")
        return text

    def label(self, kind: str) -> str:
        """Free text on one line."""
        if not (text := self.text(kind)) or _CONTROL.search(text):
            raise self.expected(f"{kind} with no control characters")
        return text

    def check_name(self, name: str) -> str:
        if not _IDENTIFIER.fullmatch(name):
            raise self.error(
                f"{name[:60]!r} is not a name: use up to {limits.NAME_CHARACTERS} ASCII letters, digits"
                " and underscores, with no digit first"
            )
        return name

    def boolean(self) -> bool:
        word = "false" if self.value is None else self.text("true or false").lower()
        if word not in _BOOLEANS:
            raise self.expected("true or false")
        return _BOOLEANS[word]

    def dtype(self, default: DType) -> DType:
        if self.value is None:
            return default
        name = self.label("a dtype")
        with self.blamed():
            return read_dtype(name)


def read_entries(document: object, origin: str) -> Entry:
    """`document` with its aliases expanded. A place is a line where one is known, and else a path of keys."""
    values = characters = 0

    def read(value: object, key: str, place: str, path: tuple[str, ...]) -> Entry:
        nonlocal values, characters
        values += 1
        characters += len(value) if isinstance(value, str) else 0
        for amount, limit, unit in (
            (values, limits.VALUES, "values"),
            (characters, limits.BYTES, "characters"),
            (len(path), limits.NESTING, "levels of nesting"),
        ):
            if amount > limit:
                raise InputError(
                    f"{place}: with aliases expanded, the spec passes the limit of {limit} {unit}"
                )
        lines = getattr(value, "lines", {})

        def child(item: object, index: object, name: str) -> Entry:
            below = (*path, str(index)[: limits.NAME_CHARACTERS])
            where = f"{origin}:{lines[index]}" if index in lines else f"{origin} ({'.'.join(below)})"
            return read(item, name, where, below)

        if isinstance(value, Mapping):
            return Entry(
                {str(name): child(item, name, str(name)) for name, item in value.items()}, key, place
            )
        if isinstance(value, list | tuple):
            return Entry([child(item, index, key) for index, item in enumerate(value)], key, place)
        if value is None or isinstance(value, str | int | float):
            return Entry(value, key, place)
        raise InputError(f"{place}: a spec cannot hold a {type(value).__name__}")

    return read(document, "a spec", f"{origin}:1" if hasattr(document, "lines") else origin, ())
