// stowmem under RMM's own containers and adaptors, on a stand-in device of 64 MiB.
#include <rmm/cuda_stream.hpp>
#include <rmm/device_buffer.hpp>
#include <rmm/mr/device/failure_callback_resource_adaptor.hpp>
#include <rmm/mr/device/limiting_resource_adaptor.hpp>
#include <rmm/mr/device/statistics_resource_adaptor.hpp>

#include <vector>

#include "expect.h"
#include "stowmem_rmm.hpp"

namespace mr = rmm::mr;
using stowmem::rmm_resource;

static void a_buffer_keeps_its_bytes_through_a_copy_and_a_resize(rmm_resource& resource) {
  rmm::cuda_stream stream;
  rmm::device_buffer empty(0, stream), first(1000, stream);
  OK(cudaMemsetAsync(first.data(), 7, 1000, stream.value()));
  rmm::device_buffer second(first, stream);
  second.resize(3 * MIB, stream);
  std::vector<char> bytes(1000);
  OK(cudaMemcpyAsync(bytes.data(), second.data(), 1000, cudaMemcpyDeviceToHost, stream.value()));
  stream.synchronize();
  EXPECT(bytes == std::vector<char>(1000, 7) && uintptr_t(second.data()) % 256 == 0);
  EXPECT(stats_of(resource.device()).buffers == 2);
}

// The driver fails the run on a race, or on a call with a dead stream.
static void memory_passes_safely_between_streams_that_come_and_go() {
  for (int round = 0; round < 8; round++) {
    rmm::cuda_stream stream;
    rmm::device_buffer buffer(40 * MIB, stream);
    OK(cudaMemsetAsync(buffer.data(), round, 4096, stream.value()));
  }
}

static void adaptors_count_limit_and_retry(rmm_resource& resource) {
  mr::statistics_resource_adaptor<mr::device_memory_resource> counted(&resource);
  mr::limiting_resource_adaptor<mr::device_memory_resource> limited(&counted, 48 * MIB);
  rmm::device_buffer hog(40 * MIB, rmm::cuda_stream_default, &limited);
  EXPECT(counted.get_bytes_counter().value == 40 * MIB);
  EXPECT_THROW(rmm::out_of_memory, "limit", limited.allocate(9 * MIB));
  EXPECT_THROW(rmm::out_of_memory, "device full", counted.allocate(40 * MIB));

  auto drop_hog = [&](size_t, void*) { return std::exchange(hog, {}).size() > 0; };
  mr::failure_callback_resource_adaptor<mr::device_memory_resource> retried(&resource, drop_hog, nullptr);
  rmm::device_buffer next(40 * MIB, rmm::cuda_stream_default, &retried);
  EXPECT(next.data() && counted.get_bytes_counter().value == 0);
}

static void a_resource_can_have_a_tag_and_a_budget(rmm_resource& plain) {
  stowmem_budget* budget;
  OK(stowmem_budget_create("query 7", MIB, nullptr, &budget));
  rmm_resource query(rmm::cuda_device_id{0}, "join", budget);
  rmm::device_buffer buffer(MIB, rmm::cuda_stream_default, &query);
  EXPECT_THROW(rmm::out_of_memory, "query 7", query.allocate(1));
  stowmem_tag_stats tag{sizeof tag};
  size_t count;
  OK(stowmem_device_get_tags(query.device(), &tag, 1, &count));
  EXPECT(!strcmp(tag.tag, "join") && tag.handed_out_bytes == MIB);
  EXPECT(query == plain && query != rmm_resource(rmm::cuda_device_id{1}));
  EXPECT_THROW(rmm::bad_alloc, "device 64", rmm_resource(rmm::cuda_device_id{64}).allocate(1));
  OK(stowmem_budget_close(budget));
}

int main() {
  rmm_resource resource;
  mr::set_current_device_resource(&resource);
  a_buffer_keeps_its_bytes_through_a_copy_and_a_resize(resource);
  memory_passes_safely_between_streams_that_come_and_go();
  adaptors_count_limit_and_retry(resource);
  a_resource_can_have_a_tag_and_a_budget(resource);
  EXPECT(stats_of(resource.device()).buffers == 0 && stowmem_last_status() != STOWMEM_UNKNOWN_POINTER);
}
