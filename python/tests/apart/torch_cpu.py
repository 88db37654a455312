"""PyTorch's CPU allocator."""

import contextlib
import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stowmem
from stowmem import MIB, Budget

torch.set_num_threads(1)
OLDER = torch.ones(1000)
stowmem.torch.install("cpu", limit="256MiB")
DEVICE = stowmem.torch.device()


@pytest.fixture(autouse=True)
def whole_device():
    gc.collect()
    yield
    DEVICE.held_budget.set_limit("256MiB")


def test_tensors_are_counted_and_older_ones_still_work():
    before = DEVICE.stats().requested_bytes
    tensor = torch.ones(MIB)
    assert DEVICE.stats().requested_bytes == before + 4 * MIB
    assert OLDER.resize_(5000)[:1000].sum() + tensor.sum() + torch.empty(0).sum() == 1000 + MIB


def test_running_out_raises_with_our_reason():
    with pytest.raises(torch.OutOfMemoryError, match='over the limit of budget "device"'):
        torch.empty(100 * MIB)


def test_installing_again_changes_nothing_or_says_so():
    stowmem.torch.install("cpu")
    with pytest.raises(stowmem.InstallError, match="set_limit"):
        stowmem.torch.install("cpu", limit="1GiB")
    with pytest.raises(stowmem.InstallError, match=r"install\('cuda'\)"):
        stowmem.torch.device("cuda:0")


def test_the_profiler_sees_memory():
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.empty(MIB)
    assert {it.cpu_memory_usage for it in profile.events()} >= {4 * MIB, -4 * MIB}


def test_a_tensor_of_a_buffer_keeps_it():
    buffer = DEVICE.default_stream.alloc(1024, zeroed=True)
    tensor = torch.from_dlpack(buffer).view(torch.float32)
    with pytest.raises(stowmem.Pinned):
        buffer.free()
    assert (tensor.data_ptr(), tensor.sum()) == (buffer.address, 0)


class Layer(nn.Module):
    """It saves views, a tensor twice, one that is later changed in place, and another type."""

    def __init__(self):
        super().__init__()
        self.wide, self.norm = nn.Linear(64, 192), nn.BatchNorm1d(64)

    def forward(self, x):
        a, b, c = self.wide(x).split(64, dim=1)
        mixed = self.norm(a * b + c.t().sin().t() + a[7:8] * c[-300:].mean())
        return nn.functional.dropout((x + mixed * mixed).relu_(), 0.1).double().tanh().float()


def gradients(context, layers=20, passes=1, run=lambda model, x: model(x)):
    torch.manual_seed(0)
    model = nn.Sequential(*(Layer() for _ in range(layers)))
    with context:
        loss = run(model, torch.rand(4096, 64)).square().mean()
    for left in reversed(range(passes)):
        loss.backward(retain_graph=left > 0)
    return torch.cat([it.grad.flatten() for it in model.parameters()])


def assert_same(ours, stock):
    assert torch.equal(ours, stock) and stock.any()


@pytest.mark.parametrize("passes", [1, 2])
def test_spilled_activations_give_the_same_gradients_where_kept_ones_run_out(passes):
    stock = gradients(contextlib.nullcontext(), passes=passes)
    DEVICE.held_budget.set_limit("40MiB")
    DEVICE.trim()
    with pytest.raises(torch.OutOfMemoryError):
        gradients(contextlib.nullcontext())
    gc.collect()
    written = DEVICE.spill_stats().file.written_bytes
    assert_same(gradients(stowmem.torch.spill_activations(), passes=passes), stock)
    assert DEVICE.spill_stats().file.written_bytes > written + 100 * MIB


def test_a_budget_bounds_the_activations_and_they_go_with_their_graph():
    budget = Budget("activations", "16MiB")
    spilling = stowmem.torch.spill_activations(budget=budget)
    assert_same(gradients(spilling, 6), gradients(contextlib.nullcontext(), 6))
    with spilling:
        Layer()(torch.rand(4096, 64))
    DEVICE.trim()
    stats = DEVICE.spill_stats()
    assert 8 * MIB < budget.stats().peak_bytes <= 16 * MIB
    assert (budget.used_bytes, stats.device.buffers, stats.file.buffers) == (0, 0, 0)


def test_an_activation_that_fits_nowhere_raises_pytorchs_error():
    with pytest.raises(torch.OutOfMemoryError, match='budget "tiny"'):
        gradients(stowmem.torch.spill_activations(budget=Budget("tiny", "1MiB")))


def test_spilling_works_with_checkpoints_and_autocast():
    def run(model, x):
        with torch.autocast("cpu"):
            return model[1](checkpoint(model[0], x, use_reentrant=False))

    spilled = gradients(stowmem.torch.spill_activations(min_bytes=0), 2, run=run)
    assert_same(spilled, gradients(contextlib.nullcontext(), 2, run=run))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.GRUCell, nn.LSTMCell])
