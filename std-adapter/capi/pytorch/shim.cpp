// stowmem as PyTorch's CUDA allocator, for PyTorch 2.11 to 2.16.
//
// It implements PyTorch's allocator interface itself. `CUDAPluggableAllocator` would never check
// for null, has no statistics, and doesn't say which device a recorded stream is on.
#include "ledger.hpp"
#include "pools.hpp"

namespace stowmem_torch {
namespace {

// Made by the installation. Tensors may be freed while the process exits, so they are never destroyed.
Ledger* ledger;
Pools* pools;
std::atomic<bool> is_caching{true};

[[noreturn]] void refuse_sharing() {
  C10_THROW_ERROR(NotImplementedError, "stowmem's allocator for PyTorch can't share CUDA tensors between processes");
}

void free_memory(void* memory) {
  if (!memory) return;
  Block block = ledger->remove(memory);
  if (block.pool) return pools->free(memory);
  Gpu& gpu = Gpu::of(block.device);
  gpu.free(memory, block.bytes, block.free_on);
  if (!is_caching) gpu.trim();
}

// Null if there is no room.
void* alloc_from_heap(const Block& block) {
  void* memory = stowmem_malloc(block.bytes, block.device, block.stream);
  stowmem_status status = memory ? STOWMEM_OK : stowmem_last_status();
  if (status != STOWMEM_OUT_OF_MEMORY && status != STOWMEM_OVER_LIMIT) check(status);
  return memory;
}

class Allocator : public caching::CUDAAllocator {
  std::atomic<bool> initialized_{false};
  std::mutex observers_mutex_;
  std::vector<caching::OutOfMemoryObserver> observers_;

  void* take(size_t bytes, CUDAStream stream) {
    if (bytes == 0) return nullptr;
    Block block{bytes, stream.device_index(), stream, nullptr, pools->route(stream), ledger->stack(RecordContext::STATE)};
    void* memory;
    if (block.pool) {
      stowmem_clear_error();
      memory = pools->alloc(bytes, stream);
    } else {
      if (Gpu::of(block.device).trust(stream)) block.free_on = stream;
      memory = alloc_from_heap(block);
    }
    if (!memory) memory = take_or_fail(block, stream);
    ledger->add(memory, std::move(block));
    return memory;
  }

  C10_NOINLINE void* take_or_fail(Block& block, CUDAStream stream) {
    std::string why = stowmem_last_error();
    if (!block.pool && pools->is_started()) {
      ledger->note_retry(block.device);
      pools->divider().emptyCache();
      if (void* memory = alloc_from_heap(block)) return memory;
      why = stowmem_last_error();
      if (auto [memory, pool] = pools->alloc_as_last_resort(block.bytes, stream); memory) return block.pool = pool, memory;
    }
    auto [free_bytes, total_bytes] = getMemoryInfo(block.device);
    ledger->note_failure(block, free_bytes);
    std::unique_lock lock(observers_mutex_);
    auto observers = observers_;
    lock.unlock();
    uint64_t limit_bytes = std::min<uint64_t>(total_bytes, Gpu::of(block.device).held().limit_bytes);
    for (auto& observer : observers) observer(block.device, block.bytes, limit_bytes, free_bytes);
    // Training frameworks look for these first words.
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("CUDA out of memory. Tried to allocate ", c10::CachingAllocator::format_size(block.bytes),
                             " on GPU ", int(block.device), ". stowmem: ", why.empty() ? "the pool's allocator refused" : why));
  }

  // Puts a block that the pools' divider has handed out in the ledger, and gives it our deleter.
  static c10::DataPtr take_over(c10::DataPtr data, size_t bytes, void* raw_stream, MempoolId_t pool) {
    DeviceIndex device = data.device().index();
    auto stream = static_cast<cudaStream_t>(raw_stream);
    ledger->add(data.get(), {bytes, device, stream, nullptr, pool, ledger->stack(RecordContext::STATE)});
    void* memory = data.release_context();
    return {memory, memory, &free_memory, data.device()};
  }

 public:
  std::string name() override { return "stowmem"; }
  void init(int) override { initialized_ = true; }
  bool initialized() override { return initialized_; }
  bool isEnabled() const override { return is_caching; }
  void enable(bool on) override { is_caching = on; }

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
  void raw_delete(void* memory) override { free_memory(memory); }

  using CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& data, CUDAStream stream) override {
    if (!data || data.get_deleter() != &free_memory) return;
    Block block = ledger->find(data.get()).value();
    if (block.pool) return pools->record_use(data.get(), block.device, stream);
    Gpu::of(block.device).record_use(data.get(), stream);
  }

