#define _POSIX_C_SOURCE 200809L
#include "driver.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

enum { OLDEST_RELEASE = 13000 };

Driver kime_driver;

static char obstacle[256]; /* why the driver cannot be used, if it cannot */

static void find(void *library, const char *symbol, void *function) {
  void *address = dlsym(library, symbol);
  memcpy(function, &address, sizeof address);
  if (!address) snprintf(obstacle, sizeof obstacle, "the NVIDIA driver is too old: it lacks %s", symbol);
}

static void start(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) {
    snprintf(obstacle, sizeof obstacle, "the NVIDIA driver (libcuda.so.1) is not installed");
    return;
  }
#define FIND(name, version, parameters) find(library, #name version, &kime_driver.name);
  DRIVER_FUNCTIONS(FIND)
#undef FIND
  if (*obstacle) return;
  if (DRIVER(cuInit, 0) != KIME_OK || DRIVER(cuDriverGetVersion, &kime_driver.release) != KIME_OK)
    snprintf(obstacle, sizeof obstacle, "%.200s", kime_last_error());
  else if (kime_driver.release < OLDEST_RELEASE)
    snprintf(obstacle, sizeof obstacle, "the NVIDIA driver supports CUDA %d.%d, and plans need %d",
             kime_driver.release / 1000, kime_driver.release % 1000 / 10, OLDEST_RELEASE / 1000);
}

kime_status kime_open_driver(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start);
  return *obstacle ? kime_fail(KIME_NO_GPU, "no GPU: %s", obstacle) : KIME_OK;
}

kime_status kime_driver_failure(CUresult result, const char *action, const char *subject) {
  const char *name = NULL, *meaning = NULL;
  kime_driver.cuGetErrorName(result, &name);
  kime_driver.cuGetErrorString(result, &meaning);
  const kime_status status = result == CUDA_ERROR_OUT_OF_MEMORY              ? KIME_OUT_OF_MEMORY
                             : result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT ? KIME_IN_CAPTURE
                                                                             : KIME_DRIVER_ERROR;
  return kime_fail(status, "%s '%s', the CUDA driver reported %s (%s)", action, subject, name ? name : "an error",
                   meaning ? meaning : "unknown");
}

kime_status kime_enter(CUcontext cuda, CUstreamCaptureMode *previous) {
  TRY(DRIVER(cuCtxPushCurrent, cuda));
  *previous = CU_STREAM_CAPTURE_MODE_RELAXED;
  kime_driver.cuThreadExchangeStreamCaptureMode(previous);
  return KIME_OK;
}

void kime_leave(CUstreamCaptureMode previous) {
  CUcontext popped;
  kime_driver.cuThreadExchangeStreamCaptureMode(&previous);
  kime_driver.cuCtxPopCurrent(&popped);
}

kime_status kime_allocate(CUdeviceptr *address, uint64_t bytes, const char *purpose) {
  const CUresult result = bytes ? kime_driver.cuMemAlloc(address, bytes) : CUDA_SUCCESS;
  if (!bytes || result != CUDA_SUCCESS) *address = 0;
  if (result != CUDA_ERROR_OUT_OF_MEMORY) return checked(result, "allocating", purpose);
  size_t available = 0, total;
  kime_driver.cuMemGetInfo(&available, &total);
  return kime_fail(KIME_OUT_OF_MEMORY, "out of GPU memory for %s: %" PRIu64 " bytes needed, %zu bytes free", purpose,
                   bytes, available);
}

kime_status kime_is_capturing(CUstream stream, bool *is_capturing) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const kime_status result = DRIVER(cuStreamIsCapturing, stream, &status);
  *is_capturing = status != CU_STREAM_CAPTURE_STATUS_NONE;
  return result;
}

kime_status kime_refuse_capture(CUstream stream, const char *action) {
  bool is_capturing;
  TRY(kime_is_capturing(stream, &is_capturing));
  return is_capturing ? kime_fail(KIME_IN_CAPTURE, "cannot %s while that stream is being captured", action) : KIME_OK;
}
