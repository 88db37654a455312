"""Our own devices, and Numba, on the stand-in driver."""

import contextlib
import ctypes
import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda

import stowmem
from stowmem import MIB, Device

NUMBA_DEVICE = Device("cuda", limit="8MiB")
stowmem.numba.use(NUMBA_DEVICE, tag="numba")


def test_numba_allocates_within_the_limit_and_reuses_what_other_streams_used():
    for value in range(40):
        stream, source = cuda.stream(), np.full(MIB, value, "f4")
        array = cuda.to_device(source, stream=stream)
        assert NUMBA_DEVICE.tags()[0].handed_out_bytes.current >= source.nbytes
        assert (array.copy_to_host(stream=stream) == source).all()
        array.copy_to_device(source, stream=stream)
    with pytest.raises(MemoryError, match="over the limit"):
        cuda.device_array(5 * MIB, "u1")
    with pytest.raises(stowmem.InstallError, match="before"):
        stowmem.numba.use()


def test_threads_release_no_array_that_was_freed_after_their_wait_began(monkeypatch):
    manager = cuda.current_context().memory_manager
    freed, covered, both_waiting = ["early"], set(), threading.Barrier(2)

    def synchronize():
        covered.update(freed)
        with contextlib.suppress(threading.BrokenBarrierError):
            both_waiting.wait(0.2)
        freed.append(late := object())
        all_late.append(late)

    all_late = []
    monkeypatch.setattr(manager, "_freed", freed)
    monkeypatch.setattr(manager, "_device", lambda: SimpleNamespace(synchronize=synchronize))
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: manager._release_freed(), range(2)))
    assert "early" not in freed and set(all_late) - covered <= set(freed)


def test_a_buffer_lives_as_long_as_a_cuda_array_of_it():
    device = Device("cuda")
    stream = device.new_stream()
    with stream.alloc(MIB) as buffer:
        stream.fill(buffer, 7)
        array = cuda.as_cuda_array(buffer)
        with pytest.raises(stowmem.Pinned):
            buffer.free()
        with pytest.raises(BufferError, match="download"):
            memoryview(buffer)
    del buffer
    assert (array.copy_to_host() == 7).all() and device.stats().buffers == 1
    del array
    gc.collect()
    assert device.stats().buffers == 0


def test_pinned_memory_goes_into_copies():
    device = Device("cuda:1")
    stream = device.new_stream()
    pinned, buffer = device.host_memory().default_stream.alloc(MIB), stream.alloc(MIB)
    stream.fill(buffer, 3)
    stream.copy(pinned, buffer)
    assert (np.asarray(pinned) == 3).all() and buffer.__dlpack_device__() == (2, 1)
    assert pinned.device == device.host_memory() and pinned.device.backend == "pinned"
    with pytest.raises(stowmem.InvalidArgument, match="not 'pinned'"):
        stowmem.numpy.use(pinned.device)


@pytest.mark.parametrize("wait", ["device", "stream", "event", "download", "trim", "pin"])
def test_ctrl_c_ends_a_wait_for_the_gpu(wait):
    device = Device("cuda", limit="2MiB", spill_to_host="4MiB")
    stream, event = device.new_stream(), device.new_event()
    away, buffer = stream.spillable_zeros(2 * MIB), stream.alloc_spillable(2 * MIB).pin_mut(stream)
    # The stream is held up until the semaphore is posted.
    libc, semaphore = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.sem_init(semaphore, 0, 0)
    ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(
        ctypes.c_void_p(stream.raw), libc.sem_wait, semaphore
    )
    stream.fill(buffer, 1)
    event.record(stream)
    call = {
        "device": device.synchronize,
        "stream": stream.synchronize,
        "event": event.synchronize,
        "download": lambda: stream.download(bytearray(2 * MIB), buffer),
        "trim": lambda: (buffer.free(), device.trim()),
        "pin": lambda: (buffer.free(), away.pin(device.default_stream), device.synchronize()),
    }[wait]
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        call()
    libc.sem_post(semaphore)
    device.synchronize()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_is_told_that_it_has_no_gpu(in_child):
    def child():
        with pytest.raises(stowmem.Forked, match="spawn"):
            NUMBA_DEVICE.new_stream()

    in_child(child)
