// As much of the CUDA runtime as RMM and PyTorch's c10 need, passed on to the driver, so that
// the strict stand-in driver sees their work. The two number their errors alike.
#include <cuda.h>
#include <cuda_runtime_api.h>

#define DRIVER(call) (cudaSetDevice(current), (cudaError_t)(call))

static _Thread_local int current;

cudaError_t cudaSetDevice(int device) {
  CUcontext context;
  CUresult result = cuDevicePrimaryCtxRetain(&context, device);
  if (result) return (cudaError_t)result;
  current = device;
  return (cudaError_t)cuCtxSetCurrent(context);
}
cudaError_t cudaGetDevice(int *device) { return *device = current, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int *count) { return DRIVER(cuDeviceGetCount(count)); }
cudaError_t cudaGetLastError(void) { return cudaSuccess; }
const char *cudaGetErrorString(cudaError_t error) { return "an error from the stand-in driver"; }
const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return DRIVER(cuMemGetInfo(free, total)); }
cudaError_t cudaMalloc(void **out, size_t bytes) { return DRIVER(cuMemAlloc((CUdeviceptr *)out, bytes)); }
cudaError_t cudaFree(void *memory) { return DRIVER(cuMemFree((CUdeviceptr)memory)); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = 0, *most = -3, cudaSuccess; }
cudaError_t cudaStreamCreate(cudaStream_t *out) { return DRIVER(cuStreamCreate(out, CU_STREAM_NON_BLOCKING)); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *out, unsigned flags, int priority) {
  return DRIVER(cuStreamCreateWithPriority(out, flags, priority));
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return DRIVER(cuStreamDestroy(stream)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return DRIVER(cuStreamSynchronize(stream)); }
cudaError_t cudaDeviceSynchronize(void) { return DRIVER(cuCtxSynchronize()); }

cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t stream) {
  return DRIVER(cuMemsetD8Async((CUdeviceptr)to, byte, bytes, stream));
}
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
  CUdeviceptr target = (CUdeviceptr)to, source = (CUdeviceptr)from;
  if (kind == cudaMemcpyHostToDevice) return DRIVER(cuMemcpyHtoDAsync(target, from, bytes, stream));
  if (kind == cudaMemcpyDeviceToHost) return DRIVER(cuMemcpyDtoHAsync(to, source, bytes, stream));
  return DRIVER(cuMemcpyDtoDAsync(target, source, bytes, stream));
}
cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t bytes,
                                cudaStream_t stream) {
  CUcontext target, source;
  if (cuDevicePrimaryCtxRetain(&target, to_device) || cuDevicePrimaryCtxRetain(&source, from_device))
    return cudaErrorInvalidDevice;
  return DRIVER(cuMemcpyPeerAsync((CUdeviceptr)to, target, (CUdeviceptr)from, source, bytes, stream));
}
