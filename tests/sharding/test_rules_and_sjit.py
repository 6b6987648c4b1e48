"""Rules, meshes and `sjit`. scalax is the oracle wherever it has the same feature."""

import dataclasses
import re
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scalax.sharding as scalax
from jax import P

import shardkeep as sk
import shardkeep.sharding as ours
from shardkeep.sharding import (
    FSDPShardingRule,
    MeshConfig,
    MeshShardingHelper,
    PolicyShardingRule,
    TreePathShardingRule,
    create_mesh,
    with_sharding_annotation,
)
from tests.support import scripts
from tests.support.oracle import assert_bits, weights


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    kernel: object
    bias: object


@dataclasses.dataclass
class Same(ours.ShardingRule):
    spec: object

    def apply(self, pytree):
        return jax.tree.map(lambda _: self.spec, pytree)


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def is_on(array, helper, spec):
    return array.sharding.is_equivalent_to(jax.NamedSharding(helper.mesh, spec), array.ndim)


@pytest.fixture
def helper():
    return MeshShardingHelper((2, -1), ("x", "y"))


@pytest.mark.processes
def test_the_package_imports_its_modules_on_first_use():
    scripts.run("""
        sk.inspect.sharding_info(np.zeros(3)), sk.inspect.tree_info({"a": np.zeros(3)})
        assert "jax" not in sys.modules and "sharding" in dir(sk) and not hasattr(sk, "nothing")
    """)


def test_every_public_name_of_scalax_is_there():
    for name, value in vars(scalax).items():
        if getattr(value, "__module__", None) == scalax.__name__:
            assert name in ours.__all__
    public = {name for name in dir(scalax.MeshShardingHelper) if not name.startswith("_")}
    assert public <= set(dir(MeshShardingHelper))


@pytest.mark.parametrize("size", [None, 1, 3, 4, 8])
def test_fsdp_picks_the_axis_that_scalax_does(size):
    rng = np.random.default_rng(0)
    lengths = [1, 2, 3, 7, 8, 12, 24, 33, 64]
    tree = [shaped(*map(int, rng.choice(lengths, rank))) for rank in range(4) for _ in range(80)]
    for least in (0, 24):
        got = FSDPShardingRule("f", size, least).apply(tree)
        assert got == scalax.FSDPShardingRule("f", size, least).apply(tree)
        assert len(set(got)) > 4


def test_fsdp_replicates_empty_arrays_and_numbers():
    assert FSDPShardingRule(min_fsdp_size=0).apply([shaped(0), 1.5]) == [P(), P()]


def test_patterns_and_policies_see_the_names_that_scalax_shows():
    tree = {"blocks": [Layer(shaped(8, 8), shaped(8))] * 2, "ids": {3: shaped(4, dtype=np.int32)}}
    tree |= {"step": shaped(), "one": shaped(1, 1), "nothing": None}

    def apply(module):
        names = []
        patterns = [("1/kernel", P("y")), ("kernel$", P("x", "y")), (re.compile("/3"), P("x"))]
        policy = lambda name, x: names.append(name) or P("x" if x.dtype == np.int32 else None)  # noqa: E731
        by_pattern = module.TreePathShardingRule(*patterns, strict=False).apply(tree)
        return by_pattern, module.PolicyShardingRule(policy).apply(tree), names

    assert apply(ours) == apply(scalax)


def test_a_strict_rule_names_every_leaf_that_it_misses():
    with pytest.raises(ValueError, match=r"no pattern matches:\s+b/c\s+b/d\s+Add"):
        TreePathShardingRule(("a", P())).apply(
            {"a": shaped(2), "b": {"c": shaped(2), "d": shaped(2)}}
        )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TreePathShardingRule(("(", P())), "unterminated"),
        (lambda: TreePathShardingRule([("a", P()), ("b", P())]), "a rule is a pair"),
        (lambda: TreePathShardingRule(("a", "x")), "'x', which is not a PartitionSpec"),
        (lambda: PolicyShardingRule(lambda *_: 3).apply({"w": shaped(2)}), "for 'w' the policy"),
        (lambda: FSDPShardingRule(fsdp_axis_size=0), "fsdp_axis_size"),
        (lambda: MeshShardingHelper((3, -1), ("x", "y")), "multiple of 3 devices, and there are 8"),
        (lambda: MeshShardingHelper((-1, -1), ("x", "y")), "only one size"),
        (lambda: MeshShardingHelper((8,), ("x", "y")), "1 sizes for the axes"),
        (lambda: create_mesh(MeshConfig(["a", "a"], {"a": 8})), "different names"),
        (lambda: create_mesh(MeshConfig(["a"], {"a": 4})), r"\(a=4\) needs 4 devices, and there"),
        (lambda: create_mesh(MeshConfig(["a"], {"a": 8, "b": 1})), r"names \['b'\]"),
        (lambda: create_mesh(MeshConfig(["a"], {"a": 0})), "whole number"),
        (
            lambda: create_mesh(MeshConfig(["a"], {"a": 8}, {"a": 2})),
            "in each slice, and there are 4",
        ),
        (lambda: create_mesh(MeshConfig(["a"], {"a": 2}, {"a": 3})), "needs 3 slices"),
        (
            lambda: create_mesh(MeshConfig(["a"], {"a": 4}, {"a": 2}, process_is_granule=True)),
            "needs 2 processes, and there are 1",
        ),
    ],
)
def test_bad_rules_and_meshes_are_explained(make, message):
    with pytest.raises(sk.MismatchError, match=message):
        make()


