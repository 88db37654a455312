// Allocates under a budget and a tag, shares a buffer between two streams, and trims.
// It runs on the host, or on CUDA device 0 if it is given the argument "cuda".
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stowmem.h"

#define MIB ((size_t)1 << 20)

static void check(stowmem_status status) {
  if (status == STOWMEM_OK) return;
  fprintf(stderr, "error %d: %s\n", status, stowmem_last_error());
  exit(1);
}

int main(int argc, char **argv) {
  int on_cuda = argc > 1 && strcmp(argv[1], "cuda") == 0;
  stowmem_device_options options = {
      .size = sizeof options,
      .backend = on_cuda ? STOWMEM_BACKEND_CUDA : STOWMEM_BACKEND_HOST,
      .limit_bytes = 256 * MIB,
  };
  stowmem_device *device;
  stowmem_stream *compute, *copies;
  stowmem_budget *tenant;
  check(stowmem_device_open(&options, &device));
  check(stowmem_stream_create(device, 0, &compute));
  check(stowmem_stream_create(device, 0, &copies));
  check(stowmem_budget_create("tenant", 64 * MIB, NULL, &tenant));

  stowmem_request request = {.size = sizeof request, .tag = "kv-cache", .budget = tenant};
  void *cache, *more;
  check(stowmem_stream_alloc(compute, 48 * MIB, &request, &cache));
  if (stowmem_stream_alloc(compute, 32 * MIB, &request, &more) == STOWMEM_OVER_LIMIT)
    printf("refused: %s\n", stowmem_last_error());

  // Work on `copies` uses it too, so its memory is not reused until both streams are done.
  check(stowmem_record_use(device, cache, copies));
  check(stowmem_stream_free(compute, cache, 48 * MIB));

  stowmem_stats stats = {.size = sizeof stats};
  check(stowmem_device_trim(device, 0, NULL));
  check(stowmem_device_get_stats(device, &stats));
  printf("held %" PRIu64 " bytes, peak %" PRIu64 "\n", stats.held_bytes, stats.peak_held_bytes);

  check(stowmem_budget_close(tenant));
  check(stowmem_stream_close(copies));
  check(stowmem_stream_close(compute));
  check(stowmem_device_close(device));
  return 0;
}
