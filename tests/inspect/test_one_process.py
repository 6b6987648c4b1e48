"""What `shardkeep.inspect` prints in one process, and the HTML for notebooks."""

import builtins
import gc
import html.parser
import re
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import shardkeep as sk
from shardkeep.inspect import (
    label_array,
    pretty_memory_stats,
    print_array_stats,
    sharding_info,
    sharding_vis,
    simple_array_info,
    tree_info,
)
from tests.support.oracle import sharded

NASTY = "[/red]:smile:<b>&\x1b[2J"
NASTY_SHOWN = r"[/red]:smile:<b>&\u{1b}[2J"


@pytest.fixture
def printed(capsys):
    """The cells of each line that has been printed since the last call."""

    def read():
        lines = capsys.readouterr().out.splitlines()
        rows = [[cell.strip() for cell in line.split("│")[1:-1]] for line in lines]
        return [" | ".join(row) for row in rows if any(row)]

    return read


@pytest.fixture
def only_new_arrays(monkeypatch):
    old, live_arrays = jax.live_arrays(), jax.live_arrays
    known = set(map(id, old))
    monkeypatch.setattr(
        jax, "live_arrays", lambda: [a for a in live_arrays() if id(a) not in known]
    )
    yield
    del old


def put(shape, *spec, mesh=(4, 2), **options):
    return jax.device_put(np.ones(shape, np.float32), sharded(spec, mesh, **options))


def test_panels_of_each_kind_of_value(printed):
    deleted = jax.device_put(np.ones(2, np.int8), jax.devices()[2])
    deleted.delete()
    pod = jax.NamedSharding(jax.sharding.AbstractMesh((2, 256), ("a", "b")), P(None, ("b", "a")))
    for value, lines in [
        (np.zeros((2, 0, 3)), "shape: (2, 0, 3);dtype: float64;size: 0.0 B;numpy array"),
        (np.int8(7), "shape: ();dtype: int8;value: 7;size: 1.0 B;numpy array"),
        (jnp.asarray(4), "shape: ();dtype: int32;value: 4;size: 4.0 B;weakly-typed;not sharded"),
        (jax.random.key(0), "shape: ();dtype: key<fry>;size: 8.0 B;not sharded"),
        (
            deleted,
            "shape: (2,);dtype: int8;size: 2.0 B;deleted or donated;device: cpu:2;not sharded",
        ),
        (jax.core.ShapedArray((3,), np.int8), "shape: (3,);dtype: int8;size: 3.0 B;ShapedArray"),
        (
            jax.ShapeDtypeStruct((1 << 20, 1 << 20), jnp.bfloat16, sharding=pod),
            "shape: (1048576, 1048576);dtype: bfloat16;size: 2.0 TiB;ShapeDtypeStruct;"
            "NamedSharding: P(None, ('b', 'a'));"
            "axis 1 is sharded: device 0 contains 0:2048 (1/512);Total size: 1048576",
        ),
        ([1, 2], "type: list;len: 2"),
        (NASTY, f"type: str;value: {NASTY_SHOWN}"),
        (None, "None"),
    ]:
        for show in (sharding_info, simple_array_info):
            show(value)
            assert ";".join(printed()) == lines


def gradient(function):
    return jax.grad(lambda x: function(x).sum())


@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        gradient,
        lambda f: gradient(jax.jit(f)),
        lambda f: jax.jit(gradient(jax.checkpoint(f))),
        lambda f: jax.jit(jax.vmap(gradient(f))),
        lambda f: jax.vmap(jax.jit(f)),
    ],
)
def test_traced_arrays_show_the_sharding_that_they_will_have(transform, printed):
    def watched(x):
        sharding_info(x * 2), sharding_vis(x)
        return x**2

    x = put((4, 16), None, "x")
    with jax.checking_leaks():
        got = transform(watched)(x)
    np.testing.assert_array_equal(got, transform(lambda x: x**2)(x))
    lines = printed()
    for line in ["shape: (4, 16)", "called in jit", "axis 1 is sharded: CPU 0 contains 0:4 (1/4)"]:
        assert lines.count(line) == 1
    assert "CPU 0,1 | CPU 2,3 | CPU 4,5 | CPU 6,7" in lines


