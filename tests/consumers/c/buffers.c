// Buffers and all that works on them, on the host and on the stand-in driver.
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <time.h>

#include "expect.h"

static stowmem_device *device;
static stowmem_stream *stream, *other;
static int is_host;

static stowmem_buffer *filled(const stowmem_stream *on, size_t bytes, uint8_t byte) {
  stowmem_buffer *buffer;
  OK(stowmem_buffer_alloc(on, bytes, NULL, &buffer));
  OK(stowmem_stream_fill(on, whole(buffer), byte));
  return buffer;
}

static void fills_and_copies_are_ordered_across_streams_and_stay_in_bounds(void) {
  stowmem_buffer *from = filled(stream, 4 * MIB, 1), *to = filled(stream, 4 * MIB, 2);
  OK(stowmem_stream_upload(stream, (stowmem_range){from, 10, 5}, "hello"));
  OK(stowmem_stream_copy(other, (stowmem_range){to, MIB, 2 * MIB}, (stowmem_range){from, 0, 2 * MIB}));
  OK(stowmem_stream_copy(stream, (stowmem_range){to, 0, 6}, (stowmem_range){to, MIB + 10, 6}));
  char text[7];
  OK(stowmem_stream_download(other, text, (stowmem_range){to, 0, 7}));
  EXPECT(!memcmp(text, "hello\1\2", 7) && byte_at(stream, to, 3 * MIB) == 2);

  const stowmem_range outside[] = {{to, 4 * MIB, 1}, {to, 4 * MIB + 1, STOWMEM_REST}, {to, 2, STOWMEM_REST - 1}};
  for (int i = 0; i < 3; i++) REFUSED(STOWMEM_INVALID_ARGUMENT, "4194304", stowmem_stream_fill(stream, outside[i], 9));
  REFUSED(STOWMEM_INVALID_ARGUMENT, "overlap", stowmem_stream_copy(stream, (stowmem_range){to, 0, 8}, (stowmem_range){to, 7, 8}));
  EXPECT(stowmem_stream_copy(stream, (stowmem_range){to, 0, 8}, (stowmem_range){to, 100, 9}) == STOWMEM_INVALID_ARGUMENT);
  EXPECT(stowmem_stream_copy(stream, (stowmem_range){to, 0, 8}, whole(from)) == STOWMEM_INVALID_ARGUMENT);
  REFUSED(STOWMEM_INVALID_ARGUMENT, "source is null", stowmem_stream_upload(stream, whole(to), NULL));
  EXPECT(byte_at(stream, to, 0) == 'h' && byte_at(stream, to, 4 * MIB - 1) == 2);

  const void *host;
  EXPECT(stowmem_host_reads(whole(to), &host) == (is_host ? STOWMEM_OK : STOWMEM_UNSUPPORTED));
  EXPECT(!is_host || !memcmp(host, "hello", 5));
  OK(stowmem_buffer_close(from));
  OK(stowmem_buffer_close(to));
}

static void pinned_host_memory_takes_queued_copies(void) {
  stowmem_device *pinned;
  stowmem_stream *pinned_stream;
  stowmem_buffer *staging, *source = filled(stream, MIB, 5);
  OK(stowmem_device_open_host_memory(device, &pinned));
  OK(stowmem_stream_create(pinned, 0, &pinned_stream));
  OK(stowmem_buffer_alloc(pinned_stream, MIB, NULL, &staging));
  OK(stowmem_stream_copy(stream, whole(staging), whole(source)));
  const void *host;
  OK(stowmem_host_reads((stowmem_range){staging, MIB - 1, 1}, &host));
  EXPECT(*(const char *)host == 5);
  REFUSED(STOWMEM_BAD_HANDLE, "another", stowmem_stream_fill(stream, whole(staging), 0));
  OK(stowmem_buffer_close(source));
  OK(stowmem_buffer_close(staging));
  OK(stowmem_stream_close(pinned_stream));
  OK(stowmem_device_close(pinned));
}

