// stowmem for C++17: move-only owners of the handles in stowmem.h, which documents each call.
//
// A failure throws stowmem::error. Each owner converts to its handle, so any C call takes it.
// A device should outlive its memory: one that still has some when it is destroyed stays open.
#pragma once

#include <chrono>
#include <exception>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

#include "stowmem.h"

namespace stowmem {

class error : public std::runtime_error {
 public:
  error(stowmem_status status, const char* message) : std::runtime_error(message), status_(status) {}
  stowmem_status status() const noexcept { return status_; }

 private:
  stowmem_status status_;
};

inline void check(stowmem_status status) {
  if (status != STOWMEM_OK) throw error(status, stowmem_last_error());
}

// One of the structs that grow, with its size set and every other field at its default.
template <class Struct>
Struct sized() {
  Struct value{};
  value.size = sizeof value;
  return value;
}

using timeout = std::chrono::milliseconds;
inline constexpr timeout forever = timeout::max();

namespace detail {

// Calls a function whose last argument receives its result.
template <class Result, class Function, class... Arguments>
Result get(Function function, const Arguments&... arguments) {
  Result result{};
  if constexpr (std::is_class_v<Result>) result.size = sizeof result;
  check(function(arguments..., &result));
  return result;
}

inline uint64_t milliseconds(timeout wait) {
  return wait == forever ? STOWMEM_FOREVER : wait.count() < 0 ? 0 : static_cast<uint64_t>(wait.count());
}

template <class Handle, stowmem_status (*Close)(Handle*)>
class owner {
 public:
  owner() = default;
  // Takes over a handle from a C call.
  explicit owner(Handle* handle) noexcept : handle_(handle) {}

  Handle* get() const noexcept { return handle_.get(); }
  operator Handle*() const noexcept { return get(); }
  Handle* release() noexcept { return handle_.release(); }
  // Closes it now, and throws where the destructor would be silent.
  void close() {
    check(Close(get()));
    release();
  }

 protected:
  template <class Function, class... Arguments>
  static Handle* make(Function function, const Arguments&... arguments) {
    return detail::get<Handle*>(function, arguments...);
  }

 private:
  struct closer {
    void operator()(Handle* handle) const noexcept { Close(handle); }
  };
  std::unique_ptr<Handle, closer> handle_;
};

}  // namespace detail

struct budget : detail::owner<stowmem_budget, stowmem_budget_close> {
  using owner::owner;
  budget(const char* name, uint64_t limit_bytes, const stowmem_budget* parent = nullptr)
      : owner(make(stowmem_budget_create, name, limit_bytes, parent)) {}

  void set_limit(uint64_t bytes) const { check(stowmem_budget_set_limit(get(), bytes)); }
  stowmem_budget_stats stats() const { return detail::get<stowmem_budget_stats>(stowmem_budget_get_stats, get()); }
};

// Built in the call that takes it: `buffer(stream, bytes, request().tag("kv-cache").zeroed())`.
class request {
 public:
  request& tag(const char* name) { return fields_.tag = name, *this; }
  request& charge(const stowmem_budget* budget) { return fields_.budget = budget, *this; }
  request& align(uint64_t bytes) { return fields_.alignment = bytes, *this; }
  request& zeroed() { return fields_.flags |= STOWMEM_REQUEST_ZEROED, *this; }
  request& long_lived() { return fields_.flags |= STOWMEM_REQUEST_LONG_LIVED, *this; }
  request& never_block() { return fields_.flags |= STOWMEM_REQUEST_NEVER_BLOCK, *this; }
  request& keep_address() { return fields_.flags |= STOWMEM_REQUEST_KEEP_ADDRESS, *this; }
  operator const stowmem_request*() const noexcept { return &fields_; }

 private:
  stowmem_request fields_ = sized<stowmem_request>();
};

struct device : detail::owner<stowmem_device, stowmem_device_close> {
  using owner::owner;
  explicit device(const stowmem_device_options& options) : owner(make(stowmem_device_open, &options)) {}
  // The device behind stowmem_malloc, set up by STOWMEM_CONF.
  static device from_environment(int ordinal = 0) { return device(make(stowmem_plugin_device, ordinal)); }

