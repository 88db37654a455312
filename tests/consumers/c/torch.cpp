// The PyTorch shim, called through PyTorch's own libc10_cuda, on stand-in devices of 64 MiB.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda.h>

#include "expect.h"

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::cuda::CUDAStream;

extern "C" int stowmem_torch_install();

namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*)(DeviceIndex));
}

static c10::DataPtr allocate(size_t bytes) { return caching::get()->allocate(bytes); }

static size_t free_bytes() {
  size_t free, total;
  OK(cudaMemGetInfo(&free, &total));
  return free;
}

static void running_out_raises_and_the_next_request_works() {
  c10::DataPtr first = allocate(40 * MIB);
  EXPECT_THROW(c10::OutOfMemoryError, "CUDA out of memory", allocate(40 * MIB));
  EXPECT(allocate(MIB) && !allocate(0));
  caching::DeviceStats stats = caching::getDeviceStats(0);
  EXPECT(stats.allocated_bytes[0].current == 40 * MIB && stats.allocated_bytes[0].peak == 41 * MIB);
}

// The device has room for one such block, so the second is the first again. Unless its write
// is ordered after the other stream's, the driver reports a race.
static void memory_is_not_reused_under(CUDAStream other, bool recorded) {
  OK(cudaDeviceSynchronize());
  c10::DataPtr first = allocate(40 * MIB);
  OK(cudaDeviceSynchronize());
  if (recorded) caching::recordStream(first, other);
  OK(cudaMemsetAsync(first.get(), 1, 40 * MIB, other));
  first.clear();
  c10::DataPtr second = allocate(40 * MIB);
  OK(cudaMemsetAsync(second.get(), 2, 40 * MIB, nullptr));
}

static void an_external_stream_may_die_before_its_tensors() {
  cudaStream_t raw;
  OK(cudaStreamCreate(&raw));
  CUDAStream external = c10::cuda::getStreamFromExternal(raw, 0);
  memory_is_not_reused_under(external, true);
  void* memory = caching::raw_alloc_with_stream(40 * MIB, raw);
  OK(cudaMemsetAsync(memory, 1, 40 * MIB, raw));
  OK(cudaStreamDestroy(raw));
  caching::raw_delete(memory);
  EXPECT_THROW(c10::Error, "not a live allocation", caching::raw_delete(memory));
  OK(cudaMemsetAsync(allocate(40 * MIB).get(), 2, 40 * MIB, nullptr));
}

static void another_device_may_copy_from_a_recorded_tensor() {
  c10::DataPtr source = allocate(40 * MIB);
  OK(cudaDeviceSynchronize());
  c10::cuda::set_device(1);
  c10::DataPtr target = allocate(40 * MIB);
  CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  OK(caching::memcpyAsync(target.get(), 1, source.get(), 0, 40 * MIB, stream, false));
  caching::recordStream(source, stream);
  c10::cuda::set_device(0);
  source.clear();
  OK(cudaMemsetAsync(allocate(40 * MIB).get(), 2, 40 * MIB, nullptr));
}

// The driver fails the run if a device touches memory that is closed to it.
static void peer_access_reaches_old_and_new_tensors() {
  c10::DataPtr before = allocate(MIB);
  caching::enablePeerAccess(1, 0);
  c10::DataPtr after = allocate(60 * MIB);
  OK(cudaDeviceSynchronize());
  c10::cuda::set_device(1);
  OK(cudaMemsetAsync(before.get(), 1, MIB, nullptr));
  OK(cudaMemsetAsync(after.get(), 1, 60 * MIB, nullptr));
  OK(cudaDeviceSynchronize());
  c10::cuda::set_device(0);
}

static size_t largest_workspace() {
  size_t bytes = 0;
  caching::cacheInfo(0, &bytes);
  return bytes;
}

static void only_a_capture_with_a_pool_may_allocate() {
  CUDAStream stream = c10::cuda::getStreamFromPool();
  c10::cuda::setCurrentCUDAStream(stream);
  EXPECT(allocate(40 * MIB));
  caching::beginAllocateToPool(0, {1, 0}, [](cudaStream_t raw) {
    cudaStreamCaptureStatus status;
    OK(cudaStreamIsCapturing(raw, &status));
    return status == cudaStreamCaptureStatusActive;
  });
  CUgraph graph;
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  OK(cudaMemsetAsync(allocate(40 * MIB).get(), 1, 40 * MIB, stream));
  OK(cuStreamEndCapture(stream, &graph));
  caching::endAllocateToPool(0, {1, 0});
  EXPECT_THROW(c10::OutOfMemoryError, "CUDA out of memory", allocate(40 * MIB));
  caching::releasePool(0, {1, 0});
  EXPECT(allocate(40 * MIB));

  cudaStream_t raw;
  OK(cudaStreamCreate(&raw));
  OK(cuStreamBeginCapture(raw, CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT_THROW(c10::Error, "captured", caching::raw_alloc_with_stream(MIB, raw));
  OK(cuStreamEndCapture(raw, &graph));
}

static void empty_cache_and_the_memory_fraction_work() {
  EXPECT(free_bytes() < 64 * MIB);
  caching::emptyCache();
  EXPECT(free_bytes() == 64 * MIB && largest_workspace() == 64 * MIB);
  caching::setMemoryFraction(0.25, 0);
  EXPECT(caching::getMemoryFraction(0) == 0.25 && largest_workspace() == 16 * MIB);
  EXPECT_THROW(c10::OutOfMemoryError, "over the limit", allocate(17 * MIB));
}

// With an argument, it leaves out `record_stream`, which the driver must notice.
int main(int argc, char**) {
  // libtorch_cuda would supply this.
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
  EXPECT(stowmem_torch_install());
  caching::init(2);
  EXPECT(caching::name() == "stowmem" && c10::GetAllocator(c10::kCUDA) == caching::get());
  running_out_raises_and_the_next_request_works();
  memory_is_not_reused_under(c10::cuda::getStreamFromPool(), argc == 1);
  an_external_stream_may_die_before_its_tensors();
  another_device_may_copy_from_a_recorded_tensor();
  peer_access_reaches_old_and_new_tensors();
  only_a_capture_with_a_pool_may_allocate();
  empty_cache_and_the_memory_fraction_work();
}