static void a_handle_to_host_memory_closes_while_another_has_memory(void) {
  stowmem_device *owner, *first, *second;
  stowmem_stream *on;
  void *memory;
  stowmem_device_options options = {.size = sizeof options, .backend = is_host ? STOWMEM_BACKEND_HOST : STOWMEM_BACKEND_CUDA};
  OK(stowmem_device_open(&options, &owner));
  OK(stowmem_device_open_host_memory(owner, &first));
  OK(stowmem_device_open_host_memory(owner, &second));
  OK(stowmem_stream_create(first, 0, &on));
  OK(stowmem_stream_alloc(on, 1, NULL, &memory));
  OK(stowmem_device_close(second));
  OK(stowmem_device_close(is_host ? owner : first));
  stowmem_device *last = is_host ? first : owner;
  REFUSED(STOWMEM_INVALID_ARGUMENT, "1 allocations are still live", stowmem_device_close(last));
  OK(stowmem_stream_free(on, memory, 1));
  OK(stowmem_stream_close(on));
  OK(stowmem_device_close(last));
}

static void a_buffer_and_a_pointer_turn_into_each_other(void) {
  void *memory, *again;
  size_t bytes;
  stowmem_buffer *buffer;
  OK(stowmem_stream_alloc(stream, 1001, NULL, &memory));
  OK(stowmem_get_size(device, memory, &bytes));
  EXPECT(bytes == 1001);
  REFUSED(STOWMEM_UNKNOWN_POINTER, "no live block", stowmem_get_size(device, (char *)memory + 1, &bytes));
  OK(stowmem_buffer_from_pointer(device, memory, &buffer));
  EXPECT(info_of(buffer).pointer == memory && info_of(buffer).bytes == 1001);
  EXPECT(stowmem_stream_free(stream, memory, 0) == STOWMEM_UNKNOWN_POINTER);
  OK(stowmem_buffer_into_pointer(buffer, &again));
  EXPECT(again == memory && stowmem_buffer_close(buffer) == STOWMEM_BAD_HANDLE);
  OK(stowmem_stream_free(stream, memory, 0));
}

static void nap(void *unused) {
  (void)unused;
  nanosleep(&(struct timespec){0, 20 * 1000 * 1000}, NULL);
}

static void calloc_is_zero_when_it_returns_and_wipes_nothing_later(void) {
  for (size_t bytes = 1000; bytes < 32 * MIB; bytes *= 100) {
    stowmem_buffer *dirty;
    void *memory;
    OK(stowmem_buffer_alloc(stream, bytes, NULL, &dirty));
    OK(stowmem_stream_run(stream, nap, NULL));
    OK(stowmem_stream_fill(stream, whole(dirty), 0xee));
    void *was = info_of(dirty).pointer;
    OK(stowmem_buffer_close(dirty));
    OK(stowmem_stream_calloc(stream, bytes / 4, 4, NULL, &memory));
    EXPECT(memory == was);
    if (is_host) {
      char *first = memory;
      EXPECT(first[0] == 0 && !memcmp(first, first + 1, bytes - 1));
      first[0] = 7;
    }
    OK(stowmem_buffer_from_pointer(device, memory, &dirty));
    EXPECT(byte_at(stream, dirty, 0) == (is_host ? 7 : 0) && byte_at(stream, dirty, bytes - 1) == 0);
    OK(stowmem_buffer_close(dirty));
  }
  void *memory;
  REFUSED(STOWMEM_OUT_OF_MEMORY, "elements", stowmem_stream_calloc(stream, SIZE_MAX / 2 + 2, 2, NULL, &memory));
}

