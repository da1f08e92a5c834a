"""The JSON files of a model's folder, read one checked field at a time."""

import json
import math
import os
import reprlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from kimectl.base.errors import InputError
from kimectl.base.files import read_file

LARGEST_FILE = 256 << 20
_LARGEST_SIZE = 2**31 - 1
_SHORT = reprlib.Repr()
_SHORT.maxstring = 80  # a class's name stays whole


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_file(path, LARGEST_FILE, "a model's JSON file"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def shown(value: object) -> str:
    """As JSON spells it, and short."""
    return json.dumps(value) if value is None or isinstance(value, bool) else _SHORT.repr(value)


class Fields:
    """A JSON object. A field that is null has its default."""

    def __init__(self, place: object, data: object) -> None:
        if not isinstance(data, dict):
            raise InputError(f"{place} holds {shown(data)}, not a JSON object")
        self.place = str(place)
        self.data: Mapping[str, Any] = data
        self.taken: dict[str, Any] = {}  # the checked value of each field that was read

    @classmethod
    def of(cls, path: Path, optional: bool = False) -> "Fields":
        return cls(path, {} if optional and not os.path.lexists(path) else read_json(path))

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.data.get(key) is None else self.data[key]

    def part(self, key: str) -> "Fields":
        return Fields(f"{self.place}: `{key}`", self.get(key, {}))

    def unrecorded(self) -> "Fields":
        """The same, for fields that the kernels do not depend on, or not as they are spelt."""
        return Fields(self.place, self.data)

    def error(self, key: str, cause: str) -> InputError:
        if key not in self.data:
            return InputError(f"{self.place}: `{key}` is missing, and there is no default that fits")
        return InputError(f"{self.place}: `{key}` is {shown(self.data[key])}, {cause}")

    def _take(self, key: str, value: Any, fits: bool, wanted: str) -> Any:
        if not fits:
            raise self.error(key, f"but must be {wanted}")
        self.taken[key] = value
        return value

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        return int(self._take(key, value, _is_size(value, least), f"a whole number of {least} or more"))

    def sizes(self, key: str, default: list[int], count: int) -> list[int]:
        """`count` of them. One number stands for all."""
        value = self.get(key, default)
        values = value if isinstance(value, list) else [value] * count
        fits = len(values) == count > 0 and all(_is_size(each, 1) for each in values)
        return list(self._take(key, values, fits, f"a list of {count or 'some'} positive whole numbers"))

    def number(self, key: str, default: float) -> float:
        value = self.get(key, default)
        fits = type(value) in (int, float) and 0 <= value < 1e30 and math.isfinite(value)
        return float(self._take(key, value, fits, "a number of 0 or more"))

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        return float(self._take(key, value, is_positive(value), "a number above 0"))

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        return bool(self._take(key, value, isinstance(value, bool), "true or false"))

    def text(self, key: str, default: str) -> str:
        value = self.get(key, default)
        return str(self._take(key, value, isinstance(value, str), "text"))

    def choice(self, key: str, default: str | None, known: Collection[str]) -> str:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in known:
            raise self.error(key, f"which kimectl does not implement; it has {', '.join(known)}")
        self.taken[key] = value
        return value

    def refuse(self, **harmless: object) -> None:
        """Each field must be absent, empty, or have the one value with which it changes nothing."""
        for key, value in harmless.items():
            if self.data.get(key) not in (None, {}, [], value):
                raise self.error(key, "which kimectl does not implement")


def is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-30 < value < 1e30


def _is_size(value: object, least: int) -> bool:
    return type(value) is int and least <= value <= _LARGEST_SIZE
