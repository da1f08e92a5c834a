"""A user's kernel with timeline markers, in a spec."""

NAME = 'odd %0 "<b>" é'
SOURCE = r"""
#include <kimectl/timeline.cuh>

__device__ __forceinline__ float pause(float value) {
  TIMELINE_SPAN("odd %0 \"<b>\" é", __nanosleep(2000));
  return value;
}

template <int FACTOR> __global__ void scale(float* out, const float* x, int count TIMELINE_PARAMETER) {
  TIMELINE_START();
  const int index = blockIdx.x * 64 + threadIdx.y * 32 + threadIdx.x;
  if (threadIdx.y) TIMELINE_ROLE("late");
  else TIMELINE_ROLE("early");
  for (int round = 0; round < ROUNDS; round++) TIMELINE_PHASE("work");
  const float value = index < count ? x[index] : 0, held = threadIdx.y ? pause(value) : value;
  TIMELINE_WAIT(__syncthreads());
  if (index >= count) return;
  out[index] = FACTOR * held;
}
"""
_SPEC = """
name: marked
dtype: f32
inputs: {a: [1000]}
kernels:
  twice:
    source: marked.cu
    function: scale<2>
    inputs: [x]
    output: [1000]
    arguments: [out, x, 1000]
    defines: {ROUNDS: %d, SIZE: 1, ROLE: 2, A: 3}
    grid: 16
    block: [32, 2]
    reference: 2 * x
ops: {h: twice(a), y: twice(h)}
outputs: [y]
"""


def marked_spec(folder, source=SOURCE, rounds=1):
    (folder / "marked.cu").write_text(source)
    (folder / "marked.yaml").write_text(_SPEC % rounds)
    return folder / "marked.yaml"
