// A host device as PyTorch's CPU allocator.
#include <c10/core/CPUAllocator.h>

#include "heap.h"

namespace {

const stowmem_heap* heap;

void free_memory(void* memory) {
  if (!memory) return;
  c10::profiledCPUMemoryReporter().Delete(memory);
  stowmem_heap_free(heap, memory, 1);
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = nullptr;
    if (bytes > 0) {
      memory = stowmem_heap_alloc_tensor(heap, bytes);
      if (!memory) c10::profiledCPUMemoryReporter().OutOfMemory(bytes);
      // Training frameworks look for these first words.
      TORCH_CHECK_WITH(OutOfMemoryError, memory, "DefaultCPUAllocator: can't allocate memory. stowmem: ",
                       stowmem_last_error());
      c10::profiledCPUMemoryReporter().New(memory, bytes);
    }
    return {memory, memory, &free_memory, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &free_memory; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

// Tensors that exist already keep their memory, and its deleter. It returns 0 if another allocator outranks ours.
extern "C" int stowmem_torch_install_cpu(const stowmem_heap* on) {
  // Tensors may be freed while the process exits, so this is never destroyed.
  static Allocator* const ours = new Allocator;
  heap = on;
  c10::SetCPUAllocator(ours, 1);
  return c10::GetCPUAllocator() == ours;
}
