// The caller's own streams, on a stand-in device of 64 MiB. The driver fails the run on a race,
// a spoilt capture or a call with a dead stream.
#include <cuda.h>

#include <thread>

#include "expect.h"
#include "stowmem.hpp"

static CUcontext context;

static CUstream new_stream() {
  CUstream stream;
  OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

// The device has room for one such block, so each is the last one again.
static void* written_on(CUstream stream) {
  void* memory = stowmem_malloc(40 * MIB, 0, stream);
  EXPECT(memory);
  OK(cuMemsetD8Async(CUdeviceptr(memory), 1, 4096, stream));
  return memory;
}

static void adoption_ends_at_the_last_close(stowmem_device* device) {
  CUstream stream = new_stream();
  stowmem_stream *first, *second, *borrowed;
  OK(stowmem_stream_adopt(device, stream, &first));
  OK(stowmem_stream_adopt(device, stream, &second));
  OK(stowmem_stream_borrow(device, stream, &borrowed));
  void* memory = written_on(stream);
  OK(stowmem_stream_close(first));
  OK(stowmem_stream_close(second));
  OK(cuMemsetD8Async(CUdeviceptr(memory), 2, 4096, stream));
  OK(cuStreamDestroy(stream));
  stowmem_free(memory, 0, 0, nullptr);
  stowmem_free(written_on(nullptr), 0, 0, nullptr);
  OK(stowmem_stream_close(borrowed));
}

static void a_free_on_an_unknown_captured_stream_follows_its_earlier_work(stowmem_device* device) {
  CUstream stream = new_stream();
  void* memory = written_on(nullptr);
  OK(cuCtxSynchronize());
  OK(cuMemsetD8Async(CUdeviceptr(memory), 2, 4096, stream));
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  std::thread([&] {
    stowmem_free(memory, 0, 0, stream);
    EXPECT(stowmem_last_status() == STOWMEM_OK);
  }).join();
  CUgraph graph;
  OK(cuStreamEndCapture(stream, &graph));
  stowmem_free(written_on(nullptr), 0, 0, nullptr);
  EXPECT(stats_of(device).buffers == 0);
}

// As a framework does it: by stowmem_malloc, on the stream's raw handle, from several threads.
static void an_announced_capture_keeps_its_temporaries_in_the_pool(stowmem_device* device, stowmem::stream handle) {
  CUstream stream = CUstream(handle.raw());
  stowmem::graph_pool pool(device);
  stowmem::stream other(device);
  stowmem_free(written_on(stream), 0, 0, stream);
  stowmem::announced_capture capture(pool, handle);
  EXPECT_THROW(stowmem::error, "capture", stowmem::announced_capture(stowmem::graph_pool(device), handle));
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  void *temporary = written_on(stream), *output = nullptr;
  stowmem_free(temporary, 40 * MIB, 0, stream);
  std::thread([&] {
    OK(cuCtxSetCurrent(context));
    stowmem_free(written_on(stream), 0, 0, stream);
    output = stowmem_calloc(1, 40 * MIB, 0, stream);
  }).join();
  EXPECT(output == temporary);
  EXPECT(stowmem_stream_synchronize(handle) == STOWMEM_CAPTURING && stowmem_device_synchronize(device) == STOWMEM_CAPTURING);
  other.fill(stowmem::buffer(other, 20 * MIB), 1);
  CUgraph graph;
  CUgraphExec launchable;
  OK(cuStreamEndCapture(stream, &graph));
  capture.end();
  OK(cuGraphInstantiateWithFlags(&launchable, graph, 0));
  OK(cuGraphLaunch(launchable, stream));
  stowmem_free(output, 0, 0, stream);
  EXPECT(!stowmem_malloc(40 * MIB, 0, stream));

  // A launch on a stream that stowmem has never seen is outlived too.
  handle.synchronize();
  OK(cuGraphLaunch(launchable, new_stream()));
  capture.close();
  stowmem_free(written_on(stream), 0, 0, stream);
  handle.synchronize();
  stowmem_clear_error();
}

int main() {
  stowmem_device* device;
  OK(stowmem_plugin_device(0, &device));
  OK(cuDevicePrimaryCtxRetain(&context, 0));
  OK(cuCtxSetCurrent(context));
  adoption_ends_at_the_last_close(device);
  a_free_on_an_unknown_captured_stream_follows_its_earlier_work(device);
  an_announced_capture_keeps_its_temporaries_in_the_pool(device, stowmem::stream::borrow(device, new_stream()));
  an_announced_capture_keeps_its_temporaries_in_the_pool(device, stowmem::stream::adopt(device, new_stream()));
  an_announced_capture_keeps_its_temporaries_in_the_pool(device, stowmem::stream(device));
  EXPECT(stowmem_last_status() == STOWMEM_OK);
}