static void realloc_keeps_contents_and_budget_and_undoes_nothing_later(void) {
  stowmem_budget *budget;
  stowmem_buffer *buffer, *neighbours[2];
  OK(stowmem_budget_create("column", 10 * MIB, NULL, &budget));
  stowmem_request request = {.size = sizeof request, .budget = budget};
  stowmem_budget_stats stats = {.size = sizeof stats};
  void *memory = NULL;
  neighbours[0] = filled(stream, 2 * MIB, 1);
  OK(stowmem_stream_realloc(stream, &memory, 2 * MIB, &request));
  neighbours[1] = filled(stream, 2 * MIB, 1);
  void *was = memory;
  OK(stowmem_buffer_from_pointer(device, memory, &buffer));
  OK(stowmem_stream_run(stream, nap, NULL));
  OK(stowmem_stream_fill(stream, whole(buffer), 4));
  OK(stowmem_stream_queue_upload(other, (stowmem_range){buffer, 1, 1}, "q"));
  OK(stowmem_buffer_into_pointer(buffer, &memory));

  REFUSED(STOWMEM_OVER_LIMIT, "column", stowmem_stream_realloc(stream, &memory, 11 * MIB, NULL));
  EXPECT(stowmem_stream_realloc(stream, &memory, SIZE_MAX, NULL) == STOWMEM_OUT_OF_MEMORY && memory == was);
  OK(stowmem_stream_realloc(stream, &memory, 7 * MIB, NULL));
  EXPECT(memory != was && stowmem_stream_realloc(stream, &was, 1, NULL) == STOWMEM_UNKNOWN_POINTER);
  if (is_host) EXPECT(((char *)memory)[0]++ == 4);
  OK(stowmem_budget_get_stats(budget, &stats));
  EXPECT(stats.used_bytes == 7 * MIB);

  OK(stowmem_buffer_from_pointer(device, memory, &buffer));
  OK(stowmem_buffer_realloc(buffer, other, 2 * MIB - 1, NULL));
  EXPECT(info_of(buffer).pointer == memory && info_of(buffer).bytes == 2 * MIB - 1);
  EXPECT(byte_at(stream, buffer, 0) == 4 + is_host && byte_at(stream, buffer, 1) == 'q' && byte_at(stream, buffer, 2 * MIB - 2) == 4);
  OK(stowmem_buffer_into_pointer(buffer, &memory));
  OK(stowmem_stream_realloc(stream, &memory, 0, NULL));
  OK(stowmem_budget_get_stats(budget, &stats));
  EXPECT(memory == NULL && stats.used_bytes == 0);
  for (int i = 0; i < 2; i++) OK(stowmem_buffer_close(neighbours[i]));
  OK(stowmem_budget_close(budget));
}

static void realloc_obeys_a_new_budget_or_tag_though_it_could_stay(void) {
  stowmem_budget *budget;
  stowmem_reservation *share;
  stowmem_budget_stats stats = {.size = sizeof stats};
  stowmem_tag_stats tag = {.size = sizeof tag};
  size_t tags;
  void *memory, *was;
  OK(stowmem_budget_create("small", 3 * MIB, NULL, &budget));
  stowmem_request charged = {.size = sizeof charged, .budget = budget}, tagged = {.size = sizeof tagged, .tag = "new"};
  OK(stowmem_stream_alloc(stream, 6 * MIB, NULL, &memory));
  OK(stowmem_stream_realloc(stream, &memory, 4 * MIB, NULL));
  REFUSED(STOWMEM_OVER_LIMIT, "small", stowmem_stream_realloc(stream, &memory, 5 * MIB, &charged));
  OK(stowmem_reservation_create(budget, MIB, 0, &share));
  OK(stowmem_reservation_attach(share, stream, 0));
  EXPECT(stowmem_stream_realloc(stream, &memory, 5 * MIB, NULL) == STOWMEM_OVER_LIMIT);
  OK(stowmem_reservation_close(share));
  OK(stowmem_stream_realloc(stream, &memory, 3 * MIB, &tagged));
  OK(stowmem_device_get_tags(device, &tag, 1, &tags));
  EXPECT(!strcmp(tag.tag, "new") && tag.handed_out_bytes == 3 * MIB);
  OK(stowmem_stream_realloc(stream, &memory, 2 * MIB, &charged));
  was = memory;
  charged.tag = "new";
  OK(stowmem_stream_realloc(stream, &memory, MIB, &charged));
  OK(stowmem_budget_get_stats(budget, &stats));
  EXPECT(memory == was && stats.used_bytes == MIB);
  OK(stowmem_stream_free(stream, memory, 0));
  OK(stowmem_budget_close(budget));
}

