"""TensorStore's specs: making them as JAX does, and working out what one names."""

import dataclasses
import json
import os
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep import _arguments
from shardkeep._errors import MismatchError, UnsupportedError
from shardkeep._records import ZarrPlace
from shardkeep._tree import dtypes
from shardkeep.serialization import _metadata

DEFAULT_DRIVER = "file"
_VERSIONS = {"zarr": 2, "zarr2": 2, "zarr3": 3}
_SCHEMES = {"gcs": "gs", "s3": "s3"}
# Members that change which bytes a spec means. The others only tune TensorStore's caches.
_REFUSED = ("field", "metadata_key", "open_as_void")
_REFUSED_FOR_OCDBT = ("manifest", "version")


def get_tensorstore_spec(
    ckpt_path: str | os.PathLike[str],
    ocdbt: bool = False,
    process_idx: int | None = None,
    arr: Any = None,
    driver: str = "zarr",
) -> dict[str, Any]:
    """The spec of the array at `ckpt_path`: a local path, or a `gs://` or `s3://` URL.

    Args:
        ckpt_path: The array's folder.
        ocdbt: Make the last part of the path a key in an OCDBT database in the folder above.
        process_idx: Put `process_N` before the last part of the path.
        arr: An array, whose shape and shards the spec's `metadata` will describe.
        driver: "zarr" or "zarr3".

    Returns:
        A dict that this module and TensorStore both accept.

    Raises:
        MismatchError: A URL has no bucket or no path, a local path with `ocdbt` is relative, or
            `arr` is given with another driver.
    """
    scheme = None
    path = os.path.normpath(str(ckpt_path))
    if url := re.fullmatch(r"(gs|s3):/(.*)", path, re.DOTALL):
        scheme, path = url.groups()
        if "/" not in path:
            raise MismatchError(f"{str(ckpt_path)!r} must have a bucket and a path")
    if process_idx is not None:
        parent, name = os.path.split(path)
        path = os.path.join(parent, f"process_{process_idx}", name)
    folder, key = os.path.split(path) if ocdbt else (path, "")
    kvstore: dict[str, Any]
    if scheme is not None:
        bucket, _, inside = folder.partition("/")
        kvstore = {"driver": "gcs" if scheme == "gs" else "s3", "bucket": bucket, "path": inside}
    elif ocdbt and not os.path.isabs(folder):
        raise MismatchError(f"Checkpoint path should be absolute with OCDBT, and {path!r} is not")
    else:
        kvstore = {"driver": DEFAULT_DRIVER, "path": folder}
    if ocdbt:
        kvstore = {"driver": "ocdbt", "base": kvstore, "path": key}
    spec = {"driver": driver, "kvstore": kvstore}
    if arr is not None:
        if driver not in _VERSIONS:
            raise MismatchError(f"only the zarr and zarr3 drivers have metadata, not {driver!r}")
        spec["metadata"] = _metadata.as_jax_would(arr, _VERSIONS[driver])
    return spec


def is_remote_storage(tspec: Any) -> bool:
    """Tells buckets from local storage.

    Args:
        tspec: A spec or a URL.

    Returns:
        Whether it leads to GCS or S3. A bucket that is mounted counts as local.
    """
    tspec = _as_json(tspec)
    if isinstance(tspec, str):
        return tspec.startswith(("gs://", "s3://"))
    inner = tspec.get("base", tspec.get("kvstore"))
    return tspec.get("driver") in _SCHEMES if inner is None else is_remote_storage(inner)


def spec_has_metadata(tree: Any) -> bool:
    """Whether `metadata` is a key of `tree`, or of a dict at any depth in it."""
    if not isinstance(tree, dict):
        return False
    return "metadata" in tree or any(map(spec_has_metadata, tree.values()))


