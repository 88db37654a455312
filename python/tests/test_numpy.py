import gc
import pickle

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import stowmem
from stowmem import MIB, Budget, Device


def test_arrays_are_counted_and_outlive_the_block_and_the_device():
    device = Device("host", limit="64MiB")
    with stowmem.numpy.use(device, tag="arrays"):
        zeros = np.zeros(1 << 22)
    assert (get_handler_name(zeros), get_handler_name()) == ("stowmem", "default_allocator")
    assert device.stats().requested_bytes == zeros.nbytes
    assert device.tags()[0].tag == "arrays"
    del device
    gc.collect()
    zeros += 1
    assert zeros.sum() == 1 << 22


def test_running_out_raises_with_our_reason():
    with stowmem.numpy.use(Device(limit="64MiB")):
        kept = np.ones(1 << 22)
        with pytest.raises(MemoryError, match=r'64.0 MiB.*over the limit of budget "device"') as it:
            np.zeros(1 << 23)
        assert "over the limit" in str(pickle.loads(pickle.dumps(it.value)))
    small = Budget("small", 1024)
    with pytest.raises(MemoryError, match='"small"'), stowmem.numpy.use(Device(), budget=small):
        np.ones(4).resize(1024, refcheck=False)
    with pytest.raises(MemoryError, match="never fits"), stowmem.numpy.use(Device()):
        np.empty(1 << 45, "u1")
    with pytest.raises(MemoryError) as it:
        np.empty(1 << 60, "u1")
    assert "stowmem" not in str(it.value) and kept[-1] == 1


@pytest.mark.parametrize("size", [0, 1, 5000, 4 * MIB, 5 * MIB + 3])
@pytest.mark.parametrize("poison", [False, True])
def test_zeros_are_zero_after_other_arrays_and_queued_work(size, poison):
    device = Device(limit="6MiB", poison=poison)
    stream = device.new_stream()
    with stowmem.numpy.use(device):
        for _ in range(5):
            np.full(size, 7, "u1")
            stream.fill(stream.alloc(size), 9)
            zeros = np.zeros(size, "u1")
            stream.synchronize()
            assert not zeros.any()
            del zeros


def test_resizing_keeps_the_contents():
    device = Device()
    with stowmem.numpy.use(device):
        array, neighbours = np.arange(10), []
        for size in (1000, 10**6, 2 * 10**6, 20, 10**5, 10):
            neighbours.append(np.ones(10**5))
            array.resize(size, refcheck=False)
            assert array[:10].tolist() == list(range(10)) and not array[10:].any()
    del neighbours
    assert device.stats().requested_bytes == array.nbytes


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_frees_resizes_and_allocates(in_child):
    with stowmem.numpy.use(Device(limit="64MiB"), budget=Budget("arrays", "40MiB")):
        arrays = [np.arange(10), np.ones(1 << 22)]

        def child():
            arrays.pop()
            arrays[0].resize(1 << 20, refcheck=False)
            assert arrays[0].sum() == 45 and np.ones(1 << 21).all()
            with pytest.raises(MemoryError, match='"arrays"'):
                np.ones(5 << 20)

        in_child(child)
        assert arrays[1].all()
