// stowmem as an RMM memory resource.
//
//   stowmem::rmm_resource resource;
//   rmm::mr::set_current_device_resource(&resource);
#pragma once

#include <rmm/cuda_device.hpp>
#include <rmm/error.hpp>
#include <rmm/mr/device/device_memory_resource.hpp>

#include <string>
#include <utility>

#include "stowmem.h"

namespace stowmem {

// Allocates from the device behind `stowmem_malloc`, which STOWMEM_CONF configures. Running
// out throws `rmm::out_of_memory`, and any other failure `rmm::bad_alloc`.
class rmm_resource final : public rmm::mr::device_memory_resource {
 public:
  // Allocations are counted under `tag` and charged to `budget`, if those are given. The
  // budget's handle must stay open for as long as this resource allocates.
  explicit rmm_resource(rmm::cuda_device_id device = rmm::get_current_cuda_device(), std::string tag = {},
                        const stowmem_budget* budget = nullptr)
      : ordinal_(device.value()), tag_(std::move(tag)), budget_(budget) {}

  // The device, for statistics and trimming. It needs no closing.
  stowmem_device* device() const {
    stowmem_device* device;
    if (stowmem_plugin_device(ordinal_, &device) != STOWMEM_OK) throw rmm::cuda_error(stowmem_last_error());
    return device;
  }

 private:
  // Null is always the legacy stream to stowmem, but not to code built with per-thread default streams.
  static cudaStream_t native(rmm::cuda_stream_view stream) {
    return stream.is_per_thread_default() ? cudaStreamPerThread : stream.value();
  }

  void* do_allocate(std::size_t bytes, rmm::cuda_stream_view stream) override {
    if (bytes == 0) return nullptr;
    if (void* memory = try_allocate(bytes, native(stream))) return memory;
    stowmem_status status = stowmem_last_status();
    if (status == STOWMEM_OUT_OF_MEMORY || status == STOWMEM_OVER_LIMIT) throw rmm::out_of_memory(stowmem_last_error());
    throw rmm::bad_alloc(stowmem_last_error());
  }

  void* try_allocate(std::size_t bytes, cudaStream_t stream) const {
    if (tag_.empty() && !budget_) return stowmem_malloc(bytes, ordinal_, stream);
    stowmem_request request{};
    request.size = sizeof request;
    request.tag = tag_.empty() ? nullptr : tag_.c_str();
    request.budget = budget_;
    return stowmem_malloc_with(bytes, ordinal_, stream, &request);
  }

  void do_deallocate(void* memory, std::size_t bytes, rmm::cuda_stream_view stream) noexcept override {
    stowmem_free(memory, bytes, ordinal_, native(stream));
  }

  // Resources of one device can free each other's memory.
  bool do_is_equal(const device_memory_resource& other) const noexcept override {
    auto* ours = dynamic_cast<const rmm_resource*>(&other);
    return ours && ours->ordinal_ == ordinal_;
  }

  int ordinal_;
  std::string tag_;
  const stowmem_budget* budget_;
};

}  // namespace stowmem
