"""Real `torch.cuda` on two stand-in devices of 256 MiB. Kernels do nothing there, but copies work."""

import ctypes
import gc
import json
import pickle
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch.cuda import _memory_viz

import stowmem
from stowmem import MIB, Budget

stowmem.torch.install(limit="128MiB")
DRIVER = ctypes.CDLL("libcuda.so.1")


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def full(size, byte):
    return torch.full((size,), byte, dtype=torch.uint8).cuda()


def values(tensor):
    on_host = tensor.cpu()
    return {int(on_host.min()), int(on_host.max())}


def held():
    return stowmem.torch.device().held_budget.used_bytes


@pytest.fixture(autouse=True)
def nothing_is_left():
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    yield
    torch.cuda.memory._record_memory_history(None)
    gc.collect()
    torch.cuda.empty_cache()
    # The random generator may keep a few bytes for graphs.
    assert torch.cuda.memory_allocated() <= 1024 and held() <= 8 * MIB


def test_statistics_count_the_tensors():
    before = torch.cuda.memory_stats()
    small, large = full(1000, 1), full(5 * MIB, 2)
    empty(20 * MIB)
    stats = torch.cuda.memory_stats()
    assert torch.cuda.get_allocator_backend() == "stowmem" and values(large) == {2}
    for key, growth in {
        "requested_bytes.all.current": len(small) + len(large),
        "allocated_bytes.small_pool.current": 1024,
        "allocated_bytes.all.peak": 25 * MIB + 1024,
        "allocation.large_pool.freed": 1,
        "active.all.current": 2,
    }.items():
        assert stats[key] - before[key] == growth, key
    assert torch.cuda.max_memory_reserved() >= torch.cuda.memory_reserved() == held() >= 25 * MIB
    assert "Allocated memory      |   512" in torch.cuda.memory_summary()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_reserved() == held() < 20 * MIB


def test_a_question_about_an_unused_gpu_does_not_open_it():
    assert torch.cuda.memory_reserved(1) == 0
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    DRIVER.cuDevicePrimaryCtxGetState(1, ctypes.byref(flags), ctypes.byref(is_active))
    assert not is_active


def test_the_driver_is_asked_nothing_about_pytorchs_own_streams():
    def calls_on(stream):
        with torch.cuda.stream(stream):
            before = DRIVER.standin_call_count()
            for size in [100, 4 * MIB] * 500:
                empty(size)
            return DRIVER.standin_call_count() - before

    raw = ctypes.c_void_p()
    DRIVER.cuStreamCreate(ctypes.byref(raw), 1)
    # The default stream's calls are PyTorch's own. Now and then a free records an event.
    default = calls_on(torch.cuda.default_stream())
    assert calls_on(torch.cuda.Stream()) < default + 300
    assert calls_on(torch.cuda.ExternalStream(raw.value)) > default + 1000
    torch.cuda.synchronize()


def test_running_out_raises_and_tells_the_observers():
    seen = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *figures: seen.append(figures))
    kept = full(100 * MIB, 1)
    with pytest.raises(torch.OutOfMemoryError, match='^CUDA out of memory.*budget "device"'):
        empty(50 * MIB)
    assert [figures[:3] for figures in seen] == [(0, 50 * MIB, 128 * MIB)]
    assert torch.cuda.memory_stats()["num_ooms"] == 1 and values(kept) == {1}


@pytest.mark.parametrize("is_external", [False, True])
def test_memory_is_not_reused_under_another_stream(is_external):
    """There is room for one such tensor. The driver ends the process if two streams race on it."""
    raw = ctypes.c_void_p()
    DRIVER.cuStreamCreate(ctypes.byref(raw), 1)
    other = torch.cuda.ExternalStream(raw.value) if is_external else torch.cuda.Stream()
    source = full(MIB, 1)
    first = empty(70 * MIB)
    other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        first[:MIB].copy_(source)
        own = source.clone()
    first.record_stream(other)
    DRIVER.cuStreamDestroy_v2(raw)
    del first
    second = full(70 * MIB, 2)
    del own
    assert values(second) == {2} and values(full(56 * MIB, 3)) == {3}


def test_another_gpu_copies_from_a_tensor():
    assert values(full(MIB, 5).to("cuda:1")) == {5}


