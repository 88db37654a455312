// The assertion of these tests. It works whatever NDEBUG is.
#pragma once
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stowmem.h"

#define MIB ((size_t)1 << 20)

#define EXPECT(condition)                                                                                \
  do {                                                                                                   \
    if (!(condition)) {                                                                                  \
      fprintf(stderr, "%s:%d: not so: %s\n  last error: %s\n", __FILE__, __LINE__, #condition, stowmem_last_error()); \
      exit(1);                                                                                           \
    }                                                                                                    \
  } while (0)

// For stowmem's, the driver's and the runtime's calls alike.
#define OK(call) EXPECT((call) == 0)

#define REFUSED(status, words, call) EXPECT((call) == (status) && strstr(stowmem_last_error(), words))

#define EXPECT_THROW(type, words, statement)      \
  do {                                            \
    bool thrown = false;                          \
    try {                                         \
      statement;                                  \
    } catch (const type& error) {                 \
      thrown = strstr(error.what(), words);       \
      if (!thrown) fputs(error.what(), stderr);   \
    }                                             \
    EXPECT(thrown);                               \
  } while (0)

// A task that holds its stream up until the gate, an int, is opened.
static inline void wait_at(void* gate) {
  while (!__atomic_load_n((int*)gate, __ATOMIC_ACQUIRE)) sched_yield();
}

static inline void open_gate(int* gate) { __atomic_store_n(gate, 1, __ATOMIC_RELEASE); }

static inline stowmem_stats stats_of(const stowmem_device* device) {
  stowmem_stats stats;
  stats.size = sizeof stats;
  OK(stowmem_device_get_stats(device, &stats));
  return stats;
}

static inline stowmem_range whole(const stowmem_buffer* buffer) {
  stowmem_range range = {buffer, 0, STOWMEM_REST};
  return range;
}

static inline stowmem_buffer_info info_of(const stowmem_buffer* buffer) {
  stowmem_buffer_info info;
  info.size = sizeof info;
  OK(stowmem_buffer_get_info(buffer, &info));
  return info;
}

static inline uint8_t byte_at(const stowmem_stream* stream, const stowmem_buffer* buffer, uint64_t offset) {
  stowmem_range range = {buffer, offset, 1};
  uint8_t byte;
  OK(stowmem_stream_download(stream, &byte, range));
  return byte;
}
