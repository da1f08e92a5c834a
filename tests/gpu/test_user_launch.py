import ctypes
import os

import numpy as np
import pytest

import kimectl
from kimectl import InputError, LaunchConfig
from kimectl.runtime.core.device import context_of

SOURCE = r"""
struct alignas(64) Map { char bytes[128]; };
struct Pair { int count; float scale; };

__global__ void axpy(float* out, const float* x, float scale, int count) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) out[index] += scale * x[index];
}

__global__ void echo(double* out, bool a, short b, unsigned c, long long d, double e, Pair f, const int* g) {
  out[0] = a, out[1] = b, out[2] = c, out[3] = d, out[4] = e, out[5] = f.count, out[6] = f.scale, out[7] = !g;
}

#if __CUDA_ARCH__ >= 900
// Each block reports its place in its cluster, by way of the far end of its shared memory.
__global__ void place(int* out, int last) {
  extern __shared__ volatile int words[];
  int rank, size;
  asm("mov.u32 %0, %%cluster_ctarank; mov.u32 %1, %%cluster_nctarank;" : "=r"(rank), "=r"(size));
  if (threadIdx.x + threadIdx.y + threadIdx.z == 0) words[last] = 10 * size + rank;
  __syncthreads();
  if (threadIdx.z == 1) out[(blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x] = words[last];
}

// Copies a box of 16 x 32 through TMA, and writes out shared memory as it lies.
__global__ void fetch(float* out, const __grid_constant__ Map map, int row, int column) {
  extern __shared__ char shared[];
  const unsigned start = __cvta_generic_to_shared(shared);
  const unsigned tile = (start + 1023) & ~1023u, barrier = tile + 2048;
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(barrier) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 2048;" ::"r"(barrier) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(tile), "l"(&map), "r"(column), "r"(row), "r"(barrier) : "memory");
  }
  __syncthreads();
  for (int done = 0, tries = 0; !done && tries < 100000; tries++)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.b32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(barrier) : "memory");
  out[threadIdx.x] = reinterpret_cast<float*>(shared + (tile - start))[threadIdx.x];
}
#endif
"""
X = np.arange(300, dtype=np.float32)


class Pair(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int32), ("scale", ctypes.c_float))


def load(name, **options):
    return kimectl.compile_kernel(SOURCE, name, **options).load()


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def axpy():
    with load("axpy", config=LaunchConfig(3, 128)) as kernel:
        yield kernel


def test_scalars_arrive_as_their_parameters_types(cupy):
    out = cupy.asarray(np.zeros(8))
    load("echo")(out, True, -3, np.uint32(2**32 - 1), -(2**40), 0.1, Pair(7, 0.5), None, grid=1, block=1)
    assert out.get().tolist() == [1, -3, 2**32 - 1, -(2**40), 0.1, 7, 0.5, 1]


def test_the_handles_work_in_the_raw_driver(cupy, axpy, gpu):
    driver, x, out = ctypes.CDLL("libcuda.so.1"), cupy.asarray(X), cupy.asarray(np.zeros_like(X))
    values = [
        ctypes.c_void_p(out.data.ptr),
        ctypes.c_void_p(x.data.ptr),
        ctypes.c_float(2),
        ctypes.c_int(300),
    ]
    arguments = (ctypes.c_void_p * 4)(*map(ctypes.addressof, values))
    function, module = ctypes.c_void_p(int(axpy.function)), ctypes.c_void_p()
    with context_of(gpu):
        assert driver.cuFuncGetModule(ctypes.byref(module), function) == 0
        assert driver.cuLaunchKernel(function, 3, 1, 1, 128, 1, 1, 100 << 10, None, arguments, None) == 0
    assert module.value == int(axpy.module)
    np.testing.assert_array_equal(out.get(), 2 * X)


def test_a_cluster_in_three_dimensions_with_large_shared_memory(cupy):
    out, kernel = cupy.asarray(np.zeros((2, 2, 4), np.int32)), load("place")
    kernel.config = LaunchConfig((4, 2, 2), (8, 2, 2), cluster=(2, 2), shared_bytes=200 << 10)
    kernel(out, (50 << 10) - 1)
    assert out.get().tolist() == [[[40, 41, 40, 41], [42, 43, 42, 43]]] * 2


