"""A spec from its YAML file, with the dims that `--set` overrides."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from kimectl.base.errors import InputError, suggest
from kimectl.base.files import StrPath, read_file
from kimectl.spec import limits
from kimectl.spec.check import check_entries
from kimectl.spec.document import parse_yaml
from kimectl.spec.entry import Entry, read_entries
from kimectl.spec.model import Spec


def load_spec(path: StrPath, overrides: Mapping[str, object] | None = None) -> Spec:
    """`overrides` gives dims new values: a size, a list of buckets, or either as text such as "1,16,128"."""
    content, origin = read_file(path, limits.BYTES, "a spec"), os.fspath(path)
    root = read_entries(parse_yaml(content, origin), origin)
    if root.value is None:
        raise InputError(f"{origin}: the file is empty")
    if overrides:
        root = _overridden(root, overrides, origin)
    return check_entries(root, origin, Path(path).absolute().parent)


def parse_overrides(words: Iterable[str]) -> dict[str, str]:
    """`DIM=V` words as `load_spec` takes them. The last word for a dim wins."""
    overrides = {}
    for word in words:
        name, _, value = (part.strip() for part in word.partition("="))
        if not name or not value:
            raise InputError(f"--set takes DIM=SIZE or DIM=SIZE,SIZE,..., but was given {word!r}")
        overrides[name] = value
    return overrides


def _overridden(root: Entry, overrides: Mapping[str, object], origin: str) -> Entry:
    if not isinstance(overrides, Mapping):
        raise InputError(f"dims is a mapping such as {{'hidden': 4096}}, not a {type(overrides).__name__}")
    section = root.mapping().get("dims", Entry(None, "dims", origin))
    dims = dict(section.mapping())
    for name, value in overrides.items():
        place = f"{origin} (--set {name})"
        if name not in dims:
            raise InputError(f"{place}: unknown dim '{name}'{suggest(str(name), dims)}")
        dims[name] = Entry(_sizes(value, name, place), name, place)
    return replace(root, value={**root.mapping(), "dims": replace(section, value=dims)})


def _sizes(value: object, name: str, place: str) -> str | list[Entry]:
    if isinstance(value, str) and ("," in value or "[" in value):
        value = value.strip().removeprefix("[").removesuffix("]").removesuffix(",").split(",")
    if isinstance(value, list | tuple):
        return [Entry(str(size), name, place) for size in value]
    return str(value)