def capture(work, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        return graph, work()


def test_graphs_share_a_pool_that_nobody_else_is_given():
    source, out = full(20 * MIB, 1), empty(20 * MIB)
    first, _ = capture(lambda: out.copy_(source.clone()))
    with_one = held()
    second, result = capture(lambda: source.clone()[:MIB].clone(), first.pool())
    assert held() <= with_one + 8 * MIB

    others = [full(10 * MIB, 9) for _ in range(5)]
    for byte in (2, 3):
        source.copy_(torch.full_like(source, byte, device="cpu"))
        first.replay()
        second.replay()
        assert values(out) == values(result) == {byte}
    assert all(values(other) == {9} for other in others)

    # A dead graph's pool serves a request that needs it, after the launch that is still running.
    del others, result
    first.replay()
    del first, second
    assert values(full(80 * MIB, 4)) == {4}


def test_a_capture_takes_what_its_own_stream_has_just_freed():
    """With no `torch.cuda.graph`, nothing empties the cache or waits first."""
    stream, side, graph = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        source, older = full(MIB, 7), empty(MIB)
        empty(120 * MIB)[:MIB].copy_(source)
        graph.capture_begin()
        del older
        large = empty(100 * MIB)
        side.wait_stream(stream)
        with torch.cuda.stream(side):
            large[:MIB].copy_(source.clone())
        large.record_stream(side)
        source.record_stream(side)
        stream.wait_stream(side)
        with pytest.raises(torch.OutOfMemoryError, match='budget "device"'):
            empty(100 * MIB)
        graph.capture_end()
        graph.replay()
        assert values(large[:MIB]) == {7}


def test_another_thread_allocates_during_a_capture():
    stream, graph, made = torch.cuda.Stream(), torch.cuda.CUDAGraph(), []
    source = full(MIB, 1)

    def work():
        with torch.cuda.stream(stream):
            made.append(full(30 * MIB, 2))

    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        result = source.clone()
    graph.replay()
    assert (values(made.pop()), values(result)) == ({2}, {1})


def test_the_graph_trees_of_reduce_overhead_branch_and_rewind():
    """Going down another branch rewinds the pool to a checkpoint, under the first graph's output."""
    from torch._inductor import config, cudagraph_trees

    def graphed(size, static_inputs=()):
        def model(inputs):
            return [inputs.pop().clone()[:size].clone()]

        return cudagraph_trees.cudagraphify_impl(
            model,
            [source],
            static_inputs,
            device_index=0,
            is_backward=False,
            is_inference=True,
            stack_traces=[None],
        )

    # PyTorch would copy any other input with a kernel.
    source = empty(4 * MIB)
    root, branches = graphed(3 * MIB, [0]), [graphed(MIB), graphed(2 * MIB)]
    with config.patch({"triton.slow_path_cudagraph_asserts": True}):
        for step, branch in enumerate([0, 0, 0, 1, 1, 1, 0, 1]):
            torch.compiler.cudagraph_mark_step_begin()
            [trunk] = root([source.copy_(full(4 * MIB, step))])
            [leaf] = branches[branch]([trunk])
            assert values(leaf) == values(trunk) == {step}
            del trunk, leaf
    assert cudagraph_trees.get_manager(0).debug_checkpointing_counter > 0
    cudagraph_trees.reset_cudagraph_trees()


def test_a_mempool_keeps_its_memory_apart_and_within_the_limit():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        assert pool.use_count() == 2
        address = full(60 * MIB, 1).data_ptr()
        with pytest.raises(torch.OutOfMemoryError, match='budget "device"'):
            empty(130 * MIB)
    outside = empty(60 * MIB)
    with torch.cuda.use_mem_pool(pool):
        assert empty(60 * MIB).data_ptr() == address != outside.data_ptr()
    assert [it["total_size"] for it in pool.snapshot()] == [60 * MIB]
    with pytest.raises(torch.OutOfMemoryError):
        empty(50 * MIB)
    del pool
    assert values(full(50 * MIB, 2)) == {2}


def test_a_mempool_can_serve_others_as_a_last_resort():
    pool = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        address = empty(100 * MIB).data_ptr()
    assert empty(50 * MIB).data_ptr() == address


def test_the_profiler_sees_each_request_once():
    pool, before = torch.cuda.MemPool(), torch.cuda.memory_allocated()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        kept = empty(3 * MIB)
        with torch.cuda.use_mem_pool(pool):
            empty(5 * MIB)
        del kept
    events = profile.profiler.kineto_results.events()
    sizes = [it.nbytes() for it in events if it.name() == "[memory]"]
    assert sizes == [3 * MIB, 5 * MIB, -5 * MIB, -3 * MIB]
    assert torch.cuda.memory_allocated() == before


def replay_backwards(snapshot):
    """Undoes the events as PyTorch's viewer does, and checks that each block lies in a segment."""
    pages = set()

    def pages_of(start, size):
        return set(range(start >> 12, (start + size) >> 12))

    for segment in snapshot["segments"]:
        assert sum(block["size"] for block in segment["blocks"]) == segment["total_size"]
        assert not pages & pages_of(segment["address"], segment["total_size"])
        pages |= pages_of(segment["address"], segment["total_size"])
    for event in reversed(snapshot["device_traces"][0]):
        touched = pages_of(event.get("addr", 0), event["size"])
        if event["action"] in ("alloc", "free_completed", "segment_map", "segment_alloc"):
            assert touched <= pages, event
        if event["action"] in ("segment_map", "segment_alloc"):
            pages -= touched
        if event["action"] in ("segment_unmap", "segment_free"):
            assert not touched & pages, event
            pages |= touched


def test_a_snapshot_has_stacks_and_opens_in_pytorchs_tools_and_ours(tmp_path):
    def make_weights():
        return empty(7 * MIB)

    torch.cuda.memory._record_memory_history(stacks="python")
    started = time.time()
    weights, temporaries = make_weights(), [empty(size * MIB) for size in (30, 1, 40)]
    del temporaries[0]
    torch.cuda.empty_cache()
    graph, output = capture(weights.clone)
    with pytest.raises(torch.OutOfMemoryError):
        empty(100 * MIB)
    torch.cuda.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())

    segments = [it for it in snapshot["segments"] if it["device"] == 0]
    blocks = {block["address"]: block for it in segments for block in it["blocks"]}
    assert "make_weights" in [it["name"] for it in blocks[weights.data_ptr()]["frames"]]
    assert "capture" in [it["name"] for it in blocks[output.data_ptr()]["frames"]]
    assert graph.pool() in [it["segment_pool_id"] for it in segments]
    assert sum(it["total_size"] for it in segments) == torch.cuda.memory_reserved()
    assert sum(it["allocated_size"] for it in segments) == torch.cuda.memory_allocated()
    events = snapshot["device_traces"][0]
    assert {"segment_unmap", "segment_alloc", "oom"} <= {it["action"] for it in events}
    assert started - 1 < events[0]["time_us"] / 1e6 < time.time() + 1
    replay_backwards(snapshot)

    for tool in (_memory_viz.segsum, _memory_viz.trace, _memory_viz.trace_plot):
        assert tool(snapshot)
    replay = [sys.executable, "-m", "stowmem", "replay", tmp_path / "snapshot.pickle", "--json"]
    summary = json.loads(subprocess.check_output([*replay, "--device", "0"]))
    assert summary["peak_live"] >= 78 * MIB


