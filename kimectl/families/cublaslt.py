"""cuBLASLt, for the products that it can do whole. Only a spec that allows it has these candidates."""

from kimectl.base.dtypes import DType
from kimectl.base.sizes import combine, product
from kimectl.base.targets import Target
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task
from kimectl.ir import ops
from kimectl.ir.operand import Operand
from kimectl.nvrtc.model import Job, Source
from kimectl.plan.launch import LIBRARY, Launch, LibraryCall, Matrix, Pointer, Product

_RANKS = 6
# For each type of operand, the types of output.
_OUTPUTS = {
    DType.F16: (DType.F16, DType.F32),
    DType.BF16: (DType.BF16, DType.F32),
    DType.F32: (DType.F32,),
    DType.F64: (DType.F64,),
}


def _matrix(operand: Operand, batched: bool, transposed: bool = False) -> Matrix:
    rows = operand.shape[-2] if batched else operand.rows
    stride = combine("*", rows, operand.pitch) if batched and len(operand.shape) > 2 else 0
    return Matrix(operand.dtype, rows, operand.columns, operand.pitch, stride, transposed)


def _epilogue(task: Task) -> tuple[list[Operand], bool] | None:
    """The bias, if there is one, and whether a ReLU follows. None if the line holds anything else."""
    anchor, relu = task.anchors[0], task.value.op is ops.RELU
    value = task.value.args[0] if relu else task.value
    if value == anchor:
        return [], relu
    rest = [each for each in value.args if each != anchor]
    if (
        value.op is ops.ADD
        and len(rest) == 1
        and rest[0].op is ops.TENSOR
        and rest[0].shape == anchor.shape[-1:]
    ):
        return [rest[0].operand], relu
    return None


def _describe(task: Task) -> tuple[Product, list[Operand]] | None:
    """The task as one product, and its a, b, y and bias."""
    if task.op not in (ops.LINEAR, ops.MATMUL) or len(task.anchors) > 1 or not (epilogue := _epilogue(task)):
        return None
    anchor, y, (bias, relu) = task.anchors[0], task.output, epilogue
    (a, (b,)), (flip_a, flip_b) = task.factors, task.transposed
    batched = len(b.shape) > 2 or (flip_a and len(a.shape) > 2)
    fits = (
        a.dtype == b.dtype and y.dtype in _OUTPUTS.get(a.dtype, ()),
        all(each.layout in ("dense", "padded") for each in (a, b)),
        all(each.layout == "dense" and each.dtype == y.dtype for each in (y, *bias)),
        not (batched and task.op is ops.LINEAR),  # a filter
        isinstance(anchor.args[0].shape[-1], int),  # a bucketed K may be 0
        not (bias or relu) or (y.dtype == a.dtype != DType.F64 and not batched),
    )
    if not all(fits):
        return None
    described = Product(
        _matrix(a, batched, flip_a),
        _matrix(b, batched, flip_b != (task.op is ops.LINEAR)),
        _matrix(y, batched),
        product(y.shape[:-2]) if batched else 1,
        anchor.tf32,
        bool(bias),
        relu,
    )
    return described, [a, b, y, *bias]


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    """Nothing is known of their speed but their order. The order of a row's terms changes with the size."""
    usable = not (task.invariant or task.device_dims) and _describe(task)
    return [(rank, {"rank": rank}) for rank in range(_RANKS if usable else 0)]


def _kernel(task: Task, settings: Settings, target: Target) -> KernelJob:
    found = _describe(task)
    assert found
    described, tensors = found
    launch = Launch(
        LIBRARY,
        (combine("min", product(task.output.shape), 1), 1, 1),
        (1, 1, 1),
        tuple(Pointer(each.buffer) for each in tensors),
        library=LibraryCall(described, settings["rank"]),
    )
    return KernelJob(Job(Source("", LIBRARY), target), LIBRARY, launch)


CUBLASLT = Family("cublaslt", _candidates, _kernel)
