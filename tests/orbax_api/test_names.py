"""The names that projects take from Orbax exist here, with its signatures, and others say so."""

import dataclasses
import enum
import functools
import importlib
import inspect

import jax
import numpy as np
import orbax.checkpoint as real
import pytest

import shardkeep as sk
import shardkeep.orbax as ocp
from shardkeep.orbax._aliases import public_modules

# What Brax, Penzai, Mava, Stoix, Flax, Gemma, openpi, Grain, Keras, Tunix and Kauldron use.
IN_USE = """
    ArrayCheckpointHandler ArrayRestoreArgs AsyncCheckpointHandler AsyncOptions CheckpointHandler
    Checkpointer CheckpointManagerOptions JsonCheckpointHandler PyTreeCheckpointHandler RestoreArgs
    SaveArgs StandardCheckpointHandler Transform __version__
    AsyncCheckpointer.{save,restore,wait_until_finished}
    PyTreeCheckpointer.{save,restore,metadata,__enter__}
    StandardCheckpointer.{save,restore,metadata,wait_until_finished}
    CheckpointManager.{save,restore,latest_step,all_steps,wait_until_finished,metadata,should_save}
    CheckpointManager.{close,directory,reached_preemption,item_metadata,reload,delete}
    args.{CheckpointArgs,Composite,JsonRestore,JsonSave,PyTreeRestore,PyTreeSave}
    args.{StandardRestore,StandardSave,register_with_handler}
    checkpoint_manager.{DEFAULT_ITEM_NAME,FileOptions}
    checkpoint_managers.{AnyPreservationPolicy,BestN,ContinuousCheckpointingPolicy,CustomSteps}
    checkpoint_managers.{EveryNSeconds,EveryNSteps,LatestN,PolicyCheckpointInfo}
    checkpoint_managers.{PreservationContext,PreservationPolicy,SaveDecisionPolicy}
    checkpoint_utils.{checkpoints_iterator,construct_restore_args}
    future.CommitFutureAwaitingContractedSignals
    multihost.{is_jax_distributed_client_initialized,is_primary_host,sync_global_processes}
    options.MultiprocessingOptions
    path.atomicity.CommitFileTemporaryPath path.step.NameFormat
    pathways.register_type_handlers pathways.CheckpointingImpl.{from_options,PERSISTENCE}
    test_utils.erase_and_create_empty transform_utils.intersect_trees
    utils.{TMP_DIR_SUFFIX,deserialize_tree,serialize_tree,to_flat_dict,record_saved_duration}
    utils.fully_replicated_host_local_array_to_global_array
    v1.{Context,StatefulCheckpointable,load_checkpointables,multihost,pytree_metadata}
    v1.options.AsyncOptions v1.path.step.{NameFormat,standard_name_format}
    v1.training.Checkpointer.{save_checkpointables,save_checkpointables_async,load_checkpointables}
    v1.training.Checkpointer.{checkpointables_metadata,latest,wait,close}
    v1.training.preservation_policies.{AnyPreservationPolicy,LatestN,PreservationPolicy}
    v1.training.save_decision_policies.{ContinuousCheckpointingPolicy,FixedIntervalPolicy}
    v1.training.save_decision_policies.SaveDecisionPolicy
"""


# A handler passes what these are given to the class of its arguments, which is compared.
HANDLERS_CALLS = ("Handler.save", "Handler.async_save", "Handler.restore")
# Only Orbax's own code passes these arguments, or makes instances of these classes.
INTERNAL = ("save(save_context)", "StorageMetadata(zarr_metadata)", "TemporaryPath(")
# Orbax's default is zarr 2, which has checksums only with compression. Ours is zarr 3.
ON_PURPOSE = ("(use_zarr3) defaults to None",)


def spelt_out(names):
    for word in names.split():
        stem, _, choices = word.rstrip("}").partition("{")
        yield from (stem + choice for choice in choices.split(","))


def look_up(package, dotted):
    def step(thing, name):
        try:
            return getattr(thing, name)
        except AttributeError:
            if not inspect.ismodule(thing):
                raise
            return importlib.import_module(f"{thing.__name__}.{name}")

    return functools.reduce(step, dotted.split("."), package)


def covered():
    """Each public name, relative to the package."""
    for module in public_modules(ocp):
        for name in module.__all__:
            yield f"{module.__name__}.{name}".removeprefix("shardkeep.orbax.")


def test_every_name_that_projects_use_is_here():
    for name in spelt_out(IN_USE):
        look_up(real, name)
        functools.reduce(getattr, name.split("."), ocp)


def comparable(default):
    if isinstance(default, enum.Enum):
        return default.name
    if dataclasses.is_dataclass(default) and not isinstance(default, type):
        return {field: comparable(value) for field, value in vars(default).items()}
    if callable(default) and hasattr(default, "__name__"):
        return default.__name__
    return repr(default)


def stands_for(ours, theirs):
    """None is our default where Orbax's is an instance of one of its classes."""
    return ours is None and type(theirs).__module__.startswith("orbax")


