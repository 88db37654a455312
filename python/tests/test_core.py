import gc
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import stowmem
from stowmem import MIB, Budget, Device, Recording


@pytest.fixture
def stream(tmp_path):
    return Device(limit="8MiB", spill_to_host="8MiB", spill_to_dir=tmp_path).new_stream()


def test_importing_needs_no_framework(apart):
    source = "import stowmem, sys; print({'numpy', 'torch', 'pyarrow', 'numba'} & set(sys.modules))"
    assert apart(source) == "set()\n"


def test_a_limit_refuses_with_its_reason_and_the_device_goes_on(stream):
    first = stream.alloc("6MiB", tag="first")
    with pytest.raises(MemoryError, match='over the limit of budget "device"'):
        stream.alloc("6MiB")
    assert stream.device.stats().requested_bytes == len(first) == 6 * MIB
    assert [(it.tag, it.blocks.current) for it in stream.device.tags()] == [("first", 1)]
    first.free()
    assert len(stream.alloc("6MiB")) == 6 * MIB
    assert stream.device.trim() >= 6 * MIB
    assert stream.device.held_budget.used_bytes == 0


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda s: s.alloc(-1), ValueError, "not -1"),
        (lambda s: s.alloc(1 << 64), ValueError, "below 2"),
        (lambda s: s.alloc((1 << 64) - 1), MemoryError, "overflow"),
        (lambda s: s.alloc("20G"), ValueError, "'64MiB', not '20G'"),
        (lambda s: s.alloc(1.5), TypeError, "not 1.5"),
        (lambda s: s.alloc(1, align=3), ValueError, "power of two"),
        (lambda s: s.alloc(1, tag="x" * 48), ValueError, "47"),
        (lambda s: s.alloc(1, zerod=True), TypeError, "zerod"),
        (lambda s: s.alloc(1, timeout=float("nan")), ValueError, "timeout"),
        (lambda s: s.alloc(8).view(4, 9), ValueError, "9"),
        (lambda s: s.upload(s.alloc(8), b"1234"), ValueError, "8"),
        (lambda s: s.download(b"1234", s.alloc(4)), ValueError, "read-only"),
        (lambda s: s.upload(s.alloc(4), np.zeros(8, "u1")[::2]), TypeError, "contiguous"),
        (lambda s: s.download(np.empty(1, object), s.alloc(8)), ValueError, "Python objects"),
        (lambda s: s.download(np.empty(1, "i8,O"), s.alloc(16)), ValueError, "Python objects"),
        (lambda s: s.upload(s.alloc(8), np.empty(1, object)), ValueError, "Python objects"),
        (lambda s: s.upload(b := s.alloc(4), memoryview(b)), ValueError, "overlap"),
        (lambda s: s.fill(Device().default_stream.alloc(4), 0), ValueError, "another"),
        (lambda s: s.alloc_spillable(8).move_to("tape"), ValueError, "tape"),
        (lambda s: s.spillable_from("/no/such"), OSError, "/no/such"),
        (lambda s: s.device.borrow_stream(12345), NotImplementedError, "CUDA"),
        (lambda s: Device("tpu"), ValueError, "'cuda:1', not \"tpu\""),
        (lambda s: Device(spill_to_dir="/no/such"), OSError, "no such"),
        (lambda s: Device(record=Recording.to_file("/no/such")), OSError, "not exist"),
        (lambda s: Device(record=Recording.latest(1)).write_recording("/no/it"), OSError, "/no/it"),
        (
            lambda s: stowmem.plan.solve([stowmem.plan.Buffer(9, 0, 1)], capacity=8),
            Exception,
            "fit",
        ),
        (lambda s: stowmem.plan.solve([stowmem.plan.Buffer(-1, 0, 1)]), ValueError, "size"),
        (lambda s: Device(spill_file_limit=MIB), ValueError, "spill_to_dir"),
    ],
)
def test_bad_input_is_named(stream, call, error, words):
    with pytest.raises(error, match=words) as raised:
        call(stream)
    assert error is TypeError or isinstance(raised.value, stowmem.Error)
    del raised
    gc.collect()
    assert len(stream.alloc("8MiB")) == 8 * MIB