static void never_block_is_refused_just_where_the_host_would_wait(void) {
  stowmem_request request = {.size = sizeof request, .flags = STOWMEM_REQUEST_NEVER_BLOCK | STOWMEM_REQUEST_ZEROED};
  stowmem_status expected = is_host ? STOWMEM_WOULD_BLOCK : STOWMEM_OK;
  for (int i = 0; i < 2; i++) {
    stowmem_stream *busy = i ? other : stream;
    void *memory, *zeros;
    int gate = 0;
    OK(stowmem_stream_alloc(busy, 100, NULL, &memory));
    OK(stowmem_stream_run(busy, wait_at, &gate));
    EXPECT(stowmem_stream_realloc(stream, &memory, 200, &request) == expected);
    EXPECT(stowmem_stream_calloc(busy, 1, 1, &request, &zeros) == expected);
    OK(stowmem_stream_free(busy, zeros, 0));
    open_gate(&gate);
    OK(stowmem_device_synchronize(device));
    OK(stowmem_stream_realloc(stream, &memory, 300, &request));
    OK(stowmem_stream_calloc(busy, 1, 1, &request, &zeros));
    OK(stowmem_stream_free(stream, memory, 0) || stowmem_stream_free(busy, zeros, 0));
  }
}

static void call_the_malloc_family(void *memory) {
  stowmem_clear_error();
  stowmem_free(memory, 100, 0, NULL);
  EXPECT(stowmem_last_status() == STOWMEM_IN_CALLBACK);
  REFUSED(NULL, "task may not", stowmem_malloc(100, 0, NULL));
  REFUSED(NULL, "task may not", stowmem_malloc_with(100, 0, NULL, NULL));
  REFUSED(NULL, "task may not", stowmem_calloc(100, 1, 0, NULL));
  REFUSED(NULL, "task may not", stowmem_realloc(memory, 200, 0, NULL));
}

static int task_has_begun;
static void begin_and_wait_at(void *gate) { open_gate(&task_has_begun), wait_at(gate); }

static void the_malloc_family_is_closed_to_a_task_and_open_beside_it(void) {
  int gate = task_has_begun = 0;
  void *memory = stowmem_malloc(100, 0, NULL);
  stowmem_free(stowmem_malloc(100, 0, NULL), 100, 0, NULL);
  OK(stowmem_stream_run(stream, call_the_malloc_family, memory));
  OK(stowmem_stream_run(stream, begin_and_wait_at, &gate));
  wait_at(&task_has_begun);
  stowmem_clear_error();
  stowmem_free(memory, 100, 0, NULL);
  stowmem_free(stowmem_malloc(100, 0, NULL), 100, 0, NULL);
  EXPECT(stowmem_last_status() == STOWMEM_OK);
  open_gate(&gate);
  OK(stowmem_stream_synchronize(stream));
}

static void note_refusal(void *status) { *(stowmem_status *)status = stowmem_stream_synchronize(stream); }

static void events_order_and_time_work_and_a_task_cannot_call_in(void) {
  stowmem_event *start, *end;
  stowmem_status in_task = STOWMEM_OK;
  uint64_t nanoseconds;
  int is_done;
  OK(stowmem_event_create(device, STOWMEM_EVENT_TIMING, &start));
  OK(stowmem_event_create(device, STOWMEM_EVENT_TIMING, &end));
  OK(stowmem_event_record(start, stream));
  OK(stowmem_stream_run(stream, nap, NULL));
  OK(stowmem_stream_run(stream, note_refusal, &in_task));
  OK(stowmem_event_record(end, stream));
  OK(stowmem_stream_wait_event(other, end));
  OK(stowmem_stream_synchronize(other));
  EXPECT(in_task == STOWMEM_IN_CALLBACK);
  OK(stowmem_event_is_finished(end, &is_done));
  OK(stowmem_event_get_elapsed(start, end, &nanoseconds));
  EXPECT(is_done && nanoseconds >= 19 * 1000 * 1000);
  OK(stowmem_event_close(start));
  OK(stowmem_event_close(end));
  REFUSED(STOWMEM_INVALID_ARGUMENT, "kind of event", stowmem_event_create(device, 3, &start));
}

