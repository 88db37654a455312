// The C interface's promises, on the host and on the stand-in driver.
#include <pthread.h>

#include "expect.h"

static stowmem_device *device;
static stowmem_stream *stream;

static void an_unknown_pointer_or_a_double_free_changes_nothing(void) {
  for (size_t bytes = 100; bytes < 16 * MIB; bytes *= 40) {
    void *kept, *freed;
    OK(stowmem_stream_alloc(stream, bytes, NULL, &kept));
    OK(stowmem_stream_alloc(stream, bytes, NULL, &freed));
    OK(stowmem_stream_free(stream, freed, 0));
    void *bad[] = {freed, (char *)kept + 16, &bytes};
    for (int i = 0; i < 3; i++) {
      REFUSED(STOWMEM_UNKNOWN_POINTER, "already free", stowmem_stream_free(stream, bad[i], bytes));
      REFUSED(STOWMEM_UNKNOWN_POINTER, "already free", stowmem_record_use(device, bad[i], stream));
    }
    EXPECT(stats_of(device).buffers == 1 && stats_of(device).requested_bytes == bytes);
    REFUSED(STOWMEM_INVALID_ARGUMENT, "still live", stowmem_device_close(device));
    OK(stowmem_stream_free(stream, kept, bytes));
  }
  OK(stowmem_stream_free(stream, NULL, 0));
}

static void a_bad_request_is_named_and_gives_null(void) {
  const struct {
    stowmem_request request;
    const char *words;
  } cases[] = {
      {{.size = 0}, "sizeof"},
      {{.size = sizeof(stowmem_request), .flags = 64}, "unknown flags"},
      {{.size = sizeof(stowmem_request), .alignment = 3}, "power of two"},
      {{.size = sizeof(stowmem_request), .tag = "\xff"}, "UTF-8"},
      {{.size = sizeof(stowmem_request), .tag = "a tag that goes on for longer than any tag is allowed to"}, "47"},
  };
  void *memory;
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
    memory = &memory;
    REFUSED(STOWMEM_INVALID_ARGUMENT, cases[i].words, stowmem_stream_alloc(stream, 1, &cases[i].request, &memory));
    EXPECT(memory == NULL);
  }
  REFUSED(STOWMEM_OUT_OF_MEMORY, "18446744073709551615", stowmem_stream_alloc(stream, SIZE_MAX, NULL, &memory));
  REFUSED(STOWMEM_OVER_LIMIT, "device", stowmem_stream_alloc(stream, 49 * MIB, NULL, &memory));
  REFUSED(STOWMEM_INVALID_ARGUMENT, "stream is null", stowmem_stream_alloc(NULL, 1, NULL, &memory));
  REFUSED(STOWMEM_INVALID_ARGUMENT, "is null", stowmem_stream_alloc(stream, 1, NULL, NULL));
  EXPECT(stats_of(device).buffers == 0);
}

static void older_and_newer_structs_are_understood(void) {
  struct { size_t size; uint64_t flags; } older = {sizeof older, STOWMEM_REQUEST_LONG_LIVED};
  struct { stowmem_request known; uint64_t added; } newer = {{.size = sizeof newer}, 0};
  void *first, *second, *third;
  OK(stowmem_stream_alloc(stream, 1, (stowmem_request *)&older, &first));
  OK(stowmem_stream_alloc(stream, 1, &newer.known, &second));
  newer.added = 1;
  REFUSED(STOWMEM_INVALID_ARGUMENT, "doesn't know", stowmem_stream_alloc(stream, 1, &newer.known, &third));

  struct { size_t size; uint64_t buffers; } short_stats = {sizeof short_stats, 0};
  struct { stowmem_stats known; uint64_t added; } long_stats = {{.size = sizeof long_stats}, 7};
  OK(stowmem_device_get_stats(device, (stowmem_stats *)&short_stats));
  OK(stowmem_device_get_stats(device, &long_stats.known));
  EXPECT(short_stats.buffers == 2 && long_stats.known.buffers == 2 && long_stats.added == 0);
  OK(stowmem_stream_free(stream, first, 1));
  OK(stowmem_stream_free(stream, second, 1));
}

