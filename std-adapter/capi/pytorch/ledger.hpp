// The live tensors' blocks, and all that PyTorch wants to know of them: statistics, the profiler's
// events, history and snapshots.
//
// L1. A block is in the ledger only while its memory is allocated.
// L2. The lock is taken under that of the pools' divider, so nothing under it calls the divider.
// L3. To PyTorch, each run of addresses that stowmem holds is an expandable segment, but for the pools'
//     segments. While history is on, it tells of their changes before any block that lies in them.
#pragma once

#include <map>

#include "history.hpp"

namespace stowmem_torch {

struct Block {
  size_t bytes;
  DeviceIndex device;
  cudaStream_t stream;
  // Null if the stream may be gone by then. A free on the default one waits for it, without touching it.
  cudaStream_t free_on;
  std::optional<MempoolId_t> pool;
  Stack stack;

  size_t rounded_bytes() const {
    size_t unit = pool ? 512 : 256;
    return (bytes + unit - 1) / unit * unit;
  }
};

// Ranges of addresses that don't overlap, as each one's start and end.
using Ranges = std::map<size_t, size_t>;

inline Ranges without(const Ranges& ranges, const Ranges& holes) {
  Ranges left;
  auto hole = holes.begin();
  for (auto [range_start, end] : ranges) {
    size_t start = range_start;
    for (; hole != holes.end() && hole->first < end; hole++) {
      if (hole->first > start) left[start] = hole->first;
      start = std::max(start, hole->second);
      if (hole->second > end) break;
    }
    if (start < end) left[start] = end;
  }
  return left;
}

class Ledger {
  struct Account {
    caching::DeviceStats stats;
    Ranges pool_segments;
    // The heap as history has it, and the bytes that were held then.
    Ranges heap;
    uint64_t heap_held_bytes = 0;
  };
  // The places in a `StatArray`.
  enum { ALL, SMALL, LARGE };

  std::mutex mutex_;
  std::unordered_map<void*, Block> blocks_;
  Account accounts_[MAX_DEVICES];
  History history_;

  static auto counters(caching::DeviceStats& stats) {
    return std::array{&stats.allocation, &stats.allocated_bytes, &stats.requested_bytes, &stats.reserved_bytes, &stats.segment};
  }

  void count(const Block& block, void (c10::CachingAllocator::Stat::*change)(size_t)) {
    caching::DeviceStats& stats = accounts_[block.device].stats;
    for (int place : {ALL, block.bytes <= 1 << 20 ? SMALL : LARGE}) {
      (stats.allocation[place].*change)(1);
      (stats.allocated_bytes[place].*change)(block.rounded_bytes());
      (stats.requested_bytes[place].*change)(block.bytes);
    }
  }

  // Catches up with the bytes that stowmem holds.
  caching::DeviceStats& current_stats(DeviceIndex device) {
    Gpu* gpu = Gpu::if_open(device);
    caching::DeviceStats& stats = accounts_[device].stats;
    if (!gpu) return stats;
    stowmem_budget_stats held = gpu->held();
    for (int place : {ALL, LARGE}) {
      auto& reserved = stats.reserved_bytes[place];
      int64_t growth = held.used_bytes - reserved.current;
      growth > 0 ? reserved.increase(growth) : reserved.decrease(-growth);
      reserved.peak = held.peak_bytes;
    }
    return stats;
  }

  void tell_profiler(void* memory, int64_t change, DeviceIndex device) {
    if (!c10::memoryProfilingEnabled()) return;
    auto& stats = current_stats(device);
    c10::reportMemoryUsageToProfiler(memory, change, stats.allocated_bytes[ALL].current, stats.reserved_bytes[ALL].current,
                                     {c10::kCUDA, device});
  }