@pytest.mark.parametrize("swizzle", [0, 128])
def test_a_tensor_map_over_a_slice_fills_its_edges_with_zeros(cupy, swizzle):
    matrix = np.arange(40 * 72, dtype=np.float32).reshape(40, 72)
    out = cupy.asarray(np.full((16, 8, 4), -1, np.float32))
    source = kimectl.tensor_map(cupy.asarray(matrix)[:, :60], (16, 32), swizzle=swizzle)
    load("fetch")(out, source, 28, 32, grid=1, block=512, shared_bytes=4096)
    wanted = np.pad(matrix[28:, 32:60], 2 * [(0, 4)]).reshape(16, 8, 4)
    rows, vectors = np.ogrid[:16, :8]
    np.testing.assert_array_equal(out.get(), wanted[rows, vectors ^ rows % 8] if swizzle else wanted)


@pytest.mark.parametrize("explicit", [False, True])
def test_a_launch_goes_to_cupys_stream(cupy, axpy, explicit):
    """Only a launch in the capturing stream runs once for each replay of the graph."""
    x, out, stream = cupy.asarray(X), cupy.asarray(np.zeros_like(X)), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) if explicit else stream:
        stream.begin_capture()
        try:
            axpy(out, x, 1, 300, stream=stream if explicit else None)
        finally:
            graph = stream.end_capture()
    for _ in range(2):
        graph.launch(stream)
    stream.synchronize()
    np.testing.assert_array_equal(out.get(), 2 * X)


def test_a_launch_goes_to_torchs_stream(axpy):
    import torch

    x, out = torch.from_numpy(X).cuda(), torch.zeros(300, device="cuda")
    axpy(out, x, 1, 300)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        axpy(out, x, 10, 300)
    for _ in range(2):
        graph.replay()
    np.testing.assert_array_equal(out.cpu().numpy(), 21 * X)


def test_a_jax_array_is_read_through_dlpack(cupy, axpy):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    out = cupy.asarray(np.zeros_like(X))
    axpy(out, jax.device_put(X), 0.5, 300)
    np.testing.assert_array_equal(out.get(), X / 2)


def test_a_refused_or_empty_launch_runs_nothing(cupy, axpy, gpu):
    x, out = cupy.asarray(X), cupy.asarray(np.zeros_like(X))
    for arguments, changes, message in (
        ((out, X, 1, 300), {}, "argument 2 of axpy is not on a GPU"),
        ((out, x[::2], 1, 150), {}, "argument 2 of axpy is not contiguous"),
        ((out, x, 1, 300.0), {}, "takes a 32-bit integer"),
        ((out, x, 1, 300), {"shared_bytes": 1 << 20}, "bytes of shared memory"),
    ):
        with pytest.raises(InputError, match=message):
            axpy(*arguments, **changes)
    axpy(out, x, 1, 300, grid=0)
    axpy.close()
    with pytest.raises(InputError, match="closed"):
        axpy(out, x, 1, 300)
    assert not out.get().any()
    with pytest.raises(kimectl.MachineError, match="compile it again with arch="):
        load("axpy", arch="sm_80" if gpu.capability >= (9, 0) else "sm_90")


WRITTEN_FOR_NVCC = """
#include <cmath>
#include <iostream>
#include <limits>
#include <vector>

static int length(const std::vector<float>& values) { return values.size(); }

template <class T, int POWER> __global__ void raise(double* out, const T* x, uint count) {
  const uint32_t index = threadIdx.x;
  if (index < count) out[index] = pow(x[index], POWER) + M_PI;
  else out[index] = index % 2 ? -INFINITY : std::numeric_limits<T>::max();
}

int main() {
  std::cout << length({1, 2});
  raise<float, 3><<<1, 8>>>(nullptr, nullptr, 0);
}
"""


def test_the_device_half_of_a_program_computes_what_nvccs_would():
    import torch

    kernel = kimectl.compile_kernel(WRITTEN_FOR_NVCC, config=LaunchConfig(grid=1, block=8))
    x, out = torch.linspace(1.1, 77.7, 6, device="cuda"), torch.zeros(8, dtype=torch.float64, device="cuda")
    with kernel.load("cuda") as launch:
        launch(out, x, 6)
    wanted = [*(x.double() ** 3 + np.pi).tolist(), torch.finfo(torch.float32).max, -np.inf]
    assert kernel.skipped.host_code and out.tolist() == pytest.approx(wanted, rel=1e-14)
