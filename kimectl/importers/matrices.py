"""The form in which a decoder's plan holds each matrix."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kimectl.checkpoints.opening import Checkpoint
from kimectl.checkpoints.quantizer import Quantizer
from kimectl.importers.families import layer_condition
from kimectl.tensorio.mapped import LazyTensor, take_rows

HEAD = "lm_head.weight"

_COMPARED_ROWS = 4096


class Form(NamedTuple):
    name: str
    quantization: str  # the keys that end its entry
    condition: str  # on `layer`; empty for all


class Matrices:
    """A checkpoint may quantise a matrix in only some layers. It is then declared once for each form."""

    def __init__(self, checkpoint: Checkpoint, quantize: str | None, warn: Callable[[str], None]) -> None:
        self.asked, self.stored = Quantizer(checkpoint, quantize, warn), Quantizer(checkpoint, None, warn)
        self._forms: dict[str, list[Form]] = {}

    def declare(
        self, name: str, source: str, layers: Sequence[bool], columns: int, transpose: bool, as_stored: bool
    ) -> list[Form]:
        quantizer = self.stored if as_stored else self.asked
        keys = [
            quantizer.keys(source.format(layer=layer), transpose, columns=columns) if has else None
            for layer, has in enumerate(layers)
        ]
        places = {each: [other == each for other in keys] for each in keys if each is not None}
        self._forms[name] = [
            Form(f"{name}_w{index + 1 if index else ''}", each, "" if all(where) else layer_condition(where))
            for index, (each, where) in enumerate(places.items())
        ]
        return self._forms[name]

    def chosen(self, name: str) -> str:
        """An expression for the form of the present layer."""
        *others, last = self._forms[name]
        return "".join(f"{form.name} if {form.condition} else " for form in others) + last.name

    def is_plain(self, name: str) -> bool:
        return not any(form.quantization for form in self._forms[name])


def has_own_head(table: LazyTensor, head: LazyTensor) -> bool:
    if (table.shape, table.dtype) != (head.shape, head.dtype) or len(table.shape) != 2:
        return True
    rows = table.shape[0]
    spans = ((start, min(start + _COMPARED_ROWS, rows)) for start in range(0, rows, _COMPARED_ROWS))
    parts = ([take_rows(each.load(), *span).view(np.uint8) for each in (table, head)] for span in spans)
    return not all(np.array_equal(first, second) for first, second in parts)
