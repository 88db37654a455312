// What a child of fork can do, and that it can't harm its parent. run.sh sets STOWMEM_CONF=backend=host.
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

static stowmem_device_options options = {
    .size = sizeof options, .backend = STOWMEM_BACKEND_HOST, .limit_bytes = 8 * MIB, .spill_to_dir = ".",
};
static stowmem_device *device;
static stowmem_stream *stream;
static stowmem_budget *budget;
static stowmem_spillable *spilled;
static char *inherited, *large;
static int is_stopping;

// The child leaves by exit, so that the library's thread-local destructors run in it too.
static void in_child(void (*body)(void)) {
  int status;
  pid_t child = fork();
  if (child == 0) {
    alarm(60);
    body();
    exit(0);
  }
  EXPECT(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 0);
}

static void use_what_was_inherited(void) {
  void *memory;
  stowmem_buffer *pin;
  stowmem_request request = {.size = sizeof request, .budget = budget};
  REFUSED(STOWMEM_FORKED, "fork", stowmem_stream_alloc(stream, 1, NULL, &memory));
  REFUSED(STOWMEM_FORKED, "fork", stowmem_spillable_pin(spilled, stream, STOWMEM_PIN_WRITE, &pin));
  REFUSED(STOWMEM_FORKED, "fork", stowmem_spillable_discard(spilled));
  REFUSED(STOWMEM_FORKED, "fork", stowmem_spillable_close(spilled));
  REFUSED(STOWMEM_FORKED, "fork", stowmem_device_trim(device, 0, NULL));
  REFUSED(STOWMEM_FORKED, "fork", stowmem_stream_close(stream));
  REFUSED(STOWMEM_FORKED, "fork", stowmem_device_close(device));
  REFUSED(STOWMEM_FORKED, "fork", stowmem_budget_close(budget));
  EXPECT(!stowmem_malloc_with(1, 0, NULL, &request) && stowmem_last_status() == STOWMEM_FORKED);
  EXPECT(inherited[0] == 'p');
  inherited[0] = large[5 * MIB] = 'c';
  size_t bytes;
  stowmem_device *own;
  OK(stowmem_plugin_device(0, &own));
  REFUSED(STOWMEM_UNKNOWN_POINTER, "fork", stowmem_get_size(own, inherited, &bytes));
  EXPECT(!stowmem_realloc(inherited, 9999, 0, NULL) && stowmem_last_status() == STOWMEM_FORKED);
  stowmem_clear_error();
  stowmem_free(inherited, 0, 0, NULL);
  EXPECT(stowmem_last_status() == STOWMEM_FORKED);
}

static void work_once(const stowmem_stream *on) {
  stowmem_spillable *spillable;
  stowmem_buffer *pin;
  char *memory = stowmem_calloc(1000, 3, 0, NULL);
  EXPECT(memory && (memory = stowmem_realloc(memory, 5000, 0, NULL)) && memory[2999] == 0);
  stowmem_free(memory, 5000, 0, NULL);
  OK(stowmem_spillable_alloc(on, 4096, NULL, &spillable));
  OK(stowmem_spillable_pin(spillable, on, STOWMEM_PIN_WRITE, &pin));
  OK(stowmem_stream_fill(on, whole(pin), 1));
  OK(stowmem_buffer_close(pin));
  OK(stowmem_spillable_move_to(spillable, STOWMEM_TIER_FILE));
  OK(stowmem_spillable_close(spillable));
}

static void start_afresh(void) {
  stowmem_device *own;
  stowmem_stream *own_stream;
  OK(stowmem_device_open(&options, &own));
  OK(stowmem_stream_create(own, 0, &own_stream));
  work_once(own_stream);
  OK(stowmem_stream_close(own_stream));
  OK(stowmem_device_close(own));
}

static void do_both_and_fork_again(void) {
  use_what_was_inherited();
  start_afresh();
  in_child(start_afresh);
}

static void *keep_the_locks_busy(void *unused) {
  while (!__atomic_load_n(&is_stopping, __ATOMIC_RELAXED)) work_once(stream), start_afresh();
  return unused;
}

static void record_over_the_parent(void) {
  stowmem_device *own;
  REFUSED(STOWMEM_FORKED, "parent's recording", stowmem_device_open(&options, &own));
  options.log_path = "../embed/./named.csv";
  REFUSED(STOWMEM_FORKED, "parent's recording", stowmem_device_open(&options, &own));
  options.log_path = getenv("STOWMEM_LOG");
  REFUSED(STOWMEM_FORKED, "parent's recording", stowmem_device_open(&options, &own));
  options.log_path = "child.csv";
  options.log_latest = 10;
  OK(stowmem_device_open(&options, &own));
  REFUSED(STOWMEM_FORKED, "parent's recording", stowmem_device_write_recording(own, "named.csv"));
  OK(stowmem_device_write_recording(own, "child.csv"));
}

static void allocate_and_free(void) {
  stowmem_free(inherited, 0, 0, NULL);
  stowmem_free(stowmem_malloc(1234, 0, NULL), 0, 0, NULL);
}

// With STOWMEM_LOG set. run.sh reads the files.
static int record(void) {
  in_child(allocate_and_free);
  inherited = stowmem_malloc(4321, 0, NULL);
  in_child(allocate_and_free);
  options.log_path = "named.csv";
  OK(stowmem_device_open(&options, &device));
  in_child(record_over_the_parent);
  return 0;
}

static void open_cuda(void) {
  stowmem_device *cuda;
  OK(stowmem_device_open(NULL, &cuda));
  OK(stowmem_device_close(cuda));
}

static void be_refused_the_driver(void) {
  stowmem_device *cuda;
  REFUSED(STOWMEM_FORKED, "driver was opened before a fork", stowmem_device_open(NULL, &cuda));
}

int main(int argc, char **argv) {
  if (argc > 1 && !strcmp(argv[1], "record")) return record();
  stowmem_buffer *pin;
  pthread_t thread;
  OK(stowmem_device_open(&options, &device));
  OK(stowmem_stream_create(device, 0, &stream));
  OK(stowmem_budget_create("tenant", MIB, NULL, &budget));
  OK(stowmem_spillable_alloc(stream, 4 * MIB, NULL, &spilled));
  OK(stowmem_spillable_pin(spilled, stream, STOWMEM_PIN_WRITE, &pin));
  OK(stowmem_stream_fill(stream, whole(pin), 7));
  OK(stowmem_buffer_close(pin));
  OK(stowmem_spillable_move_to(spilled, STOWMEM_TIER_FILE));
  EXPECT(inherited = stowmem_malloc(4321, 0, NULL));
  EXPECT(large = stowmem_malloc(6 * MIB, 0, NULL));
  inherited[0] = large[5 * MIB] = 'p';

  OK(pthread_create(&thread, NULL, keep_the_locks_busy, NULL));
  for (int round = 0; round < 100; round++) in_child(do_both_and_fork_again);
  __atomic_store_n(&is_stopping, 1, __ATOMIC_RELAXED);
  OK(pthread_join(thread, NULL));

  OK(stowmem_spillable_pin(spilled, stream, 0, &pin));
  EXPECT(inherited[0] == 'p' && large[5 * MIB] == 'p');
  EXPECT(byte_at(stream, pin, 0) == 7 && byte_at(stream, pin, 4 * MIB - 1) == 7);
  in_child(open_cuda);
  open_cuda();
  in_child(be_refused_the_driver);
  return 0;
}
