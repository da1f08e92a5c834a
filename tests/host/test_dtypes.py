import ml_dtypes
import pytest

from kimectl.base.dtypes import DType, parse_dtype


@pytest.mark.parametrize("dtype", DType)
def test_the_table_agrees_with_numpy(dtype):
    assert (dtype.bytes, dtype.numpy_name) == (dtype.numpy.itemsize, dtype.numpy.name)
    assert dtype.is_float == (dtype.numpy.kind not in "iub")
    facts = (
        None if dtype is DType.BOOL else (ml_dtypes.finfo if dtype.is_float else ml_dtypes.iinfo)(dtype.numpy)
    )
    assert dtype.largest == ({DType.BOOL: 1, DType.I64: 2**53}.get(dtype) or float(facts.max))
    assert dtype.roundoff == (float(facts.eps) / 2 if dtype.is_float else 0)
    assert parse_dtype(f"torch.{dtype.numpy.name}") is parse_dtype(str(dtype).upper()) is dtype
