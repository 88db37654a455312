// stowmem under RMM 26.06 and later, on a stand-in device of 64 MiB.
#include <rmm/mr/limiting_resource_adaptor.hpp>
#include <rmm/mr/per_device_resource.hpp>
#include <rmm/mr/statistics_resource_adaptor.hpp>

#include "expect.h"
#include "stowmem_rmm.hpp"

namespace mr = rmm::mr;
using stowmem::rmm_resource;

// librmm has a CUDA runtime linked in, which can't use the stand-in driver. These replace its calls to that.
rmm::cuda_device_id rmm::get_current_cuda_device() {
  int device;
  OK(cudaGetDevice(&device));
  return cuda_device_id{device};
}
rmm::cuda_set_device_raii::cuda_set_device_raii(cuda_device_id device) { OK(cudaSetDevice(device.value())); }
rmm::cuda_set_device_raii::~cuda_set_device_raii() noexcept { cudaSetDevice(old_device_.value()); }

// The device has room for one such block. The driver fails the run on a race.
static void memory_passes_safely_between_streams(rmm::device_async_resource_ref resource) {
  cudaStream_t first, second;
  OK(cudaStreamCreate(&first) || cudaStreamCreate(&second));
  for (cudaStream_t stream : {first, second, first}) {
    void* memory = resource.allocate(stream, 40 * MIB, 256);
    OK(cudaMemsetAsync(memory, 1, 4096, stream));
    resource.deallocate(stream, memory, 40 * MIB, 256);
  }
  void* memory = resource.allocate_sync(40 * MIB, 256);
  OK(cudaMemsetAsync(memory, 2, 4096, second));
  OK(cudaStreamSynchronize(second));
  resource.deallocate_sync(memory, 40 * MIB, 256);
}

static void alignments_are_honoured(rmm_resource& resource) {
  for (size_t alignment : {1, 256, 4096, 1 << 20}) {
    void *first = resource.allocate_sync(1, alignment), *second = resource.allocate_sync(1, alignment);
    EXPECT((uintptr_t(first) | uintptr_t(second)) % std::max<size_t>(alignment, 256) == 0);
    resource.deallocate_sync(first, 1, alignment);
    resource.deallocate_sync(second, 1, alignment);
  }
  EXPECT_THROW(rmm::bad_alloc, "align", resource.allocate_sync(1, 1000));
}

static void adaptors_count_and_limit(rmm_resource& resource) {
  cuda::stream_ref stream{cudaStreamLegacy};
  mr::statistics_resource_adaptor counted(resource);
  mr::limiting_resource_adaptor limited(counted, 48 * MIB);
  void* hog = limited.allocate(stream, 40 * MIB, 256);
  EXPECT(counted.get_bytes_counter().value == 40 * MIB);
  EXPECT_THROW(rmm::out_of_memory, "limit", (void)limited.allocate(stream, 9 * MIB, 256));
  EXPECT_THROW(rmm::out_of_memory, "device full", (void)counted.allocate(stream, 40 * MIB, 256));
  limited.deallocate(stream, hog, 40 * MIB, 256);
}

int main() {
  rmm_resource resource;
  mr::set_current_device_resource(resource);
  memory_passes_safely_between_streams(mr::get_current_device_resource_ref());
  alignments_are_honoured(resource);
  adaptors_count_and_limit(resource);
  EXPECT(resource == rmm_resource() && resource != rmm_resource(rmm::cuda_device_id{1}));
  stowmem_stats stats = stats_of(resource.device());
  EXPECT(stats.buffers == 0 && stats.peak_handed_out_bytes >= 40 * MIB);
}
