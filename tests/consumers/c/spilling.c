// Spillable buffers, tiers and sleep, on the host and on the stand-in driver.
#include <pthread.h>

#include "expect.h"

static stowmem_device *device;
static stowmem_stream *stream;

static stowmem_spillable *filled(size_t bytes, const stowmem_request *request, uint8_t byte) {
  stowmem_spillable *spillable;
  stowmem_buffer *pin;
  OK(stowmem_spillable_alloc(stream, bytes, request, &spillable));
  OK(stowmem_spillable_pin(spillable, stream, STOWMEM_PIN_WRITE, &pin));
  OK(stowmem_stream_fill(stream, whole(pin), byte));
  OK(stowmem_buffer_close(pin));
  return spillable;
}

static uint8_t last_byte(const stowmem_spillable *spillable) {
  stowmem_buffer *pin;
  OK(stowmem_spillable_pin(spillable, stream, 0, &pin));
  uint8_t byte = byte_at(stream, pin, info_of(pin).bytes - 1);
  OK(stowmem_buffer_close(pin));
  return byte;
}

static stowmem_spillable_info where(const stowmem_spillable *spillable) {
  stowmem_spillable_info info = {.size = sizeof info};
  OK(stowmem_spillable_get_info(spillable, &info));
  return info;
}

static stowmem_tier_stats tier(uint32_t which) {
  stowmem_tier_stats stats = {.size = sizeof stats};
  OK(stowmem_device_get_tier_stats(device, which, &stats));
  return stats;
}

static void what_does_not_fit_spills_through_both_tiers_and_comes_back(void) {
  stowmem_spillable *all[10];
  for (uint8_t i = 0; i < 10; i++) {
    all[i] = filled(4 * MIB, NULL, i);
    if (i == 0) OK(stowmem_spillable_hint(all[0], STOWMEM_EVICT_LAST));
  }
  EXPECT(where(all[0]).tier == STOWMEM_TIER_DEVICE && tier(STOWMEM_TIER_DEVICE).stored_bytes <= 16 * MIB);
  EXPECT(tier(STOWMEM_TIER_HOST).written_bytes > 0 && tier(STOWMEM_TIER_FILE).stored_bytes >= 16 * MIB);
  for (uint8_t i = 0; i < 10; i++) EXPECT(last_byte(all[i]) == i && !stowmem_spillable_close(all[i]));
  EXPECT(tier(STOWMEM_TIER_FILE).read_bytes > 0 && tier(STOWMEM_TIER_FILE).buffers == 0);
}

static void pins_exclude_writers_and_a_set_is_all_or_none(void) {
  stowmem_spillable *set[3] = {filled(6 * MIB, NULL, 1), filled(6 * MIB, NULL, 2), filled(6 * MIB, NULL, 3)};
  stowmem_buffer *pins[3], *another;
  EXPECT(stowmem_spillable_pin_set(set, 3, 1, stream, 0, pins) != STOWMEM_OK && !pins[0] && !pins[2]);
  REFUSED(STOWMEM_INVALID_ARGUMENT, "write_count", stowmem_spillable_pin_set(set, 2, 3, stream, 0, pins));
  OK(stowmem_spillable_pin_set(set, 2, 1, stream, 0, pins));
  OK(stowmem_stream_copy(stream, whole(pins[0]), whole(pins[1])));
  REFUSED(STOWMEM_PINNED, "for reading", stowmem_stream_fill(stream, whole(pins[1]), 0));
  EXPECT(stowmem_spillable_pin(set[0], stream, 0, &another) == STOWMEM_PINNED);
  EXPECT(stowmem_spillable_discard(set[1]) == STOWMEM_PINNED);
  EXPECT(stowmem_spillable_pin(set[2], stream, STOWMEM_PIN_NEVER_BLOCK, &another) == STOWMEM_WOULD_BLOCK);
  OK(stowmem_spillable_close(set[1]));
  EXPECT(byte_at(stream, pins[1], 0) == 2);
  for (int i = 0; i < 2; i++) OK(stowmem_buffer_close(pins[i]));
  EXPECT(last_byte(set[0]) == 2 && last_byte(set[2]) == 3);
  for (int i = 0; i < 3; i += 2) OK(stowmem_spillable_close(set[i]));
}

