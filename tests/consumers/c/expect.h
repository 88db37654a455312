// The assertion of these tests. It works whatever NDEBUG is.
#pragma once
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

static inline stowmem_stats stats_of(const stowmem_device* device) {
  stowmem_stats stats;
  stats.size = sizeof stats;
  OK(stowmem_device_get_stats(device, &stats));
  return stats;
}
