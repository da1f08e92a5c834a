"""Frozen dataclasses to JSON data and back, driven by their type hints.

A member of a union of dataclasses is told apart by its class's `kind`. `bytes` pass through both ways.
"""

import dataclasses
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import MISSING
from enum import Enum
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from kimectl.base.errors import InputError
from kimectl.base.sizes import OPERATORS

Record = TypeVar("Record")
Reader = Callable[[Any], Any]

_WORDS = {int: "an integer", float: "a number", str: "text", bool: "true or false", bytes: "bytes"}
_WORDS |= {list: "a list", dict: "a mapping", NoneType: "null"}


class _Operand:
    """Stands for the name "Size" inside `sizes.Size`, and so ends the recursion of that hint."""


class _Mismatch(Exception):
    """Its path grows on the way out, so that good data pays nothing for it."""

    path = ""


def to_data(value: Any, *, terse: bool = False) -> Any:
    """`value` as dicts, lists and scalars.

    `terse` is for `json.dumps`: it leaves out the fields that have their defaults, and keeps plain tuples.
    """

    def convert(value: Any, tagged: bool) -> Any:
        if type(value) in (int, str, float):
            return value
        if isinstance(value, tuple | list):
            return [convert(item, tagged) for item in value]
        if (fields := _written_fields(cast(Any, type(value)))) is not None:
            data = {"kind": value.kind} if tagged else {}
            for name, default, is_plain, needs_tags in fields:
                item = getattr(value, name)
                if not (terse and item == default):
                    data[name] = item if terse and is_plain else convert(item, needs_tags)
            return data
        if isinstance(value, Mapping):
            return {key: convert(item, tagged) for key, item in value.items()}
        return value.value if isinstance(value, Enum) else value

    return convert(value, False)


def from_data(cls: type[Record], data: Any, *, strict: bool = False) -> Record:
    """`data` as a `cls`, with every type checked. Unknown fields are skipped, or refused if `strict`."""
    try:
        return cast(Record, _reader(cast(Any, cls), strict)(data))
    except _Mismatch as error:
        raise InputError(f"{error.path.removeprefix('.') or 'the top level'}: {error}") from None
    except RecursionError:
        raise InputError("the data is nested too deeply") from None


def section(parent: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """The mapping under a key of unchecked data, or else an empty one."""
    found = parent.get(key)
    return found if isinstance(found, dict) else {}


@cache
def _fields(cls: Any) -> list[tuple[dataclasses.Field[Any], Any]]:
    hints = get_type_hints(cls, localns={"Size": _Operand})
    return [(field, hints[field.name]) for field in dataclasses.fields(cls)]


@cache
def _written_fields(cls: Any) -> list[tuple[str, Any, bool, bool]] | None:
    if not dataclasses.is_dataclass(cls):
        return None
    fields = _fields(cast(Any, cls))
    return [(field.name, field.default, _is_plain(hint), _needs_tags(hint)) for field, hint in fields]


def _is_plain(hint: Any) -> bool:
    if get_origin(hint) in (tuple, Union, UnionType):
        return all(map(_is_plain, get_args(hint)))
    return hint in (int, str, float, bool, _Operand, ...)


@cache
def _needs_tags(hint: Any) -> bool:
    return sum(map(dataclasses.is_dataclass, _members(hint))) > 1 or any(map(_needs_tags, get_args(hint)))


def _members(hint: Any) -> list[Any]:
    if get_origin(hint) in (Union, UnionType):
        return [each for member in get_args(hint) for each in _members(member)]
    return [int, str, tuple[str, _Operand, _Operand]] if hint is _Operand else [hint]


@cache
def _reader(hint: Any, strict: bool) -> Reader:
    if hint is Any:
        return lambda data: data
    readers = dict(_branch(member, strict) for member in _members(hint))
    words = " or ".join(_WORDS.get(kind, kind.__name__) for kind in readers)
    records: list[Any] = [member for member in _members(hint) if dataclasses.is_dataclass(member)]
    if len(records) > 1:
        readers[dict] = partial(_read_tagged, {cls.kind: _reader(cls, strict) for cls in records})
    if float in readers:
        readers.setdefault(int, _read_float)

    def read(data: Any) -> Any:
        if type(data) not in readers:
            raise _expected(words, data)
        branch = readers[type(data)]
        return branch(data) if branch else data

    return read


def _branch(hint: Any, strict: bool) -> tuple[type, Reader | None]:
    """The JSON type that `hint` is written as, and what converts data of that type, if anything must."""
    origin, members = get_origin(hint), get_args(hint)
    if origin is tuple and members[-1] is ...:
        item = _reader(members[0], strict)
        return list, lambda data: tuple([_at(index, item, value) for index, value in enumerate(data)])
    if origin is tuple and members == (str, _Operand, _Operand):
        return list, _read_operation
    if origin is tuple:
        return list, partial(_read_fixed, [_reader(member, strict) for member in members])
    if origin in (Mapping, dict):
        item = _reader(members[1], strict)
        return dict, lambda data: {key: _at(key, item, value) for key, value in data.items()}
    if dataclasses.is_dataclass(hint):
        return dict, _record_reader(hint, strict)
    if issubclass(hint, Enum):
        return str, partial(_choose, {member.value: member for member in hint})
    return hint, None


def _record_reader(cls: Any, strict: bool) -> Reader:
    readers = {field.name: _reader(hint, strict) for field, hint in _fields(cls)}
    needed = {field.name for field, _ in _fields(cls) if field.default is field.default_factory is MISSING}

    def read(data: dict[str, Any]) -> Any:
        if missing := needed - data.keys():
            raise _Mismatch(f"the field '{min(missing)}' is missing")
        if strict and (unknown := data.keys() - readers.keys()):
            raise _Mismatch(f"the field '{min(unknown)}' is unknown")
        return cls(**{name: _at(name, readers[name], data[name]) for name in data if name in readers})

    return read


def _read_tagged(kinds: Mapping[str, Reader], data: dict[str, Any]) -> Any:
    fields = dict(data)
    return _at("kind", partial(_choose, kinds), fields.pop("kind", None))(fields)


def _read_fixed(readers: list[Reader], data: list[Any]) -> tuple[Any, ...]:
    if len(data) != len(readers):
        raise _expected(f"a list of {len(readers)}", data)
    return tuple([_at(index, read, data[index]) for index, read in enumerate(readers)])


def _read_operation(data: list[Any]) -> tuple[Any, ...]:
    operand = _reader(_Operand, False)
    return _read_fixed([_read_operator, operand, operand], data)


def _read_float(data: int) -> float:
    if data.bit_length() > 1023:
        raise _expected("a number that a float holds", data)
    return float(data)


def _choose(choices: Mapping[str, Any], data: Any) -> Any:
    if type(data) is not str or data not in choices:
        raise _expected(f"one of {', '.join(choices)}", data)
    return choices[data]


_read_operator = partial(_choose, {symbol: symbol for symbol in OPERATORS})


def _expected(what: str, data: Any) -> _Mismatch:
    return _Mismatch(f"expected {what}, found {reprlib.repr(data)}")


def _at(place: int | str, read: Reader, data: Any) -> Any:
    try:
        return read(data)
    except _Mismatch as error:
        error.path = (f"[{place}]" if isinstance(place, int) else f".{place}") + error.path
        raise