static void budgets_nest_and_tags_count(void) {
  stowmem_budget *server, *query;
  OK(stowmem_budget_create("server", 3 * MIB, NULL, &server));
  OK(stowmem_budget_create("query", STOWMEM_UNLIMITED, server, &query));
  stowmem_request request = {.size = sizeof request, .alignment = MIB, .tag = "sort", .budget = query};
  void *sort, *join;
  OK(stowmem_stream_alloc(stream, 2 * MIB, &request, &sort));
  EXPECT((uintptr_t)sort % MIB == 0);
  request.tag = "join";
  REFUSED(STOWMEM_OVER_LIMIT, "server", stowmem_stream_alloc(stream, 4 * MIB, &request, &join));
  OK(stowmem_budget_set_limit(server, 6 * MIB));
  OK(stowmem_stream_alloc(stream, 4 * MIB, &request, &join));
  OK(stowmem_budget_close(query));

  stowmem_tag_stats tags[2] = {{.size = sizeof *tags}};
  size_t count;
  OK(stowmem_device_get_tags(device, NULL, 0, &count));
  EXPECT(count == 2);
  OK(stowmem_device_get_tags(device, tags, 2, &count));
  EXPECT(!strcmp(tags[0].tag, "join") && tags[0].handed_out_bytes == 4 * MIB);
  EXPECT(!strcmp(tags[1].tag, "sort") && tags[1].buffers == 1);

  OK(stowmem_stream_free(stream, sort, 0));
  OK(stowmem_stream_free(stream, join, 0));
  stowmem_budget_stats stats = {.size = sizeof stats};
  OK(stowmem_budget_get_stats(server, &stats));
  EXPECT(stats.used_bytes == 0 && stats.peak_bytes == 6 * MIB && stats.refusals == 1);
  OK(stowmem_budget_close(server));
}

static void *fail_on_another_thread(void *unused) {
  EXPECT(stowmem_last_status() == STOWMEM_OK && !*stowmem_last_error());
  REFUSED(STOWMEM_INVALID_ARGUMENT, "device is null", stowmem_device_synchronize(NULL));
  return unused;
}

static void each_thread_has_its_own_last_error(void) {
  pthread_t thread;
  REFUSED(STOWMEM_INVALID_ARGUMENT, "stream is null", stowmem_stream_synchronize(NULL));
  OK(pthread_create(&thread, NULL, fail_on_another_thread, NULL));
  OK(pthread_join(thread, NULL));
  EXPECT(strstr(stowmem_last_error(), "stream is null"));
}

static void trim_gives_everything_back(void) {
  uint64_t held = stats_of(device).held_bytes, released;
  OK(stowmem_device_trim(device, 0, &released));
  OK(stowmem_device_reset_peaks(device));
  EXPECT(held > 0 && released == held && stats_of(device).peak_held_bytes == 0);
}

static int count_rows(const char *path, const char *words) {
  FILE *file = fopen(path, "r");
  EXPECT(file);
  int count = 0;
  for (char row[512]; fgets(row, sizeof row, file);) count += strstr(row, words) != NULL;
  fclose(file);
  return count;
}

static void a_run_is_recorded_as_it_goes_or_on_request(void) {
  stowmem_device_options options = {.size = sizeof options, .log_path = "no-such-folder/run.csv"};
  REFUSED(STOWMEM_SYSTEM, "folder does not exist", stowmem_device_open(&options, &device));
  for (size_t latest = 0; latest <= 10; latest += 10) {
    options.log_path = latest ? NULL : "run.csv";
    options.log_latest = latest;
    remove("run.csv");
    OK(stowmem_device_open(&options, &device));
    OK(stowmem_stream_borrow(device, NULL, &stream));
    void *memory;
    OK(stowmem_stream_alloc(stream, 4321, NULL, &memory));
    OK(stowmem_record_use(device, memory, stream));
    OK(stowmem_stream_free(stream, memory, 4321));
    OK(stowmem_device_check_recording(device));
    EXPECT(stowmem_device_write_recording(device, "run.csv") == (latest ? STOWMEM_OK : STOWMEM_UNSUPPORTED));
    EXPECT(count_rows("run.csv", ",4321,") == 2 && count_rows("run.csv", ",free,") == 1);
    OK(stowmem_stream_close(stream));
    OK(stowmem_device_close(device));
  }
}

