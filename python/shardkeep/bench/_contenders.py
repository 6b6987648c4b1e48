"""The libraries that the built-in benchmarks race, behind one interface."""

import abc
import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

import shardkeep as sk
from shardkeep.bench import _folder
from shardkeep.bench._definition import Skip
from shardkeep.bench._folder import Folder

Name: TypeAlias = Literal[
    "shardkeep",
    "shardkeep-none",
    "shardkeep-float",
    "shardkeep-as-orbax",
    "shardkeep-under-orbax",
    "shardkeep-serialization",
    "orbax",
    "orbax-raw",
    "jax",
    "safetensors",
    "safetensors-pread",
]
Wait: TypeAlias = Callable[[], object]


class Contender(abc.ABC):
    @abc.abstractmethod
    def start_save(self, path: Folder, tree: Any) -> Wait:
        """Returns when training could go on, with a function that waits for the rest."""

    @abc.abstractmethod
    def load(self, path: Folder, like: Any) -> Any: ...

    def load_by_shardkeep(self, path: Folder, like: Any) -> Any:
        """Has Shardkeep load the files that this contender wrote."""
        return sk.load(path, like)


def get(name: Name) -> Contender:
    if name in ("orbax", "orbax-raw") and _OrbaxOnOurEngine.is_installed:
        raise Skip("shardkeep-under-orbax has changed Orbax in this process. Set isolate: true.")
    return _make(name)


@functools.cache
def _make(name: Name) -> Contender:
    match name:
        case "shardkeep":
            return _Shardkeep("auto")
        case "shardkeep-none":
            return _Shardkeep("none")
        case "shardkeep-float":
            return _Shardkeep("float")
        case "shardkeep-as-orbax":
            return _Orbax(_import("shardkeep.orbax"))
        case "shardkeep-under-orbax":
            return _OrbaxOnOurEngine()
        case "shardkeep-serialization":
            return _Serializer(_import("shardkeep.serialization"))
        case "orbax":
            return _Orbax(_import("orbax.checkpoint"))
        case "orbax-raw":
            return _UncompressedOrbax()
        case "jax":
            return _Serializer(_import("jax.experimental.array_serialization.serialization"))
        case "safetensors":
            return _Safetensors()
        case "safetensors-pread":
            return _Safetensors(backend="pread")


def _import(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise Skip(f"{error.name} is not installed") from None


class _Shardkeep(Contender):
    def __init__(self, compression: Literal["auto", "float", "none"]) -> None:
        self._compression = compression

    def start_save(self, path: Folder, tree: Any) -> Wait:
        return sk.save_async(path, tree, compression=self._compression).result

    def load(self, path: Folder, like: Any) -> Any:
        return sk.load(path, like)


class _Orbax(Contender):
    """Orbax, or Shardkeep's replacement for it."""

    def __init__(self, module: Any) -> None:
        self._checkpointer = module.StandardCheckpointer()

    def start_save(self, path: Folder, tree: Any) -> Wait:
        self._checkpointer.save(str(path), tree)
        wait: Wait = self._checkpointer.wait_until_finished
        return wait

    def load(self, path: Folder, like: Any) -> Any:
        return self._checkpointer.restore(str(path), like)


class _OrbaxOnOurEngine(_Orbax):
    """The real Orbax after `install`, which lasts for as long as the process."""

    is_installed = False

    def __init__(self) -> None:
        module = _import("orbax.checkpoint")
        _OrbaxOnOurEngine.is_installed = True
        # Without `strict`, a save that was left to Orbax's own code would count as ours.
        _import("shardkeep.orbax").install(strict=True)
        super().__init__(module)


class _UncompressedOrbax(_Orbax):
    """`StandardCheckpointer` has no setting for compression, so this is the layer beneath it."""

    def __init__(self) -> None:
        self._ocp = _import("orbax.checkpoint")
        handler = self._ocp.PyTreeCheckpointHandler(use_compression=False)
        self._checkpointer = self._ocp.AsyncCheckpointer(handler)

    def load(self, path: Folder, like: Any) -> Any:
        restore_args = self._ocp.checkpoint_utils.construct_restore_args(like)
        arguments = self._ocp.args.PyTreeRestore(like, restore_args)
        return self._checkpointer.restore(str(path), args=arguments)


class _Serializer(Contender):
    """JAX's serializer, or Shardkeep's replacement for it: a zarr folder for each leaf."""

    def __init__(self, module: Any) -> None:
        self._manager = module.GlobalAsyncCheckpointManager()

    def start_save(self, path: Folder, tree: Any) -> Wait:
        leaves = jax.tree.leaves(tree)
        self._manager.serialize_with_paths(leaves, [f"{path}/{n}" for n in range(len(leaves))])
        wait: Wait = self._manager.wait_until_finished
        return wait

    def load(self, path: Folder, like: Any) -> Any:
        leaves, structure = jax.tree.flatten(like)
        shardings = [leaf.sharding for leaf in leaves]
        paths = [f"{path}/{n}" for n in range(len(leaves))]
        return jax.tree.unflatten(structure, self._manager.deserialize_with_paths(shardings, paths))

    def load_by_shardkeep(self, path: Folder, like: Any) -> Any:
        return get("shardkeep-serialization").load(path, like)


class _Safetensors(Contender):
    """Gathers the arrays on the host, and blocks until it has written them to one file."""

    def __init__(self, **options: str) -> None:
        self._open = functools.partial(_import("safetensors").safe_open, **options)
        self._save = _import("safetensors.numpy").save_file

    def start_save(self, path: Folder, tree: Any) -> Wait:
        if jax.process_count() > 1 or not _folder.is_local(path):
            raise Skip("safetensors needs a single process and a local folder")
        os.mkdir(path)
        leaves = jax.device_get(jax.tree.leaves(tree))
        self._save({str(n): np.asarray(x) for n, x in enumerate(leaves)}, f"{path}/all.safetensors")
        return lambda: None

    def load(self, path: Folder, like: Any) -> Any:
        leaves, structure = jax.tree.flatten(like)
        with self._open(f"{path}/all.safetensors", "np") as file:
            put = [
                jax.device_put(file.get_tensor(str(n)), x.sharding) for n, x in enumerate(leaves)
            ]
        return jax.tree.unflatten(structure, put)

    def load_by_shardkeep(self, path: Folder, like: Any) -> Any:
        leaves, structure = jax.tree.flatten(like)
        loaded = sk.load(path / "all.safetensors", {str(n): x for n, x in enumerate(leaves)})
        return jax.tree.unflatten(structure, [loaded[str(n)] for n in range(len(leaves))])