  device host_memory() const { return device(make(stowmem_device_open_host_memory, get())); }
  void synchronize() const { check(stowmem_device_synchronize(get())); }
  uint64_t trim(uint64_t target_bytes = 0) const { return detail::get<uint64_t>(stowmem_device_trim, get(), target_bytes); }
  uint64_t sleep(const char* tag, uint32_t flags = 0) const {
    return detail::get<uint64_t>(stowmem_device_sleep, get(), tag, flags);
  }
  void wake(const char* tag) const { check(stowmem_device_wake(get(), tag)); }
  stowmem_stats stats() const { return detail::get<stowmem_stats>(stowmem_device_get_stats, get()); }
  stowmem_tier_stats tier_stats(uint32_t tier) const {
    return detail::get<stowmem_tier_stats>(stowmem_device_get_tier_stats, get(), tier);
  }
};

struct stream : detail::owner<stowmem_stream, stowmem_stream_close> {
  using owner::owner;
  explicit stream(const stowmem_device* device, int priority = 0) : owner(make(stowmem_stream_create, device, priority)) {}
  static stream borrow(const stowmem_device* device, void* raw) { return stream(make(stowmem_stream_borrow, device, raw)); }
  static stream adopt(const stowmem_device* device, void* raw) { return stream(make(stowmem_stream_adopt, device, raw)); }

  void* raw() const { return detail::get<void*>(stowmem_stream_get_raw, get()); }
  void synchronize() const { check(stowmem_stream_synchronize(get())); }
  void wait(const stowmem_event* event) const { check(stowmem_stream_wait_event(get(), event)); }
  void wait(const stowmem_stream* other) const { check(stowmem_stream_wait_stream(get(), other)); }
  void fill(stowmem_range to, uint8_t byte) const { check(stowmem_stream_fill(get(), to, byte)); }
  void copy(stowmem_range to, stowmem_range from) const { check(stowmem_stream_copy(get(), to, from)); }
  void upload(stowmem_range to, const void* from) const { check(stowmem_stream_upload(get(), to, from)); }
  void queue_upload(stowmem_range to, const void* from) const { check(stowmem_stream_queue_upload(get(), to, from)); }
  void download(void* to, stowmem_range from) const { check(stowmem_stream_download(get(), to, from)); }
  const void* reads(stowmem_range range) const { return detail::get<const void*>(stowmem_stream_reads, get(), range); }
  void* writes(stowmem_range range) const { return detail::get<void*>(stowmem_stream_writes, get(), range); }
};

struct event : detail::owner<stowmem_event, stowmem_event_close> {
  using owner::owner;
  explicit event(const stowmem_device* device, uint32_t kind = STOWMEM_EVENT_ORDERING)
      : owner(make(stowmem_event_create, device, kind)) {}

  void record(const stowmem_stream* stream) const { check(stowmem_event_record(get(), stream)); }
  bool is_finished() const { return detail::get<int>(stowmem_event_is_finished, get()) != 0; }
  void synchronize() const { check(stowmem_event_synchronize(get())); }
};

// Where a pointer of a Vulkan device lies.
inline stowmem_vulkan_place locate(const stowmem_device* device, const void* pointer) {
  return detail::get<stowmem_vulkan_place>(stowmem_vulkan_locate, device, pointer);
}

// Queues what `work(VkCommandBuffer)` records. It must not throw.
template <class Work>
void record(const stowmem_stream* stream, Work work) {
  auto run = [](void* erased, VkCommandBuffer_T* commands) noexcept { (*static_cast<Work*>(erased))(commands); };
  check(stowmem_vulkan_record(stream, run, &work));
}

// Plain memory, a pin, a piece of a scratch stack or a sparse buffer. It converts to its whole range.
struct buffer : detail::owner<stowmem_buffer, stowmem_buffer_close> {
  using owner::owner;
  buffer(const stowmem_stream* stream, size_t bytes, const stowmem_request* request = nullptr)
      : owner(make(stowmem_buffer_alloc, stream, bytes, request)) {}
  buffer(const stowmem_stream* stream, size_t bytes, const stowmem_request* request, timeout wait)
      : owner(make(stowmem_buffer_alloc_waiting, stream, bytes, request, detail::milliseconds(wait))) {}
  static buffer sparse(const stowmem_stream* stream, size_t bytes, const stowmem_request* request = nullptr) {
    return buffer(make(stowmem_sparse_alloc, stream, bytes, size_t{0}, request));
  }