static void a_sparse_buffer_costs_what_is_backed(void) {
  stowmem_buffer *cache, *plain = filled(stream, 1, 0);
  OK(stowmem_sparse_alloc(stream, 4096 * MIB, 0, NULL, &cache));
  OK(stowmem_sparse_back(stream, (stowmem_range){cache, 1024 * MIB, 3 * MIB}));
  OK(stowmem_stream_fill(stream, (stowmem_range){cache, 1024 * MIB, 3 * MIB}, 7));
  REFUSED(STOWMEM_INVALID_ARGUMENT, "back", stowmem_stream_fill(stream, whole(cache), 7));
  EXPECT(stowmem_sparse_back(stream, (stowmem_range){cache, 0, 50 * MIB}) == STOWMEM_OVER_LIMIT);
  OK(stowmem_sparse_release(stream, (stowmem_range){cache, 0, 1026 * MIB}));
  EXPECT(info_of(cache).backed_bytes == MIB && byte_at(other, cache, 1026 * MIB) == 7);
  REFUSED(STOWMEM_INVALID_ARGUMENT, "not sparse", stowmem_sparse_back(stream, whole(plain)));
  OK(stowmem_buffer_close(plain));
  OK(stowmem_buffer_close(cache));
}

static void a_scratch_stack_overflows_and_outlives_its_handle(void) {
  stowmem_scratch *scratch;
  stowmem_buffer *first, *second, *overflow;
  OK(stowmem_scratch_create(device, MIB, NULL, &scratch));
  OK(stowmem_scratch_alloc(scratch, stream, 1024, NULL, &first));
  OK(stowmem_scratch_alloc(scratch, stream, 1024, NULL, &second));
  OK(stowmem_scratch_alloc(scratch, other, MIB, NULL, &overflow));
  stowmem_scratch_stats stats = {.size = sizeof stats};
  OK(stowmem_scratch_get_stats(scratch, &stats));
  EXPECT(stats.left_bytes == MIB - 2048 && stats.overflow_bytes == MIB);
  EXPECT((char *)info_of(first).pointer + 1024 == info_of(second).pointer);
  OK(stowmem_scratch_close(scratch));
  OK(stowmem_stream_fill(stream, whole(second), 3));
  EXPECT(byte_at(other, second, 1023) == 3);
  OK(stowmem_buffer_close(first));
  OK(stowmem_buffer_close(second));
  OK(stowmem_buffer_close(overflow));
}

static stowmem_stream *lent;

static stowmem_status fill_through_a_temporary(void *output, stowmem_stream *capturing) {
  lent = capturing;
  stowmem_buffer *temporary = filled(capturing, 8 * MIB, 6);
  OK(stowmem_stream_copy(capturing, whole(output), (stowmem_range){temporary, 0, MIB}));
  REFUSED(STOWMEM_INVALID_ARGUMENT, "pool's to close", stowmem_stream_close(capturing));
  return stowmem_buffer_close(temporary);
}

static stowmem_status wait_inside(void *unused, stowmem_stream *capturing) {
  (void)unused;
  OK(stowmem_buffer_close(filled(capturing, 20 * MIB, 6)));
  return stowmem_stream_synchronize(capturing);
}

static void graphs_share_a_pool_and_a_failed_capture_leaves_nothing(void) {
  stowmem_graph_pool *pool;
  stowmem_graph *graphs[3];
  stowmem_buffer *output = filled(stream, MIB, 0), *stray;
  stowmem_range written[2] = {whole(output), whole(output)};
  uint64_t held;
  OK(stowmem_graph_pool_create(device, NULL, &pool));
  for (int i = 0; i < 2; i++) OK(stowmem_graph_capture(pool, fill_through_a_temporary, output, &graphs[i]));
  REFUSED(STOWMEM_CAPTURING, "captured work failed with status 6: ", stowmem_graph_capture(pool, wait_inside, NULL, &graphs[2]));
  OK(stowmem_graph_pool_get_held(pool, &held));
  EXPECT(held == 8 * MIB && graphs[2] == NULL && byte_at(stream, output, 0) == 0);
  REFUSED(STOWMEM_INVALID_ARGUMENT, "only inside the capture", stowmem_buffer_alloc(lent, 1, NULL, &stray));
  REFUSED(STOWMEM_INVALID_ARGUMENT, "not given", stowmem_graph_launch(graphs[0], stream, NULL, 0, NULL, 0));
  REFUSED(STOWMEM_INVALID_ARGUMENT, "twice", stowmem_graph_launch(graphs[0], stream, NULL, 0, written, 2));
  REFUSED(STOWMEM_INVALID_ARGUMENT, "twice", stowmem_graph_launch(graphs[0], stream, written, 1, written, 1));
  OK(stowmem_graph_pool_close(pool));
  for (int i = 0; i < 2; i++) OK(stowmem_graph_launch(graphs[i], i ? other : stream, NULL, 0, written, 1));
  for (int i = 0; i < 2; i++) OK(stowmem_graph_close(graphs[i]));
  EXPECT(byte_at(stream, output, MIB - 1) == 6);
  OK(stowmem_buffer_close(output));
}

