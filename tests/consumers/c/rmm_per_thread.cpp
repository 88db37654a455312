// RMM built with per-thread default streams, on a stand-in device of 64 MiB.
#define CUDA_API_PER_THREAD_DEFAULT_STREAM
#include <cuda.h>

#include <thread>

#include "expect.h"
#include "stowmem_rmm.hpp"

// The stand-in has none of the `_ptsz` calls, so the stream is named outright.
#undef cuMemsetD8Async
extern "C" CUresult cuMemsetD8Async(CUdeviceptr, unsigned char, size_t, CUstream);

// Each thread gets the same memory. Unless it is ordered after the other's stream, the driver reports a race.
int main() {
  stowmem::rmm_resource resource;
  for (int round = 0; round < 2; round++) {
    std::thread([&] {
      OK(cudaSetDevice(0));
      void* memory = resource.allocate(40 * MIB, rmm::cuda_stream_default);
      OK(cuMemsetD8Async(CUdeviceptr(memory), round, 4096, CU_STREAM_PER_THREAD));
      resource.deallocate(memory, 40 * MIB, rmm::cuda_stream_default);
    }).join();
  }
}