static void *wait_for_good(void *pending) {
  stowmem_status status = stowmem_pending_wait(pending, STOWMEM_FOREVER);
  // A thread that starts late finds it closed.
  EXPECT(status == STOWMEM_OK || status == STOWMEM_BAD_HANDLE);
  return NULL;
}

static void a_wait_for_a_move_holds_up_no_other_call(void) {
  stowmem_spillable *spillable = filled(MIB, NULL, 8);
  stowmem_buffer *pin;
  stowmem_pending *pending;
  pthread_t threads[3];
  int gate = 0;
  OK(stowmem_spillable_pin(spillable, stream, STOWMEM_PIN_WRITE, &pin));
  OK(stowmem_stream_run(stream, wait_at, &gate));
  OK(stowmem_stream_fill(stream, whole(pin), 9));
  OK(stowmem_buffer_close(pin));
  OK(stowmem_spillable_start_move_to(spillable, STOWMEM_TIER_FILE, &pending));
  for (int i = 0; i < 3; i++) OK(pthread_create(&threads[i], NULL, wait_for_good, pending));
  for (int i = 0; i < 20; i++) EXPECT(stowmem_pending_wait(pending, i % 2) == STOWMEM_TIMED_OUT);
  OK(stowmem_pending_close(pending));
  open_gate(&gate);
  for (int i = 0; i < 3; i++) OK(pthread_join(threads[i], NULL));
  EXPECT(last_byte(spillable) == 9 && !stowmem_spillable_close(spillable));
}

static void moves_run_ahead_of_need(void) {
  stowmem_spillable *spillable;
  stowmem_buffer *buffer;
  stowmem_pending *pending;
  OK(stowmem_buffer_alloc(stream, MIB, NULL, &buffer));
  OK(stowmem_stream_fill(stream, whole(buffer), 8));
  OK(stowmem_spillable_from_buffer(buffer, &spillable));
  OK(stowmem_spillable_start_move_to(spillable, STOWMEM_TIER_FILE, &pending));
  for (int i = 0; i < 2; i++) OK(stowmem_pending_wait(pending, STOWMEM_FOREVER));
  OK(stowmem_pending_close(pending));
  EXPECT(where(spillable).tier == STOWMEM_TIER_FILE);
  OK(stowmem_spillable_prefetch(spillable, stream, &pending));
  OK(stowmem_pending_wait(pending, 60 * 1000));
  OK(stowmem_pending_close(pending));
  EXPECT(where(spillable).tier == STOWMEM_TIER_DEVICE && last_byte(spillable) == 8);
  OK(stowmem_spillable_discard(spillable));
  EXPECT(where(spillable).tier == STOWMEM_TIER_NONE && last_byte(spillable) == 0);
  REFUSED(STOWMEM_INVALID_ARGUMENT, "tier 4", stowmem_spillable_move_to(spillable, STOWMEM_TIER_WEIGHTS));
  OK(stowmem_spillable_close(spillable));
}

static void weights_are_read_and_never_written(void) {
  FILE *file = fopen("weights.bin", "w");
  EXPECT(file && fputs("headerABCD", file) >= 0 && !fclose(file));
  stowmem_weights *weights;
  stowmem_spillable *tensor, *rest;
  uint64_t bytes;
  REFUSED(STOWMEM_SYSTEM, "no-such.bin", stowmem_weights_open("no-such.bin", &weights));
  OK(stowmem_weights_open("weights.bin", &weights));
  OK(stowmem_weights_get_size(weights, &bytes));
  REFUSED(STOWMEM_INVALID_ARGUMENT, "weights.bin", stowmem_spillable_from_weights(stream, weights, 6, 5, NULL, &tensor));
  EXPECT(stowmem_spillable_from_weights(stream, weights, 11, STOWMEM_REST, NULL, &tensor) == STOWMEM_INVALID_ARGUMENT);
  OK(stowmem_spillable_from_weights(stream, weights, 6, 2, NULL, &tensor));
  OK(stowmem_spillable_from_weights(stream, weights, 6, STOWMEM_REST, NULL, &rest));
  OK(stowmem_weights_close(weights));
  EXPECT(bytes == 10 && last_byte(tensor) == 'B' && last_byte(rest) == 'D');
  uint64_t written = tier(STOWMEM_TIER_FILE).written_bytes;
  OK(stowmem_spillable_move_to(tensor, STOWMEM_TIER_FILE));
  EXPECT(tier(STOWMEM_TIER_WEIGHTS).read_bytes == 6 && tier(STOWMEM_TIER_FILE).written_bytes == written);
  OK(stowmem_spillable_close(tensor));
  OK(stowmem_spillable_close(rest));
}