static void *close_soon(void *reservation) {
  nap(NULL);
  OK(stowmem_reservation_close(reservation));
  return NULL;
}

static void a_wait_ends_with_a_refund_or_its_timeout(void) {
  stowmem_budget *budget;
  stowmem_reservation *held, *next;
  stowmem_buffer *buffer, *excess;
  pthread_t thread;
  OK(stowmem_budget_create("queries", 4 * MIB, NULL, &budget));
  stowmem_request request = {.size = sizeof request, .budget = budget};
  OK(stowmem_reservation_create(budget, MIB, 0, &held));
  OK(stowmem_reservation_resize(held, 3 * MIB));
  REFUSED(STOWMEM_OVER_LIMIT, "queries", stowmem_reservation_create(budget, 2 * MIB, 0, &next));
  REFUSED(STOWMEM_TIMED_OUT, "timed out", stowmem_reservation_create(budget, 2 * MIB, 5, &next));
  REFUSED(STOWMEM_TIMED_OUT, "timed out", stowmem_buffer_alloc_waiting(stream, 2 * MIB, &request, 5, &buffer));
  REFUSED(STOWMEM_OVER_LIMIT, "queries", stowmem_buffer_alloc_waiting(stream, 5 * MIB, &request, STOWMEM_FOREVER, &buffer));
  OK(pthread_create(&thread, NULL, close_soon, held));
  OK(stowmem_buffer_alloc_waiting(stream, 2 * MIB, &request, STOWMEM_FOREVER, &buffer));
  OK(pthread_join(thread, NULL));
  OK(stowmem_buffer_close(buffer));

  OK(stowmem_reservation_create(budget, MIB, STOWMEM_FOREVER - 1, &held));
  OK(stowmem_reservation_attach(held, stream, MIB));
  REFUSED(STOWMEM_INVALID_ARGUMENT, "attached", stowmem_reservation_attach(held, other, 0));
  OK(stowmem_buffer_alloc(stream, 2 * MIB, NULL, &buffer));
  EXPECT(stowmem_buffer_alloc(stream, 1, NULL, &excess) == STOWMEM_OVER_LIMIT);
  OK(stowmem_reservation_close(held));
  OK(stowmem_buffer_close(buffer));
  OK(stowmem_reservation_create(budget, 4 * MIB, 0, &held));
  OK(stowmem_reservation_close(held));
  OK(stowmem_budget_close(budget));
}

static stowmem_buffer *victim, *growing;
static int handler_calls;

static void *close_buffer(void *buffer) { return stowmem_buffer_close(buffer) ? NULL : buffer; }

static int free_the_victim(void *context, const stowmem_shortage *shortage) {
  EXPECT(context == &victim && shortage->status == STOWMEM_OVER_LIMIT && strstr(shortage->message, "device"));
  handler_calls++;
  REFUSED(STOWMEM_IN_CALLBACK, "may not close", stowmem_stream_close(stream));
  REFUSED(STOWMEM_IN_CALLBACK, "may not close", stowmem_device_close(device));
  REFUSED(STOWMEM_IN_CALLBACK, "in use", stowmem_buffer_close(growing));
  REFUSED(STOWMEM_IN_CALLBACK, "in use", stowmem_sparse_release(stream, whole(growing)));
  // The first time it only claims to have freed something.
  if (shortage->attempt == 0) return 1;
  if (is_host) return stowmem_buffer_close(victim) == STOWMEM_OK;
  pthread_t thread;
  void *is_closed;
  OK(pthread_create(&thread, NULL, close_buffer, victim));
  OK(pthread_join(thread, &is_closed));
  return is_closed != NULL;
}

