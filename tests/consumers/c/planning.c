// Plans from C, and runs a plan in one allocation.
#include "expect.h"

#define COUNT(array) (sizeof array / sizeof *array)
#define PROBLEM(array) {.size = sizeof(stowmem_plan_problem), .buffers = array, .buffer_count = COUNT(array)}

static const stowmem_plan_buffer chain[] = {
    {.bytes = 300, .lower = 0, .upper = 2},
    {.bytes = 100, .lower = 1, .upper = 3, .alignment = 4},
    {.bytes = 200, .lower = 2, .upper = 4},
};

static void a_plan_runs_in_one_allocation(void) {
  stowmem_plan_problem problem = PROBLEM(chain);
  stowmem_plan_slot slots[3];
  stowmem_plan_result result = {.size = sizeof result};
  OK(stowmem_plan_solve(&problem, slots, &result));
  EXPECT(result.arena_bytes == 400 && result.lower_bound == 400 && result.is_proved);
  EXPECT(result.bank_bytes[0] == 400 && result.bank_alignments[0] == 4 && result.bank_bytes[1] == 0);

  char* arena = stowmem_malloc(result.bank_bytes[0], 0, NULL);
  EXPECT(arena);
  for (int id = 0; id < 3; id++) {
    memset(arena + slots[id].offset, id + 1, chain[id].bytes);
    for (uint64_t at = 0; id > 0 && at < chain[id - 1].bytes; at++) EXPECT(arena[slots[id - 1].offset + at] == id);
  }
  stowmem_free(arena, result.bank_bytes[0], 0, NULL);

  OK(stowmem_plan_check(&problem, slots));
  slots[1].offset = slots[0].offset;
  REFUSED(STOWMEM_INVALID_ARGUMENT, "buffer 1: at its offset it overlaps buffer 0", stowmem_plan_check(&problem, slots));
  slots[0].bank = 256;
  REFUSED(STOWMEM_INVALID_ARGUMENT, "buffer 0: its slot is not inside a bank", stowmem_plan_check(&problem, slots));
}

static void every_field_is_obeyed(void) {
  const stowmem_plan_gap gaps[] = {{2, 4, 0, 0}, {6, 7, 0, 8}};
  const stowmem_plan_buffer buffers[] = {
      {.bytes = 64, .lower = -2, .upper = 9, .banks = 1, .is_fixed = 1, .offset = 16, .gaps = gaps, .gap_count = 2},
      {.bytes = 80, .lower = 2, .upper = 4},
      {.bytes = 80, .lower = 2, .upper = 4, .uses = 9},
      {.bytes = 56, .lower = 6, .upper = 7},
      {.bytes = 1, .lower = 9, .upper = 10, .banks = 2},
  };
  const uint64_t capacities[] = {80, 1024};
  stowmem_plan_problem problem = PROBLEM(buffers);
  problem.capacities = capacities, problem.bank_count = 2;
  stowmem_plan_slot slots[5];
  OK(stowmem_plan_solve(&problem, slots, NULL));
  const stowmem_plan_slot expected[] = {{16, 0, 0}, {0, 1, 0}, {0, 0, 0}, {24, 0, 0}, {0, 1, 0}};
  EXPECT(memcmp(slots, expected, sizeof slots) == 0);
  OK(stowmem_plan_check(&problem, slots));
}

static void a_misfit_says_what_is_in_the_way(void) {
  const uint64_t capacity = 399;
  stowmem_plan_problem problem = PROBLEM(chain);
  problem.capacities = &capacity, problem.bank_count = 1;
  stowmem_plan_slot slots[3];
  stowmem_plan_result result = {.size = sizeof result};
  REFUSED(STOWMEM_OUT_OF_MEMORY, "no plan fits in 399 bytes (proved)", stowmem_plan_solve(&problem, slots, &result));
  EXPECT(result.is_proved && result.misfit_moment == 1 && result.misfit_banks == 1 && result.misfit_live_bytes == 400);
  EXPECT(slots[0].is_in_the_way && slots[1].is_in_the_way && !slots[2].is_in_the_way);
}

static int32_t stop_at_third_call(void* calls, uint64_t steps, uint64_t arena_bytes, uint64_t lower_bound) {
  (void)steps;
  EXPECT(lower_bound <= arena_bytes);
  return ++*(int*)calls == 3;
}

