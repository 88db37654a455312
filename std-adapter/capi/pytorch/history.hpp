// What `torch.cuda.memory._record_memory_history` turns on: stacks, and the latest events.
#pragma once

#include <c10/util/ApproximateClock.h>

#include <deque>
#include <set>

#include "gpu.hpp"

namespace stowmem_torch {

using caching::RecordContext;
using caching::TraceEntry;
using Stack = std::shared_ptr<c10::GatheredContext>;

// Its owner locks it, but for `stack` and `is_on`.
class History {
  std::atomic<bool> is_on_{false};
  std::atomic<caching::CreateContextFn> gather_{nullptr};
  std::atomic<RecordContext> stacks_for_{RecordContext::NEVER};
  size_t most_events_ = 1;
  std::set<TraceEntry::Action> skipped_;
  std::deque<TraceEntry> events_[MAX_DEVICES];
  std::deque<c10::CachingDeviceAllocator::AnnotationEntry> annotations_;
  std::vector<caching::AllocatorTraceTracker> trackers_;
  c10::ApproximateClockToUnixTimeConverter clock_;

  template <class Entry>
  void keep(std::deque<Entry>& entries, Entry entry) {
    entries.push_back(std::move(entry));
    while (entries.size() > most_events_) entries.pop_front();
  }

 public:
  static inline thread_local std::vector<std::string> compile_contexts;
  static inline thread_local std::string user_metadata;

  bool is_on() const { return is_on_; }
  bool has_listeners() const { return is_on_ || !trackers_.empty(); }

  void configure(bool on, caching::CreateContextFn gather, size_t most_events, RecordContext stacks_for, bool clear,
                 const std::vector<std::string>& skipped) {
    TORCH_CHECK(gather || stacks_for == RecordContext::NEVER, "stacks were asked for, with no way to gather them");
    skipped_.clear();
    for (auto& action : skipped) skipped_.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(action));
    most_events_ = std::max<size_t>(most_events, 1);
    if (gather) gather_ = gather;
    stacks_for_ = on ? stacks_for : RecordContext::NEVER;
    is_on_ = on;
    if (on && !clear) return;
    for (auto& events : events_) events.clear();
    annotations_.clear();
  }

  void attach(caching::AllocatorTraceTracker tracker) { trackers_.push_back(std::move(tracker)); }

  // The caller's stack, if stacks are kept at that level. It may take Python's lock, so hold no other.
  Stack stack(RecordContext level) const { return stacks_for_.load() >= level ? gather_.load()() : nullptr; }

  TraceEntry event(TraceEntry::Action action, DeviceIndex device, size_t address, size_t bytes, void* stream = nullptr,
                   MempoolId_t pool = {}, Stack stack = nullptr) const {
    if (stacks_for_.load() < RecordContext::ALLOC) stack = nullptr;
    return {action, device, address, bytes, static_cast<cudaStream_t>(stream), pool, c10::getApproximateTime(), std::move(stack),
            compile_contexts.empty() ? "N/A" : compile_contexts.back(), user_metadata};
  }

  void add(TraceEntry event) {
    for (auto& tracker : trackers_) tracker(event);
    auto& events = events_[event.device_];
    if (is_on_ && !skipped_.count(event.action_)) keep(events, std::move(event));
  }

  void annotate(DeviceIndex device, const std::vector<std::pair<std::string, std::string>>& metadata) {
    c10::CachingDeviceAllocator::AnnotationEntry entry(device, c10::getApproximateTime());
    for (auto& [name, value] : metadata) entry.recordUserMetadata(name, value);
    keep(annotations_, std::move(entry));
  }

  void copy_to(caching::SnapshotInfo& snapshot) {
    auto to_nanoseconds = clock_.makeConverter();
    auto copy = [&](auto& to, auto& from) {
      to.assign(from.begin(), from.end());
      for (auto& entry : to) entry.time_.t_ = to_nanoseconds(entry.time_.approx_t_) / 1000;
    };
    snapshot.device_traces.resize(std::min<int>(c10::cuda::device_count(), MAX_DEVICES));
    for (size_t device = 0; device < snapshot.device_traces.size(); device++)
      copy(snapshot.device_traces[device], events_[device]);
    copy(snapshot.external_annotations, annotations_);
  }
};

}  // namespace stowmem_torch
