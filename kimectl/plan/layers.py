"""Showing the rounds of a repeated block as one. Their lines and weights have names such as `layer.3.q`."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")

_ROUND = re.compile(r"(?<=\w\.)\d+(?=\.[^\W\d])")


def any_round(text: str) -> str:
    """With `*` for the round in each name."""
    return _ROUND.sub("*", text)


def group_rounds(
    items: Iterable[Item], name: Callable[[Item], str], likeness: Callable[[Item], Hashable]
) -> list[list[Item]]:
    """Each item with its like in the other rounds. Unlike ones of one name are neighbours in the result."""
    seen: Counter[str] = Counter()
    places: dict[tuple[str, int], dict[Hashable, list[Item]]] = {}
    for item in items:
        seen[own := name(item)] += 1  # a line may have several launches
        places.setdefault((any_round(own), seen[own]), {}).setdefault(likeness(item), []).append(item)
    return [group for groups in places.values() for group in groups.values()]


def group_label(name: str, group: Sequence[object]) -> str:
    """`name` is that of any member."""
    return name if len(group) == 1 else f"{any_round(name)} ×{len(group)}"
