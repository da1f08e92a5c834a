/* The CUDA driver, opened at the first load. A machine with none gets an error code, and not a failure to start. */
#ifndef KIME_DRIVER_H
#define KIME_DRIVER_H

#include <stdbool.h>

#include "cuda_types.h"
#include "errors.h"

/* Each function's name, the version that ends its symbol, and its parameters. */
#define DRIVER_FUNCTIONS(X)                                                                                          \
  X(cuInit, "", (unsigned))                                                                                          \
  X(cuDriverGetVersion, "", (int *))                                                                                 \
  X(cuGetErrorName, "", (CUresult, const char **))                                                                   \
  X(cuGetErrorString, "", (CUresult, const char **))                                                                 \
  X(cuDeviceGetCount, "", (int *))                                                                                   \
  X(cuDeviceGet, "", (CUdevice *, int))                                                                              \
  X(cuDeviceGetAttribute, "", (int *, CUdevice_attribute, CUdevice))                                                 \
  X(cuDevicePrimaryCtxRetain, "", (CUcontext *, CUdevice))                                                           \
  X(cuDevicePrimaryCtxRelease, "_v2", (CUdevice))                                                                    \
  X(cuCtxGetCurrent, "", (CUcontext *))                                                                              \
  X(cuCtxPushCurrent, "_v2", (CUcontext))                                                                            \
  X(cuCtxPopCurrent, "_v2", (CUcontext *))                                                                           \
  X(cuThreadExchangeStreamCaptureMode, "", (CUstreamCaptureMode *))                                                  \
  X(cuModuleLoadData, "", (CUmodule *, const void *))                                                                \
  X(cuModuleUnload, "", (CUmodule))                                                                                  \
  X(cuModuleGetFunction, "", (CUfunction *, CUmodule, const char *))                                                 \
  X(cuFuncLoad, "", (CUfunction))                                                                                    \
  X(cuFuncGetAttribute, "", (int *, CUfunction_attribute, CUfunction))                                               \
  X(cuFuncSetAttribute, "", (CUfunction, CUfunction_attribute, int))                                                 \
  X(cuMemAlloc, "_v2", (CUdeviceptr *, size_t))                                                                      \
  X(cuMemFree, "_v2", (CUdeviceptr))                                                                                 \
  X(cuMemGetInfo, "_v2", (size_t *, size_t *))                                                                       \
  X(cuMemHostAlloc, "", (void **, size_t, unsigned))                                                                 \
  X(cuMemFreeHost, "", (void *))                                                                                     \
  X(cuMemcpyHtoDAsync, "_v2", (CUdeviceptr, const void *, size_t, CUstream))                                         \
  X(cuMemcpyDtoHAsync, "_v2", (void *, CUdeviceptr, size_t, CUstream))                                               \
  X(cuMemsetD8Async, "", (CUdeviceptr, unsigned char, size_t, CUstream))                                             \
  X(cuStreamCreate, "", (CUstream *, unsigned))                                                                      \
  X(cuStreamDestroy, "_v2", (CUstream))                                                                              \
  X(cuStreamGetCtx, "", (CUstream, CUcontext *))                                                                     \
  X(cuStreamSynchronize, "", (CUstream))                                                                             \
  X(cuStreamIsCapturing, "", (CUstream, CUstreamCaptureStatus *))                                                    \
  X(cuStreamWaitEvent, "", (CUstream, CUevent, unsigned))                                                            \
  X(cuEventCreate, "", (CUevent *, unsigned))                                                                        \
  X(cuEventDestroy, "_v2", (CUevent))                                                                                \
  X(cuEventRecord, "", (CUevent, CUstream))                                                                          \
  X(cuLaunchKernelEx, "", (const CUlaunchConfig *, CUfunction, void **, void **))                                    \
  X(cuGraphCreate, "", (CUgraph *, unsigned))                                                                        \
  X(cuGraphDestroy, "", (CUgraph))                                                                                   \
  X(cuGraphAddKernelNode, "_v2",                                                                                     \
    (CUgraphNode *, CUgraph, const CUgraphNode *, size_t, const CUDA_KERNEL_NODE_PARAMS *))                          \
  X(cuGraphKernelNodeSetAttribute, "", (CUgraphNode, CUlaunchAttributeID, const CUlaunchAttributeValue *))           \
  X(cuGraphAddDependencies, "_v2",                                                                                   \
    (CUgraph, const CUgraphNode *, const CUgraphNode *, const CUgraphEdgeData *, size_t))                            \
  X(cuGraphInstantiateWithFlags, "", (CUgraphExec *, CUgraph, unsigned long long))                                   \
  X(cuGraphUpload, "", (CUgraphExec, CUstream))                                                                      \
  X(cuGraphLaunch, "", (CUgraphExec, CUstream))                                                                      \
  X(cuGraphExecKernelNodeSetParams, "_v2", (CUgraphExec, CUgraphNode, const CUDA_KERNEL_NODE_PARAMS *))              \
  X(cuGraphExecDestroy, "", (CUgraphExec))                                                                           \
  X(cuTensorMapEncodeTiled, "",                                                                                      \
    (CUtensorMap *, CUtensorMapDataType, uint32_t, void *, const uint64_t *, const uint64_t *, const uint32_t *,     \
     const uint32_t *, CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill))  \
  X(cuTensorMapEncodeIm2col, "",                                                                                     \
    (CUtensorMap *, CUtensorMapDataType, uint32_t, void *, const uint64_t *, const uint64_t *, const int *,          \
     const int *, uint32_t, uint32_t, const uint32_t *, CUtensorMapInterleave, CUtensorMapSwizzle,                   \
     CUtensorMapL2promotion, CUtensorMapFloatOOBfill))

typedef struct {
#define DECLARE(name, version, parameters) CUresult(*name) parameters;
  DRIVER_FUNCTIONS(DECLARE)
#undef DECLARE
  int release; /* the newest CUDA that it supports, as 1000 * major + 10 * minor */
} Driver;

extern Driver kime_driver;

kime_status kime_open_driver(void);
kime_status kime_driver_failure(CUresult result, const char *action, const char *subject);

static inline kime_status checked(CUresult result, const char *action, const char *subject) {
  return result == CUDA_SUCCESS ? KIME_OK : kime_driver_failure(result, action, subject);
}

#define DRIVER(name, ...) checked(kime_driver.name(__VA_ARGS__), "in", #name)

/* Between these two the context is current, and this thread's waits and allocations break no other's capture. */
kime_status kime_enter(CUcontext cuda, CUstreamCaptureMode *previous);
void kime_leave(CUstreamCaptureMode previous);

/* Gives 0 for no bytes. */
kime_status kime_allocate(CUdeviceptr *address, uint64_t bytes, const char *purpose);
kime_status kime_is_capturing(CUstream stream, bool *is_capturing);
/* `action` completes "cannot ...". */
kime_status kime_refuse_capture(CUstream stream, const char *action);

#endif
