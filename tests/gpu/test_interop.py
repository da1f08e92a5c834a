import os

import numpy as np
import pytest

from kimectl import InputError
from tests.gpu.serving_plans import (
    MIXED,
    MLP,
    assert_right,
    inputs,
    on_gpu,
    poisoned,
    stall,
    weights,
)

pytest_plugins = ["tests.gpu.serving_fixtures"]


@pytest.fixture
def cupy():
    import cupy

    return cupy


class Foreign:
    """An array of a library that kimectl knows only through DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_numpy_in_and_out(mixed):
    given = inputs(MIXED, 100)
    first = mixed(given)
    assert all(type(array) is np.ndarray for array in first.values())
    # A result is the caller's own, and no view of the staging buffer.
    for _ in range(3):
        mixed(inputs(MIXED, 100, seed=1))
    assert_right(MIXED, first, given)


def test_numpy_arrays_may_be_strided_misaligned_or_aliased(mlp):
    x = inputs(MLP, 12)["x"]
    wanted = mlp(x=x)
    assert_right(MLP, wanted, {"x": x})
    misaligned = np.frombuffer(b"?" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    for same in (np.asfortranarray(x), x[::-1].copy()[::-1], misaligned):
        np.testing.assert_array_equal(mlp(x=same), wanted)
    np.testing.assert_array_equal(mlp(x=x.reshape(3, 4, 256)), wanted.reshape(3, 4, 256))
    np.testing.assert_array_equal(mlp(x=x, out=np.zeros((12, 512), x.dtype)[:, ::2]), wanted)
    with pytest.raises(InputError, match="cannot be written"):
        mlp(x=x, out=misaligned)
    with pytest.raises(InputError, match="big-endian"):
        mlp(x=x.astype(">f2"))
    assert mlp(x=x, out=x) is x
    np.testing.assert_array_equal(x, wanted)


def test_torch_in_and_out(torch, mlp):
    x = on_gpu(inputs(MLP, 12))["x"]
    y = mlp(x=torch.nn.Parameter(x))
    assert type(y) is torch.Tensor and y.device == x.device and not y.requires_grad
    assert_right(MLP, y, {"x": x})
    with torch.inference_mode():
        assert torch.equal(mlp(x=x.clone()), y)


def test_cupy_in_and_out_on_its_current_stream(torch, cupy, mlp):
    given, new, stream = inputs(MLP, 12), weights(MLP, 1), cupy.cuda.Stream(non_blocking=True)
    ready, x = cupy.asarray(given["x"]), cupy.zeros((12, 256), np.float16)
    values, out = {name: cupy.asarray(array) for name, array in new.items()}, cupy.empty_like(x)
    mlp.warm(stream=stream)
    torch.cuda.synchronize()
    with stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            stall()
        x.data.copy_from_device_async(ready.data, x.nbytes, stream)
        y = mlp(x=x)
        mlp.refit(values)
        assert mlp(x=x, out=out) is out
    stream.synchronize()
    assert type(y) is cupy.ndarray
    assert_right(MLP, y, given)
    assert_right(MLP, out, given, new)
    assert_right(MLP, mlp(x=x[::-2]), {"x": given["x"][::-2]}, new)


def test_a_torch_input_is_awaited_by_a_call_on_cupys_stream(torch, cupy, mixed):
    given = inputs(MIXED, 12)
    x, ready = cupy.asarray(given["x"]), on_gpu(given)["skip"]
    skip, stream = torch.zeros_like(ready), cupy.cuda.Stream(non_blocking=True)
    mixed.warm(stream=stream)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), stream:
        stall()
        skip.copy_(ready)
        result = mixed(x=x, skip=skip)
    stream.synchronize()
    assert_right(MIXED, result, given)


def test_a_cupy_output_is_ready_for_cupy_after_a_call_on_torchs_stream(torch, cupy, mlp):
    given, y = on_gpu(inputs(MLP, 12)), cupy.zeros((12, 256), np.float16)
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        mlp.warm()
        torch.cuda.synchronize()
        stall()
        mlp(**given, out=y)
        seen = y.get()
    assert_right(MLP, seen, given)


def test_jax_in_and_out(mlp):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    device, given, new = jax.devices("gpu")[0], inputs(MLP, 12), weights(MLP, 1)
    x = jax.device_put(given["x"], device)
    y, other = mlp(x=x), mlp(x=-x)
    assert isinstance(y, jax.Array) and y.device == device
    assert_right(MLP, y, given)
    assert_right(MLP, other, {"x": -given["x"]})
    with pytest.raises(InputError, match="cannot be written"):
        mlp(x=x, out=y)
    mlp.refit(jax.device_put(new, device))
    assert_right(MLP, mlp(x=x), given, new)


def test_any_dlpack_array_works_with_out(torch, mlp):
    given, y = on_gpu(inputs(MLP, 12)), poisoned(MLP, 12)["y"]
    x = torch.zeros_like(given["x"])
    mlp.warm()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        x.copy_(given["x"])
        mlp(x=Foreign(x), out=Foreign(y))
        assert_right(MLP, y, given)
    with pytest.raises(InputError, match="pass the outputs with out="):
        mlp(x=Foreign(x))


def test_a_known_address_does_not_excuse_a_lazily_negated_view(torch, mlp):
    x = on_gpu(inputs(MLP, 4))["x"]
    mlp(x=x), mlp(x=x)
    with pytest.raises(InputError, match="lazily negated"):
        mlp(x=torch._neg_view(x))


class Lookalike:
    """It has torch's methods, but is no torch tensor."""

    def __init__(self, tensor):
        self._tensor = tensor

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._tensor, name)


class Interfaced(Lookalike):
    def __init__(self, tensor, stream=None, read_only=False):
        super().__init__(tensor)
        changed = {"data": (tensor.data_ptr(), read_only), "stream": stream, "version": 3}
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | changed


class Versioned(Lookalike):
    """It exports only versioned capsules, and with `copies` gives each a copy that it alone owns."""

    copies = False

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, *, stream, max_version):
        source = self._tensor.clone() if self.copies else self._tensor
        return source.__dlpack__(stream=stream, max_version=max_version)


@pytest.mark.parametrize("kind", [Interfaced, Versioned])
def test_an_array_that_only_looks_like_torchs_is_read_by_its_protocol_and_awaited(torch, mlp, kind):
    given, side = on_gpu(inputs(MLP, 16)), torch.cuda.Stream()
    x, y = torch.empty_like(given["x"]), poisoned(MLP, 16)["y"]
    for _ in range(3):
        x.zero_(), y.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            stall()
            x.copy_(given["x"])
            mlp(x=Interfaced(x, side.cuda_stream) if kind is Interfaced else kind(x), out=kind(y))
        assert_right(MLP, y, given)


def test_a_capsule_that_owns_its_memory_lasts_through_the_call(torch, mixed):
    given, out = on_gpu(inputs(MIXED, 8)), poisoned(MIXED, 8)
    wrapped = {name: Versioned(each) for name, each in given.items()}
    for each in wrapped.values():
        each.copies = True
    mixed(wrapped, out=out)
    assert_right(MIXED, out, given)


def test_a_read_only_device_array_is_no_output(mlp):
    with pytest.raises(InputError, match="'y' cannot be written"):
        mlp(on_gpu(inputs(MLP, 4)), out=Interfaced(poisoned(MLP, 4)["y"], read_only=True))
