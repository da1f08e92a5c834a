"""YAML as plain data that remembers its lines.

YAML's own typing is left out: it reads `on` as true, `064` as 52 and `1e-5` as text. A scalar stays the
text that was written, and the checker reads it as whatever its place calls for.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import yaml

from kimectl.base.errors import InputError
from kimectl.spec import limits
from kimectl.spec.entry import NumberedDict, NumberedList

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_TAGS = {None, "!", *(f"tag:yaml.org,2002:{tag}" for tag in ("str", "int", "float", "bool", "seq", "map"))}
_PLAIN_INTEGER = re.compile(r"0|[1-9][0-9]{0,17}")
# The usual causes of a syntax error, by what its line holds. The parser's own message names none of them.
_ADVICE = (
    (rb"^ *\t", "indent with spaces, not tabs"),
    (rb"^```", "remove the Markdown fence"),
    (rb"\{\w{1,128}\}", "put quotes round a name that holds {...}"),
)


def parse_yaml(content: bytes, origin: str) -> object:
    try:
        return _Builder(yaml.parse(content, Loader=_LOADER), origin).document()
    except yaml.reader.ReaderError as error:
        line = _line_at(content, error.position)
        raise InputError(f"{origin}:{line}: not YAML text ({error.reason}); save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = str(error.problem)
        if error.context and error.context_mark:
            cause += f" {error.context} that starts on line {error.context_mark.line + 1}"
        text = b"".join(content.splitlines()[line - 1 : line])
        advice = next((f"; {words}" for pattern, words in _ADVICE if re.search(pattern, text)), "")
        # YAML takes this for a letter, and may stumble only on a later line.
        if not advice and (position := content.find("\N{NO-BREAK SPACE}".encode())) >= 0:
            advice = f"; line {_line_at(content, position)} has a no-break space"
        raise InputError(f"{origin}:{line}: invalid YAML: {cause}{advice}") from None


def _line_at(content: bytes, position: int) -> int:
    return content.count(b"\n", 0, position) + 1


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


class _Builder:
    """Builds from the parser's events, so that a limit stops the parser too. Aliases share their value."""

    def __init__(self, events: Iterator[Any], origin: str) -> None:
        self.events, self.origin = events, origin
        self.anchors: dict[str, object] = {}
        self.values = 0

    def document(self) -> object:
        document = None
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                value = self.value(event, depth=0)
                if value is not None and document is not None:
                    raise self.error(event, "a second YAML document starts here; a file holds one spec")
                document = document if value is None else value
        return document

    def error(self, event: Any, cause: str) -> InputError:
        return InputError(f"{self.origin}:{_line(event)}: {cause}")

    def count(self, event: Any, values: int) -> None:
        self.values += values
        if self.values > limits.VALUES:
            raise self.error(event, f"the spec passes the limit of {limits.VALUES} values")

    def value(self, event: Any, depth: int) -> object:
        self.count(event, 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.error(event, f"the alias *{event.anchor} has no complete anchor before it")
            return self.anchors[event.anchor]
        if event.tag not in _TAGS:
            raise self.error(event, f"the YAML tag {event.tag!r} has no meaning in a spec")
        if depth > limits.NESTING:
            raise self.error(event, f"the spec passes the limit of {limits.NESTING} levels of nesting")
        value: object
        if isinstance(event, yaml.ScalarEvent):
            value = self.scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self.sequence(event, depth + 1)
        else:
            value = self.mapping(event, depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = value
        return value

    def scalar(self, event: Any) -> str | int | None:
        text: str = event.value
        if not event.style and text in ("", "~", "null"):
            return None
        return int(text) if _PLAIN_INTEGER.fullmatch(text) else text

    def children(self) -> Iterator[Any]:
        """The first event of each key or value of a collection. The caller consumes the rest of each."""
        return itertools.takewhile(lambda event: not isinstance(event, yaml.CollectionEndEvent), self.events)

    def rejoined(self, event: Any, parent: Any) -> Any:
        """Inside brackets YAML cuts `cdiv(tokens, 4)` at its comma. Put the pieces together again."""
        if not parent.flow_style or not isinstance(event, yaml.ScalarEvent) or event.style:
            return event
        # In a mapping, each later piece comes as a key with an empty value.
        length = 2 if isinstance(parent, yaml.MappingStartEvent) else 1
        while event.value.count("(") > event.value.count(")") and len(event.value) <= limits.TEXT_CHARACTERS:
            texts = [getattr(piece, "value", None) for piece in itertools.islice(self.events, length)]
            if not texts[0] or any(texts[1:]) or None in texts:
                raise self.error(event, f"a '(' is never closed in {event.value[:60]!r}")
            self.count(event, 1)
            event.value += f", {texts[0]}"
        return event

    def sequence(self, start: Any, depth: int) -> NumberedList:
        items = NumberedList()
        for event in self.children():
            items.lines[len(items)] = _line(event)
            items.append(self.value(self.rejoined(event, start), depth))
        return items

    def mapping(self, start: Any, depth: int) -> NumberedDict:
        table, own = NumberedDict(), set[str]()
        for event in self.children():
            if not isinstance(event, yaml.ScalarEvent):
                raise self.error(event, "a key must be a plain name")
            key = event.value
            if event.anchor:
                self.anchors[event.anchor] = key
            if key in own:
                raise self.error(event, f"duplicate key {key!r}; the first is on line {table.lines[key]}")
            value = self.value(self.rejoined(next(self.events), start), depth)
            if key == "<<":
                self.merge(table, value, event)
            else:
                own.add(key)
                table[key], table.lines[key] = value, _line(event)
        return table

    def merge(self, table: NumberedDict, value: object, event: Any) -> None:
        for source in value if isinstance(value, list) else [value]:
            if not isinstance(source, NumberedDict):
                raise self.error(event, "`<<` takes a mapping or a list of mappings")
            self.count(event, 1 + len(source))
            for key in source:
                if key not in table:
                    table[key], table.lines[key] = source[key], source.lines[key]