static void a_stopped_run_is_repeated_by_its_steps(void) {
  // Their best plan is far too hard to prove.
  static stowmem_plan_buffer buffers[300];
  static stowmem_plan_slot slots[300], again[300];
  srand(1);
  for (stowmem_plan_buffer* it = buffers; it < buffers + 300; it++) {
    it->bytes = 1 + rand() % 5000, it->alignment = 64 << rand() % 4;
    it->lower = rand() % 200, it->upper = it->lower + 1 + rand() % 60;
  }
  int calls = 0;
  stowmem_plan_problem stops[] = {PROBLEM(buffers), PROBLEM(buffers), PROBLEM(buffers), PROBLEM(buffers)};
  stops[0].timeout_ms = 50;
  stops[1].progress = stop_at_third_call, stops[1].user = &calls;
  stops[2].steps = 1;
  stops[3].flags = STOWMEM_PLAN_ANY_THAT_FITS;
  for (size_t index = 0; index < COUNT(stops); index++) {
    stowmem_plan_result result = {.size = sizeof result};
    OK(stowmem_plan_solve(&stops[index], slots, &result));
    EXPECT(!result.is_proved && result.steps < 1000000000);
    stowmem_plan_problem repeat = PROBLEM(buffers);
    repeat.steps = result.steps, repeat.flags = stops[index].flags;
    OK(stowmem_plan_solve(&repeat, again, NULL));
    EXPECT(memcmp(slots, again, sizeof slots) == 0);
    OK(stowmem_plan_check(&repeat, slots));
  }
  EXPECT(calls == 3);
}

static void bad_input_is_named_and_changes_nothing(void) {
  const struct {
    stowmem_plan_buffer buffer;
    const char* words;
  } cases[] = {
      {{.bytes = 8, .lower = 5, .upper = 4}, "buffer 1: its lifetime ends before"},
      {{.bytes = UINT64_MAX, .upper = 1}, "buffer 1: with it, sizes"},
      {{.bytes = 8, .upper = 1, .is_fixed = 1, .offset = 7}, "buffer 1: at its offset it overlaps buffer 0"},
      {{.bytes = 8, .upper = 1, .banks = 2}, "buffer 1: it is allowed in none"},
      {{.bytes = 8, .upper = 1, .gap_count = 1}, "buffer 1: gaps is null"},
  };
  stowmem_plan_slot slots[3] = {{.offset = 77}};
  for (size_t index = 0; index < COUNT(cases); index++) {
    const stowmem_plan_buffer buffers[] = {{.bytes = 8, .upper = 1, .is_fixed = 1}, cases[index].buffer};
    stowmem_plan_problem problem = PROBLEM(buffers);
    REFUSED(STOWMEM_INVALID_ARGUMENT, cases[index].words, stowmem_plan_solve(&problem, slots, NULL));
  }
  stowmem_plan_problem problem = PROBLEM(chain), empty = {.size = sizeof empty};
  stowmem_plan_result unsized = {0};
  REFUSED(STOWMEM_INVALID_ARGUMENT, "the problem is null", stowmem_plan_solve(NULL, slots, NULL));
  REFUSED(STOWMEM_INVALID_ARGUMENT, "slots is null", stowmem_plan_solve(&problem, NULL, NULL));
  REFUSED(STOWMEM_INVALID_ARGUMENT, "size field", stowmem_plan_solve(&problem, slots, &unsized));
  const uint64_t capacities[33] = {0};
  problem.capacities = capacities, problem.bank_count = 33;
  REFUSED(STOWMEM_INVALID_ARGUMENT, "1 to 32 banks", stowmem_plan_solve(&problem, slots, NULL));
  problem.flags = 2;
  REFUSED(STOWMEM_INVALID_ARGUMENT, "unknown flags", stowmem_plan_solve(&problem, slots, NULL));
  EXPECT(slots[0].offset == 77);
  OK(stowmem_plan_solve(&empty, NULL, NULL));
}

int main(void) {
  a_plan_runs_in_one_allocation();
  every_field_is_obeyed();
  a_misfit_says_what_is_in_the_way();
  a_stopped_run_is_repeated_by_its_steps();
  bad_input_is_named_and_changes_nothing();
}