def test_history_keeps_only_the_latest_events():
    torch.cuda.memory._record_memory_history(context=None, max_entries=10)
    for size in range(1, 100):
        empty(size)
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    assert len(events) == 10 and events[-2]["size"] == 99


def test_sharing_between_processes_is_refused():
    with pytest.raises(NotImplementedError, match="between processes"):
        empty(1).untyped_storage()._share_cuda_()


def test_tagged_tensors_sleep_and_wake_under_a_captured_graph():
    with stowmem.torch.tag("weights"):
        weights = [full(size, 3) for size in [100] * 50 + [80 * MIB]]
        empty(30 * MIB)
    graph, output = capture(lambda: weights[-1][-MIB:].clone())
    graph.replay()
    assert stowmem.torch.sleep("weights") == 82 * MIB
    assert values(full(100 * MIB, 1)) == {1}
    stowmem.torch.wake("weights")
    output.copy_(torch.zeros(MIB, dtype=torch.uint8))
    graph.replay()
    assert values(output) == values(weights[0]) == {3}


class Remember(torch.autograd.Function):
    """Its backward pass reads what it saved, with copies alone."""

    @staticmethod
    def forward(context, x, byte, seen):
        context.save_for_backward(full(20 * MIB, byte))
        context.seen = seen
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        context.seen.extend(values(context.saved_tensors[0].clone()))
        return gradient, None, None


@pytest.mark.parametrize("budget", [None, Budget("activations", "45MiB")])
def test_activations_spill_to_pinned_memory(budget):
    seen = []
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.empty(4, device="cuda", requires_grad=True)
        with stowmem.torch.spill_activations(budget=budget):
            for byte in range(12):
                x = Remember.apply(x, byte, seen)
        x.backward(torch.empty_like(x))
    assert seen == list(reversed(range(12)))
    assert stowmem.torch.device().spill_stats().host.written_bytes > 100 * MIB
    stowmem.torch.device().synchronize()
