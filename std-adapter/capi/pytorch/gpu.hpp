// One of stowmem's devices, and how PyTorch's streams and captures look to it.
//
// G1. PyTorch never destroys its own streams, so they are trusted: stowmem adopts them, asks the driver
//     nothing about them, and records events on them when it likes. An external stream may be gone at
//     any time, and is touched only in the calls that pass it.
// G2. An event would spoil a capture. So while one may be open, no stream is adopted.
// G3. A pool's segment is used by graphs whose launches we don't see. It is idle on every stream when
//     it is handed out, and is freed only after a wait for the whole device.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <mutex>
#include <unordered_map>
#include <vector>

#include "stowmem.h"

#include <torch/headeronly/version.h>
#define STOWMEM_TORCH_SINCE(minor) (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 200 + (minor))

namespace stowmem_torch {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::cuda::CUDAStream;

constexpr int MAX_DEVICES = 64;

inline void check(stowmem_status status) { TORCH_CHECK(status == STOWMEM_OK, "stowmem: ", stowmem_last_error()); }

// Its id is its address.
inline bool is_external(CUDAStream stream) {
  return stream.id() != 0 && stream.id() == reinterpret_cast<c10::StreamId>(stream.stream());
}

class Gpu {
  DeviceIndex index_;
  stowmem_device* device_;

  std::mutex mutex_;
  // PyTorch's own streams, each with the handle that adopts it, or null.
  std::unordered_map<cudaStream_t, stowmem_stream*> own_streams_;
  // Set under the lock, while a capture may be open.
  std::atomic<stowmem_capture_notice*> notice_{nullptr};
  std::vector<std::pair<void*, cudaStream_t>> freed_in_capture_;
  stowmem_stream* segment_stream_ = nullptr;
  std::vector<void*> segments_to_free_;

  explicit Gpu(DeviceIndex index) : index_(index) { check(stowmem_plugin_device(index, &device_)); }

  // Tensors may be freed while the process exits, so none is ever destroyed.
  static inline std::atomic<Gpu*> opened_[MAX_DEVICES];

  // With the lock held.
  void free_segments() {
    if (notice_ || segments_to_free_.empty() || stowmem_device_synchronize(device_) != STOWMEM_OK) return;
    for (void* segment : std::exchange(segments_to_free_, {})) stowmem_stream_free(segment_stream_, segment, 0);
  }

 public:
  // Opening a device takes memory on it, so questions about one that is not in use must not.
  static Gpu* if_open(DeviceIndex index) {
    TORCH_CHECK(0 <= index && index < MAX_DEVICES, "stowmem: device ", int(index), " is not from 0 to 63");
    return opened_[index];
  }

  static Gpu& of(DeviceIndex index) {
    if (Gpu* gpu = if_open(index)) return *gpu;
    static std::mutex opening;
    std::lock_guard lock(opening);
    if (!opened_[index]) opened_[index] = new Gpu(index);
    return *opened_[index];
  }

  stowmem_device* device() const { return device_; }

  // In constant time.
  stowmem_budget_stats held() const {
    stowmem_budget_stats stats{};
    stats.size = sizeof stats;
    check(stowmem_device_get_held(device_, &stats));
    return stats;
  }

  // Whether the stream is PyTorch's own, which it then adopts if it may (G1, G2).
  bool trust(CUDAStream stream) {
    if (!stream.stream()) return true;
    std::lock_guard lock(mutex_);
    // Calls that take a raw stream make even PyTorch's look external.
    if (is_external(stream) && !own_streams_.count(stream.stream())) return false;
    stowmem_stream*& adopting = own_streams_[stream.stream()];
    if (!adopting && !notice_) check(stowmem_stream_adopt(device_, stream.stream(), &adopting));
    return true;
  }

  // The stream is trusted.
  void free(void* memory, size_t bytes, cudaStream_t stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    if (notice_ && stream && cudaStreamIsCapturing(stream, &status) == cudaSuccess && status) {
      // With no event after it, it could be reused only after a wait for the device, and so could its neighbours.
      std::lock_guard lock(mutex_);
      if (notice_) return freed_in_capture_.push_back({memory, stream});
    }
    stowmem_free(memory, bytes, index_, stream);
  }

  void record_use(void* memory, CUDAStream stream) {
    Gpu& user = of(stream.device_index());
    user.trust(stream);
    stowmem_stream* borrowed;
    stowmem_status status = stowmem_stream_borrow(user.device_, stream.stream(), &borrowed);
    // Captured work doesn't run now, and whoever launches it has to keep its tensors alive.
    if (status == STOWMEM_CAPTURING) return;
    check(status);
    status = stowmem_record_use(device_, memory, borrowed);
    stowmem_stream_close(borrowed);
    check(status);
  }

  // To be called before a capture begins, and after the last has ended.
  void set_capturing(bool is_capturing) {
    std::lock_guard lock(mutex_);
    if (is_capturing == (notice_ != nullptr)) return;
    if (is_capturing) {
      for (auto& [raw, adopting] : own_streams_) stowmem_stream_close(std::exchange(adopting, nullptr));
      stowmem_capture_notice* notice;
      check(stowmem_device_announce_capture(device_, &notice));
      notice_ = notice;
    } else {
      stowmem_capture_notice_close(notice_.exchange(nullptr));
      // This fails for a stream that someone captures behind PyTorch's back, which then stays borrowed.
      for (auto& [raw, adopting] : own_streams_) stowmem_stream_adopt(device_, raw, &adopting);
      for (auto [memory, stream] : std::exchange(freed_in_capture_, {})) stowmem_free(memory, 0, index_, stream);
      free_segments();
    }
  }

  // Null if that fails.
  void* alloc_segment(size_t bytes) {
    {
      std::lock_guard lock(mutex_);
      if (!segment_stream_ && stowmem_stream_create(device_, 0, &segment_stream_) != STOWMEM_OK) return nullptr;
    }
    stowmem_request request{};
    request.size = sizeof request;
    request.flags = STOWMEM_REQUEST_LONG_LIVED;
    request.alignment = 512;
    request.tag = "pools";
    void* segment;
    if (stowmem_stream_alloc(segment_stream_, bytes, &request, &segment) != STOWMEM_OK) return nullptr;
    if (stowmem_stream_synchronize(segment_stream_) == STOWMEM_OK) return segment;
    stowmem_stream_free(segment_stream_, segment, bytes);
    return nullptr;
  }

  void free_segment(void* segment) {
    std::lock_guard lock(mutex_);
    segments_to_free_.push_back(segment);
    free_segments();
  }

  // Destructors come here, so it never throws. What can't be given back now stays usable.
  void trim() { stowmem_device_trim(device_, 0, nullptr); }
};

}  // namespace stowmem_torch
