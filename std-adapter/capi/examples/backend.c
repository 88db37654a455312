// A backend in C, for an imagined NPU: 16 MiB in banks of 1 MiB, which the host reaches only by DMA.
// It passes the contract suite, and then holds three times its size by spilling to a file.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stowmem.h"

#define BANK ((uint64_t)1 << 20)
#define BANKS 16
#define BASE 0x40000000u

typedef struct npu {
  pthread_mutex_t lock;
  char is_taken[BANKS];
  unsigned char memory[BANKS * BANK];
} npu;

static stowmem_status acquire(void *context, uint64_t bytes, uint64_t alignment, uint64_t *address, uint64_t *note) {
  npu *chip = context;
  uint64_t count = bytes / BANK;
  stowmem_status status = STOWMEM_OUT_OF_MEMORY;
  (void)note;
  pthread_mutex_lock(&chip->lock);
  for (uint64_t first = 0; first + count <= BANKS && status != STOWMEM_OK; first++) {
    *address = BASE + first * BANK;
    if (*address % alignment != 0 || memchr(chip->is_taken + first, 1, count)) continue;
    memset(chip->is_taken + first, 1, count);
    status = STOWMEM_OK;
  }
  pthread_mutex_unlock(&chip->lock);
  return status;
}

static stowmem_status release(void *context, uint64_t address, uint64_t bytes, uint64_t note) {
  npu *chip = context;
  (void)note;
  pthread_mutex_lock(&chip->lock);
  memset(chip->is_taken + (address - BASE) / BANK, 0, bytes / BANK);
  pthread_mutex_unlock(&chip->lock);
  return STOWMEM_OK;
}

// The DMA engine. There are no streams, so each transfer ends before it returns.
static void *at(void *context, uint64_t address) { return ((npu *)context)->memory + (address - BASE); }

static stowmem_status fill(void *context, uint64_t stream, uint64_t to, uint8_t byte, uint64_t bytes) {
  (void)stream;
  memset(at(context, to), byte, bytes);
  return STOWMEM_OK;
}

static stowmem_status upload(void *context, uint64_t stream, uint64_t to, const void *from, uint64_t bytes) {
  (void)stream;
  memcpy(at(context, to), from, bytes);
  return STOWMEM_OK;
}

static stowmem_status download(void *context, uint64_t stream, void *to, uint64_t from, uint64_t bytes) {
  (void)stream;
  memcpy(to, at(context, from), bytes);
  return STOWMEM_OK;
}

static stowmem_status copy(void *context, uint64_t stream, uint64_t to, uint64_t from, uint64_t bytes) {
  return upload(context, stream, to, at(context, from), bytes);
}

static void check(stowmem_status status) {
  if (status == STOWMEM_OK) return;
  fprintf(stderr, "error %d: %s\n", status, stowmem_last_error());
  exit(1);
}

int main(void) {
  static npu chip;
  pthread_mutex_init(&chip.lock, NULL);
  stowmem_backend backend = {
      .size = sizeof backend, .context = &chip, .capacity_bytes = BANKS * BANK, .granule = BANK,
      .acquire = acquire, .release = release, .fill = fill, .upload = upload, .download = download, .copy = copy,
  };
  char report[4096];
  check(stowmem_backend_check(&backend, report, sizeof report));
  puts(report);

  stowmem_device_options options = {
      .size = sizeof options, .backend = STOWMEM_BACKEND_CUSTOM, .custom = &backend, .spill_to_dir = ".",
  };
  stowmem_device *device;
  stowmem_stream *stream;
  check(stowmem_device_open(&options, &device));
  check(stowmem_stream_create(device, 0, &stream));

  stowmem_spillable *layers[24];
  stowmem_buffer *pin;
  for (uint8_t layer = 0; layer < 24; layer++) {
    check(stowmem_spillable_alloc(stream, 2 * BANK, NULL, &layers[layer]));
    check(stowmem_spillable_pin(layers[layer], stream, STOWMEM_PIN_WRITE, &pin));
    check(stowmem_stream_fill(stream, (stowmem_range){pin, 0, STOWMEM_REST}, layer));
    check(stowmem_buffer_close(pin));
  }
  int intact = 0;
  for (uint8_t layer = 0; layer < 24; layer++) {
    uint8_t last;
    check(stowmem_spillable_pin(layers[layer], stream, 0, &pin));
    check(stowmem_stream_download(stream, &last, (stowmem_range){pin, 2 * BANK - 1, 1}));
    intact += last == layer;
    check(stowmem_buffer_close(pin));
    check(stowmem_spillable_close(layers[layer]));
  }
  printf("%d layers of 2 MiB came back intact\n", intact);
  check(stowmem_stream_close(stream));
  check(stowmem_device_close(device));
  return 0;
}