def test_work_is_ordered_across_streams_and_views(stream):
    other, buffer = stream.device.new_stream(), stream.alloc(4 * MIB)
    stream.fill(buffer, 1)
    other.upload(buffer.view(0, 8), np.array([2, 3], "<u4"))
    stream.copy(buffer.view(8, 16), buffer.view(0, 8))
    small, out = other.alloc(20), bytearray(20)
    other.copy(small, buffer.view(0, 20))
    stream.download(out, small)
    assert np.frombuffer(out, "<u4").tolist() == [2, 3, 2, 3, 0x01010101]


@pytest.mark.parametrize("array", [np.ones((0, 3)), np.ones(2, [("Offset", "i4"), ("O", "f4")])])
def test_plain_data_of_any_shape_is_copied(stream, array):
    buffer, back = stream.alloc(array.nbytes), np.zeros_like(array)
    stream.upload(buffer, array)
    stream.download(back, buffer)
    assert back.tobytes() == array.tobytes()


def test_handles_to_one_thing_are_equal():
    def handles(device):
        return [device, device.host_memory(), device.default_stream, device.held_budget]

    device, other = Device(), Device()
    ours = handles(device)
    assert ours == handles(device.new_stream().device)
    assert len({*ours, *handles(device), *handles(other), device.new_stream()}) == 9
    assert not any(a == b for a, b in itertools.combinations(ours + handles(other), 2))


def test_the_package_shows_only_its_own_names():
    modules = {"cupy", "errors", "numba", "numpy", "pyarrow", "stats", "torch"}
    assert {it for it in dir(stowmem) if it[0] != "_"} - modules <= set(stowmem.__all__)
    assert {*stowmem.errors.__all__, *stowmem.stats.__all__} < set(stowmem.__all__)


def test_events_order_and_time_work(stream):
    start, end = (stream.device.new_event("timing") for _ in range(2))
    start.record(stream)
    stream.fill(stream.alloc(8 * MIB), 1)
    end.record(stream)
    other = stream.device.new_stream()
    other.wait_event(end)
    other.synchronize()
    assert end.is_finished() and end.elapsed_since(start).total_seconds() > 0


def test_new_memory_is_poisoned_if_asked():
    assert bytes(Device(poison=True).default_stream.alloc(2)) == b"\xff\xff"


EXPORTS = [memoryview, np.asarray, np.from_dlpack, lambda it: np.asarray(it.view(0))]


@pytest.mark.parametrize("export", EXPORTS)
def test_an_exported_buffer_is_not_freed_under_its_user(stream, export):
    with stream.alloc(4 * MIB) as buffer:
        stream.fill(buffer, 7)
        user = export(buffer)
        assert user[-1] == 7
        for call in (buffer.free, buffer.into_spillable):
            with pytest.raises(BufferError, match="exported"):
                call()
    with pytest.raises(ValueError, match="freed"):
        memoryview(buffer)
    stream.fill(stream.alloc(4 * MIB), 9)
    user[0] = 8
    assert (user[0], user[1], stream.device.stats().buffers) == (8, 7, 1)
    del user
    assert stream.device.stats().buffers == 0


@pytest.mark.parametrize("export", EXPORTS)
def test_an_exported_pin_is_not_spilled_under_its_user(stream, export):
    table = stream.alloc_spillable("6MiB")
    with table.pin_mut(stream) as pin:
        user = export(pin)
    user[5] = 3
    with pytest.raises(MemoryError, match="pinned"):
        stream.alloc("6MiB")
    with pytest.raises(stowmem.Pinned):
        table.move_to("host")
    del user
    stream.alloc("6MiB").free()
    assert table.tier == "host"
    reader = export(table.pin(stream))
    assert reader[5] == 3
    with pytest.raises((TypeError, ValueError), match="read-only"):
        reader[5] = 4


def test_a_capsule_that_nobody_takes_lets_go(stream):
    buffer = stream.alloc(8)
    capsules = [buffer.__dlpack__(), buffer.__dlpack__(max_version=(1, 0))]
    with pytest.raises(stowmem.Pinned):
        buffer.free()
    capsules.clear()
    buffer.free()
    empty = stream.alloc(0)
    assert (bytes(empty), np.from_dlpack(empty).size) == (b"", 0)
    assert not hasattr(empty, "__cuda_array_interface__")


