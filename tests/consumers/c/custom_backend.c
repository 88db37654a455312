// A backend in C with every function. It runs work at once, and fails the test on a handle of the wrong kind.
#define _GNU_SOURCE
#include <sys/mman.h>

#include "expect.h"

enum { STREAM = 1, EVENT, CHUNK, GRAPH, NOTE };
#define PAGE ((uint64_t)64 << 10)
#define AT(address) ((void *)(uintptr_t)(address))

typedef struct operation {
  void *to;
  const void *from;  // Null for a fill.
  uint8_t byte;
  uint64_t bytes;
} operation;

static struct {
  uint64_t serial, live, destroyed, capturing, calls_until_failure;
  uint64_t misalign_by, fill_short_by, last_reserved, most_reserved, maps_fail, host_is_cut_off;
  stowmem_status failure, called_back;
  stowmem_device *to_call;
  operation captured[16];
  size_t captured_count;
} chip;

static uint64_t make(uint64_t kind) {
  __atomic_add_fetch(&chip.live, 1, __ATOMIC_RELAXED);
  return __atomic_add_fetch(&chip.serial, 1, __ATOMIC_RELAXED) << 8 | kind;
}

static void is(uint64_t kind, uint64_t handle) { EXPECT((handle & 255) == kind || (kind == STREAM && handle == 0)); }

static stowmem_status end(uint64_t kind, uint64_t handle) {
  is(kind, handle);
  __atomic_sub_fetch(&chip.live, 1, __ATOMIC_RELAXED);
  return STOWMEM_OK;
}

// Opens each function that takes something from the chip, or queues work on it.
#define MAY_FAIL                                                         \
  EXPECT(context == &chip);                                              \
  if (chip.to_call) chip.called_back = stowmem_device_trim(chip.to_call, 0, NULL); \
  if (chip.calls_until_failure && --chip.calls_until_failure == 0) return chip.failure

static stowmem_status acquire(void *context, uint64_t bytes, uint64_t alignment, uint64_t *address, uint64_t *note) {
  MAY_FAIL;
  void *memory;
  if (alignment > MIB || bytes > 64 * MIB) return STOWMEM_OUT_OF_MEMORY;
  OK(posix_memalign(&memory, alignment < 8 ? 8 : alignment, bytes));
  *address = (uintptr_t)memory + chip.misalign_by;
  *note = make(NOTE);
  return STOWMEM_OK;
}

static stowmem_status release(void *context, uint64_t address, uint64_t bytes, uint64_t note) {
  free(AT(address - chip.misalign_by));
  return end(NOTE, note);
}

static void destroy(void *context) { chip.destroyed++; }
static void *host_pointer(void *context, uint64_t address) { return chip.host_is_cut_off ? NULL : AT(address); }

static stowmem_status perform(uint64_t stream, operation it) {
  is(STREAM, stream);
  if (stream && stream == chip.capturing) chip.captured[chip.captured_count++] = it;
  else if (it.from) memcpy(it.to, it.from, it.bytes);
  else memset(it.to, it.byte, it.bytes - chip.fill_short_by);
  return STOWMEM_OK;
}

static stowmem_status fill(void *context, uint64_t stream, uint64_t to, uint8_t byte, uint64_t bytes) {
  MAY_FAIL;
  return perform(stream, (operation){AT(to), NULL, byte, bytes});
}

static stowmem_status upload(void *context, uint64_t stream, uint64_t to, const void *from, uint64_t bytes) {
  MAY_FAIL;
  return perform(stream, (operation){AT(to), from, 0, bytes});
}

static stowmem_status download(void *context, uint64_t stream, void *to, uint64_t from, uint64_t bytes) {
  return upload(context, stream, (uintptr_t)to, AT(from), bytes);
}

static stowmem_status copy(void *context, uint64_t stream, uint64_t to, uint64_t from, uint64_t bytes) {
  return upload(context, stream, to, AT(from), bytes);
}

