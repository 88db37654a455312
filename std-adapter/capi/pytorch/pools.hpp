// The private pools of CUDA graphs and of `MemPool`.
//
// Which block of a pool may be reused when, and how `torch.compile` rewinds one to a checkpoint, are
// PyTorch's rules, and change between releases. So its own allocator goes on dividing the pools, and
// stowmem supplies their segments, within its limit. That allocator serves nothing else.
#pragma once

#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>
#include <thread>

#include "gpu.hpp"

namespace stowmem_torch {

class Pools {
 public:
  using Filter = std::function<bool(cudaStream_t)>;

 private:
  struct Pool {
    int uses = 0;
    bool serves_on_oom = false;
  };
  // Sends the requests that pass its filter to a pool.
  struct Route {
    DeviceIndex device;
    MempoolId_t pool;
    Filter filter;
    bool is_capture;
  };

  caching::CUDAAllocator& divider_;
  std::shared_ptr<caching::CUDAAllocator> segments_;
  caching::AllocatorTraceTracker on_event_;
  std::once_flag starting_;
  std::atomic<bool> is_started_{false};

  std::mutex mutex_;
  std::map<std::pair<DeviceIndex, MempoolId_t>, Pool> pools_;
  std::vector<Route> routes_;
  std::atomic<size_t> route_count_{0};

  // With the lock held.
  void note_routes(DeviceIndex device) {
    route_count_ = routes_.size();
    auto is_capture = [&](const Route& route) { return route.device == device && route.is_capture; };
    c10::cuda::CUDAGuard on_device(device);
    // Around a conditional node, PyTorch ends its route and begins another inside one capture.
    Gpu::of(device).set_capturing(std::any_of(routes_.begin(), routes_.end(), is_capture) ||
                                  c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None);
  }

 public:
  Pools(caching::CUDAAllocator& divider, std::shared_ptr<caching::CUDAAllocator> segments,
        caching::AllocatorTraceTracker on_event)
      : divider_(divider), segments_(std::move(segments)), on_event_(std::move(on_event)) {}

  // PyTorch's allocator, which most programs never need.
  caching::CUDAAllocator& divider() {
    std::call_once(starting_, [&] {
      divider_.init(c10::cuda::device_count());
      divider_.attachAllocatorTraceTracker(on_event_);
      is_started_ = true;
    });
    return divider_;
  }
  bool is_started() const { return is_started_; }

  // A pool with no `source` of its own takes its segments from stowmem.
  void acquire(DeviceIndex device, MempoolId_t id, std::shared_ptr<caching::CUDAAllocator> source = nullptr) {
    // With this setting it would map pages itself.
    if (c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments())
      c10::CachingAllocator::setAllocatorSettings("expandable_segments:False");
    std::lock_guard lock(mutex_);
    if (!source && !pools_.count({device, id})) {
      // An earlier pool of this id lingers, with its source, while any of its tensors live.
      divider().emptyCache(id);
      auto old = divider().snapshot(id, false).segments;
      if (std::none_of(old.begin(), old.end(), [&](auto& it) { return it.device == device; })) source = segments_;
    }
    divider().createOrIncrefPool(device, id, std::move(source));
    pools_[{device, id}].uses++;
  }

  void release(DeviceIndex device, MempoolId_t id) {
    std::lock_guard lock(mutex_);
    divider().releasePool(device, id);
    if (--pools_[{device, id}].uses <= 0) pools_.erase({device, id});
  }

  // It also takes a use of the pool, which `release` gives up.
  void begin_route(DeviceIndex device, MempoolId_t id, Filter filter) {
    // A graph's filter takes only streams in its capture, which is yet to begin.
    bool is_capture = !filter(c10::cuda::getCurrentCUDAStream(device));
    acquire(device, id);
    auto ours = c10::make_scope_exit([&] { release(device, id); });
    std::lock_guard lock(mutex_);
    divider().beginAllocateToPool(device, id, filter);
    pools_[{device, id}].uses++;
    routes_.push_back({device, id, std::move(filter), is_capture});
    note_routes(device);
  }

  void end_route(DeviceIndex device, MempoolId_t id) {
    std::lock_guard lock(mutex_);
    divider().endAllocateToPool(device, id);
    auto route = std::find_if(routes_.begin(), routes_.end(), [&](auto& it) { return it.device == device && it.pool == id; });
    if (route != routes_.end()) routes_.erase(route);
    note_routes(device);
  }

  // The pool that a request on this thread and stream goes to.
  std::optional<MempoolId_t> route(CUDAStream stream) {
    if (route_count_ == 0) return std::nullopt;
    std::lock_guard lock(mutex_);
    for (auto it = routes_.rbegin(); it != routes_.rend(); it++)
      if (it->device == stream.device_index() && it->filter(stream)) return it->pool;
    return std::nullopt;
  }

  // Runs a call of the divider's, whose reports to the profiler would have only the pools' totals.
  template <class Call>
  auto unprofiled(Call call) {
    std::optional<c10::DebugInfoGuard> no_profiler;
    if (c10::memoryProfilingEnabled()) no_profiler.emplace(std::make_shared<c10::ThreadLocalDebugInfo>());
    return call(divider());
  }

  // For a request that `route` has claimed. Null if there is no room.
  void* alloc(size_t bytes, CUDAStream stream) {
    try {
      return unprofiled([&](auto& divider) { return divider.raw_alloc_with_stream(bytes, stream); });
    } catch (const c10::OutOfMemoryError&) {
      return nullptr;
    }
  }

  void free(void* memory) {
    unprofiled([&](auto& divider) { divider.raw_delete(memory); });
  }

  void record_use(void* memory, DeviceIndex device, CUDAStream stream) {
    c10::DataPtr as_its_own(memory, memory, divider().raw_deleter(), {c10::kCUDA, device});
    auto keep = c10::make_scope_exit([&] { as_its_own.release_context(); });
    divider().recordStream(as_its_own, stream);
  }

  void set_serves_on_oom(DeviceIndex device, MempoolId_t id, bool serves) {
    std::lock_guard lock(mutex_);
    if (auto pool = pools_.find({device, id}); pool != pools_.end()) pool->second.serves_on_oom = serves;
  }

  // Tries the pools that were made with `use_on_oom`. Null if none has room.
  std::pair<void*, MempoolId_t> alloc_as_last_resort(size_t bytes, CUDAStream stream) {
    std::unique_lock lock(mutex_);
    auto pools = pools_;
    lock.unlock();
    for (auto& [key, pool] : pools) {
      DeviceIndex device = key.first;
      MempoolId_t id = key.second;
      if (device != stream.device_index() || !pool.serves_on_oom) continue;
      begin_route(device, id, [thread = std::this_thread::get_id()](auto) { return thread == std::this_thread::get_id(); });
      auto done = c10::make_scope_exit([&] { end_route(device, id), release(device, id); });
      if (void* memory = alloc(bytes, stream)) return {memory, id};
    }
    return {};
  }
};

}  // namespace stowmem_torch
