"""The most that a spec may hold. Each limit is far above real use, and keeps checking quick."""

BYTES = 1 << 20  # of the file, and of its text once aliases are expanded
VALUES = 100_000  # scalars, lists and mappings, once aliases are expanded
NESTING = 16  # lists and mappings inside each other
LINES = 4096  # with blocks unrolled
WEIGHTS = 100_000  # likewise
NAMES = 256  # of dims, of kernels, and of one kernel's inputs, defines or tuned defines
NAME_CHARACTERS = 128
TEXT_CHARACTERS = 4096  # of an expression, a path or a name in a checkpoint
EXPRESSION_TERMS = 1000  # of a line, counting the references of the kernels that it calls
SPEC_TERMS = 1 << 16  # of all lines together
EXPRESSION_DEPTH = 100
AXES = 8
SIZE = 2**31 - 1  # of an axis, and of a tensor's leading axes together: kernels index them with int32
BUCKETS = 256  # combinations of the bucketed dims' sizes
LINES_BY_BUCKETS = 1 << 18  # more launches than this fit in no plan's header; writing checks the rest
KERNEL_OUTPUTS = 16  # of one kernel, and its scratch buffers
SCRATCH_SIZES = 64  # that the tuned values give one scratch buffer
SCRATCH_BYTES = 32 * SIZE
CANDIDATES = 4096  # combinations of one kernel's tuned values