  stowmem_buffer_info info() const { return detail::get<stowmem_buffer_info>(stowmem_buffer_get_info, get()); }
  void* data() const { return info().pointer; }
  uint64_t size() const { return info().bytes; }
  stowmem_range range(uint64_t offset, uint64_t bytes = STOWMEM_REST) const noexcept { return {get(), offset, bytes}; }
  operator stowmem_range() const noexcept { return range(0); }
  const void* host_reads() const { return detail::get<const void*>(stowmem_host_reads, range(0)); }
  void* host_writes() const { return detail::get<void*>(stowmem_host_writes, range(0)); }
  void reallocate(const stowmem_stream* stream, size_t bytes, const stowmem_request* request = nullptr) const {
    check(stowmem_buffer_realloc(get(), stream, bytes, request));
  }
  void back(const stowmem_stream* stream, uint64_t offset, uint64_t bytes) const {
    check(stowmem_sparse_back(stream, range(offset, bytes)));
  }
  void unback(const stowmem_stream* stream, uint64_t offset, uint64_t bytes) const {
    check(stowmem_sparse_release(stream, range(offset, bytes)));
  }
};

struct weights : detail::owner<stowmem_weights, stowmem_weights_close> {
  using owner::owner;
  explicit weights(const std::string& path) : owner(make(stowmem_weights_open, path.c_str())) {}
};

struct pending : detail::owner<stowmem_pending, stowmem_pending_close> {
  using owner::owner;
  void wait(timeout wait = forever) const { check(stowmem_pending_wait(get(), detail::milliseconds(wait))); }
};

struct spillable : detail::owner<stowmem_spillable, stowmem_spillable_close> {
  using owner::owner;
  spillable(const stowmem_stream* stream, size_t bytes, const stowmem_request* request = nullptr)
      : owner(make(stowmem_spillable_alloc, stream, bytes, request)) {}
  spillable(const stowmem_stream* stream, const stowmem_weights* file, uint64_t offset, uint64_t bytes,
            const stowmem_request* request = nullptr)
      : owner(make(stowmem_spillable_from_weights, stream, file, offset, bytes, request)) {}
  // Takes over a plain or a sparse buffer, unless it throws.
  explicit spillable(buffer&& memory) : owner(make(stowmem_spillable_from_buffer, memory.get())) { memory.release(); }

  buffer pin(const stowmem_stream* stream, uint32_t flags = 0) const {
    return buffer(detail::get<stowmem_buffer*>(stowmem_spillable_pin, get(), stream, flags));
  }
  buffer pin_mut(const stowmem_stream* stream) const { return pin(stream, STOWMEM_PIN_WRITE); }
  pending prefetch(const stowmem_stream* stream) const {
    return pending(detail::get<stowmem_pending*>(stowmem_spillable_prefetch, get(), stream));
  }
  void move_to(uint32_t tier) const { check(stowmem_spillable_move_to(get(), tier)); }
  void hint(uint32_t eviction) const { check(stowmem_spillable_hint(get(), eviction)); }
  void discard() const { check(stowmem_spillable_discard(get())); }
  stowmem_spillable_info info() const { return detail::get<stowmem_spillable_info>(stowmem_spillable_get_info, get()); }
};

// Pins all or none. The first `write_count` are pinned for writing.
inline std::vector<buffer> pin_set(const stowmem_stream* stream, const std::vector<stowmem_spillable*>& all,
                                   size_t write_count, uint32_t flags = 0) {
  std::vector<stowmem_buffer*> handles(all.size());
  std::vector<buffer> pins;
  pins.reserve(all.size());
  check(stowmem_spillable_pin_set(all.data(), all.size(), write_count, stream, flags, handles.data()));
  for (stowmem_buffer* handle : handles) pins.emplace_back(handle);
  return pins;
}

struct scratch : detail::owner<stowmem_scratch, stowmem_scratch_close> {
  using owner::owner;
  scratch(const stowmem_device* device, size_t bytes, const stowmem_request* request = nullptr)
      : owner(make(stowmem_scratch_create, device, bytes, request)) {}