static stowmem_status reserve(void *context, uint64_t bytes, uint64_t *address) {
  MAY_FAIL;
  if (chip.most_reserved && bytes > chip.most_reserved) return STOWMEM_OUT_OF_MEMORY;
  char *start = bytes >> 44 ? MAP_FAILED : mmap(NULL, bytes + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return -12;
  chip.last_reserved = bytes;
  uint64_t skipped = -(uintptr_t)start % PAGE;
  if (skipped) munmap(start, skipped);
  munmap(start + skipped + bytes, PAGE - skipped);
  *address = (uintptr_t)start + skipped;
  return STOWMEM_OK;
}

static stowmem_status unreserve(void *context, uint64_t address, uint64_t bytes) { return munmap(AT(address), bytes); }

static stowmem_status create_chunk(void *context, uint64_t bytes, uint64_t *chunk) {
  MAY_FAIL;
  *chunk = make(CHUNK);
  return STOWMEM_OK;
}

static stowmem_status destroy_chunk(void *context, uint64_t chunk, uint64_t bytes) { return end(CHUNK, chunk); }

static stowmem_status map(void *context, uint64_t address, uint64_t chunk, uint64_t bytes) {
  MAY_FAIL;
  is(CHUNK, chunk);
  if (chip.maps_fail) return STOWMEM_OUT_OF_MEMORY;
  return mprotect(AT(address), bytes, PROT_READ | PROT_WRITE);
}

static stowmem_status unmap(void *context, uint64_t address, uint64_t chunk, uint64_t bytes) {
  is(CHUNK, chunk);
  return madvise(AT(address), bytes, MADV_DONTNEED) || mprotect(AT(address), bytes, PROT_NONE);
}

static stowmem_status create_stream(void *context, int priority, uint64_t *stream) {
  MAY_FAIL;
  *stream = make(STREAM);
  return STOWMEM_OK;
}

static stowmem_status destroy_stream(void *context, uint64_t stream) { return end(STREAM, stream); }
static stowmem_status sync_stream(void *context, uint64_t stream) { return is(STREAM, stream), STOWMEM_OK; }
static stowmem_status query_stream(void *context, uint64_t stream, int *is_idle) { return *is_idle = 1, sync_stream(context, stream); }
static stowmem_status sync_device(void *context) { return STOWMEM_OK; }

static stowmem_status get_stream_id(void *context, uint64_t stream, uint64_t *id) {
  *id = stream && stream == chip.capturing ? STOWMEM_STREAM_IS_CAPTURING : stream;
  return sync_stream(context, stream);
}

static stowmem_status create_event(void *context, uint32_t kind, uint64_t *event) {
  MAY_FAIL;
  *event = make(EVENT);
  return STOWMEM_OK;
}

static stowmem_status destroy_event(void *context, uint64_t event) { return end(EVENT, event); }
static stowmem_status sync_event(void *context, uint64_t event) { return is(EVENT, event), STOWMEM_OK; }
static stowmem_status query_event(void *context, uint64_t event, int *is_finished) { return *is_finished = 1, sync_event(context, event); }
static stowmem_status record_event(void *context, uint64_t event, uint64_t stream) { return is(STREAM, stream), sync_event(context, event); }
static stowmem_status wait_event(void *context, uint64_t stream, uint64_t event) { return record_event(context, event, stream); }
static stowmem_status get_elapsed(void *context, uint64_t start, uint64_t stop, uint64_t *nanoseconds) { return *nanoseconds = stop - start, STOWMEM_OK; }
static stowmem_status enqueue(void *context, uint64_t stream, stowmem_task task, void *data) { return task(data), sync_stream(context, stream); }

// It remembers one graph.
static stowmem_status begin_capture(void *context, uint64_t stream) {
  MAY_FAIL;
  chip.capturing = stream;
  chip.captured_count = 0;
  return STOWMEM_OK;
}

static stowmem_status end_capture(void *context, uint64_t stream, uint64_t *graph) {
  EXPECT(stream == chip.capturing);
  chip.capturing = 0;
  *graph = make(GRAPH);
  return STOWMEM_OK;
}

static stowmem_status launch_graph(void *context, uint64_t graph, uint64_t stream) {
  MAY_FAIL;
  is(GRAPH, graph);
  for (size_t i = 0; i < chip.captured_count; i++) perform(stream, chip.captured[i]);
  return STOWMEM_OK;
}

static stowmem_status destroy_graph(void *context, uint64_t graph) { return end(GRAPH, graph); }

static const stowmem_backend HOST_MEMORY = {
    .size = sizeof HOST_MEMORY, .context = &chip, .acquire = acquire, .release = release, .host_pointer = host_pointer,
};

#define SET(function) .function = function
static const stowmem_backend FULL = {
    .size = sizeof FULL, .context = &chip, .capacity_bytes = 1024 * MIB, .page_size = PAGE, .host_memory = &HOST_MEMORY,
    SET(acquire), SET(release), SET(destroy), SET(fill), SET(upload), SET(download), SET(copy),
    SET(reserve), SET(unreserve), SET(create_chunk), SET(destroy_chunk), SET(map), SET(unmap),
    SET(create_stream), SET(destroy_stream), SET(get_stream_id), SET(query_stream), SET(sync_stream), SET(sync_device),
    SET(create_event), SET(destroy_event), SET(record_event), SET(query_event), SET(sync_event), SET(wait_event),
    SET(begin_capture), SET(end_capture), SET(launch_graph), SET(destroy_graph),
};

static stowmem_device *device;
static stowmem_stream *stream;

static stowmem_status open_on(const stowmem_backend *backend) {
  stowmem_device_options options = {
      .size = sizeof options, .backend = STOWMEM_BACKEND_CUSTOM, .custom = backend, .limit_bytes = 4 * MIB,
      .spill_to_host_bytes = backend && backend->host_memory ? 64 * MIB : 0,
  };
  return stowmem_device_open(&options, &device);
}

static void close_all(void) {
  OK(stowmem_stream_close(stream));
  OK(stowmem_device_close(device));
  EXPECT(chip.live == 0);
}

static void the_contract_suite_passes_a_sound_backend_and_names_a_fault(void) {
  char report[4096], cut[4];
  OK(stowmem_backend_check(&FULL, report, sizeof report));
  EXPECT(strstr(report, "clauses held") && !strstr(report, "needs pages") && !strstr(report, "needs graphs"));
  OK(stowmem_backend_check(&HOST_MEMORY, cut, sizeof cut));
  EXPECT(strlen(cut) == 3);
  chip.fill_short_by = 1;
  REFUSED(STOWMEM_BROKEN_CONTRACT, "the backend breaks", stowmem_backend_check(&FULL, NULL, 0));
  chip.fill_short_by = 0;
  EXPECT(chip.live == 0 && chip.destroyed == 0);
}

static void a_table_with_a_gap_is_refused_and_an_older_one_is_understood(void) {
  stowmem_backend backend = FULL;
  REFUSED(STOWMEM_INVALID_ARGUMENT, "backend is null", open_on(NULL));
  backend.page_size = 3;
  REFUSED(STOWMEM_INVALID_ARGUMENT, "page_size, 3,", open_on(&backend));
  backend.page_size = 8 * MIB;
  REFUSED(STOWMEM_INVALID_ARGUMENT, "limit", open_on(&backend));
  backend.wait_event = NULL;
  REFUSED(STOWMEM_INVALID_ARGUMENT, "lacks wait_event", open_on(&backend));
  EXPECT(chip.destroyed == 0);

  stowmem_buffer *buffer;
  backend.size = offsetof(stowmem_backend, host_memory);
  backend.host_memory = NULL;
  OK(open_on(&backend));
  OK(stowmem_stream_create(device, 0, &stream));
  chip.misalign_by = 8;
  REFUSED(STOWMEM_SYSTEM, "not aligned", stowmem_buffer_alloc(stream, 1, NULL, &buffer));
  chip.misalign_by = 0;
  OK(stowmem_buffer_alloc(stream, 1, NULL, &buffer));
  REFUSED(STOWMEM_UNSUPPORTED, "copies", stowmem_stream_fill(stream, whole(buffer), 0));
  OK(stowmem_buffer_close(buffer));
  close_all();
  EXPECT(chip.destroyed == 1);
}

// The host sees the chip's memory through a cache, which nothing but these two keeps current.
static char memory[4 * MIB] __attribute__((aligned(MIB))), cache[4 * MIB] __attribute__((aligned(MIB)));

static void *cached(void *context, uint64_t address) { return cache + ((char *)AT(address) - memory); }
static stowmem_status flush(void *context, uint64_t at, uint64_t bytes) { return !memcpy(AT(at), cached(context, at), bytes); }
static stowmem_status invalidate(void *context, uint64_t at, uint64_t bytes) { return !memcpy(cached(context, at), AT(at), bytes); }
static stowmem_status give_all(void *context, uint64_t bytes, uint64_t alignment, uint64_t *address, uint64_t *note) {
  return *address = (uintptr_t)memory, STOWMEM_OK;
}
static stowmem_status take_all(void *context, uint64_t address, uint64_t bytes, uint64_t note) { return STOWMEM_OK; }

static void memory_that_is_not_coherent_is_flushed_and_invalidated(void) {
  stowmem_backend backend = {.size = sizeof backend, .acquire = give_all, .release = take_all, SET(flush)};
  REFUSED(STOWMEM_INVALID_ARGUMENT, "lacks invalidate", open_on(&backend));
  backend.invalidate = invalidate;
  REFUSED(STOWMEM_INVALID_ARGUMENT, "lacks host_pointer", open_on(&backend));
  backend.host_pointer = cached;
  OK(open_on(&backend));
  OK(stowmem_stream_create(device, 0, &stream));
  stowmem_buffer *buffer;
  void *pointer;
  OK(stowmem_buffer_alloc(stream, 3, NULL, &buffer));
  OK(stowmem_stream_upload(stream, whole(buffer), "abc"));
  char *on_chip = info_of(buffer).pointer;
  EXPECT(on_chip[2]++ == 'c' && byte_at(stream, buffer, 2) == 'd');
  REFUSED(STOWMEM_UNSUPPORTED, "not coherent: use stowmem_stream_upload", stowmem_host_writes(whole(buffer), &pointer));
  OK(stowmem_buffer_close(buffer));
  close_all();
}

static void scarce_addresses_are_reserved_sparingly(void) {
  stowmem_backend backend = FULL;
  backend.reservation_bytes = MIB;
  void *block;
  OK(open_on(&backend));
  OK(stowmem_stream_create(device, 0, &stream));
  OK(stowmem_stream_alloc(stream, 1, NULL, &block));
  EXPECT(chip.last_reserved == MIB);
  OK(stowmem_stream_free(stream, block, 0));
  close_all();
}

static int let_maps_work(void *context, const stowmem_shortage *shortage) { return chip.maps_fail = 0, 1; }

static void want_of_addresses_or_mappings_is_a_shortage(void) {
  void *block;
  OK(open_on(&FULL));
  OK(stowmem_stream_create(device, 0, &stream));
  chip.most_reserved = PAGE;
  EXPECT(stowmem_stream_alloc(stream, MIB, NULL, &block) == STOWMEM_OUT_OF_MEMORY);
  chip.most_reserved = 2 * MIB;
  chip.maps_fail = 1;
  EXPECT(stowmem_stream_alloc(stream, MIB, NULL, &block) == STOWMEM_OUT_OF_MEMORY);
  OK(stowmem_device_set_shortage_handler(device, let_maps_work, NULL));
  OK(stowmem_stream_alloc(stream, MIB, NULL, &block));
  chip.most_reserved = 0;
  OK(stowmem_stream_free(stream, block, 0));
  close_all();
}

static void a_null_host_pointer_is_refused_and_loses_nothing(void) {
  stowmem_backend paged = FULL;
  paged.host_pointer = host_pointer;
  for (int i = 0; i < 2; i++) {
    void *block;
    size_t bytes;
    OK(open_on(i ? &paged : &HOST_MEMORY));
    OK(stowmem_stream_create(device, 0, &stream));
    chip.host_is_cut_off = 1;
    REFUSED(STOWMEM_SYSTEM, "host_pointer", stowmem_stream_alloc(stream, 1, NULL, &block));
    chip.host_is_cut_off = 0;
    OK(stowmem_stream_calloc(stream, 1, 1, NULL, &block));
    *(char *)block = 7;
    // By then it is too late to refuse the memory. The request moves it within what is held.
    chip.host_is_cut_off = 1;
    stowmem_request request = {.size = sizeof request, .flags = STOWMEM_REQUEST_NEVER_BLOCK};
    REFUSED(STOWMEM_INTERNAL, "host_pointer", stowmem_stream_realloc(stream, &block, 2, &request));
    chip.host_is_cut_off = 0;
    OK(stowmem_get_size(device, block, &bytes));
    EXPECT(*(char *)block == 7);
    OK(stowmem_stream_free(stream, block, 0));
    close_all();
  }
}

static void count(void *calls) { ++*(int *)calls; }

static void optional_functions_are_reached_and_none_can_call_back_in(void) {
  stowmem_backend backend = FULL;
  backend.enqueue = enqueue;
  backend.get_elapsed = get_elapsed;
  OK(open_on(&backend));
  OK(stowmem_stream_create(device, 0, &stream));
  int calls = 0;
  uint64_t nanoseconds;
  stowmem_event *events[2];
  void *memory;
  OK(stowmem_stream_run(stream, count, &calls));
  for (int i = 0; i < 2; i++) OK(stowmem_event_create(device, STOWMEM_EVENT_TIMING, &events[i]));
  OK(stowmem_event_get_elapsed(events[0], events[1], &nanoseconds));
  for (int i = 0; i < 2; i++) OK(stowmem_event_close(events[i]));
  chip.to_call = device;
  OK(stowmem_stream_alloc(stream, MIB, NULL, &memory));
  chip.to_call = NULL;
  EXPECT(calls == 1 && nanoseconds == 256 && chip.called_back == STOWMEM_IN_CALLBACK);
  OK(stowmem_stream_free(stream, memory, 0));
  close_all();
}

// A call that the fault struck says so, and works when it is made again.
#define RETRIED(call)                                                                                      \
  do {                                                                                                     \
    stowmem_status status = (call);                                                                        \
    if (status == STOWMEM_OK) break;                                                                       \
    EXPECT(chip.calls_until_failure == 0 && status == STOWMEM_SYSTEM && strstr(stowmem_last_error(), "-77")); \
    OK(call);                                                                                              \
  } while (0)

static stowmem_status fill_with_five(void *buffer, stowmem_stream *capturing) {
  return stowmem_stream_fill(capturing, (stowmem_range){buffer, 0, 1}, 5);
}

static void each_function_may_fail_and_nothing_is_lost(void) {
  chip.failure = -77;
  for (uint64_t nth = 1;; nth++) {
    stowmem_spillable *all[3];
    stowmem_buffer *pin;
    stowmem_graph_pool *pool;
    stowmem_graph *graph;
    uint8_t ends[2];
    OK(open_on(&FULL));
    chip.calls_until_failure = nth;
    RETRIED(stowmem_stream_create(device, 0, &stream));
    for (uint8_t i = 0; i < 3; i++) {
      RETRIED(stowmem_spillable_alloc(stream, 2 * MIB, NULL, &all[i]));
      RETRIED(stowmem_spillable_pin(all[i], stream, STOWMEM_PIN_WRITE, &pin));
      RETRIED(stowmem_stream_fill(stream, whole(pin), i));
      OK(stowmem_buffer_close(pin));
    }
    RETRIED(stowmem_graph_pool_create(device, NULL, &pool));
    for (uint8_t i = 0; i < 3; i++) {
      RETRIED(stowmem_spillable_pin(all[i], stream, STOWMEM_PIN_WRITE, &pin));
      RETRIED(stowmem_graph_capture(pool, fill_with_five, pin, &graph));
      RETRIED(stowmem_graph_launch(graph, stream, NULL, 0, &(stowmem_range){pin, 0, 1}, 1));
      RETRIED(stowmem_stream_download(stream, ends, (stowmem_range){pin, 0, 2}));
      EXPECT(ends[0] == 5 && ends[1] == i);
      EXPECT(!stowmem_graph_close(graph) && !stowmem_buffer_close(pin) && !stowmem_spillable_close(all[i]));
    }
    OK(stowmem_graph_pool_close(pool));
    int was_struck = chip.calls_until_failure == 0;
    chip.calls_until_failure = 0;
    close_all();
    EXPECT(was_struck || nth > 20);
    if (!was_struck) return;
  }
}

int main(void) {
  the_contract_suite_passes_a_sound_backend_and_names_a_fault();
  a_table_with_a_gap_is_refused_and_an_older_one_is_understood();
  memory_that_is_not_coherent_is_flushed_and_invalidated();
  scarce_addresses_are_reserved_sparingly();
  want_of_addresses_or_mappings_is_a_shortage();
  a_null_host_pointer_is_refused_and_loses_nothing();
  optional_functions_are_reached_and_none_can_call_back_in();
  each_function_may_fail_and_nothing_is_lost();
  return 0;
}
