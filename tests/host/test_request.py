"""What the runtime makes of a call's arrays, before any GPU is involved."""

import numpy as np
import pytest

from kimectl import InputError, Plan
from kimectl.base.dtypes import DType
from kimectl.base.tensors import Tensor
from kimectl.plan.model import Bucket, Program
from kimectl.runtime.arrays import View, device_of, dlpack_view
from kimectl.runtime.call import check_names, resolve_request

BUCKETS = tuple(Bucket({"t": t, "s": s}, (), (), 0, 0) for t in (1, 16) for s in (4, 32))
INPUTS = Tensor("x", ("t", 8), DType.F16), Tensor("mask", ("t", "s"), DType.F16)
SPEC = {"dtype": "f16", "dims": {"t": [1, 16], "s": [4, 32]}, "inputs": {"x": ["t", 8], "mask": ["t", "s"]}}
SPEC |= {"weights": {"w": [3, 8]}, "ops": {"y": "linear(x, w) * sum(mask, keepdims=True)"}}
PLAN = Plan("p", SPEC, INPUTS, (Tensor("y", ("t", 3), DType.F16),), (), (Program("sm_90a", (), (), BUCKETS),))


def view(*shape, address=1024, dtype=DType.F16, strides=None):
    return View(address, shape, dtype, strides, 0)


@pytest.mark.parametrize(("t", "s", "bucket"), [(0, 0, 0), (1, 4, 0), (1, 5, 1), (2, 4, 2), (16, 32, 3)])
def test_a_call_takes_the_smallest_bucket_that_fits(t, s, bucket):
    request = resolve_request(PLAN, {"x": view(t, 8), "mask": view(t, s)})
    assert (request.bucket, request.dims, request.shapes) == (bucket, {"t": t, "s": s}, {"y": (t, 3)})


def test_leading_axes_count_as_rows_and_come_back():
    request = resolve_request(PLAN, {"x": view(2, 3, 8), "mask": view(6, 4), "y": view(6, 3)})
    assert (request.dims["t"], request.shapes["y"]) == (6, (2, 3, 3))


@pytest.mark.parametrize(
    ("views", "message"),
    [
        ({"x": view(2, 9)}, r"'x' has shape \[2, 9\], but must be \[t, 8\]"),
        ({"x": view(8)}, r"'x' has shape \[8\]"),
        ({"mask": view(3, 4)}, r"'mask' has shape \[3, 4\], but must be \[t, s\] with t=2"),
        ({"mask": view(2, 33)}, "s=33 is outside the plan's buckets"),
        ({"x": view(2, 8, dtype=DType.BF16)}, "'x' is bf16, but must be f16"),
        ({"x": view(2, 8, dtype="int64")}, "'x' is int64, but must be f16"),
        ({"y": view(3, 3)}, r"output 'y' has shape \[3, 3\], but must be \[2, 3\]"),
        ({"y": view(2, 3, dtype=DType.F32)}, "output 'y' is f32"),
    ],
)
def test_a_wrong_array_is_named(views, message):
    with pytest.raises(InputError, match=message):
        resolve_request(PLAN, {"x": view(2, 8), "mask": view(2, 4)} | views)


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["x", "maks"], [], "did you mean 'mask'"),
        (["x"], [], "missing the input 'mask'"),
        (["x", "mask"], ["x"], "no output 'x'"),
    ],
)
def test_a_wrong_name_is_refused(inputs, outputs, message):
    with pytest.raises(InputError, match=message):
        check_names(PLAN, inputs, outputs)


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.numpy.type.__module__ == "numpy"])
def test_dlpack_shows_an_array_as_it_lies(dtype):
    array = np.zeros((4, 6), dtype.numpy)[1:, ::2]
    seen = dlpack_view(array, 0)
    assert (seen.address, seen.shape, seen.dtype, seen.strides) == (array.ctypes.data, (3, 3), dtype, (6, 2))
    assert (seen.device, seen.is_dense) == (None, False)


@pytest.mark.parametrize("dtype", [DType.BF16, DType.E4M3, DType.E5M2])
def test_dlpack_knows_the_types_that_numpy_lacks(dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.empty(2, 3, dtype=getattr(torch, dtype.numpy.name))
    seen = dlpack_view(tensor, 0)
    assert (seen.address, seen.dtype, seen.is_dense) == (tensor.data_ptr(), dtype, True)


def test_dlpack_takes_scalars_and_names_foreign_types():
    assert dlpack_view(np.array(1.0), 0).shape == ()
    assert dlpack_view(np.zeros(2, np.int16), 0).dtype == "int16"
    assert [dlpack_view(np.zeros(2, each), 0).dtype for each in (np.int64, bool)] == [DType.I64, DType.BOOL]
    assert device_of([1.0]) is None


def test_dlpack_tells_a_read_only_array():
    array = np.ones(4, np.float32)
    assert dlpack_view(array, 0).writable
    array.flags.writeable = False
    assert not dlpack_view(array, 0).writable


def test_dlpack_reads_a_library_from_before_versions():
    class Old:
        __dlpack_device__ = staticmethod(lambda: (1, 0))

        def __dlpack__(self, stream=None):
            return array.__dlpack__()

    array = np.ones((2, 3), np.float32)
    assert (dlpack_view(Old(), 0).address, dlpack_view(Old(), 0).shape) == (array.ctypes.data, (2, 3))
