import itertools
from dataclasses import replace

import numpy as np
import pytest

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.tensors import Weight
from kimectl.checkpoints.loading import host_values, load_values
from kimectl.tensorio.safetensors import write_tensors
from kimectl.tensorio.values import row_chunks, whole
from tests.host.sample_plans import sample_tensors, sample_weights

FLOATS = [dtype for dtype in DType if dtype.is_float]
SCALE, W, BIAS = WEIGHTS = sample_weights()


def converted(array, dtype):
    weight = Weight("w", array.shape, dtype, "w")
    return whole(weight, host_values(weight, array))


def load(folder, tensors, partial=False):
    write_tensors(folder / "w.safetensors", tensors)
    return load_values(WEIGHTS, folder / "w.safetensors", partial)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FLOATS, FLOATS)))
def test_any_float_becomes_any_float(source, target):
    numbers = [0, -1.5, 0.25, 448]
    result = converted(np.array(numbers, source.numpy), target)
    assert result.dtype == target.numpy
    np.testing.assert_array_equal(result.astype(float), numbers)


@pytest.mark.parametrize("target", FLOATS[1:])
def test_f64_is_rounded_once(target):
    tie, nudge = 1 + target.roundoff, 2.0**-50
    result = converted(np.array([tie + nudge, tie, -tie + nudge, -tie - nudge]), target).astype(float)
    assert result.tolist() == [tie + target.roundoff, 1, -1, -tie - target.roundoff]


@pytest.mark.parametrize(
    ("source", "target", "fits", "overflows"),
    [
        (DType.F32, DType.F16, 65519.996, 65520),
        (DType.BF16, DType.F16, 65280, 65536),
        (DType.F32, DType.BF16, 3.39e38, 3.4e38),
        (DType.F64, DType.F32, 3.4028235e38, 3.403e38),
        (DType.F16, DType.E4M3, 464, 464.25),
        (DType.E5M2, DType.E4M3, 448, 512),
        (DType.F16, DType.E5M2, 61408, 61440),
    ],
)
def test_overflow_starts_where_rounding_leaves_the_range(source, target, fits, overflows):
    kept = converted(np.array([fits], source.numpy), target)
    assert float(kept[0]) == min(fits, target.largest)
    with pytest.raises(InputError, match=f"'w' has {source} values that overflow {target}"):
        converted(np.array([1, -overflows], source.numpy), target)


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FLOATS, FLOATS)))
@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_nan_is_refused(source, target, nan):
    with pytest.raises(InputError, match="'w' has NaN in 1 of its values"):
        converted(np.array([1, nan, 2], source.numpy), target)


def test_infinities_are_kept_by_the_types_that_have_them():
    mask = np.array([0, -np.inf], np.float32)
    assert converted(mask, DType.F16).tolist() == [0, -np.inf]
    with pytest.raises(InputError, match="infinite values, which are NaN as fp8_e4m3"):
        converted(mask, DType.E4M3)


@pytest.mark.parametrize(("target", "tiny"), [(DType.F16, 2.0**-25), (DType.E4M3, 2.0**-10)])
def test_a_cast_may_zero_half_of_the_values_but_not_most(target, tiny):
    assert converted(np.array([0, 0, 0, tiny, 1]), target).astype(float).tolist() == [0, 0, 0, 0, 1]
    assert converted(np.full(3, tiny * 1.01), target).astype(float).tolist() == [2 * tiny] * 3
    with pytest.raises(InputError, match=f"too small for {target}: 2 of the 3 that are not zero"):
        converted(np.array([0, 0, tiny, -tiny, 1]), target)


@pytest.mark.parametrize("transpose", [False, True])
def test_the_last_of_many_blocks_is_converted_and_scanned(transpose):
    array = np.random.default_rng(0).standard_normal((700, 900), np.float32)
    weight = Weight("w", (900, 700) if transpose else (700, 900), DType.F16, "w", transpose)
    values = host_values(weight, array)
    rows = np.concatenate([values.rows(*chunk) for chunk in row_chunks(weight, 1 << 20)])
    np.testing.assert_array_equal(rows, (array.T if transpose else array).astype(np.float16))
    array[-1, -1] = 1e6
    with pytest.raises(InputError, match="overflow"):
        host_values(weight, array)


@pytest.mark.parametrize(
    ("source", "target"),
    [(np.float32, DType.I8), (np.int8, DType.F32), (np.uint8, DType.I8), (np.int64, DType.I32)],
)
def test_integers_are_never_converted(source, target):
    with pytest.raises(InputError, match="not converted"):
        converted(np.ones(2, source), target)


@pytest.mark.parametrize("shape", [(), (5,), (0, 3), (3, 0), (4, 3), (2, 3, 4, 5)])
@pytest.mark.parametrize("order", "CF")
def test_chunks_cover_any_shape_and_strides(shape, order):
    array = np.asarray(np.random.default_rng(0).integers(0, 99, shape), np.int32, order=order)
    weight = Weight("w", shape, DType.I32, "w")
    values = host_values(weight, array)
    chunks = [values.rows(start, stop) for start, stop in row_chunks(weight, 24)]
    assert all(chunk.flags.c_contiguous and chunk.nbytes <= 24 for chunk in chunks)
    assert b"".join(chunk.tobytes() for chunk in chunks) == whole(weight, values).tobytes() == array.tobytes()


def test_rows_are_a_view_when_nothing_needs_converting():
    array = np.ones((4, 3), np.float32)
    assert np.shares_memory(host_values(Weight("w", (4, 3), DType.F32, "w"), array).rows(1, 3), array)


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_raw_bytes_are_in_the_stored_orientation(kind):
    stored = np.arange(15).reshape(5, 3).astype(W.dtype.numpy)
    assert whole(W, host_values(W, kind(stored.tobytes()))).tobytes() == stored.T.tobytes()
    with pytest.raises(InputError, match="takes 30 bytes, not 32"):
        host_values(W, kind(bytes(32)))


@pytest.mark.parametrize(
    ("weight", "advice"), [(W, "drop"), (replace(W, shape=(5, 3), transpose=False), "add")]
)
def test_a_transpose_that_would_fit_is_pointed_out(weight, advice):
    with pytest.raises(InputError, match=rf"needs shape \[5, 3\], not \[3, 5\]; its transpose .* {advice} `"):
        host_values(weight, np.ones((3, 5)))


def test_every_misfit_in_a_checkpoint_is_listed(tmp_path):
    with pytest.raises(InputError, match=r"'scale' needs shape.*\n.*'bias'.*i64 values"):
        load(tmp_path, sample_tensors() | {"scale": np.ones(4), "layers.0.bias": np.arange(3)})
    with pytest.raises(InputError, match=r"w\.safetensors: the weight 'scale' has f64 values that overflow"):
        load(tmp_path, sample_tensors() | {"scale": np.full(3, 500.0)})