  // It walks all of stowmem's blocks.
  void note_heap(DeviceIndex device) {
    Gpu* gpu = Gpu::if_open(device);
    if (!gpu) return;
    std::vector<stowmem_extent> extents(256);
    for (size_t count;; extents.resize(2 * count)) {
      check(stowmem_device_get_extents(gpu->device(), extents.data(), extents.size(), &count));
      if (count > extents.size()) continue;
      extents.resize(count);
      break;
    }
    Account& account = accounts_[device];
    Ranges heap;
    for (auto& extent : extents) heap[extent.address] = extent.address + extent.bytes;
    heap = without(heap, account.pool_segments);
    if (history_.is_on()) {
      for (auto [start, end] : without(account.heap, heap))
        history_.add(history_.event(TraceEntry::SEGMENT_UNMAP, device, start, end - start));
      for (auto [start, end] : without(heap, account.heap))
        history_.add(history_.event(TraceEntry::SEGMENT_MAP, device, start, end - start));
    }
    account.heap = std::move(heap);
    account.heap_held_bytes = gpu->held().used_bytes;
  }

  bool history_has_heap_under(void* memory, const Block& block) {
    Account& account = accounts_[block.device];
    auto after = account.heap.upper_bound(size_t(memory));
    return after != account.heap.begin() && size_t(memory) + block.rounded_bytes() <= std::prev(after)->second &&
           account.heap_held_bytes == Gpu::of(block.device).held().used_bytes;
  }

  void add_event(TraceEntry::Action action, void* memory, const Block& block, const Stack& stack) {
    MempoolId_t pool = block.pool.value_or(MempoolId_t{});
    history_.add(history_.event(action, block.device, size_t(memory), block.bytes, block.stream, pool, stack));
  }

  void add_heap_segments(DeviceIndex device, std::vector<caching::SegmentInfo>& segments) {
    std::map<size_t, const Block*> in_order;
    for (auto& [memory, block] : blocks_)
      if (block.device == device && !block.pool) in_order[size_t(memory)] = &block;
    for (auto [start, end] : accounts_[device].heap) {
      caching::SegmentInfo& segment = segments.emplace_back();
      segment.device = device;
      segment.address = start;
      segment.total_size = end - start;
      segment.is_large = segment.is_expandable = true;
      size_t covered = start;
      auto add_gap_until = [&](size_t address) {
        if (address > covered) segment.blocks.emplace_back().size = address - covered;
      };
      for (auto it = in_order.lower_bound(start); it != in_order.end() && it->first < end; it++) {
        add_gap_until(it->first);
        caching::BlockInfo& info = segment.blocks.emplace_back();
        info.size = it->second->rounded_bytes();
        info.requested_size = it->second->bytes;
        info.allocated = info.active = true;
        info.context_when_allocated = it->second->stack;
        segment.requested_size += info.requested_size;
        segment.active_size = segment.allocated_size += info.size;
        covered = it->first + info.size;
      }
      add_gap_until(end);
    }
  }

 public:
  Stack stack(RecordContext level) const { return history_.stack(level); }
  bool has_history() const { return history_.is_on(); }

  template <class Call>
  void with_history(Call call) {
    std::lock_guard lock(mutex_);
    // Its events start from the heap as it is now.
    if (!history_.is_on())
      for (DeviceIndex device = 0; device < MAX_DEVICES; device++) note_heap(device);
    call(history_);
  }

  void add(void* memory, Block block) {
    std::lock_guard lock(mutex_);
    count(block, &c10::CachingAllocator::Stat::increase);
    if (history_.is_on() && !block.pool && !history_has_heap_under(memory, block)) note_heap(block.device);
    if (history_.has_listeners()) add_event(TraceEntry::ALLOC, memory, block, block.stack);
    tell_profiler(memory, block.rounded_bytes(), block.device);
    blocks_.emplace(memory, std::move(block));
  }

  Block remove(void* memory) {
    Stack stack = history_.stack(RecordContext::ALL);
    std::lock_guard lock(mutex_);
    auto entry = blocks_.extract(memory);
    TORCH_CHECK(entry, "stowmem: ", memory, " is not a live allocation");
    Block& block = entry.mapped();
    count(block, &c10::CachingAllocator::Stat::decrease);
    if (history_.has_listeners())
      for (auto action : {TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED})
        add_event(action, memory, block, stack ? stack : block.stack);
    tell_profiler(memory, -int64_t(block.rounded_bytes()), block.device);
    return std::move(block);
  }

