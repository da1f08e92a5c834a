"""A user's kernel that doubles its input, with a fault of the test's choice."""

import kimectl

_SOURCE = """
extern "C" __global__ void twice(float* out, const float* x, int count) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  %s;
}
"""
_SPEC = """
name: doubling
dtype: f32
inputs: {a: [1000]}
kernels:
  twice:
    source: %s.cu
    function: twice
    inputs: [x]
    output: [1000]
    arguments: [out, x, 1000]
    grid: 4
    block: 256
    reference: 2 * x
ops: {y: twice(a)}
"""
BODIES = {
    "right": "if (index < count) out[index] = 2 * x[index]",
    "wrong": "if (index < count) out[index] = 3 * x[index]",
    "overrun": "out[index] = 2 * x[index % count]",
    "trap": "__trap()",
}


def doubling_spec(folder, body):
    (folder / f"{body}.cu").write_text(_SOURCE % BODIES[body])
    (folder / f"{body}.yaml").write_text(_SPEC % body)
    return folder / f"{body}.yaml"


def doubling_plan(folder, body):
    return kimectl.compile(doubling_spec(folder, body))
