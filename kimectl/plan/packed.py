"""A kernel read from a file. Inflating its texts would be half the cost of a load, which never reads them."""

import zlib
from collections.abc import Mapping
from dataclasses import astuple
from functools import cached_property

from kimectl.errors import InputError
from kimectl.plan.model import Kernel

TEXTS = ("source", "ptx")


def pack_text(text: str) -> bytes:
    return zlib.compress(text.encode())


class PackedKernel(Kernel):
    _packed: Mapping[str, bytes]

    @classmethod
    def of(cls, kernel: Kernel, packed: Mapping[str, bytes]) -> Kernel:
        """`kernel`, with the texts in `packed` in place of its own."""
        result = object.__new__(cls)
        vars(result).update({name: value for name, value in vars(kernel).items() if name not in TEXTS})
        vars(result).update(_packed=packed)
        return result

    @cached_property
    def source(self) -> str:
        return self._inflate("source")

    @cached_property
    def ptx(self) -> str:
        return self._inflate("ptx")

    def _inflate(self, text: str) -> str:
        try:
            return zlib.decompress(self._packed[text]).decode()
        except (zlib.error, UnicodeDecodeError):
            raise InputError(f"the {text} of the kernel '{self.name}' is not compressed text") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and astuple(self) == astuple(other)

    __hash__ = Kernel.__hash__