  // The block that holds this address. One that starts elsewhere takes a search.
  std::optional<Block> find(const void* address) {
    std::lock_guard lock(mutex_);
    if (auto found = blocks_.find(const_cast<void*>(address)); found != blocks_.end()) return found->second;
    for (auto& [memory, block] : blocks_)
      if (size_t(address) - size_t(memory) < block.bytes) return block;
    return std::nullopt;
  }

  void note_pool_event(const TraceEntry& event) {
    bool is_new = event.action_ == TraceEntry::SEGMENT_ALLOC;
    if (!is_new && event.action_ != TraceEntry::SEGMENT_FREE) return;
    std::lock_guard lock(mutex_);
    Account& account = accounts_[event.device_];
    for (int place : {ALL, LARGE}) is_new ? account.stats.segment[place].increase(1) : account.stats.segment[place].decrease(1);
    if (is_new) account.pool_segments[event.addr_] = event.addr_ + event.size_;
    if (is_new && history_.is_on()) note_heap(event.device_);
    if (!is_new) account.pool_segments.erase(event.addr_);
    history_.add(event);
  }

  void note_trim(DeviceIndex device) {
    std::lock_guard lock(mutex_);
    if (history_.is_on()) note_heap(device);
  }

  void note_retry(DeviceIndex device) {
    std::lock_guard lock(mutex_);
    accounts_[device].stats.num_alloc_retries++;
  }

  void note_failure(const Block& wanted, size_t free_bytes) {
    std::lock_guard lock(mutex_);
    auto& stats = current_stats(wanted.device);
    stats.num_ooms++;
    // This kind of event has the free bytes in place of an address.
    add_event(TraceEntry::OOM, reinterpret_cast<void*>(free_bytes), wanted, wanted.stack);
    c10::reportOutOfMemoryToProfiler(wanted.bytes, stats.allocated_bytes[ALL].current, stats.reserved_bytes[ALL].current,
                                     {c10::kCUDA, wanted.device});
  }

  caching::DeviceStats stats(DeviceIndex device) {
    std::lock_guard lock(mutex_);
    caching::DeviceStats stats = current_stats(device);
    stats.active = stats.allocation;
    stats.active_bytes = stats.allocated_bytes;
    stats.max_split_size = -1;
    return stats;
  }

  void reset_peaks(DeviceIndex device) {
    std::lock_guard lock(mutex_);
    if (Gpu* gpu = Gpu::if_open(device)) check(stowmem_device_reset_peaks(gpu->device()));
    for (auto* counter : counters(current_stats(device)))
      for (auto& stat : *counter) stat.reset_peak();
  }

  void reset_totals(DeviceIndex device) {
    std::lock_guard lock(mutex_);
    auto& stats = current_stats(device);
    stats.num_alloc_retries = stats.num_ooms = 0;
    for (auto* counter : counters(stats))
      for (auto& stat : *counter) stat.reset_accumulated();
  }

  // Adds what the pools' divider doesn't know to its snapshot.
  void complete(caching::SnapshotInfo& snapshot, bool with_heap, bool with_events) {
    std::lock_guard lock(mutex_);
    for (auto& segment : snapshot.segments) {
      size_t address = segment.address;
      for (auto& info : segment.blocks) {
        auto block = blocks_.find(reinterpret_cast<void*>(address));
        if (block != blocks_.end()) info.context_when_allocated = block->second.stack;
        address += info.size;
      }
    }
    for (DeviceIndex device = 0; with_heap && device < MAX_DEVICES; device++) {
      if (!Gpu::if_open(device)) continue;
      note_heap(device);
      add_heap_segments(device, snapshot.segments);
      size_t active_bytes = accounts_[device].stats.allocated_bytes[ALL].current;
      history_.add(history_.event(TraceEntry::SNAPSHOT, device, 0, active_bytes));
    }
    std::sort(snapshot.segments.begin(), snapshot.segments.end(),
              [](auto& a, auto& b) { return std::pair(a.device, a.address) < std::pair(b.device, b.address); });
    if (with_events) history_.copy_to(snapshot);
  }
};

}  // namespace stowmem_torch