@dataclasses.dataclass(frozen=True)
class ArrayLocation:
    """Where a zarr array is: a folder, or the keys that start with `prefix` in a database."""

    location: _arguments.Location
    # Empty, or with a slash at its end. None for a folder.
    prefix: str | None = None
    # The OCDBT configuration as JSON. It is used only to create a database.
    config: str = dataclasses.field(default="{}", compare=False)

    def __str__(self) -> str:
        return repr(f"{self.location}/{self.prefix or ''}".rstrip("/"))

    def with_version(self, version: int) -> ZarrPlace:
        return ZarrPlace(self.location, self.prefix, version)

    def child(self, path: str) -> "ArrayLocation":
        if not (path := path.strip("/")):
            return self
        if self.prefix is None:
            return ArrayLocation(self.location.child(path))
        return ArrayLocation(self.location, f"{self.prefix}{path}/", self.config)


@dataclasses.dataclass(frozen=True)
class Spec:
    # A place, or the elements of the `array` driver.
    origin: ArrayLocation | NDArray[Any]
    version: int = 2
    metadata: Mapping[str, Any] | None = None
    # The stored dtype, where the spec gives it, and those of the `cast` drivers from there up.
    dtype: dtypes.DType | None = None
    casts: tuple[dtypes.DType, ...] = ()
    # Where a transform cuts each axis short.
    bounds: tuple[int | None, ...] | None = None
    fills_missing_chunks: bool = True


def parse(spec: Any) -> Spec:
    """`spec` is a dict, a URL, or an object with `to_json()`. It is left unchanged."""
    spec = _as_json(spec)
    if isinstance(spec, str):
        url, _, last = spec.rpartition("|")
        driver, _, path = last.partition(":")
        spec = {"driver": driver, "kvstore": url, "path": urllib.parse.unquote(path)}
    driver = _member(spec, "driver")
    dtype = spec.get("dtype", spec.get("schema", {}).get("dtype"))
    dtype = None if dtype is None else as_dtype(dtype)
    if driver == "array":
        return Spec(_inline(spec, as_dtype(_member(spec, "dtype"))))
    bounds = _bounds(spec.get("transform", {}))
    if driver == "cast":
        base = parse(_member(spec, "base"))
        casts = (*base.casts, as_dtype(_member(spec, "dtype")))
        return dataclasses.replace(base, casts=casts, bounds=bounds or base.bounds)
    if driver not in _VERSIONS:
        raise UnsupportedError(f"the driver {driver!r} is not one of zarr, zarr3, cast and array")
    _refuse(spec, _REFUSED)
    place = _array_location(_member(spec, "kvstore")).child(str(spec.get("path", "")))
    fills = spec.get("fill_missing_data_reads", True)
    return Spec(place, _VERSIONS[driver], spec.get("metadata"), dtype, (), bounds, fills)


def as_dtype(dtype: Any) -> dtypes.DType:
    """Takes names, and the dtypes of NumPy, JAX and TensorStore."""
    try:
        found = np.dtype(getattr(dtype, "numpy_dtype", dtype))
        if dtypes.is_storable(found):
            return dtypes.from_name(dtypes.name_of(found))
    except TypeError:
        pass
    raise UnsupportedError(f"{dtype!r} is not a dtype of JAX arrays")


def _as_json(spec: Any) -> Any:
    spec = spec.to_json() if hasattr(spec, "to_json") else spec
    if not isinstance(spec, Mapping | str):
        raise TypeError(f"a spec is a dict or has to_json(), and this is a {type(spec).__name__}")
    return spec


def _member(spec: Mapping[str, Any], name: str) -> Any:
    if spec.get(name) is None:
        raise MismatchError(f"a spec with {sorted(spec)} also needs {name!r}")
    return spec[name]


def _refuse(spec: Mapping[str, Any], names: tuple[str, ...]) -> None:
    for name in names:
        if spec.get(name):
            raise UnsupportedError(f"{name!r} in a spec is not supported")


