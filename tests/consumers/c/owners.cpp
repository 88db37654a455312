// The C++ header, on the host and on the stand-in driver.
#include <map>
#include <thread>

#include "expect.h"
#include "stowmem.hpp"

using namespace std::chrono_literals;

template <class... Owners>
constexpr bool move_only = ((!std::is_copy_constructible_v<Owners> && !std::is_copy_assignable_v<Owners> &&
                             std::is_nothrow_move_constructible_v<Owners> && std::is_default_constructible_v<Owners>) && ...);
static_assert(move_only<stowmem::device, stowmem::stream, stowmem::budget, stowmem::buffer, stowmem::spillable,
                        stowmem::weights, stowmem::pending, stowmem::event, stowmem::scratch, stowmem::reservation,
                        stowmem::graph, stowmem::announced_capture, stowmem::graph_pool>);

static void owners_free_what_they_hold(const stowmem::device& device) {
  stowmem::stream stream(device), other = stowmem::stream::borrow(device, nullptr);
  stowmem::budget budget("tenant", 8 * MIB);
  stowmem::buffer first(stream, 6 * MIB, stowmem::request().charge(budget).zeroed()), second;
  EXPECT_THROW(stowmem::error, "timed out", stowmem::buffer(stream, 4 * MIB, stowmem::request().charge(budget), 1ms));
  EXPECT_THROW(stowmem::error, "tenant", stowmem::reservation(budget, 4 * MIB));
  second = std::move(first);
  EXPECT(!first && second.size() == 6 * MIB && second.data() == stream.reads(second));
  second = stowmem::buffer::sparse(stream, 1024 * MIB);
  EXPECT(budget.stats().used_bytes == 0);
  second.back(stream, 0, MIB);
  stream.fill(second.range(0, MIB), 3);

  stowmem::spillable weights(stream, MIB, stowmem::request().keep_address().tag("model")), cache(stream, MIB);
  stream.copy(stowmem::pin_set(stream, {weights, cache}, 1)[0], second.range(0, MIB));
  EXPECT(device.sleep("model") == MIB && device.tier_stats(STOWMEM_TIER_HOST).stored_bytes == MIB);
  weights.prefetch(other).wait();
  stowmem::event event(device);
  event.record(stream);
  other.wait(event);
  EXPECT(byte_at(other, weights.pin(other), MIB - 1) == 3);

  void* address = second.data();
  stowmem::spillable growing(std::move(second));
  EXPECT(!second && growing.info().kept_pointer == address);
  EXPECT_THROW(stowmem::error, "for reading", growing.pin(stream).back(stream, 0, 1));
  EXPECT_THROW(stowmem::error, "pinned alone", stowmem::pin_set(stream, {cache, growing}, 0));
  growing.pin_mut(stream).back(stream, 512 * MIB, MIB);
  OK(stowmem_device_trim_idle(device, 0, nullptr));
  EXPECT(growing.info().tier == STOWMEM_TIER_DEVICE);
  device.trim();
  EXPECT(growing.info().tier == STOWMEM_TIER_HOST && device.tier_stats(STOWMEM_TIER_HOST).held_bytes >= 2 * MIB);
  second = growing.pin(other);
  EXPECT(second.data() == address && second.info().backed_bytes == 2 * MIB && byte_at(other, second, MIB - 1) == 3);

  stowmem::graph_pool pool(device, stowmem::request().tag("decoder"));
  stowmem::buffer output = stowmem::scratch(device, MIB).alloc(stream, 100);
  EXPECT_THROW(std::logic_error, "mine", pool.capture([](const stowmem::stream&) { throw std::logic_error("mine"); }));
  stowmem::graph graph = pool.capture([&](const stowmem::stream& capturing) {
    stowmem::buffer temporary(capturing, 100);
    capturing.fill(temporary, 9);
    capturing.copy(output, temporary);
  });
  EXPECT(device.sleep("decoder") > 0);
  graph.launch(stream, {}, {output});
  EXPECT(byte_at(other, output, 99) == 9);
}

static void containers_live_in_memory_that_the_host_can_touch(const stowmem::device& device) {
  stowmem::budget budget("tables", 8 * MIB);
  stowmem::memory_resource memory(device, "table", budget);
  auto work = [&] {
    std::pmr::map<int, std::pmr::string> names(&memory);
    for (int i = 0; i < 1000; i++) names[i].assign(100, char(i));
    for (int i = 0; i < 1000; i++) EXPECT(names[i].back() == char(i));
  };
  std::thread thread(work);
  work();
  thread.join();
  void* aligned = memory.allocate(0, 65536);
  EXPECT(uintptr_t(aligned) % 65536 == 0 && budget.stats().peak_bytes > 400000);
  memory.deallocate(aligned, 0, 65536);
  EXPECT_THROW(std::bad_alloc, "", std::pmr::vector<char>(9 * MIB, &memory));
  EXPECT(budget.stats().used_bytes == 0);
}

int main() {
  for (uint32_t backend : {STOWMEM_BACKEND_CUDA, STOWMEM_BACKEND_HOST}) {
    auto options = stowmem::sized<stowmem_device_options>();
    options.backend = backend;
    options.spill_to_host_bytes = STOWMEM_UNLIMITED;
    stowmem::device device(options);
    owners_free_what_they_hold(device);
    containers_live_in_memory_that_the_host_can_touch(device.host_memory());
    if (backend == STOWMEM_BACKEND_HOST) containers_live_in_memory_that_the_host_can_touch(device);
    else EXPECT_THROW(stowmem::error, "access from the host", stowmem::memory_resource{device});
    device.synchronize();
    device.close();
  }
}
