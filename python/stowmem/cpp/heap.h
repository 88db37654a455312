// A host device as a malloc, from src/heap.rs. Null means failure, and `stowmem_last_error` says why.
#pragma once

#include <cstdint>

struct stowmem_heap;

extern "C" {
void* stowmem_heap_alloc(const stowmem_heap*, uint64_t bytes, uint64_t align);
// If the thread has a tag, the memory can sleep.
void* stowmem_heap_alloc_tensor(const stowmem_heap*, uint64_t bytes);
// `old` is the caller's, and is not used again unless this fails.
void* stowmem_heap_resize(const stowmem_heap*, void* old, uint64_t bytes, uint64_t align);
// `memory` is the caller's, and is not used again. `bytes` is only a hint.
void stowmem_heap_free(const stowmem_heap*, void* memory, uint64_t bytes);
void stowmem_heap_trim(const stowmem_heap*);
const char* stowmem_last_error();
}
