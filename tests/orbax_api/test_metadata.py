"""The classes that describe a checkpoint. Each test runs on Orbax too, as a check."""

import dataclasses
import json

import jax
import numpy as np
import orbax.checkpoint as orbax
import pytest

import shardkeep.orbax as ours
from tests.orbax_api.test_checkpointers import saved, state


@pytest.fixture(params=[ours, orbax], ids=["ours", "orbax"])
def ocp(request):
    return request.param


def named_sharding():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[::-1]).reshape(2, 2, 2), ("a", "b", "c"))
    return jax.NamedSharding(mesh, jax.sharding.PartitionSpec(("a", "c"), None))


def test_a_steps_description_is_one_leaf_and_its_items_is_a_tree(ocp, path):
    step = ocp.PyTreeCheckpointer().metadata(saved(ocp, path))
    assert jax.tree.leaves(step) == [step]
    assert [leaf.shape for leaf in jax.tree.leaves(step.item_metadata)] == [(8, 4), ()]


def test_performance_metrics_have_orbaxs_fields(ocp, path):
    file = saved(orbax, path) / "_CHECKPOINT_METADATA"
    noted = {"performance_metrics": {"wait_for_prev_duration_secs": 1.5, "step": 3}}
    file.write_text(json.dumps(json.loads(file.read_text()) | noted))
    found = ocp.PyTreeCheckpointer().metadata(path).performance_metrics
    unset = dataclasses.asdict(orbax.metadata.StepMetadata().performance_metrics)
    assert dataclasses.asdict(found) == unset | {"wait_for_prev_duration_secs": 1.5}


@pytest.mark.parametrize("kind", ["NamedShardingMetadata", "SingleDeviceShardingMetadata"])
def test_a_sharding_goes_to_orbaxs_text_and_back(ocp, kind):
    is_named = kind.startswith("Named")
    sharding = named_sharding() if is_named else jax.device_put(1, jax.devices()[3]).sharding
    cls = getattr(ocp.metadata, kind)
    text = cls.from_jax_sharding(sharding).to_serialized_string()
    assert text == getattr(orbax.metadata, kind).from_jax_sharding(sharding).to_serialized_string()
    assert cls.from_deserialized_dict(json.loads(text)).to_jax_sharding() == sharding
    with pytest.raises(ValueError, match=r"lacks|not found"):
        cls.from_deserialized_dict({})


def test_a_stored_sharding_equals_the_description_of_the_live_one(ocp, path):
    live = state()["params"]["w"]
    stored = ocp.PyTreeCheckpointer().metadata(saved(ocp, path)).item_metadata["params"]["w"]
    assert stored.sharding == ocp.metadata.NamedShardingMetadata.from_jax_sharding(live.sharding)
    devices = live.sharding.mesh.devices
    mesh = stored.sharding.device_mesh
    assert [one.id for one in jax.tree.leaves(mesh.mesh)] == [one.id for one in devices.flat]
    assert mesh.to_jax_device_mesh() == devices.tolist()


def test_an_abstract_array_can_be_described(ocp):
    abstract = jax.ShapeDtypeStruct((4, 2), np.float32, sharding=named_sharding())
    found = ocp.metadata.ArrayMetadata.from_shape_dtype_struct(abstract, name="w")
    assert (found.name, found.shape, found.dtype) == ("w", (4, 2), np.float32)
    assert found.sharding == abstract.sharding