def _array_location(kvstore: Any) -> ArrayLocation:
    kvstore = _as_json(kvstore)
    if isinstance(kvstore, str):
        return _array_location(_from_url(kvstore))
    driver = _member(kvstore, "driver")
    path = os.fspath(kvstore.get("path", ""))
    if driver == "ocdbt":
        _refuse(kvstore, _REFUSED_FOR_OCDBT)
        base = _array_location(_member(kvstore, "base"))
        if base.prefix is not None:
            raise UnsupportedError("an OCDBT database inside another is not supported")
        return ArrayLocation(base.location, "", json.dumps(kvstore.get("config", {}))).child(path)
    if driver in ("file", "gfile"):
        return ArrayLocation(_arguments.location(path))
    if driver not in _SCHEMES:
        raise UnsupportedError(f"the kvstore {driver!r} is not one of file, ocdbt, s3 and gcs")
    url = f"{_SCHEMES[driver]}://{_member(kvstore, 'bucket')}/{path}"
    return ArrayLocation(_arguments.location(url, _storage_options(kvstore)))


def _from_url(url: str) -> dict[str, Any]:
    base, _, last = url.rpartition("|")
    if base:
        driver, _, path = last.partition(":")
        return {"driver": driver, "base": base, "path": urllib.parse.unquote(path)}
    scheme, found, rest = url.partition("://")
    if not found:
        raise MismatchError(f"a kvstore's URL starts with file://, s3:// or gs://, unlike {url!r}")
    if scheme not in _SCHEMES.values():
        return {"driver": scheme, "path": urllib.parse.unquote(rest)}
    bucket, _, path = rest.partition("/")
    driver = "gcs" if scheme == "gs" else scheme
    return {"driver": driver, "bucket": bucket, "path": urllib.parse.unquote(path)}


def _storage_options(kvstore: Mapping[str, Any]) -> dict[str, Any]:
    """What the members of an `s3` kvstore say. The rest comes from the environment."""
    credentials = kvstore.get("aws_credentials")
    kind = credentials.get("type") if isinstance(credentials, Mapping) else None
    if kind not in (None, "default", "environment", "anonymous"):
        raise UnsupportedError(f"aws_credentials of type {kind!r}: put them in the environment")
    return {
        "endpoint": kvstore.get("endpoint"),
        "region": kvstore.get("aws_region"),
        "request_payer": kvstore.get("requester_pays") or None,
        "skip_signature": kind == "anonymous" or None,
    }


def _domain(transform: Mapping[str, Any]) -> tuple[int | None, ...]:
    """The end of each axis. A bound in brackets, or an infinite one, leaves it to the array."""
    if any(start not in (0, [0]) for start in transform.get("input_inclusive_min", ())):
        raise UnsupportedError("a spec's transform must start at 0 on every axis")
    for name, more in (("input_exclusive_max", 0), ("input_shape", 0), ("input_inclusive_max", 1)):
        if name in transform:
            return tuple(n + more if isinstance(n, int) else None for n in transform[name])
    return ()


def _bounds(transform: Mapping[str, Any]) -> tuple[int | None, ...] | None:
    domain = _domain(transform)
    identity = [{"input_dimension": axis} for axis in range(len(domain))]
    if transform.get("output", identity) != identity:
        raise UnsupportedError("a spec's transform may cut an array short, but not rearrange it")
    return domain or None


def _inline(spec: Mapping[str, Any], dtype: dtypes.DType) -> NDArray[Any]:
    """The elements in an `array` spec, from which TensorStore drops broadcast and single axes."""
    elements = _member(spec, "array")
    if dtype.kind == "c":
        values = np.array(elements, np.float64)
        values = (values.view(np.complex128)[..., 0] if values.size else values).astype(dtype)
    else:
        values = np.array(elements, dtype)
    transform = spec.get("transform", {})
    shape = tuple(n for n in _domain(transform) if n is not None)
    if 0 in shape:
        return np.zeros(shape, dtype)
    if "output" not in transform:
        return np.asarray(values[tuple(map(slice, shape))])
    axes = np.indices(shape, sparse=True)
    index = []
    for rule in transform["output"]:
        steps = axes[rule["input_dimension"]] if "input_dimension" in rule else 0
        steps = np.asarray(rule.get("index_array", steps))
        index.append(rule.get("offset", 0) + rule.get("stride", 1) * steps)
    return np.broadcast_to(values[tuple(index)], shape)
