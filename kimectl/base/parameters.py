"""Checking the types of what callers pass to the public functions."""

import os
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kimectl.base.errors import InputError


class Kind(NamedTuple):
    words: str
    fits: Callable[[Any], bool]

    def or_none(self) -> "Kind":
        return Kind(self.words, lambda value: value is None or self.fits(value))

    def or_several(self) -> "Kind":
        def fits(value: Any) -> bool:
            return all(map(self.fits, value)) if isinstance(value, list | tuple) else self.fits(value)

        return Kind(f"{self.words}, or a list of them", fits)


FLAG = Kind("True or False", lambda value: isinstance(value, bool))
WHOLE = Kind("a whole number", lambda value: type(value) is int)
TEXT = Kind("a string", lambda value: isinstance(value, str))
ARCH = Kind("an architecture such as 'sm_90a'", lambda value: TEXT.fits(value) or WHOLE.fits(value))
PATH = Kind("the path of a file or a folder", lambda value: isinstance(value, str | os.PathLike))
FUNCTION = Kind("a function", callable)
BY_NAME = Kind("a dict by name", lambda value: isinstance(value, Mapping) and all(map(TEXT.fits, value)))


def expect(kind: Kind, **values: object) -> None:
    for name, value in values.items():
        if not kind.fits(value):
            raise InputError(f"{name} takes {kind.words}, not {reprlib.repr(value)}")