def test_gates_that_share_a_storage_but_no_version_get_the_same_gradients(kind):
    def run(context):
        torch.manual_seed(0)
        model = kind(256, 256)
        with context:
            out = model(torch.rand(2, 128, 256)[slice(2) if isinstance(model, nn.RNNBase) else 0])
        (out[0] if isinstance(out, tuple) else out).square().sum().backward()
        return torch.cat([it.grad.flatten() for it in model.parameters()])

    assert_same(run(stowmem.torch.spill_activations()), run(contextlib.nullcontext()))


@pytest.mark.parametrize("alias", [lambda it: it.data, lambda it: torch.from_numpy(it.numpy())])
def test_a_write_that_no_version_counts_reaches_the_next_save(alias):
    x, columns = torch.ones(1 << 15, requires_grad=True), torch.zeros(1 << 15, 2)
    with stowmem.torch.spill_activations():
        loss = 0
        for index in range(2):
            alias(columns)[:, index] = 3 + index
            loss += (x * columns[:, index]).sum()
    loss.backward()
    assert (x.grad == 7).all()


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("last", [torch.neg, torch.sin])
def test_what_an_operation_saves_and_then_fills_is_copied_once_it_is_filled(inplace, last):
    def run(context):
        torch.manual_seed(0)
        x = torch.randn(MIB // 4, requires_grad=True)
        with context:
            loss = last(nn.functional.rrelu(x * 2, training=True, inplace=inplace)).sum()
        stored = DEVICE.spill_stats().device.stored_bytes
        loss.backward()
        return x.grad, stored

    ours, stored = run(stowmem.torch.spill_activations())
    assert_same(ours, run(contextlib.nullcontext())[0])
    assert stored >= 2 * MIB


def test_a_counted_write_never_reaches_an_earlier_save():
    x = torch.ones(1 << 15, requires_grad=True)
    factor = 3 * torch.ones_like(x, requires_grad=True)
    with stowmem.torch.spill_activations():
        loss = (x * factor).sum() + (x * factor.add_(1).data).sum()
    loss.backward()
    assert (x.grad == 7).all()


def test_only_what_would_save_memory_is_copied():
    frozen, data = nn.Linear(512, 512).requires_grad_(False), torch.rand(16 * 512, 512)
    x = torch.rand(512, 512, requires_grad=True)
    with stowmem.torch.spill_activations():
        hidden = frozen(x * data[512:1024])
        loss = (hidden * hidden + hidden.sin() + x.cos()).sum()
    assert DEVICE.spill_stats().device.stored_bytes == 2 * MIB
    with torch.no_grad():
        x += 1
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("contents", ["keep", "discard"])
def test_tagged_tensors_sleep_and_wake_at_their_addresses(contents):
    with stowmem.torch.tag("weights"):
        weights = [torch.rand(size) for size in [100] * 500 + [3 * MIB, 5 * MIB + 1]]
        with stowmem.torch.tag("cache"):
            cache = torch.ones(100)
    copies, addresses = [it.clone() for it in weights], [it.data_ptr() for it in weights]
    held = DEVICE.held_budget.used_bytes
    assert 32 * MIB < stowmem.torch.sleep("weights", contents) < 35 * MIB
    assert DEVICE.held_budget.used_bytes <= held - 32 * MIB and cache.all()
    del weights[0], copies[0], addresses[0]

    DEVICE.trim()
    DEVICE.held_budget.set_limit(DEVICE.held_budget.used_bytes + 20 * MIB)
    with pytest.raises(MemoryError):
        stowmem.torch.wake("weights")
    DEVICE.held_budget.set_limit(None)
    stowmem.torch.wake("weights")
    assert [it.data_ptr() for it in weights] == addresses
    for weight, copy in zip(weights, copies, strict=True):
        assert torch.equal(weight, copy if contents == "keep" else 0 * copy)

    # What is written after a wake is kept by the next sleep.
    weights[-1].fill_(2)
    stowmem.torch.sleep("weights")
    stowmem.torch.wake("weights")
    assert (weights[-1] == 2).all()
    del weights, weight, cache
    assert [it.blocks.current for it in DEVICE.tags() if it.tag in ("weights", "cache")] == [0, 0]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_wakes_its_own_tensors_and_not_its_parents(in_child):
    def child():
        for call in (stowmem.torch.wake, stowmem.torch.sleep):
            with pytest.raises(stowmem.Forked):
                call("asleep")
        with stowmem.torch.tag("woken"):
            own = torch.ones(100)
        stowmem.torch.sleep("woken")
        stowmem.torch.wake("woken")
        assert own.all()

    with stowmem.torch.tag("asleep"):
        tensor = torch.ones(100)
    stowmem.torch.sleep("woken")
    stowmem.torch.wake("woken")
    stowmem.torch.sleep("asleep")
    in_child(child)
    stowmem.torch.wake("asleep")
    assert tensor.all()


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")
def test_forked_workers_read_the_parents_tensors_and_make_their_own():
    data = torch.arange(4000.0).view(40, 100)
    loader = torch.utils.data.DataLoader(
        data, 4, num_workers=2, multiprocessing_context="fork", collate_fn=lambda it: sum(it) * 2
    )
    assert torch.equal(sum(loader), 2 * data.sum(0))
