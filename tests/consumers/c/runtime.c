// As much of the CUDA runtime as RMM and PyTorch need, passed on to the driver, so that the strict
// stand-in driver sees their work. The two number their errors alike. Kernels do nothing.
#include <cuda.h>
#include <cuda_runtime_api.h>

#define DRIVER(call) (bind(), (cudaError_t)(call))

static _Thread_local int current = 0, bound = -1;

static void bind(void) {
  if (bound != current) cudaSetDevice(current);
}

cudaError_t cudaSetDevice(int device) {
  CUcontext context;
  CUresult result = cuDevicePrimaryCtxRetain(&context, device);
  if (result) return (cudaError_t)result;
  current = bound = device;
  return (cudaError_t)cuCtxSetCurrent(context);
}
cudaError_t cudaGetDevice(int *device) { return *device = current, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int *count) { return (cudaError_t)cuDeviceGetCount(count); }
cudaError_t cudaGetLastError(void) { return cudaSuccess; }
const char *cudaGetErrorString(cudaError_t error) { return "an error from the stand-in driver"; }
const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
cudaError_t cudaDriverGetVersion(int *version) { return (cudaError_t)cuDriverGetVersion(version); }
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
  return (cudaError_t)cuGetProcAddress(name, out, version, flags, (CUdriverProcAddressQueryResult *)status);
}
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
  *out = (struct cudaDeviceProp){.major = 9, .warpSize = 32, .multiProcessorCount = 1, .maxThreadsPerBlock = 1024,
                                 .maxThreadsPerMultiProcessor = 1024, .maxGridSize = {1 << 30, 1 << 15, 1 << 15}};
  cuDeviceGetName(out->name, sizeof out->name, device);
  return (cudaError_t)cuDeviceTotalMem(&out->totalGlobalMem, device);
}
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int owner) {
  return (cudaError_t)cuDeviceCanAccessPeer(can, device, owner);
}
cudaError_t cudaDeviceEnablePeerAccess(int owner, unsigned flags) {
  CUcontext context;
  return cuDevicePrimaryCtxRetain(&context, owner) ? cudaErrorInvalidDevice : DRIVER(cuCtxEnablePeerAccess(context, flags));
}

cudaError_t cudaHostAlloc(void **out, size_t bytes, unsigned flags) { return DRIVER(cuMemHostAlloc(out, bytes, flags)); }
cudaError_t cudaFreeHost(void *memory) { return DRIVER(cuMemFreeHost(memory)); }
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return DRIVER(cuMemGetInfo(free, total)); }
cudaError_t cudaMalloc(void **out, size_t bytes) { return DRIVER(cuMemAlloc((CUdeviceptr *)out, bytes)); }
cudaError_t cudaFree(void *memory) { return DRIVER(memory ? cuMemFree((CUdeviceptr)memory) : 0); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = 0, *most = -3, cudaSuccess; }
cudaError_t cudaStreamCreate(cudaStream_t *out) { return DRIVER(cuStreamCreate(out, CU_STREAM_NON_BLOCKING)); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *out, unsigned flags, int priority) {
  return DRIVER(cuStreamCreateWithPriority(out, flags, priority));
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return DRIVER(cuStreamDestroy(stream)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return DRIVER(cuStreamSynchronize(stream)); }
cudaError_t cudaDeviceSynchronize(void) { return DRIVER(cuCtxSynchronize()); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return DRIVER(cuStreamQuery(stream)); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return DRIVER(cuStreamWaitEvent(stream, event, flags));
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned flags) { return DRIVER(cuEventCreate(out, flags)); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return DRIVER(cuEventDestroy(event)); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return DRIVER(cuEventRecord(event, stream)); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return DRIVER(cuEventQuery(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return DRIVER(cuEventSynchronize(event)); }

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  return (cudaError_t)cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode *)mode);
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  return DRIVER(cuStreamBeginCapture(stream, (CUstreamCaptureMode)mode));
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *out) { return DRIVER(cuStreamEndCapture(stream, out)); }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *out) {
  return DRIVER(cuStreamIsCapturing(stream, (CUstreamCaptureStatus *)out));
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *node_count) {
  if (graph) *graph = NULL;
  if (node_count) *node_count = 0;
  return DRIVER(cuStreamGetCaptureInfo(stream, (CUstreamCaptureStatus *)status, (cuuint64_t *)id, NULL, NULL, NULL, NULL));
}
// PyTorch asks only so as to warn of an empty graph.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t graph, unsigned long long flags) {
  return DRIVER(cuGraphInstantiate(out, graph, flags));
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) { return DRIVER(cuGraphLaunch(graph, stream)); }
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return DRIVER(cuGraphDestroy(graph)); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return DRIVER(cuGraphExecDestroy(graph)); }

cudaError_t __cudaGetKernel(cudaKernel_t *out, const void *function) { return *out = (cudaKernel_t)function, cudaSuccess; }
unsigned __cudaPushCallConfiguration(void) { return 0; }
cudaError_t __cudaPopCallConfiguration(void) { return cudaSuccess; }
cudaError_t __cudaLaunchKernel(void) { return cudaSuccess; }
cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  return cudaSuccess;
}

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
