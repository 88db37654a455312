#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <stowmem.hpp>

static_assert(STOWMEM_VERSION >= 1000);

int main() {
  auto options = stowmem::sized<stowmem_device_options>();
  options.backend = STOWMEM_BACKEND_HOST;
  stowmem::device device(options);
  stowmem::memory_resource memory(device);
  std::pmr::vector<int> numbers(1000, 7, &memory);

  // However it is linked, the library hears of a fork.
  int status = 0;
  if (fork() == 0) _exit(stowmem_device_synchronize(device));
  wait(&status);
  if (WEXITSTATUS(status) != STOWMEM_FORKED || stowmem_version() != STOWMEM_VERSION) return 1;
  std::printf("%d.%d.%d holds %zu bytes\n", STOWMEM_VERSION_MAJOR, STOWMEM_VERSION_MINOR, STOWMEM_VERSION_PATCH,
              static_cast<size_t>(device.stats().requested_bytes));
}
