"""A model's names, which may be any text, as a spec's, which are identifiers."""

import keyword
import re
from collections.abc import Iterable

_LONGEST = 100


def identifier(text: str) -> str:
    """`text` itself, if a spec can have it as a name."""
    if re.fullmatch(r"[A-Za-z_]\w{0,127}", text, re.ASCII) and not _is_reserved(text):
        return text
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")[-_LONGEST:] or "value"
    return f"_{name}" if name[0].isdigit() else f"{name}_" if _is_reserved(name) else name


def _is_reserved(name: str) -> bool:
    return keyword.iskeyword(name) or name in ("inf", "null", "_")


def abbreviated(path: str, words: int) -> str:
    """A module's path, or a weight's, as its last few words and all its numbers: `attn_q_proj_3`."""
    parts = [each for each in re.split(r"[./]", path) if each]
    numbers = [each for each in parts if each.isdecimal()]
    return "_".join([*[each for each in parts if not each.isdecimal()][-words:], *numbers])


class Names:
    """Gives out identifiers, each once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def new(self, wish: str) -> str:
        name = stem = identifier(wish)
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 1) + 1
            name = f"{stem[:_LONGEST]}_{self._counts[stem]}"
        self._taken.add(name)
        return name
