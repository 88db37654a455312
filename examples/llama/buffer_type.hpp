// A ggml buffer type whose memory is stowmem's, and can sleep.
#pragma once

#include <ggml-backend.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <stowmem.hpp>

// ggml installs no header for the inside of its backends. These are the layouts of version 0.12.
struct ggml_backend_buffer_type {
  const char* (*name)(ggml_backend_buffer_type_t);
  ggml_backend_buffer_t (*allocate)(ggml_backend_buffer_type_t, size_t bytes);
  void* alignment_and_sizes[3];
  bool (*is_host)(ggml_backend_buffer_type_t);
  ggml_backend_dev_t device;
  void* context;
};

struct ggml_backend_buffer {
  void (*free)(ggml_backend_buffer_t);  // The first of many members.
};

// One for each model. Its buffers are pinned for as long as it is awake. If it can sleep they keep
// their addresses, since ggml's tensors point into them, and that costs each one whole pages.
class buffer_type {
 public:
  buffer_type(const stowmem::device& device, std::string tag, bool can_sleep)
      : device_(device), stream_(device), tag_(std::move(tag)) {
    request_.tag(tag_.c_str());
    if (can_sleep) request_.keep_address();
    if (std::string(ggml_version()).rfind("0.12.", 0) != 0) {
      throw std::runtime_error(std::string("buffer_type.hpp has the layouts of ggml 0.12, not of ") + ggml_version());
    }
    type_ = *ggml_backend_cpu_buffer_type();
    type_.name = [](ggml_backend_buffer_type_t) { return "stowmem"; };
    type_.allocate = allocate;
    type_.context = this;
  }
  buffer_type(const buffer_type&) = delete;

  ggml_backend_buffer_type_t get() { return &type_; }

  // llama.cpp takes a buffer type for weights alone. Its cache and scratch memory come from the
  // CPU's type, which is sent here while `work` runs.
  template <class Work>
  void as_default(Work work) {
    struct restore {
      ggml_backend_buffer_type_t cpu = ggml_backend_cpu_buffer_type();
      ggml_backend_buffer_type stock = *cpu;
      ~restore() { *cpu = stock; }
    } guard;
    guard.cpu->allocate = allocate;
    guard.cpu->context = this;
    work();
  }

  void sleep() {
    for (auto& [buffer, block] : blocks()) {
      if (block.owner == this) block.pin.close();
    }
    device_.sleep(tag_.c_str());
  }

  void wake() {
    device_.wake(tag_.c_str());
    for (auto& [buffer, block] : blocks()) {
      if (block.owner != this) continue;
      // Weights are only read from now on, so their copy in the file stays good for the next sleep.
      bool is_weights = ggml_backend_buffer_get_usage(buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
      block.pin = is_weights ? block.memory.pin(stream_) : block.memory.pin_mut(stream_);
    }
    stream_.synchronize();
  }

  // The most bytes that ggml has had at once.
  size_t peak_live_bytes() const { return peak_live_bytes_; }

 private:
  struct block {
    buffer_type* owner;
    stowmem::spillable memory;
    stowmem::buffer pin;
  };

  static std::map<ggml_backend_buffer_t, block>& blocks() {
    static std::map<ggml_backend_buffer_t, block> all;
    return all;
  }

  static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t bytes) noexcept {
    auto* self = static_cast<buffer_type*>(type->context);
    try {
      stowmem::spillable memory(self->stream_, bytes, self->request_);
      stowmem::buffer pin = memory.pin_mut(self->stream_);
      // ggml's own functions read and write the tensors. Only the free is ours.
      ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(pin.host_writes(), bytes);
      buffer->free = release;
      blocks().emplace(buffer, block{self, std::move(memory), std::move(pin)});
      self->live_bytes_ += bytes;
      self->peak_live_bytes_ = std::max(self->peak_live_bytes_, self->live_bytes_);
      return buffer;
    } catch (const std::exception& error) {
      std::fprintf(stderr, "%s: %s\n", self->tag_.c_str(), error.what());
      return nullptr;
    }
  }

  static void release(ggml_backend_buffer_t buffer) noexcept {
    blocks().extract(buffer).mapped().owner->live_bytes_ -= ggml_backend_buffer_get_size(buffer);
  }

  const stowmem::device& device_;
  stowmem::stream stream_;
  std::string tag_;
  stowmem::request request_;
  ggml_backend_buffer_type type_;
  size_t live_bytes_ = 0, peak_live_bytes_ = 0;
};
