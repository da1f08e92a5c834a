"""Weights that are NaN, or that a cast would spoil, are refused on the device as on the host."""

import numpy as np
import pytest

from kimectl import InputError
from kimectl.base.dtypes import DType
from kimectl.runtime.arrays import upload
from kimectl.runtime.core.census import Scan, count_magnitudes
from kimectl.runtime.core.device import context_of
from kimectl.runtime.core.resources import DeviceMemory
from kimectl.tensorio.casts import bands
from tests.gpu.serving_plans import MLP, assert_right, inputs, on_gpu, weights

pytest_plugins = ["tests.gpu.serving_fixtures"]

PAIRS = [("f64", "f32"), ("f32", "f16"), ("bf16", "f16"), ("f16", "f16"), ("fp8_e5m2", "fp8_e4m3")]
VIEWS = {
    "dense": lambda whole: whole,
    "transposed": lambda whole: whole.T,
    "sparse": lambda whole: whole[3::2, 5:900:3],
    "reversed": lambda whole: whole[::-1, ::-1],
    "one element": lambda whole: np.broadcast_to(whole[:1, :1], (7, 9)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_the_device_counts_any_bits_as_the_host_does(gpu, view):
    with (context := context_of(gpu)):
        for source, target in (map(DType, pair) for pair in PAIRS):
            bits = np.random.default_rng(0).integers(0, 256, (2500, 1001 * source.bytes), np.uint8)
            whole, cast = bits.view(source.numpy), bands(source, target)
            part, memory = VIEWS[view](whole), DeviceMemory(whole.nbytes, "values")
            upload(memory.address, whole, 0)
            axes = [
                (extent, stride // source.bytes)
                for extent, stride in zip(part.shape, part.strides, strict=True)
            ]
            start = memory.address + part.ctypes.data - whole.ctypes.data
            first = Scan(memory.address, source, [(1, 1), (1, 1)], cast.bounds)
            counts = count_magnitudes(context, [first, Scan(start, source, axes, cast.bounds)], 0)
            assert list(map(cast.census, counts)) == [cast.count([whole[:1, :1]]), cast.count([part])]


@pytest.mark.parametrize("place", [dict, on_gpu])
@pytest.mark.parametrize("fault", ["NaN", "too small"])
def test_spoilt_weights_are_refused_and_change_nothing(mlp, place, fault):
    new, given = weights(MLP, 1), inputs(MLP, 4)
    if fault == "NaN":
        new["down"][-1, -1] = np.nan
    else:
        new["down"] = new["down"].astype(np.float32) * 1e-7
    with pytest.raises(InputError, match=f"'down' has .*{fault}"):
        mlp.refit(place(new))
    assert_right(MLP, mlp(given), given)