def test_threads_share_a_hundred_times_what_fits(tmp_path):
    device = Device(limit="4MiB", spill_to_host="4MiB", spill_to_dir=tmp_path)

    def work(byte):
        stream = device.new_stream()
        parts = [stream.alloc_spillable(MIB // 2) for _ in range(200)]
        for index, part in enumerate(parts):
            stream.fill(part.pin_mut(stream), byte + index)
        return [memoryview(part.pin(stream))[-1] - byte for part in parts]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [list(range(200))] * 4
    assert device.spill_stats().file.written_bytes > 300 * MIB


def test_files_moves_and_conversion(stream, tmp_path):
    (tmp_path / "weights").write_bytes(b"0123456789")
    weights = stream.spillable_from(tmp_path / "weights", 2, 3)
    pending = weights.prefetch(stream)
    pending.wait()
    assert pending.is_finished() and bytes(weights.pin(stream, never_block=True)) == b"234"
    plain = stream.alloc(3)
    stream.upload(plain, b"abc")
    spillable = plain.into_spillable()
    spillable.move_to("file")
    with pytest.raises(stowmem.WouldBlock):
        spillable.pin(stream, never_block=True)
    assert bytes(spillable.pin(stream)) == b"abc"
    spillable.discard()
    assert spillable.tier is None and bytes(spillable.pin(stream)) == bytes(3)


def test_sleepers_come_back_to_their_addresses(stream):
    weights = stream.alloc_spillable("4MiB", tag="weights", keep_address=True)
    stream.fill(weights.pin_mut(stream), 7)
    assert stream.device.sleep("weights") == 4 * MIB
    assert stream.device.stats().held_bytes == 0
    stream.device.wake("weights")
    pin = weights.pin(stream, never_block=True)
    assert (pin.address, memoryview(pin)[-1]) == (weights.kept_address, 7)


def test_waiting_for_a_budget_releases_the_gil(stream):
    parent = Budget("all", "1MiB")
    tenant = parent.child("tenant")
    taken = parent.reserve("1MiB")
    with pytest.raises(MemoryError, match='"all"'):
        stream.alloc(256, budget=tenant)
    with pytest.raises(TimeoutError):
        tenant.reserve(1, timeout=0.06)
    threading.Timer(0.12, taken.release).start()
    buffer = stream.alloc(256, budget=tenant, timeout=60)
    assert parent.stats().used_bytes == len(buffer)


def test_ctrl_c_ends_a_wait_and_gives_up_its_place(stream):
    budget = Budget("full", 1024)
    with budget.reserve(512):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            stream.alloc(1024, budget=budget, timeout=None)
        assert budget.reserve(512).bytes == 512


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_has_a_device_of_its_own_and_reads_what_was_exported(tmp_path, in_child):
    device = Device(limit="4MiB", record=Recording.to_file(tmp_path / "log.csv"))
    stream = device.new_stream()
    inherited = [stream.alloc("4MiB")]
    stream.fill(inherited[0], 7)
    array = np.asarray(inherited[0])

    def child():
        with pytest.raises(stowmem.Forked):
            stream.alloc(1)
        inherited.clear()
        assert array[-1] == 7 and len(device.new_stream().alloc("4MiB")) == 4 * MIB
        with pytest.raises(MemoryError):
            device.default_stream.alloc("6MiB")

    in_child(child)
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 2


def test_the_command_replays_a_recording(tmp_path):
    device = Device(record=Recording.latest(10))
    device.default_stream.alloc(12345).free()
    device.write_recording(tmp_path / "log.csv")
    with pytest.raises(OSError):
        Device().write_recording(tmp_path / "log.csv")
    replay = [Path(sys.executable).with_name("stowmem"), "replay", "--json"]
    assert 12345 in json.loads(subprocess.check_output([*replay, tmp_path / "log.csv"])).values()
    missing = subprocess.run([*replay, tmp_path / "none.csv"], capture_output=True, check=False)
    assert missing.returncode == 2 and b"none.csv" in missing.stderr
