"""A spec from its YAML file or from a dict, with the dims that `--set` overrides."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from kimectl.base.errors import InputError, suggest
from kimectl.base.files import StrPath, read_file
from kimectl.spec import limits
from kimectl.spec.check import check_entries
from kimectl.spec.document import parse_yaml
from kimectl.spec.entry import Entry, read_entries
from kimectl.spec.model import Spec

# What messages call a spec that has no file, and its name unless it gives one.
_DICT_ORIGIN = "spec"


def load_spec(path: StrPath, overrides: Mapping[str, object] | None = None) -> Spec:
    """`overrides` gives dims new values: a size, a list of buckets, or either as text such as "1,16,128"."""
    content, origin = read_file(path, limits.BYTES, "a spec"), os.fspath(path)
    root = read_entries(parse_yaml(content, origin), origin)
    if root.value is None:
        raise InputError(f"{origin}: the file is empty")
    if overrides:
        root = _overridden(root, overrides, origin)
    return check_entries(root, origin, Path(path).absolute().parent)


def spec_from_dict(document: Mapping[str, object], overrides: Mapping[str, object] | None = None) -> Spec:
    """As `load_spec` reads the same keys from a file in the current folder."""
    root = read_entries(_plain(document, 0, {}), _DICT_ORIGIN)
    if overrides:
        root = _overridden(root, overrides, _DICT_ORIGIN)
    return check_entries(root, _DICT_ORIGIN, Path().absolute())


def _plain(value: object, depth: int, copies: dict[tuple[int, int], tuple[object, object]]) -> object:
    """A copy in the types that YAML gives. What has no such form is left for `read_entries` to refuse.

    A part that is used many times is copied once. `copies` keeps the original, so no id is reused.
    """
    if isinstance(value, np.ndarray | np.generic) and value.size <= limits.VALUES:
        value = value.tolist()
    if isinstance(value, range) and not value[limits.VALUES :]:
        value = list(value)
    if depth > limits.NESTING or not isinstance(value, Mapping | list | tuple):
        return _scalar(value)
    if (key := (id(value), depth)) not in copies:
        if isinstance(value, Mapping):
            copies[key] = value, {name: _plain(item, depth + 1, copies) for name, item in value.items()}
        else:
            copies[key] = value, [_plain(item, depth + 1, copies) for item in value]
    return copies[key][1]


def _scalar(value: object) -> object:
    if isinstance(value, bool | float):
        return str(value).lower()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, type) and issubclass(value, np.generic):
        return value.__name__
    # NumPy's and PyTorch's dtypes print as names that a spec accepts.
    is_dtype = isinstance(value, np.dtype) or (type(value).__module__, type(value).__name__) == (
        "torch",
        "dtype",
    )
    return str(value) if is_dtype else value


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
    texts = size_texts(value)
    return texts if isinstance(texts, str) else [Entry(each, name, place) for each in texts]


def size_texts(value: object) -> str | list[str]:
    """A dim's size, or each of its buckets, from what `dims=` or `--set` gives."""
    value = _plain(value, 0, {})
    if isinstance(value, str) and ("," in value or "[" in value):
        value = value.strip().removeprefix("[").removesuffix("]").removesuffix(",").split(",")
    if isinstance(value, list | tuple):
        return [str(size) for size in value]
    return str(value)