def test_an_explicit_sharding_is_known_while_tracing(printed):
    explicit = put((8,), "y", axis_types=(jax.sharding.AxisType.Explicit,) * 2)
    for x, known in [(explicit, True), (put((8,), "y"), False)]:
        assert not jax.make_jaxpr(simple_array_info)(x).eqns
        assert ("NamedSharding: P('y',)" in printed()) == known


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, gradient])
def test_shard_map_shows_one_block(transform, printed):
    x = put((8, 6), "x")

    @jax.shard_map(mesh=x.sharding.mesh, in_specs=P("x"), out_specs=P("x"))
    def watched(block):
        sharding_info(block), sharding_vis(block), label_array(block, "a"), tree_info(block)
        return block

    transform(watched)(x)
    lines = printed()
    assert lines[0] == "shape: (2, 6)"
    assert lines[4:6] == ["one block of a shard_map over 'x', 'y'", "each device"]


@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        ((), ()),
        ((8,), (("z", "x"),)),
        ((0, 4), (None, "y")),
        ((4, 400), ("z", ("x", "y"))),
        ((2, 3, 4), ("y", None, "x")),
        ((2, 1, 2, 5, 2), ("z", None, "x", None, "y")),
    ],
)
def test_the_grid_lists_shards_in_the_order_of_their_indices(shape, spec, capsys):
    x, holders = put(shape, *spec, mesh=(2, 2, 2)), {}
    probe = tuple(max(n, 1) for n in shape)
    for device, index in x.sharding.devices_indices_map(probe).items():
        holders.setdefault(tuple(part.start or 0 for part in index), []).append(device.id)
    want = [",".join(map(str, sorted(ids))) for _, ids in sorted(holders.items())]
    on_paper = jax.NamedSharding(x.sharding.mesh.abstract_mesh, P(*spec))
    for value in (x, jax.ShapeDtypeStruct(shape, x.dtype, sharding=on_paper)):
        sharding_vis(value, use_color=True)
        out = capsys.readouterr().out
        assert re.findall(r"(?:CPU|device) ([\d,]+)", out) == want
        assert max(map(len, out.splitlines())) <= 80


def test_the_grid_of_a_pod_leaves_out_its_middle(printed):
    pod = jax.NamedSharding(jax.sharding.AbstractMesh((32, 32, 16), ("a", "b", "c")), P("a", "b"))
    sharding_vis(jax.ShapeDtypeStruct((64, 64), np.int8, sharding=pod), max_width=60)
    rows = printed()
    assert len(rows) == 16 and rows[0] == "device 0-15 | device 16-31 | … | device 496-511"
    assert rows[-1].endswith("device 16368-16383")
    sharding_vis(np.zeros((2, 2, 2, 2)))
    assert printed() == ["host"]
    with pytest.raises(ValueError, match="is not a jax array"):
        sharding_vis([1])


def test_array_stats_count_each_buffer_once_and_keep_nothing_alive(printed, only_new_arrays):
    cut, copied, small = put((64, 64), "x"), put((32, 32)), put((8,), ("x", "y"))
    scalars = [jax.device_put(np.int32(i)) for i in range(3)]
    np.asarray(cut), np.asarray(copied), cut.addressable_data(0)
    label_array(copied, NASTY)
    print_array_stats(hide_small_arrays=True)
    assert printed() == [
        "4.0 KiB | (64, 64) | float32 | ✔ (16.0 KiB total) | ",
        f"4.0 KiB | (32, 32) | float32 | replicated | {NASTY_SHOWN}",
        "4.0 B | small arrays |  |  | ",
        "12.0 B | 3\xd7s | int32 |  | ",
        "8.0 KiB |  |  |  | ",
    ]
    jax.jit(lambda x: x + 1, donate_argnums=0)(cut)
    gone = weakref.ref(copied)
    del copied, scalars
    gc.collect()
    assert cut.is_deleted() and gone() is None
    print_array_stats()
    assert printed() == [f"4.0 B | {small.shape} | float32 | ✔ (32.0 B total)", "4.0 B |  |  | "]


