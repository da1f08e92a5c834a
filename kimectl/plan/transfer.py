"""The names through which the runtime drives a slot's `pack` and `unpack` launches. Stored plans use them."""

from kimectl.base.dtypes import DType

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

# Stored cubins hold these, as kernels/common/any_type.cuh spells them. A new dtype takes a new code.
DTYPE_CODES = {
    DType.F64: 0,
    DType.F32: 1,
    DType.F16: 2,
    DType.BF16: 3,
    DType.E4M3: 4,
    DType.E5M2: 5,
    DType.I8: 6,
    DType.U8: 7,
    DType.I32: 8,
}
# As DTYPE: LOGICAL holds rows of a quantised weight's small form, and its strides count bytes.
SMALL_FORM = 100
