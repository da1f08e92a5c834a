// Programmatic dependent launch: a kernel may start while the one before it still runs.
//
// Until it has waited, it may read weights and prefetch into L2, and nothing else. Every kernel waits,
// so that its own end implies the end of all before it.
#pragma once
#include "common/types.cuh"
#include "kimectl/timeline.cuh"

DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  TIMELINE_SPAN("previous launch", asm volatile("griddepcontrol.wait;" ::: "memory"));
#endif
}
