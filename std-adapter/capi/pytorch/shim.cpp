// stowmem as PyTorch's CUDA allocator.
//
// It implements PyTorch's allocator interface itself. `CUDAPluggableAllocator` would never check
// for null, has no statistics, and doesn't say which device a recorded stream is on.
#include <c10/cuda/CUDACachingAllocator.h>

#include <map>
#include <mutex>
#include <unordered_map>

#include "stowmem.h"

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::cuda::CUDAStream;

void check(stowmem_status status) { TORCH_CHECK(status == STOWMEM_OK, "stowmem: ", stowmem_last_error()); }

[[noreturn]] void refuse(const std::string& what) {
  C10_THROW_ERROR(NotImplementedError, "stowmem's allocator for PyTorch does not support " + what);
}

stowmem_device* device_of(DeviceIndex index) {
  stowmem_device* device;
  check(stowmem_plugin_device(index, &device));
  return device;
}

stowmem_stats stats_of(DeviceIndex index) {
  stowmem_stats stats{};
  stats.size = sizeof stats;
  check(stowmem_device_get_stats(device_of(index), &stats));
  return stats;
}

void free_memory(void* memory) { caching::get()->raw_delete(memory); }

class Allocator final : public caching::CUDAAllocator {
  struct Block {
    size_t bytes;
    DeviceIndex device;
    cudaStream_t free_on;
  };

  std::mutex mutex_;
  std::unordered_map<void*, Block> blocks_;
  std::map<std::pair<DeviceIndex, cudaStream_t>, stowmem_stream*> adopted_;
  std::atomic<uint64_t> used_devices_{0};
  std::atomic<bool> initialized_{false};

  // PyTorch never destroys its own streams, so stowmem may record events on them at any
  // time. An external one, whose id is its address, may be gone by then, and gives null.
  stowmem_stream* adopt(CUDAStream stream) {
    if (stream.id() != 0 && stream.id() == reinterpret_cast<c10::StreamId>(stream.stream())) return nullptr;
    std::lock_guard lock(mutex_);
    stowmem_stream*& handle = adopted_[{stream.device_index(), stream.stream()}];
    if (!handle) check(stowmem_stream_adopt(device_of(stream.device_index()), stream.stream(), &handle));
    return handle;
  }

  void* take(size_t bytes, CUDAStream stream) {
    if (bytes == 0) return nullptr;
    DeviceIndex device = stream.device_index();
    // A free on the default stream also waits for the stream that allocated, without touching it.
    cudaStream_t free_on = adopt(stream) ? stream.stream() : nullptr;
    void* memory = stowmem_malloc(bytes, device, stream.stream());
    if (!memory) {
      stowmem_status status = stowmem_last_status();
      // Training frameworks look for these first words.
      TORCH_CHECK_WITH(OutOfMemoryError, status != STOWMEM_OUT_OF_MEMORY && status != STOWMEM_OVER_LIMIT,
                       "CUDA out of memory. stowmem: ", stowmem_last_error());
      check(status);
    }
    used_devices_ |= uint64_t{1} << device;
    std::lock_guard lock(mutex_);
    blocks_[memory] = {bytes, device, free_on};
    return memory;
  }

  static size_t total_bytes(CUDAAllocator& allocator, DeviceIndex device) {
    return allocator.getMemoryInfo(device).second;
  }

 public:
  std::string name() override { return "stowmem"; }
  void init(int) override { initialized_ = true; }
  bool initialized() override { return initialized_; }

  c10::DataPtr allocate(size_t bytes) override {
    CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    void* memory = take(bytes, stream);
    return {memory, memory, &free_memory, stream.device()};
  }
  void* raw_alloc(size_t bytes) override { return take(bytes, c10::cuda::getCurrentCUDAStream()); }
  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override {
    return take(bytes, c10::cuda::getStreamFromExternal(stream, c10::cuda::current_device()));
  }

  c10::DeleterFnPtr raw_deleter() const override { return &free_memory; }
  void raw_delete(void* memory) override {
    if (!memory) return;
    std::unique_lock lock(mutex_);
    auto block = blocks_.extract(memory);
    lock.unlock();
    TORCH_CHECK(block, "stowmem: ", memory, " is not a live allocation");
    stowmem_free(memory, block.mapped().bytes, block.mapped().device, block.mapped().free_on);
  }

