"""Peak memory beyond the arrays, as the kernel counts it."""

import sys

import pytest

from tests.support import scripts

pytestmark = [pytest.mark.processes, pytest.mark.stress]


MEASURE = """
    import jax
    from tests.support.oracle import sharded
    from tests.support.scripts import growth

    path, kind, limit = sys.argv[1], sys.argv[2], eval(sys.argv[3])
    array = np.arange(1 << 28, dtype=np.uint32).reshape(1 << 14, 1 << 14)
    if kind == "jax":
        array = jax.block_until_ready(jax.device_put(array, sharded(["x"])))
    like = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharded([None, "x"]))
    options = {"memory_limit": limit, "compression": "float"}
    print(growth(lambda: sk.save_async(path, array, **options).result()))
    print(growth(lambda: sk.load(path, like if kind == "jax" else None, memory_limit=limit)) - 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("kind", "limit", "most"), [("jax", 16, 32), ("numpy", 16, 32), ("numpy", None, 128)]
)
def test_a_large_array_takes_little_working_memory(path, kind, limit, most, monkeypatch):
    """All sizes are in MiB. Threads' stacks and the libraries' own pages come on top of a limit."""
    monkeypatch.setitem(scripts.ENVIRONMENT, "SHARDKEEP_THREADS", "8")
    saving, loading = map(int, scripts.run(MEASURE, path, kind, limit and limit << 20)[0].split())
    assert 0 < saving <= most
    assert -16 <= loading <= most
    if limit is None:
        assert saving > 32, "the cases with a limit would pass without it"
