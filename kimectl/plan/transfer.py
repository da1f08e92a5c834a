"""The names through which the runtime drives a slot's `pack` and `unpack` launches. Stored plans use them."""

from kimectl.dtypes import DType

# Buffers: rows of the logical tensor on the device, and an i32 that CHECK sets if a value overflows.
LOGICAL = "$logical"
FLAG = "$flag"

# Sizes. LOGICAL holds COUNT rows, from the weight's row FIRST; its strides count elements.
FIRST = "$first"
COUNT = "$count"
ROW_STRIDE = "$row_stride"
COLUMN_STRIDE = "$column_stride"
DTYPE = "$dtype"
CHECK = "$check"  # 0 to write; 1 only looks for overflow

DTYPE_CODES = {dtype: code for code, dtype in enumerate(DType)}
# As DTYPE: LOGICAL holds rows of a quantised weight's small form, and its strides count bytes.
SMALL_FORM = 100