def parameter_differences(name, ours, theirs):
    """Ours may take more keywords after Orbax's, and may make a parameter optional."""
    try:
        wanted = list(inspect.signature(theirs).parameters.values())
    except ValueError:  # A class of C's.
        return
    found = inspect.signature(ours).parameters
    if inspect.iscoroutinefunction(ours) != inspect.iscoroutinefunction(theirs):
        yield f"{name} is async on one side only"
    if list(found)[-2:] == ["args", "kwargs"] and name.endswith(HANDLERS_CALLS):
        return
    for position, theirs in enumerate(wanted):
        if theirs.kind in (theirs.VAR_POSITIONAL, theirs.VAR_KEYWORD):
            continue
        ours, label = found.get(theirs.name), f"{name}({theirs.name})"
        if ours is None:
            yield f"{label} is missing"
        elif theirs.kind != theirs.KEYWORD_ONLY and (
            ours.kind != theirs.kind or list(found).index(ours.name) != position
        ):
            yield f"{label} is in another place"
        elif theirs.default is theirs.empty or stands_for(ours.default, theirs.default):
            continue
        elif comparable(ours.default) != comparable(theirs.default):
            yield f"{label} defaults to {ours.default!r}, and not {theirs.default!r}"
    for ours in found.values():
        is_needed = ours.default is ours.empty and "VAR" not in ours.kind.name
        if is_needed and not any(one.name == ours.name or "VAR" in one.kind.name for one in wanted):
            yield f"{name}({ours.name}) is needed only here"


def differences(name, ours, theirs):
    if inspect.ismodule(ours) or type(ours).__module__ in ("typing", "types"):
        return
    if not callable(ours):
        if comparable(ours) != comparable(theirs):
            yield f"{name} is {ours!r}, and not {theirs!r}"
    elif not inspect.isclass(ours):
        yield from parameter_differences(name, ours, theirs)
    elif issubclass(ours, BaseException):
        lost = [base for base in theirs.__mro__ if base.__module__ == "builtins"]
        yield from (f"{name} is no {base}" for base in lost if not issubclass(ours, base))
    elif issubclass(ours, enum.Enum):
        if {one.name: one.value for one in ours} != {one.name: one.value for one in theirs}:
            yield f"{name} has other members"
    elif inspect.isclass(theirs) and ours.__module__.startswith("shardkeep"):
        yield from parameter_differences(name, ours, theirs)
        for key, member in inspect.getmembers(ours):
            is_shared = not key.startswith("_") and hasattr(theirs, key)
            is_nested = inspect.isclass(member) and member.__qualname__.endswith(f".{key}")
            if is_shared and (inspect.isroutine(member) or is_nested):
                yield from differences(f"{name}.{key}", member, getattr(theirs, key))


def test_every_name_has_orbaxs_signature_and_defaults():
    found, seen = [], set()
    for name in sorted(covered(), key=len):
        if name == "install":
            continue
        ours = look_up(ocp, name)
        try:
            theirs = look_up(real, name)
        except (AttributeError, ImportError):
            found.append(f"{name} is not Orbax's")
            continue
        if (id(ours), id(theirs)) not in seen:
            seen.add((id(ours), id(theirs)))
            found += differences(name, ours, theirs)
    found = [line for line in found if not any(part in line for part in INTERNAL + ON_PURPOSE)]
    assert not found, "\n".join(found)


def test_the_comparison_of_signatures_sees_each_kind_of_difference():
    def theirs(a, b=1, *, c=2): ...

    assert not list(differences("f", lambda a, b=1, *, c=2, d=3: None, theirs))
    for other in [
        lambda a, b=1: None,
        lambda a, b=2, *, c=2: None,
        lambda a, *, b=1, c=2: None,
        lambda a, b=1, *, c=2, d: None,
    ]:
        assert len(list(differences("f", other, theirs))) == 1


def test_every_module_says_what_is_not_covered():
    for module in public_modules(ocp):
        assert not hasattr(module, "no_such_name")
        with pytest.raises(AttributeError, match=r"no_such_name` is not covered.* Use|See"):
            _ = module.no_such_name
        with pytest.raises(ImportError, match="is not covered"):
            exec(f"from {module.__name__} import no_such_name")
    with pytest.raises(AttributeError, match="broadcast=True"):
        _ = ocp.handlers.SingleReplicaArrayHandler


def test_pathways_settings_are_accepted_only_for_plain_jax():
    kinds = ocp.pathways.CheckpointingImpl
    for colocated, persistence in np.ndindex(2, 2):
        asked = {"use_colocated_python": colocated, "use_persistence_array_handler": persistence}
        theirs = real.pathways.CheckpointingImpl.from_options(**asked)
        assert kinds.from_options(**asked).name == theirs.name
    ocp.pathways.register_type_handlers(checkpointing_impl=kinds.NO_DISPATCHER)
    with pytest.raises(sk.UnsupportedError, match="Pathways"):
        ocp.pathways.register_type_handlers(checkpointing_impl=kinds.PERSISTENCE)
    with pytest.raises(sk.UnsupportedError, match="broadcast"):
        ocp.pathways.register_type_handlers(True, kinds.NO_DISPATCHER)


@pytest.mark.parametrize("value", [np.float32(3), np.arange(6).reshape(2, 3)])
def test_local_copies_become_one_global_array_as_in_orbax(value):
    mesh = jax.sharding.Mesh(jax.devices(), "y")
    copies = jax.device_put(value, jax.NamedSharding(mesh, jax.P()))
    stacked = jax.device_put(np.stack([value] * 8), jax.NamedSharding(mesh, jax.P("y")))
    convert = ocp.utils.fully_replicated_host_local_array_to_global_array
    theirs = real.utils.fully_replicated_host_local_array_to_global_array(copies)
    for ours in (convert(copies), convert(stacked)):
        np.testing.assert_array_equal(ours, value, strict=False)
        assert (ours.shape, ours.sharding) == (theirs.shape, theirs.sharding)
    with pytest.raises(ValueError):
        convert(jax.numpy.asarray(value))
