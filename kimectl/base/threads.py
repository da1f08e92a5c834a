"""Spreads work that releases the interpreter's lock, as NumPy's and the system's does, over the cores."""

import os
from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 8


def map_in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """No thread outlives the call, so a later fork is safe."""
    items = list(items)
    if len(items) < 2:
        return [work(item) for item in items]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        return list(pool.map(work, items))
