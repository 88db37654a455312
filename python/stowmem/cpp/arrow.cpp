// A host device as an Arrow memory pool.
#include <arrow/memory_pool.h>

#include "heap.h"

namespace {

class Pool final : public arrow::MemoryPool {
  const stowmem_heap* heap_;
  arrow::internal::MemoryPoolStats stats_;

  static arrow::Status give(void* memory, uint8_t** out) {
    if (!memory) return arrow::Status::OutOfMemory("stowmem: ", stowmem_last_error());
    *out = static_cast<uint8_t*>(memory);
    return arrow::Status::OK();
  }

 public:
  explicit Pool(const stowmem_heap* heap) : heap_(heap) {}

  arrow::Status Allocate(int64_t bytes, int64_t align, uint8_t** out) override {
    ARROW_RETURN_NOT_OK(give(stowmem_heap_alloc(heap_, bytes, align), out));
    stats_.DidAllocateBytes(bytes);
    return arrow::Status::OK();
  }
  arrow::Status Reallocate(int64_t old_bytes, int64_t bytes, int64_t align, uint8_t** memory) override {
    ARROW_RETURN_NOT_OK(give(stowmem_heap_resize(heap_, *memory, bytes, align), memory));
    stats_.DidReallocateBytes(old_bytes, bytes);
    return arrow::Status::OK();
  }
  void Free(uint8_t* memory, int64_t bytes, int64_t) override {
    stowmem_heap_free(heap_, memory, bytes);
    stats_.DidFreeBytes(bytes);
  }
  void ReleaseUnused() override { stowmem_heap_trim(heap_); }

  int64_t bytes_allocated() const override { return stats_.bytes_allocated(); }
  int64_t max_memory() const override { return stats_.max_memory(); }
  int64_t total_bytes_allocated() const override { return stats_.total_bytes_allocated(); }
  int64_t num_allocations() const override { return stats_.num_allocations(); }
  std::string backend_name() const override { return "stowmem"; }
};

}  // namespace

// Arrow's buffers don't keep their pool alive, so it is never destroyed.
extern "C" arrow::MemoryPool* stowmem_arrow_pool(const stowmem_heap* heap) { return new Pool(heap); }
