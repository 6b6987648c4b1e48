"""Rules on checkpoints: `load(sharding=rule)` and `explain`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import shardkeep as sk
from shardkeep.sharding import (
    FSDPShardingRule,
    MeshShardingHelper,
    PolicyShardingRule,
    ShardingRule,
    TreePathShardingRule,
    explain,
)
from tests.support import scripts
from tests.support.oracle import abstract, assert_bits, weights

HELPER = MeshShardingHelper((2, 4), ("x", "y"))
MESH = HELPER.mesh
PARAMS = {
    "embed": weights((32, 8)),
    "layers": [
        {"kernel": weights((8, 16), seed=i), "bias": weights((16,), seed=i)} for i in (1, 2)
    ],
}
RULE = TreePathShardingRule(("embed", P("y")), ("kernel", P("x", "y")), ("bias", P()))


class LastAxis(ShardingRule):
    def apply(self, pytree):
        return jax.tree.map(lambda x: P(*[None] * (len(x.shape) - 1), "y"), pytree)


class Reversed(TreePathShardingRule):
    def apply(self, pytree):
        return jax.tree.map(lambda spec: P(*tuple(spec)[::-1]), super().apply(pytree))


@dataclasses.dataclass
class State:
    params: object
    step: object


def by_name(tree, separator="/"):
    pairs = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(k, simple=True, separator=separator): x for k, x in pairs}


def specs(tree):
    return jax.tree.map(lambda x: x.sharding.spec, tree)


@pytest.mark.parametrize(
    "rule",
    [
        RULE,
        FSDPShardingRule("y", 4, 100),
        PolicyShardingRule(lambda name, x: P("x") if "1" in name else None),
        LastAxis(),
        Reversed(*RULE.rules),
        {
            "embed": P(None, "x"),
            "layers": [None, TreePathShardingRule(("^k", P("y")), strict=False)],
        },
    ],
)
def test_load_explain_and_match_agree(path, rule):
    sk.save(path, PARAMS)
    want = HELPER.match_sharding_rule(rule, PARAMS)
    like = jax.tree.map(lambda x: abstract(x, None), PARAMS)
    for got in (
        sk.load(path, sharding=rule, mesh=MESH),
        sk.load(path, like, sharding=rule, mesh=HELPER),
    ):
        assert jax.tree.map(lambda x: x.sharding, got) == want
        jax.tree.map(assert_bits, got, PARAMS)
    for source in (path, str(path), PARAMS, like):
        plan = explain(source, rule, MESH, show=False)
        assert {leaf.name: (leaf.spec, leaf.bytes_per_device) for leaf in plan.leaves} == {
            name: (x.sharding.spec, x.addressable_data(0).nbytes)
            for name, x in by_name(got).items()
        }
        assert plan.problems == []


def test_rules_see_what_the_load_will_return(path):
    sk.save(path, {"model": PARAMS, "optimizer": weights((3,))})
    seen = {}
    rule = PolicyShardingRule(lambda name, x: seen.update({name: (x.shape, x.dtype)}) or P("x"))
    with jax.set_mesh(MESH):
        got = sk.load(
            path, select="*embed", rename={"^model": "m"}, dtype="bfloat16", sharding=rule
        )
    assert seen == {"m/embed": ((32, 8), jnp.bfloat16)} and specs(got) == {"m": {"embed": P("x")}}


@pytest.mark.parametrize("rule", [FSDPShardingRule("y", None, 1), LastAxis()])
def test_rules_pass_over_all_that_is_no_array(path, rule):
    keys = jax.random.split(jax.random.key(1), 4)
    others = {"note": "x" * 5000, "n": 3, 7: None, "f": np.float64(2), "step": jnp.array(5)}
    sk.save(path, {"keys": keys, "mine": sk.PerProcess(np.arange(3)), **others})
    got = sk.load(path, sharding=rule, mesh=MESH)
    assert got["keys"].sharding.spec == P("y") and (got["keys"] == keys).all()
    assert got["step"].sharding.spec == P() and type(got["mine"][0]) is np.ndarray
    assert {key: got[key] for key in others} == others
    assert [leaf.name for leaf in explain(path, rule, MESH, show=False).leaves] == ["keys", "step"]


def test_a_dict_of_rules_fits_any_node_of_like_and_numpy_needs_no_rule(path):
    sk.save(path, State(PARAMS, np.arange(3)))
    like = State(jax.tree.map(jnp.asarray, PARAMS), np.arange(3))
    got = sk.load(path, like, sharding={"params": RULE}, mesh=MESH)
    assert specs(got.params) == RULE.apply(PARAMS) and type(got.step) is np.ndarray


@pytest.mark.parametrize(
    ("rule", "mesh", "message"),
    [
        (
            TreePathShardingRule(("embed|kernel", P())),
            MESH,
            r"(no rule matches +layers/./bias\s*){2}",
        ),
        ({"embed": P()}, MESH, "no rule matches +layers/0/kernel"),
        ({"embd": P()}, MESH, "a sharding for embd, and no such part"),
        (
            TreePathShardingRule(("", P(None, "x"))),
            MESH,
            r"cannot be sharded +layers/0/bias: \(16,\)",
        ),
        (TreePathShardingRule(("", P("z"))), MESH, "embed: .* does not fit the mesh"),
        (TreePathShardingRule(("", P("x", "x"))), MESH, "embed: .* does not fit the mesh"),
        (RULE, None, "pass a `mesh`"),
        (RULE, MESH.abstract_mesh, "pass a `mesh`"),
        ("x", MESH, "a Sharding, a PartitionSpec or a rule, not 'x'"),
    ],
)
def test_rules_that_do_not_fit_are_explained(path, rule, mesh, message):
    sk.save(path, PARAMS)
    with pytest.raises(sk.MismatchError, match=message):
        sk.load(path, sharding=rule, mesh=mesh)


@pytest.mark.parametrize(
    "mesh", [{"data": 64, "model": 4}, jax.sharding.AbstractMesh((64, 4), ("data", "model"))]
)
def test_explain_plans_for_a_pod_and_flags_every_kind_of_problem(mesh, capsys):
    shapes = {"good": (8192, 4096), "odd": (32001, 8), "big": (1024, 1024), "small": (1023, 1024)}
    shapes |= dict.fromkeys(["typo", "twice", "long", "forgotten"], (64,))
    rule = TreePathShardingRule(
        ("good", P("data", "model")),
        ("odd", P(("data", "model"))),
        ("big|small", P()),
        ("^small", P("data")),
        ("typo", P("modle")),
        ("twice", P(("data", "data"))),
        ("long", P(None, "data")),
        (r"\[/bold]", P()),
    )
    shapes = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    plan = explain(shapes, rule, mesh)
    assert plan.problems == [
        "odd: axis 0 of length 32001 does not divide into 256 shards",
        "big: 4.0 MiB replicated on every device",
        "typo: the mesh has no axis 'modle'",
        "twice: the spec uses 'data' twice",
        "long: the spec has 2 entries, and the array only 1",
        "forgotten: no rule matches",
        "unused pattern: ^small",
        r"unused pattern: \[/bold]",
    ]
    good = plan.leaves[0]
    assert (good.spec, good.rule, good.bytes_per_device) == (P("data", "model"), "good", 512 << 10)
    assert plan.bytes_per_device == 4 * (128 * 1024 + 126 * 8 + 2047 * 1024 + 4 * 64)
    out = capsys.readouterr().out
    assert out == f"{plan}\n" and all(f"! {problem}\n" in out for problem in plan.problems)
    row = "│ good │ (8192, 4096) │ float32 │ P('data', 'model') │ good │ 512.0 KiB │"
    assert row in " ".join(out.split()) and "plan for 256 devices (data=64, model=4)" in out


def test_a_long_plan_prints_like_layers_once():
    layer = dict.fromkeys(["w1", "b"], jax.ShapeDtypeStruct((8,), np.float32))
    rule = TreePathShardingRule((r"^7/w", P()), ("w", P("x")))
    plan = explain([layer] * 60, rule, {"x": 2}, show=False)
    assert len(plan.leaves) == 120 and len(str(plan).splitlines()) == 10
    for line in ["{0..6,8..59}/w1 \xd759", "│ 7/w1 ", "! {0..59}/b \xd760: no rule matches"]:
        assert line in str(plan)


def write_orbax(path, tree):
    import orbax.checkpoint as ocp

    ocp.PyTreeCheckpointer().save(path, {**tree, "step": 3})
    return path


def write_safetensors(path, tree):
    from safetensors.numpy import save_file

    save_file(by_name(tree, "."), path.with_suffix(".safetensors"))
    return path.with_suffix(".safetensors")


def write_flax(path, tree):
    from flax import serialization

    path.with_suffix(".msgpack").write_bytes(serialization.to_bytes({**tree, "step": 3}))
    return path.with_suffix(".msgpack")


@pytest.mark.parametrize("write", [write_orbax, write_safetensors, write_flax])
def test_rules_shard_the_checkpoints_of_other_libraries(path, write):
    path = write(path, PARAMS)
    got = {
        k.replace(".", "/"): x for k, x in by_name(sk.load(path, sharding=RULE, mesh=MESH)).items()
    }
    assert got.pop("step", 3) == 3
    assert specs(got) == by_name(RULE.apply(PARAMS))
    jax.tree.map(assert_bits, got, by_name(PARAMS))
    plan = explain(path, RULE, MESH, show=False)
    assert not plan.problems and plan.bytes_per_device == 4 * (8 * 8 + 2 * (4 * 4 + 16))
    assert "<td" in sk.describe(path)._repr_html_()


@pytest.mark.processes
def test_loading_by_rules_compiles_nothing_again(path):
    code = """
        import jax
        traces = []
        step = jax.jit(lambda x: traces.append(1) or x + 1)
        step(1)
        mesh = jax.sharding.Mesh(jax.devices(), ("x",))
        sk.save(sys.argv[1], {"w": np.ones(8, np.float32)})
        sk.load(sys.argv[1], sharding={"w": jax.P("x")}, mesh=mesh)
        from shardkeep import sharding
        helper = sharding.MeshShardingHelper([8], ["x"])
        sk.load(sys.argv[1], sharding=sharding.FSDPShardingRule("x", 8, 1), mesh=helper)
        step(1)
        assert len(traces) == 1

        layer = jax.jit(lambda x: sharding.with_sharding_annotation(x + 1, "out"))
        assert layer(np.ones(8)).sharding.num_devices == 1
        for spec in (jax.P("x"), jax.P()):
            got = helper.sjit(layer, annotation_shardings={"out": spec})(np.ones(8))
            assert got.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), 1)
    """
    scripts.run(code, path)
