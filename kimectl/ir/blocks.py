"""The layout in which the device holds a quantised weight."""

import math
from dataclasses import dataclass

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size, combine, product
from kimectl.base.tensors import Quantization

BLOCK_ROWS, BLOCK_COLUMNS = 64, 128


@dataclass(frozen=True)
class Blocks:
    """The sizes of the layout `blocks`."""

    quantization: Quantization
    dtype: DType  # of the dequantised value

    @property
    def scale_columns(self) -> int:
        """The columns of a block that share a scale. A longer group repeats its scale."""
        return math.gcd(self.quantization.group, BLOCK_COLUMNS)

    @property
    def block_bytes(self) -> int:
        scales = BLOCK_COLUMNS // self.scale_columns * self.quantization.group_bytes(self.dtype)
        return BLOCK_ROWS * (BLOCK_COLUMNS * self.quantization.bits // 8 + scales)

    def bytes(self, rows: Size, columns: Size) -> Size:
        down, along = combine("cdiv", rows, BLOCK_ROWS), combine("cdiv", columns, BLOCK_COLUMNS)
        return product((down, along, self.block_bytes))

    @property
    def constants(self) -> dict[str, int | DType]:
        """What the header needs beside Element."""
        return {
            "Scale": self.quantization.scale_dtype(self.dtype),
            "CODE_BITS": self.quantization.bits,
            "FLOAT_CODES": self.quantization.scheme.startswith("fp"),
            "SCALE_COLUMNS": self.scale_columns,
            "BLOCK_BYTES": self.block_bytes,
        }
