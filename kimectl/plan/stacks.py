"""Weights that a checkpoint holds as one tensor for each index of their first axis, as it does experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kimectl.dtypes import Array
from kimectl.plan.model import Values
from kimectl.plan.small_form import error_of
from kimectl.plan.values import QuantizedValues
from kimectl.tensors import Weight

# Stands for the index, in a weight's source.
INDEX = "*"


def layers_of(weight: Weight) -> Iterator[Weight]:
    for index in range(weight.shape[0]):
        yield replace(weight, shape=weight.shape[1:], source=weight.source.replace(INDEX, str(index)))


@dataclass(frozen=True)
class StackedValues:
    weight: Weight
    layers: Sequence[Values]

    def rows(self, start: int, stop: int) -> Array:
        held, height = self.weight.held, self.weight.rows // len(self.layers)
        result = np.empty((stop - start, held.columns), held.dtype.numpy)
        for top in range(start - start % height, stop, height):
            first, last = max(start, top), min(stop, top + height)
            result[first - start : last - start] = self.layers[top // height].rows(first - top, last - top)
        return result

    @property
    def error(self) -> float | None:
        known = [layer.squares() for layer in self.layers if isinstance(layer, QuantizedValues)]
        return error_of(np.concatenate(known)) if len(known) == len(self.layers) else None