  using CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& data, CUDAStream stream) override {
    if (!data || data.get_deleter() != &free_memory) return;
    stowmem_device* owner = device_of(data.device().index());
    if (stowmem_stream* adopted = adopt(stream)) return check(stowmem_record_use(owner, data.get(), adopted));
    stowmem_stream* borrowed;
    check(stowmem_stream_borrow(device_of(stream.device_index()), stream.stream(), &borrowed));
    stowmem_status status = stowmem_record_use(owner, data.get(), borrowed);
    stowmem_stream_close(borrowed);
    check(status);
  }

  void emptyCache(MempoolId_t) override {
    for (DeviceIndex device = 0; device < 64; device++)
      if (used_devices_ >> device & 1) check(stowmem_device_trim(device_of(device), 0, nullptr));
  }

  caching::DeviceStats getDeviceStats(DeviceIndex device) override {
    stowmem_stats ours = stats_of(device);
    caching::DeviceStats stats;
    auto set = [](auto& by_pool, uint64_t current, uint64_t peak) {
      by_pool[0].current = current;  // the sum over all pools
      by_pool[0].peak = peak;
    };
    set(stats.requested_bytes, ours.requested_bytes, ours.peak_requested_bytes);
    set(stats.allocated_bytes, ours.handed_out_bytes, ours.peak_handed_out_bytes);
    set(stats.reserved_bytes, ours.held_bytes, ours.peak_held_bytes);
    stats.allocation[0].current = ours.buffers;
    stats.allocation[0].allocated = ours.allocations;
    return stats;
  }
  void resetPeakStats(DeviceIndex device) override { check(stowmem_device_reset_peaks(device_of(device))); }
  void resetAccumulatedStats(DeviceIndex) override { refuse("resetting accumulated statistics"); }
  // cuDNN searches only among the algorithms whose workspace fits in this. A 0 asks for a first guess.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    stowmem_stats stats = stats_of(device);
    uint64_t under_limit = stats.limit_bytes - std::min(stats.limit_bytes, stats.held_bytes);
    if (*largest == 0) *largest = std::min<size_t>(getMemoryInfo(device).first, under_limit);
    *largest = std::max<size_t>(*largest, stats.largest_free_bytes);
  }

  double getMemoryFraction(DeviceIndex device) override {
    return std::min(1.0, double(stats_of(device).limit_bytes) / total_bytes(*this, device));
  }
  void setMemoryFraction(double fraction, DeviceIndex device) override {
    TORCH_CHECK(0 <= fraction && fraction <= 1, "the memory fraction is ", fraction, ", not from 0 to 1");
    check(stowmem_device_set_limit(device_of(device), fraction * total_bytes(*this, device)));
  }

  // PyTorch asks once, and then takes the access for granted, even if this threw.
  void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
    check(stowmem_device_add_peer(device_of(owner), user));
  }
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t bytes,
                          cudaStream_t stream, bool) override {
    if (to_device == from_device) return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    C10_CUDA_CHECK(cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToDevice));
  }

  // A graph would go on using memory that we had handed out again, so capture never begins.
  void beginAllocateToPool(DeviceIndex, MempoolId_t, std::function<bool(cudaStream_t)>) override {
    refuse("CUDA graph capture or memory pools");
  }
  void endAllocateToPool(DeviceIndex, MempoolId_t) override {}
  void releasePool(DeviceIndex, MempoolId_t) override {}
  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex, MempoolId_t) override {
    refuse("CUDA graph capture");
  }
  caching::CheckpointDelta setCheckpointPoolState(DeviceIndex, std::shared_ptr<caching::AllocatorState>) override {
    refuse("CUDA graph capture");
  }

  bool isEnabled() const override { return true; }
  void enable(bool on) override {
    if (!on) refuse("turning caching off");
  }
  bool isHistoryEnabled() override { return false; }
  void recordHistory(bool on, caching::CreateContextFn, size_t, caching::RecordContext, bool,
                     const std::vector<std::string>&) override {
    if (on) refuse("memory history: set STOWMEM_LOG=FILE");
  }
  caching::SnapshotInfo snapshot(MempoolId_t, bool) override { refuse("snapshots: set STOWMEM_LOG=FILE"); }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) override { return {}; }
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver) override { refuse("observers"); }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker) override { refuse("trace trackers"); }
  void* getBaseAllocation(void*, size_t*) override { refuse("sharing tensors between processes"); }
  caching::ShareableHandle shareIpcHandle(void*) override { refuse("sharing tensors between processes"); }
  std::shared_ptr<void> getIpcDevPtr(std::string) override { refuse("sharing tensors between processes"); }
};

}  // namespace

// Makes stowmem PyTorch's allocator. It returns 0, and changes nothing, if CUDA is already in use.
extern "C" int stowmem_torch_install() {
  // Tensors may be freed while the process exits, so this is never destroyed.
  static Allocator* const ours = new Allocator;
  if (caching::get() != ours && caching::get()->initialized()) return 0;
  caching::allocator.store(ours);
  c10::SetAllocator(c10::kCUDA, ours);
  return 1;
}