  void emptyCache(MempoolId_t pool) override {
    if (pools->is_started()) pools->divider().emptyCache(pool);
    for (DeviceIndex device = 0; device < MAX_DEVICES; device++)
      if (Gpu* gpu = Gpu::if_open(device)) gpu->trim(), ledger->note_trim(device);
  }

  // Statistics and limits.

  caching::DeviceStats getDeviceStats(DeviceIndex device) override {
    caching::DeviceStats stats = ledger->stats(device);
#if STOWMEM_TORCH_SINCE(13)
    if (pools->is_started())
      stats.reserved_bytes_by_private_pools = pools->divider().getDeviceStats(device).reserved_bytes_by_private_pools;
#endif
    return stats;
  }
  void resetPeakStats(DeviceIndex device) override {
    ledger->reset_peaks(device);
    if (pools->is_started()) pools->divider().resetPeakStats(device);
  }
  void resetAccumulatedStats(DeviceIndex device) override {
    ledger->reset_totals(device);
    if (pools->is_started()) pools->divider().resetAccumulatedStats(device);
  }
  // cuDNN searches only among the algorithms whose workspace fits in this. A 0 asks for a first guess.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    stowmem_stats stats{};
    stats.size = sizeof stats;
    check(stowmem_device_get_stats(Gpu::of(device).device(), &stats));
    uint64_t under_limit = stats.limit_bytes - std::min(stats.limit_bytes, stats.held_bytes);
    if (*largest == 0) *largest = std::min<size_t>(getMemoryInfo(device).first, under_limit);
    *largest = std::max<size_t>(*largest, stats.largest_free_bytes);
  }
  double getMemoryFraction(DeviceIndex device) override {
    return std::min(1.0, double(Gpu::of(device).held().limit_bytes) / getMemoryInfo(device).second);
  }
  void setMemoryFraction(double fraction, DeviceIndex device) override {
    TORCH_CHECK(0 <= fraction && fraction <= 1, "the memory fraction is ", fraction, ", not from 0 to 1");
    check(stowmem_device_set_limit(Gpu::of(device).device(), fraction * getMemoryInfo(device).second));
  }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) override { return {}; }

  // Copies and other processes.

  // PyTorch asks once, and then takes the access for granted, even if this threw.
  void enablePeerAccess(DeviceIndex user, DeviceIndex owner) override {
    check(stowmem_device_add_peer(Gpu::of(owner).device(), user));
    // That is for memory which is not ours.
    pools->divider().enablePeerAccess(user, owner);
  }
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t bytes,
                          cudaStream_t stream, bool) override {
    if (to_device == from_device) return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    C10_CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, c10::cuda::getCurrentCUDAStream()));
  }
  void* getBaseAllocation(void*, size_t*) override { refuse_sharing(); }
  caching::ShareableHandle shareIpcHandle(void*) override { refuse_sharing(); }
  std::shared_ptr<void> getIpcDevPtr(std::string) override { refuse_sharing(); }

  // Graphs and pools.

  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, std::shared_ptr<CUDAAllocator> source) override {
    pools->acquire(device, pool, std::move(source));
  }
  void releasePool(DeviceIndex device, MempoolId_t pool) override { pools->release(device, pool); }
  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool, Pools::Filter filter) override {
    pools->begin_route(device, pool, std::move(filter));
  }
  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override { pools->end_route(device, pool); }
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool use) override { pools->set_serves_on_oom(device, pool, use); }
  void setNoSplit(DeviceIndex device, MempoolId_t pool) override { pools->divider().setNoSplit(device, pool); }
  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override { return pools->divider().getPoolUseCount(device, pool); }
  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool, const std::unordered_set<void*>& expected) override {
    return pools->divider().checkPoolLiveAllocations(device, pool, expected);
  }
  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t pool) override {
    return pools->divider().getCheckpointState(device, pool);
  }
  caching::CheckpointDelta setCheckpointPoolState(DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override {
    auto delta = pools->unprofiled([&](auto& divider) { return divider.setCheckpointPoolState(device, std::move(state)); });
    for (void* memory : delta.ptrs_freed) ledger->remove(memory);
    std::unordered_map<size_t, c10::DataPtr*> revived;
    for (c10::DataPtr& data : delta.dataptrs_allocd) revived[size_t(data.get())] = &data;
    // Only a snapshot says how large they are.
    for (auto& segment : pools->divider().snapshot({}, false).segments) {
      size_t address = segment.address;
      for (auto& block : segment.blocks) {
        if (c10::DataPtr* data = revived[address])
          *data = take_over(std::move(*data), block.requested_size, segment.stream, segment.owner_private_pool_id);
        address += block.size;
      }
    }
    return delta;
  }
#if STOWMEM_TORCH_SINCE(13)
  void markCaptureBegin(DeviceIndex device) override { pools->divider().markCaptureBegin(device); }
  void markCaptureEnd(DeviceIndex device) override { pools->divider().markCaptureEnd(device); }
  c10::DataPtr allocateWithAddress(size_t bytes, void* address) override {
    CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    auto pool = pools->route(stream);
    TORCH_CHECK(pool, "stowmem: an address can be chosen only in a MemPool or a graph's pool");
    auto data = pools->unprofiled([&](auto& divider) { return divider.allocateWithAddress(bytes, address); });
    return data ? take_over(std::move(data), bytes, stream.stream(), *pool) : allocate(0);
  }
#endif
#if STOWMEM_TORCH_SINCE(16)
  bool isCaptureContext(DeviceIndex device) override { return pools->is_started() && pools->divider().isCaptureContext(device); }
#endif

  // History and observers.

  caching::SnapshotInfo snapshot(MempoolId_t pool, bool with_events) override {
    caching::SnapshotInfo snapshot = pools->divider().snapshot(pool, with_events);
    ledger->complete(snapshot, pool == MempoolId_t{}, with_events);
    return snapshot;
  }
  bool isHistoryEnabled() override { return ledger->has_history(); }
  void recordHistory(bool on, caching::CreateContextFn gather, size_t most_events, RecordContext stacks_for, bool clear,
                     const std::vector<std::string>& skipped) override {
    ledger->with_history([&](History& history) { history.configure(on, gather, most_events, stacks_for, clear, skipped); });
  }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override {
    if (ledger->has_history())
      ledger->with_history([&](History& history) { history.annotate(c10::cuda::current_device(), metadata); });
  }
  void pushCompileContext(std::string& context) override { History::compile_contexts.push_back(context); }
  void popCompileContext() override {
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }
  void setUserMetadata(const std::string& metadata) override { History::user_metadata = metadata; }
  std::string getUserMetadata() override { return History::user_metadata; }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    ledger->with_history([&](History& history) { history.attach(std::move(tracker)); });
  }
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    std::lock_guard lock(observers_mutex_);
    observers_.push_back(std::move(observer));
  }