def test_ordinary_and_hybrid_meshes():
    mesh = create_mesh(MeshConfig(["data", "one", "model"], {"data": -1, "model": 2}))
    assert dict(mesh.shape) == {"data": 4, "one": 1, "model": 2}
    hybrid = create_mesh(MeshConfig(["a", "b"], {"a": 2, "b": 2}, {"b": 2}))
    assert hybrid.device_ids.tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert MeshShardingHelper.from_mesh(hybrid).match_sharding_rule(P("b"), 0).mesh is hybrid


def test_a_hybrid_mesh_has_the_order_that_jax_gives_it(monkeypatch):
    from jax.experimental import mesh_utils

    kind = {"platform": "gpu", "device_kind": "made up"}
    devices = [types.SimpleNamespace(id=i, slice_index=i % 4, **kind) for i in range(24)]
    monkeypatch.setattr(jax.sharding, "Mesh", lambda grid, *_, **__: grid)
    grid = create_mesh(MeshConfig(["a", "b"], {"a": 3, "b": 2}, {"a": 2, "b": -1}), devices)
    assert grid.tolist() == mesh_utils.create_hybrid_device_mesh([3, 2], [2, 2], devices).tolist()
    with pytest.raises(sk.MismatchError, match="needs 2 slices, and there are 4"):
        create_mesh(MeshConfig(["a"], {"a": 12}, {"a": 2}), devices)


def train(module):
    """A program that uses most of the API."""
    helper = module.MeshShardingHelper([-1, 2], ["data", "model"])
    rule = module.TreePathShardingRule(("kernel", P("data", "model")), ("bias", P("model")))
    start = {"layer": Layer(weights((16, 8)), weights((8,))), "step": np.int32(0)}
    shard, gather = helper.make_shard_and_gather_fns(start, rule)

    def step(state, batch, rate):
        assert module.get_global_mesh_helper() is helper and module.get_global_mesh() is helper.mesh
        assert list(module.get_global_annotation_shardings()) == ["hidden"]

        def loss(layer):
            hidden = module.with_sharding_annotation(batch @ layer.kernel + layer.bias, "hidden")
            return (module.with_sharding_annotation(hidden, "unknown") ** 2).mean()

        value, slope = jax.value_and_grad(loss)(state["layer"])
        slope = module.with_sharding_constraint(slope, rule)
        layer = jax.tree.map(lambda w, g: w - 0.5 * g, state["layer"], slope)
        return {"layer": layer, "step": state["step"] + 1}, value * rate

    step = helper.sjit(
        step,
        in_shardings=[rule, P("data")],
        out_shardings=(rule, P()),
        static_argnums=(2,),
        args_sharding_constraint=[rule, P(("data", "model"))],
        annotation_shardings={"hidden": P("data", "model")},
        donate_argnums=0,
    )
    state = first = helper.apply_shard_and_gather_fns(shard, start)
    batch = helper.local_data_to_global_array(weights((8, 16)), mesh_axis_subset="data")
    constraints = re.findall("sharding_constraint .*", step.lower(state, batch, 2).as_text())
    for _ in range(2):
        state, value = step(state, batch, 2)
    assert first["layer"].kernel.is_deleted() and module.get_global_mesh() is None
    shardings = jax.tree.map(lambda x: x.sharding, (state, batch, value))
    return helper.apply_shard_and_gather_fns(gather, state), shardings, constraints


def test_a_scalax_program_works_after_changing_its_import():
    (got, *got_shardings), (want, *want_shardings) = train(ours), train(scalax)
    assert got_shardings == want_shardings and len(got_shardings[1]) >= 7
    assert type(got["layer"].kernel) is np.ndarray
    jax.tree.map(assert_bits, got, want)