static void the_handler_may_free_but_not_undo_the_call_around_it(void) {
  victim = filled(stream, 30 * MIB, 0);
  OK(stowmem_sparse_alloc(stream, 1024 * MIB, 0, NULL, &growing));
  OK(stowmem_device_set_shortage_handler(device, free_the_victim, &victim));
  handler_calls = 0;
  OK(stowmem_sparse_back(stream, (stowmem_range){growing, 0, 30 * MIB}));
  EXPECT(handler_calls == 2);
  REFUSED(STOWMEM_OVER_LIMIT, "device", stowmem_sparse_back(stream, (stowmem_range){growing, 0, 60 * MIB}));
  EXPECT(handler_calls == 4 && info_of(growing).backed_bytes == 30 * MIB);
  OK(stowmem_device_set_shortage_handler(device, NULL, NULL));
  EXPECT(stowmem_sparse_back(stream, (stowmem_range){growing, 0, 60 * MIB}) && handler_calls == 4);
  OK(stowmem_buffer_close(growing));
}

static stowmem_buffer *shared[2];

static void *copy_back_and_forth(void *on) {
  int way = on == stream;
  for (int i = 0; i < 300; i++) OK(stowmem_stream_copy(on, whole(shared[way]), whole(shared[!way])));
  return NULL;
}

static void opposite_copies_on_two_threads_do_not_deadlock(void) {
  pthread_t thread;
  for (int i = 0; i < 2; i++) shared[i] = filled(stream, 256, 4);
  OK(pthread_create(&thread, NULL, copy_back_and_forth, other));
  copy_back_and_forth(stream);
  OK(pthread_join(thread, NULL));
  for (int i = 0; i < 2; i++) EXPECT(byte_at(stream, shared[i], 255) == 4 && !stowmem_buffer_close(shared[i]));
}

static void a_hundred_thousand_handles_stay_apart(void) {
  enum { COUNT = 100000 };
  stowmem_buffer **all = malloc(COUNT * sizeof *all);
  for (size_t i = 0; i < COUNT; i++) OK(stowmem_buffer_alloc(stream, 1 + i % 256, NULL, &all[i]));
  for (size_t i = 0; i < COUNT; i++) EXPECT(info_of(all[i]).bytes == 1 + i % 256 && !stowmem_buffer_close(all[i]));
  free(all);
}

int main(void) {
  for (is_host = 0; is_host < 2; is_host++) {
    uint32_t backend = is_host ? STOWMEM_BACKEND_HOST : STOWMEM_BACKEND_CUDA;
    stowmem_device_options options = {.size = sizeof options, .backend = backend, .limit_bytes = 48 * MIB};
    OK(stowmem_device_open(&options, &device));
    OK(stowmem_stream_create(device, 0, &stream));
    OK(stowmem_stream_create(device, 0, &other));
    calloc_is_zero_when_it_returns_and_wipes_nothing_later();
    realloc_keeps_contents_and_budget_and_undoes_nothing_later();
    realloc_obeys_a_new_budget_or_tag_though_it_could_stay();
    never_block_is_refused_just_where_the_host_would_wait();
    the_malloc_family_is_closed_to_a_task_and_open_beside_it();
    fills_and_copies_are_ordered_across_streams_and_stay_in_bounds();
    pinned_host_memory_takes_queued_copies();
    a_handle_to_host_memory_closes_while_another_has_memory();
    a_buffer_and_a_pointer_turn_into_each_other();
    events_order_and_time_work_and_a_task_cannot_call_in();
    a_sparse_buffer_costs_what_is_backed();
    a_scratch_stack_overflows_and_outlives_its_handle();
    graphs_share_a_pool_and_a_failed_capture_leaves_nothing();
    a_wait_ends_with_a_refund_or_its_timeout();
    the_handler_may_free_but_not_undo_the_call_around_it();
    opposite_copies_on_two_threads_do_not_deadlock();
    if (is_host) a_hundred_thousand_handles_stay_apart();
    OK(stowmem_device_synchronize(device));
    OK(stowmem_stream_close(stream));
    OK(stowmem_stream_close(other));
    OK(stowmem_device_close(device));
  }
  return 0;
}