  buffer alloc(const stowmem_stream* stream, size_t bytes, const stowmem_request* request = nullptr) const {
    return buffer(detail::get<stowmem_buffer*>(stowmem_scratch_alloc, get(), stream, bytes, request));
  }
};

struct reservation : detail::owner<stowmem_reservation, stowmem_reservation_close> {
  using owner::owner;
  reservation(const stowmem_budget* budget, uint64_t bytes, timeout wait = timeout::zero())
      : owner(make(stowmem_reservation_create, budget, bytes, detail::milliseconds(wait))) {}

  void resize(uint64_t bytes) const { check(stowmem_reservation_resize(get(), bytes)); }
  void attach(const stowmem_stream* stream, uint64_t overdraft_bytes = 0) const {
    check(stowmem_reservation_attach(get(), stream, overdraft_bytes));
  }
};

struct graph : detail::owner<stowmem_graph, stowmem_graph_close> {
  using owner::owner;
  void launch(const stowmem_stream* stream, const std::vector<stowmem_range>& reads = {},
              const std::vector<stowmem_range>& writes = {}) const {
    check(stowmem_graph_launch(get(), stream, reads.data(), reads.size(), writes.data(), writes.size()));
  }
};

struct announced_capture : detail::owner<stowmem_capture, stowmem_capture_close> {
  using owner::owner;
  announced_capture(const stowmem_graph_pool* pool, const stowmem_stream* stream)
      : owner(make(stowmem_capture_announce, pool, stream)) {}

  void end() const { check(stowmem_capture_end(get())); }
};

struct graph_pool : detail::owner<stowmem_graph_pool, stowmem_graph_pool_close> {
  using owner::owner;
  explicit graph_pool(const stowmem_device* device, const stowmem_request* request = nullptr)
      : owner(make(stowmem_graph_pool_create, device, request)) {}

  // Captures what `work(const stream&)` queues. If that throws, the capture is dropped and this throws the same.
  template <class Work>
  graph capture(Work work) const {
    struct context {
      Work& work;
      std::exception_ptr thrown;
    } call{work, nullptr};
    auto run = [](void* erased, stowmem_stream* handle) noexcept -> stowmem_status {
      auto& own = *static_cast<context*>(erased);
      stream lent(handle);
      try {
        own.work(std::as_const(lent));
      } catch (...) {
        own.thrown = std::current_exception();
      }
      lent.release();
      return own.thrown ? STOWMEM_INVALID_ARGUMENT : STOWMEM_OK;
    };
    stowmem_graph* captured = nullptr;
    stowmem_status status = stowmem_graph_capture(get(), run, &call, &captured);
    if (call.thrown) std::rethrow_exception(call.thrown);
    check(status);
    return graph(captured);
  }
};

// Memory for std::pmr containers, from a device that the host can touch: the host backend, or
// `device::host_memory`. Any threads may share it. Each block takes at least 256 bytes, so put a
// pool resource on top of it for many small ones. Running out throws std::bad_alloc.
class memory_resource final : public std::pmr::memory_resource {
 public:
  // The budget must outlive it. An empty tag is none.
  explicit memory_resource(const stowmem_device* device, std::string tag = {}, const stowmem_budget* budget = nullptr)
      : stream_(device), tag_(std::move(tag)), budget_(budget) {
    buffer(stream_, 0).host_reads();  // It throws now if the host can't touch this memory.
  }

 private:
  void* do_allocate(size_t bytes, size_t alignment) override {
    try {
      const char* tag = tag_.empty() ? nullptr : tag_.c_str();
      buffer block(stream_, bytes ? bytes : 1, request().align(alignment).tag(tag).charge(budget_));
      void* pointer = block.host_writes();
      std::lock_guard<std::mutex> lock(mutex_);
      return blocks_.emplace(pointer, std::move(block)).first->first;
    } catch (const error& failure) {
      if (failure.status() == STOWMEM_OUT_OF_MEMORY || failure.status() == STOWMEM_OVER_LIMIT) throw std::bad_alloc();
      throw;
    }
  }

  void do_deallocate(void* pointer, size_t, size_t) override {
    decltype(blocks_)::node_type block;  // Freed after the lock is.
    std::lock_guard<std::mutex> lock(mutex_);
    block = blocks_.extract(pointer);
  }

  bool do_is_equal(const std::pmr::memory_resource& other) const noexcept override { return this == &other; }

  stream stream_;
  std::string tag_;
  const stowmem_budget* budget_;
  std::mutex mutex_;
  std::unordered_map<void*, buffer> blocks_;
};

}  // namespace stowmem