static void settings_that_disagree_or_do_not_apply_are_refused(void) {
  stowmem_device_options options = {.size = sizeof options, .flags = STOWMEM_DEVICE_NO_SLACK, .slack_percent = 5};
  REFUSED(STOWMEM_INVALID_ARGUMENT, "NO_SLACK", stowmem_device_open(&options, &device));
  options.slack_percent = 0;
  OK(stowmem_device_open(&options, &device));
  OK(stowmem_device_add_peer(device, 1));
  REFUSED(STOWMEM_INVALID_ARGUMENT, "device -1", stowmem_device_add_peer(device, -1));
  OK(stowmem_device_close(device));
  options.backend = STOWMEM_BACKEND_HOST;
  OK(stowmem_device_open(&options, &device));
  REFUSED(STOWMEM_UNSUPPORTED, "peers", stowmem_device_add_peer(device, 1));
  OK(stowmem_device_close(device));
}

// Built programs have these numbers in them. A field may only be added at the end.
static void the_layouts_are_as_released(void) {
  EXPECT(offsetof(stowmem_device_options, limit_bytes) == 24 && offsetof(stowmem_device_options, log_latest) == 56);
  EXPECT(offsetof(stowmem_request, budget) == 32);
  EXPECT(offsetof(stowmem_stats, given_back_bytes) == 112);
  EXPECT(offsetof(stowmem_tag_stats, peak_handed_out_bytes) == 72);
  EXPECT(offsetof(stowmem_budget_stats, refusals) == 32);
}

// run.sh sets STOWMEM_CONF=limit=8MiB.
static void the_plugin_calls_obey_the_environment_and_report(void) {
  void *memory = stowmem_malloc(6 * MIB, 1, NULL);
  EXPECT(memory && !stowmem_malloc(6 * MIB, 1, NULL) && stowmem_last_status() == STOWMEM_OVER_LIMIT);
  EXPECT(!stowmem_malloc(1, -1, NULL) && strstr(stowmem_last_error(), "device -1"));
  stowmem_clear_error();
  stowmem_free(memory, 6 * MIB, 1, NULL);
  stowmem_free(NULL, 0, -1, NULL);
  EXPECT(stowmem_last_status() == STOWMEM_OK);
  stowmem_free(memory, 6 * MIB, 1, NULL);
  EXPECT(stowmem_last_status() == STOWMEM_UNKNOWN_POINTER);
  OK(stowmem_plugin_device(1, &device));
  OK(stowmem_device_close(device));
  EXPECT(stats_of(device).limit_bytes == 8 * MIB && stats_of(device).allocations == 1);
}

int main(int argc, char **argv) {
  if (argc > 1 && !strcmp(argv[1], "malloc")) return stowmem_malloc(1000, 0, NULL) ? 0 : stowmem_last_status();
  for (uint32_t backend = STOWMEM_BACKEND_CUDA; backend <= STOWMEM_BACKEND_HOST; backend++) {
    stowmem_device_options options = {.size = sizeof options, .backend = backend, .limit_bytes = 48 * MIB};
    OK(stowmem_device_open(&options, &device));
    OK(stowmem_stream_create(device, 0, &stream));
    an_unknown_pointer_or_a_double_free_changes_nothing();
    a_bad_request_is_named_and_gives_null();
    older_and_newer_structs_are_understood();
    budgets_nest_and_tags_count();
    each_thread_has_its_own_last_error();
    trim_gives_everything_back();
    OK(stowmem_stream_close(stream));
    OK(stowmem_device_close(device));
  }
  settings_that_disagree_or_do_not_apply_are_refused();
  the_layouts_are_as_released();
  a_run_is_recorded_as_it_goes_or_on_request();
  the_plugin_calls_obey_the_environment_and_report();
  return 0;
}