@pytest.mark.parametrize("axes", [None, "y", ("y", "x")])
@pytest.mark.parametrize("batch_axis", [0, 1])
def test_local_data_lands_where_scalax_puts_it(helper, axes, batch_axis):
    data = weights((8, 16))
    want = scalax.MeshShardingHelper((2, 4), ("x", "y"))
    got = helper.local_data_to_global_array({"a": data}, batch_axis, axes)["a"]
    assert got.sharding == want.local_data_to_global_array(data, batch_axis, axes).sharding
    kept, data[:] = data.copy(), 0
    assert_bits(got, kept)
    with pytest.raises(sk.MismatchError, match=r"not \['z'\]"):
        helper.local_data_to_global_array(data, mesh_axis_subset="z")


def test_sjit_matches_anew_when_shapes_change_and_traces_once_for_each(helper):
    traces, rule = [], FSDPShardingRule("y", 4, 16)
    double = helper.sjit(lambda x: traces.append(x.shape) or x * 2, rule, rule)
    for shape, spec in [((8, 3), P("y")), ((3, 8), P(None, "y")), ((4,), P())] * 2:
        assert is_on(double(np.ones(shape, np.float32)), helper, spec)
    assert traces == [(8, 3), (3, 8), (4,)]
    assert double.lower(shaped(5, 12)).compile().output_shardings.spec == P(None, "y")


@pytest.mark.parametrize(
    "static", [{"static_argnums": 1}, {"static_argnums": [-2]}, {"static_argnames": "make"}]
)
def test_static_arguments_have_no_shardings_and_may_decide_the_result(helper, static):
    def build(x, make, y):
        return make((8, 3) if make is jnp.ones else (3, 8)) + x + y

    rule = FSDPShardingRule("y", 4, 1)
    jitted = helper.sjit(build, (P(), None), rule, args_sharding_constraint=(rule, P()), **static)
    assert is_on(jitted(1.0, jnp.ones, 2.0), helper, P("y"))
    assert is_on(zeros := jitted(1.0, jnp.zeros, 2.0), helper, P(None, "y")) and zeros[0, 0] == 3
    with pytest.raises(TypeError):
        helper.sjit(build, (P(), P(), P()))(1.0, jnp.ones, 2.0)


def test_sjit_takes_keywords_and_specs_for_whole_subtrees(helper):
    def grow(x, *, rows):
        """Its own words."""
        return [jnp.full((rows, 4), x)] * 2, x

    jitted = helper.sjit(grow, out_shardings=(P("x"), None), static_argnames="rows")
    (first, second), last = jitted(x=1.0, rows=2)
    assert (
        is_on(first, helper, P("x")) and is_on(second, helper, P("x")) and is_on(last, helper, P())
    )
    assert jitted.__doc__ == "Its own words."
    by_rule = helper.sjit(grow, None, FSDPShardingRule("y", 4, 1), static_argnames="rows")
    assert [by_rule(1.0, rows=n)[0][0].sharding.spec[0] for n in (2, 8)] == [None, "y"]


def test_a_jitted_layer_follows_the_annotations_of_each_caller(helper):
    traces = []
    layer = jax.jit(lambda x: traces.append(1) or with_sharding_annotation(x + 1, "out"))
    x = jnp.ones((8, 8))
    assert layer(x).sharding.num_devices == 1
    for spec in (P("x"), P(None, "y"), P("x")):
        assert is_on(helper.sjit(layer, annotation_shardings={"out": spec})(x), helper, spec)
    assert len(traces) == 3
    assert is_on(helper.sjit(layer, annotation_shardings={"out": Same(P("y"))})(x), helper, P("y"))


def test_each_thread_has_its_own_context(helper):
    other, meeting = MeshShardingHelper([8], ["z"]), threading.Barrier(3, timeout=100)
    shared = helper.get_context(annotation_shardings={"a": P("x")})

    def look(context):
        assert ours.get_global_mesh() is None
        with context:
            meeting.wait()
            seen = ours.get_global_mesh_helper(), ours.get_global_annotation_shardings()
            meeting.wait()
        return seen, ours.get_global_mesh()

    with other.get_context(), ThreadPoolExecutor(3) as pool:
        found = list(pool.map(look, [shared, other.get_context(), shared]))
        with pytest.raises(KeyError), shared:
            raise KeyError
        assert ours.get_global_mesh_helper() is other
    annotated = (helper, {"a": P("x")})
    assert found == [(annotated, None), ((other, None), None), (annotated, None)]
    assert ours.with_sharding_constraint(found, P("x")) is found


def test_the_problems_of_a_plan_are_fit_for_a_terminal_and_for_xml():
    plan = ours.explain({"\x1b[2J\uffff": np.ones(3)}, P("x"), {"x": 2}, show=False)
    assert plan.problems == [r"\u{1b}[2J\u{ffff}: axis 0 of length 3 does not divide into 2 shards"]
