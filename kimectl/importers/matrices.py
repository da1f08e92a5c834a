"""The form in which a decoder's plan holds each matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kimectl.importers.families import layer_condition
from kimectl.tensorio.mapped import LazyTensor, take_rows

HEAD = "lm_head.weight"

_COMPARED_ROWS = 4096
# Four bits in the head cost much accuracy, and save little time.
_HEAD_FORMS = {"int4": "int8", "fp4": "int8"}


@dataclass(frozen=True)
class Form:
    keys: str  # to end a weight's entry
    condition: str  # on `layer`; empty for all


@dataclass(frozen=True)
class Matrices:
    quantize: str | None = None

    def quantized(self, quantize: str | None) -> "Matrices":
        return replace(self, quantize=quantize)

    def forms(self, module: str, layers: Sequence[bool]) -> list[Form]:
        """Those that `module` has in these layers. A checkpoint may quantise it in only some."""
        # A router is small, and an error in its scores picks other experts.
        quantize = None if module.endswith(".gate") else self.quantize
        keys = [
            self._keys(module.format(layer=layer), quantize) if each else None
            for layer, each in enumerate(layers)
        ]
        holds = {each: [other == each for other in keys] for each in keys if each is not None}
        return [Form(each, "" if all(where) else layer_condition(where)) for each, where in holds.items()]

    @property
    def head(self) -> str:
        return self._keys("lm_head", self.quantize and _HEAD_FORMS.get(self.quantize, self.quantize))

    def _keys(self, module: str, quantize: str | None) -> str:
        return f", quantize: {quantize}" if quantize else ""


def has_own_head(table: LazyTensor, head: LazyTensor) -> bool:
    if (table.shape, table.dtype) != (head.shape, head.dtype) or len(table.shape) != 2:
        return True
    rows = len(table.load())
    spans = ((start, min(start + _COMPARED_ROWS, rows)) for start in range(0, rows, _COMPARED_ROWS))
    parts = ([take_rows(each.load(), *span).view(np.uint8) for each in (table, head)] for span in spans)
    return not all(np.array_equal(*pair) for pair in parts)
