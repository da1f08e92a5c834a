import itertools
from dataclasses import replace

import numpy as np
import pytest

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.checkpoints.loading import host_values
from kimectl.tensorio.quantize import dequantize, quantize, split
from kimectl.tensorio.values import quantization_error, whole
from tests.host.quantized_samples import awkward, bits, quantized

DTYPES = (DType.F16, DType.BF16)
# The magnitudes of the codes, in the order of their bits.
MAGNITUDES = {
    "int4": np.arange(8.0),
    "int8": np.arange(128.0),
    "fp4": np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]),
    "fp8": np.array([(i % 8 + 8 * (i > 7)) * 2.0 ** (max(i // 8, 1) - 10) for i in range(127)]),
}


def nearest(magnitudes, quotient):
    quotient = min(abs(float(quotient)), magnitudes[-1])
    return magnitudes[min(range(len(magnitudes)), key=lambda i: (abs(magnitudes[i] - quotient), i % 2))]


@pytest.mark.parametrize(("scheme", "dtype"), list(itertools.product(MAGNITUDES, DTYPES)))
def test_each_value_gets_the_nearest_code_and_stays_finite(scheme, dtype):
    weight = quantized(scheme, 32, (7, 64), dtype)
    given = awkward(weight)
    rows = quantize(weight, given)
    assert rows.shape == weight.held.shape and rows.nbytes == weight.bytes
    scales, result = split(weight, rows)[1], dequantize(weight, rows)
    assert np.isfinite(result).all()
    for (row, column), value in np.ndenumerate(given.astype(np.float32)):
        scale = np.float32(scales[row, column // 32])
        code = np.copysign(nearest(MAGNITUDES[scheme], value / scale if scale else 0), value)
        assert result[row, column] == dtype.numpy.type(np.float32(code) * scale), (row, column)


@pytest.mark.parametrize(("scheme", "dtype"), list(itertools.product(("uint4", "uint8"), DTYPES)))
def test_with_zero_points_each_value_gets_the_nearest_code_and_zero_is_exact(scheme, dtype):
    weight = quantized(scheme, 32, (9, 64), dtype)
    given, small = awkward(weight), weight.quantization
    given[6], given[7], given[8, ::5] = np.abs(given[6]), -np.abs(given[7]), 0
    rows = quantize(weight, given)
    assert rows.shape == weight.held.shape
    (_, scales, zeros), result = split(weight, rows), dequantize(weight, rows)
    assert np.isfinite(result).all() and not result[given == 0].any()
    assert zeros[6:8].tolist() == [[0, 0], [small.largest] * 2]
    ceiling = np.float32(small.ceiling(dtype))
    for (row, column), value in np.ndenumerate(given.astype(np.float32).clip(-ceiling, ceiling)):
        scale, zero = np.float32(scales[row, column // 32]), int(zeros[row, column // 32])
        steps = np.clip(round(value / scale) if scale else 0, -zero, small.largest - zero)
        assert result[row, column] == dtype.numpy.type(np.float32(steps) * scale), (row, column)


@pytest.mark.parametrize(
    ("scheme", "start", "codes", "scale"),
    [
        ("int4", [14, -14, 1, 3, 0, -5], [0x1F, 0xA8, 0x68], [0x00, 0x40]),
        ("uint4", [24, -6, 1, 3, 0, -5], [0x0F, 0x53, 0x13], [0x00, 0x40, 0x40, 0x40]),
        ("uint8", [506, -4, 1, 3], [0xFF, 0, 2, 4], [0, 0, 0, 0x40, 0, 0, 0, 0x40]),
        ("fp4", [12, -12, 0.5, 1.5, -0.0, 10], [0xF7, 0x20, 0x68], [0x00, 0x40]),
        ("int8", [254, -254, 1, 3], [0x7F, 0x81, 0, 2], [0, 0, 0, 0x40]),
        ("fp8", [896, -896, 2, 2**-8], [0x7E, 0xFE, 0x38, 1], [0, 0, 0, 0x40]),
    ],
)
def test_a_row_is_these_bytes(scheme, start, codes, scale):
    weight = quantized(scheme, 32, (1, 32))
    (row,) = quantize(weight, np.array([start + [0] * (32 - len(start))], weight.dtype.numpy)).tolist()
    assert (row[: len(codes)], row[4 * weight.quantization.bits :]) == (codes, scale)


@pytest.mark.parametrize(
    ("scheme", "bound"), [("int4", 0.13), ("uint4", 0.11), ("fp4", 0.12), ("int8", 0.008), ("fp8", 0.03)]
)
def test_the_reported_error_is_the_dequantised_values(scheme, bound):
    weight = quantized(scheme, 128, (700, 1024))
    given = np.random.default_rng(0).standard_normal(weight.shape).astype(weight.dtype.numpy)
    values, exact = host_values(weight, given), given.astype(float)
    values.rows(3, 9)
    error = quantization_error(values)
    lost = whole(weight, values).astype(float) - exact
    assert error == pytest.approx(np.linalg.norm(lost) / np.linalg.norm(exact)) and error < bound
    assert quantization_error(host_values(weight, np.zeros(weight.shape))) == 0


def test_any_form_of_the_same_values_gives_the_same_bits():
    weight = quantized("int4", 64, (9, 128), DType.F16)
    given = awkward(weight)
    wanted, stack = quantize(weight, given), replace(weight, shape=(3, 3, 128))
    for each, form in [
        (weight, given.astype(float) * (1 + 2**-20)),
        (weight, given.astype(">f4")),
        (weight, np.asfortranarray(given)),
        (weight, given.tobytes()),
        (replace(weight, transpose=True), given.T.copy()),
        (stack, given.reshape(stack.shape)),
    ]:
        np.testing.assert_array_equal(host_values(each, form).rows(2, 9), wanted[2:])
    assert (
        bits(whole(stack, host_values(stack, given.reshape(stack.shape)))[2, 2])
        == bits(dequantize(weight, wanted)[8])
    ).all()


@pytest.mark.parametrize("source", [DType.F16, DType.BF16, DType.F32, DType.F64])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_are_refused_at_once(source, bad):
    given = np.ones((6, 256), source.numpy)
    given[-1, -1] = bad
    with pytest.raises(InputError, match="'w' has NaN or infinite values"):
        host_values(quantized("fp8", 256), given)


def test_values_past_the_weights_dtype_are_refused():
    with pytest.raises(InputError, match="overflow f16"):
        host_values(quantized("int4", 32, dtype=DType.F16), np.full((6, 256), 1e5))