def test_memory_stats(capsys, only_new_arrays):
    stats = {"num_allocs": 5, "bytes_in_use": 3 << 30}
    pretty_memory_stats(jax.devices()[1], stats)
    out = capsys.readouterr().out
    assert (
        "5 allocs" in out and "│ bytes_in_use │ 3.0 GiB │ 3221225472 │" in out and len(stats) == 2
    )
    _held = put((512,), "y"), jax.device_put(np.ones(9, np.int8), jax.devices()[0])
    pretty_memory_stats(jax.devices()[1])
    assert "Live arrays take 1.0 KiB" in capsys.readouterr().out


def test_tree_info_sums_what_each_device_holds(capsys):
    arrays = [put((64, 8), "x", "y"), put((16,)), put((32,), "x", mesh=(2,)), jnp.ones(3)]
    pinned = jax.device_put(put((8,)), sharded(["x"]).with_memory_kind("pinned_host"))
    tree = {"arrays": arrays, "tied": arrays[0], "host": np.ones(5), "pinned": pinned, "n": 1}
    info, want = tree_info(tree), dict.fromkeys(range(8), 0)
    for shard in (shard for array in arrays for shard in array.addressable_shards):
        want[shard.device.id] += shard.data.nbytes
    assert (info.device_bytes, info.host_bytes) == (want, 40 + 32)
    assert info.nbytes == sum(x.nbytes for x in arrays) + 40 + 32
    assert [leaf.where for leaf in info.leaves] == [
        *("P('x', 'y')", "replicated", "P('x',)", "CPU 0"),
        *("P('x', 'y')", "host", "P('x',) in pinned_host"),
    ]
    assert re.search(r"CPU 1 +━+ +384.0 B\nCPU 2-7 +━+ +320.0 B each\n", capsys.readouterr().out)
    on_paper = jax.ShapeDtypeStruct((64, 8), np.float32, sharding=arrays[0].sharding)
    assert tree_info([on_paper] * 2, show=False).device_bytes == dict.fromkeys(range(8), 512)


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(source)

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_names_stay_text_in_terminals_and_in_html(path, capsys):
    tree = {NASTY: np.ones((3, 5), np.float32)}
    sk.save(path, tree, metadata={"<i>": "<script>"})
    rule = sk.sharding.TreePathShardingRule(("<img>", P()))
    for report in (tree_info(tree), sk.sharding.explain(path, rule, {"<u>": 2}), sk.describe(path)):
        page = Page(report._repr_html_())
        assert page.tags == {"div", "table", "thead", "tbody", "tr", "th", "td"}
        assert {NASTY_SHOWN, "(3, 5)", "float32", "60.0 B"} <= set(page.texts)
    assert "metadata: {'<i>': '<script>'}" in page.texts
    sharding_info(tree[NASTY], NASTY)
    out = capsys.readouterr().out
    assert out.count(NASTY_SHOWN) == 4 and "\x1b" not in out


def test_a_notebook_shows_a_report_once_in_each_cell(monkeypatch, capsys):
    shown = []
    publisher = types.SimpleNamespace(publish=shown.append)
    shell = types.SimpleNamespace(kernel=None, display_pub=publisher, execution_count=1)
    monkeypatch.setattr(builtins, "get_ipython", lambda: shell, raising=False)
    info = tree_info({"a": np.ones(3)})
    info._ipython_display_()
    assert shown == [{"text/html": info._repr_html_(), "text/plain": str(info)}]
    shell.execution_count = 2
    info._ipython_display_()
    assert len(shown) == 2 and not capsys.readouterr().out


@pytest.mark.parametrize("rows", [30, 31])
def test_a_table_that_scrolls_in_a_notebook_says_so(rows):
    page = tree_info([np.ones(1)] * rows, show=False)._repr_html_()
    assert ("max-height" in page, f"scroll for all {rows} rows" in page) == (rows > 30, rows > 30)