#if STOWMEM_TORCH_SINCE(12)
  // These hear of requests that were refused without a try, and there are none.
  void attachOomRejectionObserver(caching::OomRejectionObserver) override {}
  Stack getContextForPointer(const void* address) override {
    auto block = ledger->find(address);
    return block ? block->stack : nullptr;
  }
#endif
#if STOWMEM_TORCH_SINCE(14)
  bool supportsUserMetadata() override { return true; }
  void annotateMemory(const void* memory, const std::string& metadata) override {
    auto block = ledger->find(memory);
    TORCH_CHECK(block, "stowmem: ", memory, " is not a live allocation");
    Stack stack = ledger->stack(RecordContext::ALLOC);
    if (!ledger->has_history()) return;
    ledger->with_history([&](History& history) {
      TraceEntry event = history.event(TraceEntry::ANNOTATE, block->device, size_t(memory), block->bytes, block->stream,
                                       block->pool.value_or(MempoolId_t{}), stack);
      event.user_metadata_ = metadata;
      history.add(std::move(event));
    });
  }
#endif
};

// A pool's source has to be a whole allocator, of which only these calls are made.
class Segments final : public Allocator {
  std::mutex mutex_;
  std::unordered_map<void*, Gpu*> owners_;

  void* raw_alloc(size_t bytes) override {
    Gpu& gpu = Gpu::of(c10::cuda::current_device());
    void* segment = gpu.alloc_segment(bytes);
    std::lock_guard lock(mutex_);
    if (segment) owners_[segment] = &gpu;
    return segment;
  }
  void* raw_alloc_with_stream(size_t bytes, cudaStream_t) override { return raw_alloc(bytes); }
  void raw_delete(void* segment) override {
    std::unique_lock lock(mutex_);
    Gpu* owner = owners_.extract(segment).mapped();
    lock.unlock();
    owner->free_segment(segment);
  }
};

}  // namespace
}  // namespace stowmem_torch

// Makes stowmem PyTorch's allocator. It returns 0, and changes nothing, if CUDA is already in use.
extern "C" int stowmem_torch_install() {
  using namespace stowmem_torch;
  static Allocator* const ours = new Allocator;
  if (caching::get() == ours) return 1;
  if (caching::get()->initialized()) return 0;
  ledger = new Ledger;
  pools = new Pools(*caching::get(), std::make_shared<Segments>(), [](auto& event) { ledger->note_pool_event(event); });
  caching::allocator.store(ours);
  c10::SetAllocator(c10::kCUDA, ours);
  return 1;
}
