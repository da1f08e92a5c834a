"""The layouts in which the device holds a quantised weight, and a lossless one."""

import math
from dataclasses import dataclass

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size, ceil_div, combine, product
from kimectl.base.tensors import SLOT_TABLE_BYTES, Quantization

BLOCK_ROWS, BLOCK_COLUMNS = 64, 128
# A lossless block is of units, each with the codes and the trailers of some rows.
UNIT_ROWS, UNIT_BYTES = 8, 1568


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

    @property
    def registers(self) -> int:
        """That hold a thread's part of a block."""
        scale_words = self.quantization.group_bytes(self.dtype) // 2
        return 2 * self.quantization.bits + BLOCK_COLUMNS // self.scale_columns * scale_words

    def row_bytes(self, columns: int) -> int:
        """Without padding."""
        return self.quantization.row_bytes(columns, self.dtype)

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


@dataclass(frozen=True)
class LosslessBlocks(Blocks):
    """The sizes of the layout `lossless`."""

    @property
    def block_bytes(self) -> int:
        return BLOCK_ROWS // UNIT_ROWS * UNIT_BYTES

    @property
    def registers(self) -> int:
        """The codes, and two rows' trailers and powers."""
        return 28

    def row_bytes(self, columns: int) -> int:
        return ceil_div(columns * UNIT_BYTES, UNIT_ROWS * BLOCK_COLUMNS)

    def bytes(self, rows: Size, columns: Size) -> Size:
        return combine("+", SLOT_TABLE_BYTES, super().bytes(rows, columns))

    @property
    def constants(self) -> dict[str, int | DType]:
        return {"BLOCK_BYTES": self.block_bytes}
