// stowmem as an RMM memory resource.
//
//   stowmem::rmm_resource resource;
//   rmm::mr::set_current_device_resource(resource);   // &resource, before RMM 26.06
#pragma once

#include <cuda_runtime_api.h>

#include <rmm/cuda_device.hpp>
#include <rmm/error.hpp>

// RMM moved the base class of its resources, and in 26.06 dropped it for CCCL's concept.
#if __has_include(<rmm/mr/device_memory_resource.hpp>)
#include <rmm/mr/device_memory_resource.hpp>
#elif __has_include(<rmm/mr/device/device_memory_resource.hpp>)
#include <rmm/mr/device/device_memory_resource.hpp>
#else
#include <cuda/memory_resource>
#include <cuda/stream>
#define STOWMEM_RMM_BY_CONCEPT
#endif

#include <string>
#include <utility>

#include "stowmem.h"

namespace stowmem {

// Allocates from the device behind `stowmem_malloc`, which STOWMEM_CONF configures. Running
// out throws `rmm::out_of_memory`, and any other failure `rmm::bad_alloc`.
class rmm_resource final
#ifndef STOWMEM_RMM_BY_CONCEPT
    : public rmm::mr::device_memory_resource
#endif
{
 public:
  // Allocations are counted under `tag` and charged to `budget`, if those are given. The
  // budget's handle must stay open for as long as this resource, or a copy of it, allocates.
  explicit rmm_resource(rmm::cuda_device_id device = rmm::get_current_cuda_device(), std::string tag = {},
                        const stowmem_budget* budget = nullptr)
      : ordinal_(device.value()), tag_(std::move(tag)), budget_(budget) {}

  // The device, for statistics and trimming. It needs no closing.
  stowmem_device* device() const {
    stowmem_device* device;
    if (stowmem_plugin_device(ordinal_, &device) != STOWMEM_OK) throw rmm::cuda_error(stowmem_last_error());
    return device;
  }

#ifdef STOWMEM_RMM_BY_CONCEPT
  void* allocate(cuda::stream_ref stream, std::size_t bytes, std::size_t alignment = usual_alignment) {
    return take(bytes, alignment, stream.get());
  }

  void deallocate(cuda::stream_ref stream, void* memory, std::size_t bytes, std::size_t = usual_alignment) noexcept {
    give_back(memory, bytes, stream.get());
  }

  // The wait is for the memory's last user, so that any stream may use it.
  void* allocate_sync(std::size_t bytes, std::size_t alignment = usual_alignment) {
    rmm::cuda_set_device_raii on_device{rmm::cuda_device_id{ordinal_}};
    void* memory = take(bytes, alignment, nullptr);
    if (cudaError_t error = cudaStreamSynchronize(native(nullptr))) {
      deallocate_sync(memory, bytes);
      throw rmm::cuda_error(cudaGetErrorString(error));
    }
    return memory;
  }

  void deallocate_sync(void* memory, std::size_t bytes, std::size_t = usual_alignment) noexcept {
    give_back(memory, bytes, nullptr);
  }

  // Resources of one device can free each other's memory.
  bool operator==(const rmm_resource& other) const noexcept { return ordinal_ == other.ordinal_; }
  bool operator!=(const rmm_resource& other) const noexcept { return ordinal_ != other.ordinal_; }

  friend constexpr void get_property(const rmm_resource&, cuda::mr::device_accessible) noexcept {}
#else
 private:
  void* do_allocate(std::size_t bytes, rmm::cuda_stream_view stream) override {
    return take(bytes, usual_alignment, stream.value());
  }

  void do_deallocate(void* memory, std::size_t bytes, rmm::cuda_stream_view stream) noexcept override {
    give_back(memory, bytes, stream.value());
  }

  // Resources of one device can free each other's memory.
  bool do_is_equal(const device_memory_resource& other) const noexcept override {
    auto* ours = dynamic_cast<const rmm_resource*>(&other);
    return ours && ours->ordinal_ == ordinal_;
  }
#endif

 private:
  // What `stowmem_malloc` gives.
  static constexpr std::size_t usual_alignment = 256;

  // Null is always the legacy stream to stowmem, but not to code built with per-thread default streams.
  static cudaStream_t native(cudaStream_t stream) {
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
    if (!stream) return cudaStreamPerThread;
#endif
    return stream;
  }

  void* take(std::size_t bytes, std::size_t alignment, cudaStream_t stream) const {
    if (bytes == 0) return nullptr;
    if (void* memory = try_take(bytes, alignment, native(stream))) return memory;
    stowmem_status status = stowmem_last_status();
    if (status == STOWMEM_OUT_OF_MEMORY || status == STOWMEM_OVER_LIMIT) throw rmm::out_of_memory(stowmem_last_error());
    throw rmm::bad_alloc(stowmem_last_error());
  }

  void* try_take(std::size_t bytes, std::size_t alignment, cudaStream_t stream) const {
    if (tag_.empty() && !budget_ && alignment <= usual_alignment) return stowmem_malloc(bytes, ordinal_, stream);
    stowmem_request request{};
    request.size = sizeof request;
    request.alignment = alignment > usual_alignment ? alignment : 0;
    request.tag = tag_.empty() ? nullptr : tag_.c_str();
    request.budget = budget_;
    return stowmem_malloc_with(bytes, ordinal_, stream, &request);
  }

  void give_back(void* memory, std::size_t bytes, cudaStream_t stream) const noexcept {
    stowmem_free(memory, bytes, ordinal_, native(stream));
  }

  int ordinal_;
  std::string tag_;
  const stowmem_budget* budget_;
};

}  // namespace stowmem
