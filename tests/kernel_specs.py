"""Users' kernels with several outputs, updates in place, scratch, tensor maps and Python references."""

import yaml

from kimectl.base.files import KERNELS as BUNDLED

SOURCE = """#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <half_of.cuh>

// x = x / 2 + by, and one more if `extra` is not null.
template <class T> __global__ void blend(T* x, const T* by, const float* extra, int count) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) x[index] = T(half_of(float(x[index])) + float(by[index]) + (extra ? 1 : 0));
}

__global__ void signs(float* low, float* high, const float* x, int count) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) low[index] = fminf(x[index], 0), high[index] = fmaxf(x[index], 0);
}

__global__ void narrow(float* out, bool on, char a, const float* x, unsigned short b, short c, int count) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) out[index] = (on ? (signed char)a * c : 0) * x[index] + (b - 39996);
}

// The blocks of a row each add a part of it, and the last to finish adds the parts.
__global__ void row_sums(float* out, const float* x, volatile float* parts, int* finished) {
  const int row = blockIdx.y, width = 64 / gridDim.x;
  float sum = 0;
  for (int i = 0; i < width; i++) sum += x[row * 64 + blockIdx.x * width + i];
  parts[row * gridDim.x + blockIdx.x] = sum;
  __threadfence();
  if (atomicAdd(finished + row, 1) != gridDim.x - 1) return;
  __threadfence();
  sum = 0;
  for (int part = 0; part < gridDim.x; part++) sum += parts[row * gridDim.x + part];
  out[row] = sum;
}

__global__ void running(float* sums, int* signs, const float* table, const int* ids) {
  float sum = 0;
  for (int i = 0; i < 64; i++) sums[blockIdx.x * 64 + i] = sum += table[ids[blockIdx.x] * 64 + i];
  signs[blockIdx.x] = table[ids[blockIdx.x] * 64] > 0;
}

// Traps on a value that it has seen before.
__global__ void once(float* x, int count) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= count) return;
  if (x[index] > 500) __trap();
  x[index] += 1000;
}

#ifdef BOX_ROWS
struct alignas(64) Map { char bytes[128]; };

// Doubles a box of BOX_ROWS x 32, with a thread for each element. It knows nothing of the tensors' sizes.
__global__ void doubled(const __grid_constant__ Map to, const __grid_constant__ Map from) {
  __shared__ alignas(1024) float box[BOX_ROWS * 32];
  __shared__ alignas(8) unsigned long long arrival;
  const unsigned tile = __cvta_generic_to_shared(box), barrier = __cvta_generic_to_shared(&arrival);
  const int column = blockIdx.x * 32, row = blockIdx.y * BOX_ROWS;
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" ::"r"(barrier) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(BOX_ROWS * 128)
                 : "memory");
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(tile), "l"(&from), "r"(column), "r"(row), "r"(barrier) : "memory");
  }
  __syncthreads();
  for (int done = 0, tries = 0; !done && tries < 100000; tries++)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.b32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(barrier) : "memory");
  box[threadIdx.x] *= 2;
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  if (threadIdx.x > 0) return;
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               ::"l"(&to), "r"(column), "r"(row), "r"(tile) : "memory");
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}
#endif
"""
HEADER = "__device__ inline float half_of(float x) { return x * FRACTION; }\n"
REFERENCE = """from pathlib import Path

Path(__file__).with_name("ran").touch()


def running(table, ids):
    assert 0 <= ids.min(initial=0) and ids.max(initial=0) < len(table)
    return table[ids].cumsum(axis=1), table[ids, 0] > 0
"""
ROWS = ["rows", 64]
OPTIONS = {"defines": {"FRACTION": "0.5f"}, "include_dirs": ["headers"]}
EACH_ELEMENT = {"grid": "cdiv(rows * 64, 128)", "block": 128}
BLEND = {
    "function": "blend<T>",
    "types": {"T": "x"},
    "inputs": ["x", "by"],
    "output": {"in_place": "x"},
    "arguments": ["x", "by", None, "rows * 64"],
    "reference": "0.5 * x + by",
    **EACH_ELEMENT,
}
KERNELS = {
    "blend": BLEND,
    "blend_row": BLEND | {"arguments": ["x", "by", None, 64], "grid": 1},
    "signs": {
        "inputs": ["x"],
        "outputs": {"low": ROWS, "high": {"like": "x"}},
        "arguments": ["low", "high", "x", "rows * 64"],
        "reference": {"high": "relu(x)", "low": "x - high"},
        **EACH_ELEMENT,
    },
    "row_sums": {
        "inputs": ["x"],
        "output": ["rows"],
        "scratch": {
            "parts": ["rows", "PARTS"],
            "finished": {"shape": ["rows"], "dtype": "i32", "zeroed": True},
        },
        "arguments": ["out", "x", "parts", "finished"],
        "tune": {"PARTS": [2, 8]},
        "grid": ["PARTS", "rows"],
        "block": 1,
        "reference": "sum(x)",
    },
    "running": {
        "inputs": {"table": [50, 64], "ids": {"shape": ["rows"], "dtype": "i32", "below": 50}},
        "outputs": {"sums": ROWS, "signs": {"like": "ids"}},
        "arguments": ["sums", "signs", "table", "ids"],
        "grid": "rows",
        "block": 1,
        "reference": "reference.py:running",
    },
    "once": {
        "inputs": ["x"],
        "output": {"in_place": "x"},
        "arguments": ["out", "rows * 64"],
        "reference": "x + 1000",
        **EACH_ELEMENT,
    },
    "narrow": {
        "inputs": ["x"],
        "output": {"like": "x"},
        "arguments": ["out", {"bool": True}, {"i8": -3}, "x", {"u16": 40000}, {"i16": -39}, "rows * 64"],
        "reference": "117 * x + 4",
        **EACH_ELEMENT,
    },
    "doubled": {
        "inputs": ["x"],
        "output": {"like": "x"},
        "arguments": [{"map": name, "box": ["BOX_ROWS", 32], "swizzle": 128} for name in ("out", "x")],
        "tune": {"BOX_ROWS": [8, 16]},
        "grid": [2, "cdiv(rows, BOX_ROWS)"],
        "block": "BOX_ROWS * 32",
        "reference": "2 * x",
    },
    "add_norm": {
        "source": str(BUNDLED / "examples/add_rms_norm.cu"),
        "function": "add_rms_norm<T>",
        "types": {"T": "x"},
        "inputs": ["x", "residual", "gamma"],
        "outputs": {"normed": {"in_place": "x"}, "summed": {"in_place": "residual"}},
        "arguments": ["x", "residual", "gamma", {"f32": "1e-5"}],
        "defines": {"HIDDEN": 64},
        "tune": {"THREADS": [32, 64]},
        "grid": "rows",
        "block": "THREADS",
        "reference": {"summed": "x + residual", "normed": "rms_norm(summed, gamma, eps=1e-5)"},
    },
}
# The residual stays in one buffer through all the rounds, and ends as an output.
LAYERS = {
    "dtype": "bf16",
    "weights": {"g": [64], "w": [64, 64]},
    "ops": {
        "h": "linear(x, w)",
        "r": "x",
        "layer": {"repeat": 3, "ops": {"n, r": "add_norm(h, r, g)", "h": "linear(n, w)"}},
        "y, stream": "add_norm(h, r, g)",
    },
}
PYTHON = {
    "inputs": {"ids": {"shape": ["rows"], "dtype": "i32"}},
    "weights": {"table": [50, 64]},
    "ops": {"sums, _": "running(table, ids)", "y": "sums + 1"},
}


def write_kernel_spec(folder, changes=None, **document):
    """A spec with the kernels that its lines call, each with `changes`. A change of None removes a key."""
    (folder / "headers").mkdir(parents=True, exist_ok=True)
    for name, text in {"k.cu": SOURCE, "headers/half_of.cuh": HEADER, "reference.py": REFERENCE}.items():
        if not (folder / name).exists():
            (folder / name).write_text(text)
    kernels = {
        name: {"source": "k.cu", "function": name, "options": OPTIONS} | kernel | (changes or {})
        for name, kernel in KERNELS.items()
        if f"{name}(" in str(document["ops"])
    }
    kernels = {
        name: {key: value for key, value in each.items() if value is not None}
        for name, each in kernels.items()
    }
    common = {"dtype": "f32", "dims": {"rows": [37]}, "inputs": {"x": ROWS}, "kernels": kernels}
    (folder / "spec.yaml").write_text(yaml.safe_dump(common | document, sort_keys=False))
    return folder / "spec.yaml"
