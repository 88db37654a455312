import pyarrow as pa
import pyarrow.parquet
import pytest

import stowmem
from stowmem import Device


def summarize(path):
    names = pa.array(f"name {row % 1000}" for row in range(200_000))
    pa.parquet.write_table(pa.table({"name": names, "value": range(len(names))}), path)
    return (
        pa.parquet.read_table(path).group_by("name").aggregate([("value", "sum")]).sort_by("name")
    )


def test_a_query_gives_the_same_table_and_frees_what_it_took(tmp_path):
    device = Device()
    with stowmem.pyarrow.use(device) as pool:
        assert pa.default_memory_pool().backend_name == "stowmem"
        ours = summarize(tmp_path / "ours.parquet")
    assert pa.default_memory_pool().backend_name != "stowmem"
    assert ours == summarize(tmp_path / "stock.parquet")
    assert device.stats().peak_requested_bytes >= pool.max_memory() > 2 << 20
    del ours
    with stowmem.pyarrow.use(device):
        pool.release_unused()  # PyArrow passes this to its default pool
    assert (pool.bytes_allocated(), device.stats().held_bytes) == (0, 0)


def test_running_out_raises_with_our_reason_and_keeps_the_buffer():
    pool = stowmem.pyarrow.memory_pool(Device(limit="4MiB"))
    buffer = pa.allocate_buffer(3, memory_pool=pool, resizable=True)
    memoryview(buffer).cast("B")[:] = b"abc"
    with pytest.raises(pa.ArrowMemoryError, match='over the limit of budget "device"'):
        buffer.resize(8 << 20)
    buffer.resize(3 << 20)
    assert buffer[:3].to_pybytes() == b"abc" and pool.bytes_allocated() == 3 << 20


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"CXX": "no-such-compiler"}, "apt-get install g++"),
        ({"CXX": "c++ -fno-such-flag"}, "did not compile"),
        ({"STOWMEM_CACHE": "/dev/null/cache"}, "set STOWMEM_CACHE"),
    ],
)
def test_a_plugin_that_cannot_be_built_says_what_to_do(apart, variables, words):
    source = """
import stowmem
try:
    stowmem.pyarrow.use(stowmem.Device())
except stowmem.InstallError as error:
    print(error)
"""
    assert words in apart(source, **{"STOWMEM_CACHE": "empty", **variables})


def test_a_plugin_is_built_once(apart):
    stowmem.pyarrow.memory_pool(Device())
    source = "import stowmem; print(stowmem.pyarrow.use(stowmem.Device()).pool.backend_name)"
    assert apart(source, CXX="no-such-compiler") == "stowmem\n"
