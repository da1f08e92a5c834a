"""One GPU among several workers: any number may verify at once, but one that times has it alone."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class GpuLock:
    """A lock for readers and writers. One that waits to be alone lets nobody new in."""

    def __init__(self) -> None:
        self._door, self._changed, self._inside = threading.Lock(), threading.Condition(), 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._door, self._changed:
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._door:
            with self._changed:
                self._changed.wait_for(lambda: not self._inside)
            yield