static void sleepers_give_their_memory_back_and_wake_in_place(void) {
  stowmem_request request = {.size = sizeof request, .flags = STOWMEM_REQUEST_KEEP_ADDRESS, .tag = "model"};
  stowmem_spillable *model = filled(12 * MIB, &request, 9);
  stowmem_buffer *pin;
  uint64_t slept;
  OK(stowmem_spillable_pin(model, stream, 0, &pin));
  EXPECT(stowmem_device_sleep(device, "model", 0, &slept) == STOWMEM_PINNED && info_of(pin).pointer == where(model).kept_pointer);
  OK(stowmem_buffer_close(pin));
  OK(stowmem_device_sleep(device, "model", 0, &slept));
  OK(stowmem_device_trim(device, 0, NULL));
  EXPECT(slept == 12 * MIB && stats_of(device).held_bytes == 0);
  OK(stowmem_device_wake(device, "model"));
  EXPECT(where(model).tier == STOWMEM_TIER_DEVICE && last_byte(model) == 9);
  OK(stowmem_device_sleep(device, "model", STOWMEM_SLEEP_DISCARD, NULL));
  EXPECT(last_byte(model) == 0);
  OK(stowmem_spillable_close(model));
}

static void a_tenant_has_limits_in_the_lower_tiers(void) {
  stowmem_budget *tenant, *in_file;
  OK(stowmem_budget_create("tenant", STOWMEM_UNLIMITED, NULL, &tenant));
  OK(stowmem_device_tier_budget(device, tenant, STOWMEM_TIER_FILE, &in_file));
  OK(stowmem_budget_set_limit(in_file, MIB));
  stowmem_request request = {.size = sizeof request, .budget = tenant};
  stowmem_spillable *spillable = filled(2 * MIB, &request, 1);
  REFUSED(STOWMEM_OVER_LIMIT, "tenant", stowmem_spillable_move_to(spillable, STOWMEM_TIER_FILE));
  OK(stowmem_spillable_close(spillable));
  OK(stowmem_budget_close(in_file));
  OK(stowmem_budget_close(tenant));
}

static void run_all(void) {
  OK(stowmem_stream_create(device, 0, &stream));
  what_does_not_fit_spills_through_both_tiers_and_comes_back();
  pins_exclude_writers_and_a_set_is_all_or_none();
  moves_run_ahead_of_need();
  a_wait_for_a_move_holds_up_no_other_call();
  weights_are_read_and_never_written();
  sleepers_give_their_memory_back_and_wake_in_place();
  a_tenant_has_limits_in_the_lower_tiers();
  OK(stowmem_device_synchronize(device));
  OK(stowmem_stream_close(stream));
  OK(stowmem_device_close(device));
}

// run.sh gives STOWMEM_CONF the same settings as the options here, on CUDA.
int main(void) {
  stowmem_device_options options = {
      .size = sizeof options, .backend = STOWMEM_BACKEND_HOST, .limit_bytes = 16 * MIB,
      .spill_to_host_bytes = 8 * MIB, .spill_file_limit_bytes = 100 * MIB,
  };
  REFUSED(STOWMEM_INVALID_ARGUMENT, "spill_to_dir is not set", stowmem_device_open(&options, &device));
  options.spill_to_dir = "no-such-folder";
  REFUSED(STOWMEM_SYSTEM, "no such file", stowmem_device_open(&options, &device));
  options.spill_to_dir = ".";
  OK(stowmem_device_open(&options, &device));
  run_all();
  OK(stowmem_plugin_device(0, &device));
  run_all();
  return 0;
}
