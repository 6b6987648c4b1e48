"""`convert`: from any format that can be read to one that can be written."""

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, Literal, cast

from shardkeep import _arguments, _engine
from shardkeep._arguments import Path
from shardkeep._display import progress_bar
from shardkeep._errors import MismatchError
from shardkeep._load import hub, lending, opening, sources
from shardkeep._load.options import fills_absent_chunks, float_dtype, view_of
from shardkeep._load.weight_map import WeightMap
from shardkeep._records import Casting, Conversion, ModelFiles
from shardkeep._save import pending
from shardkeep._save.driver import SaveReport
from shardkeep._tree import pytrees
from shardkeep._tree.leaves import metadata_entries


def convert(
    source: object,
    target: Path,
    *,
    to: Literal["shardkeep", "orbax", "safetensors", "peft"] | None = None,
    template: Path | None = None,
    peft: Mapping[str, Any] | None = None,
    at: str | None = None,
    select: str | Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    mapping: WeightMap | None = None,
    dtype: Any = None,
    casting: Literal["checked", "unsafe"] = "checked",
    absent_chunks: Literal["error", "fill"] = "error",
    metadata: Mapping[Any, Any] | None = None,
    overwrite: bool = False,
    compression: Literal["auto", "float", "none"] = "auto",
    max_shard_size: int | None = None,
    memory_limit: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> SaveReport:
    """Writes the checkpoint at `source`, whatever its format, to `target`, atomically.

    What the new format cannot hold is an `UnsupportedError` that names it, before a byte is
    written. It needs no JAX, and in a `jax.distributed` job only one process should call it.

    Args:
        source: Whatever `load` reads, or a tree that `save` would take and that this process holds
            whole. Its arrays must not change until the call returns.
        target: A folder. For safetensors, a name that ends in `.safetensors` is a single file.
        to: The format to write. By default it is "peft" with `peft`, safetensors with a `template`
            or if `target` ends in `.safetensors`, and otherwise Shardkeep's own.
        template: A Hugging Face model, as a folder or an `hf://` name. Its config and tokenizer are
            written too. The tensors must have its names and shapes, and get its dtypes unless
            `dtype` is passed.
        peft: Fields of a LoRA adapter's config, which must include `lora_alpha`. The rank and the
            modules come from the tensors, named `<module>.lora_A.weight` and `lora_B.weight`.
        at: The name of a subtree, such as "model/params", that stands for the whole checkpoint
            in all that follows.
        select: Globs on leaf names, in which `*` crosses `/`.
        rename: `{regex: replacement}`, applied in turn to the selected names.
        mapping: A `WeightMap`, which then stacks, splits, transposes and renames leaves.
        dtype: The dtype for all floating-point arrays. Weights that have scales are dequantised.
        casting: "checked" only lets a cast round floats, and not to 8 bits or fewer. "unsafe" does
            as NumPy does.
        absent_chunks: As for `load`.
        metadata: Plain values that take the place of the source's metadata and metrics.
        overwrite: Replace a checkpoint that is there. It stays whole until the new one is.
        compression: As for `save`. safetensors never compresses, and Orbax's format does unless
            this is "none".
        max_shard_size: Bytes of tensors in each file of a safetensors folder: 5 GB by default.
        memory_limit: Bytes of working memory, the arrays in transit included: 1 GiB by default.
        storage_options: For object stores, at either end.
        progress: Show a bar on standard error.

    Returns:
        The bytes in the new checkpoint's arrays and in its files, and the time taken.

    Raises:
        NotFoundError: There is no checkpoint at `source`.
        AlreadyExistsError: `target` is taken, and `overwrite` is not set or cannot apply.
        UnsupportedError: The source is of a format that Shardkeep does not read, or has leaves or
            metadata that the new format cannot hold.
        MismatchError: An option is invalid, `select` matches nothing, the source does not fit
            `mapping` or `template`, or a cast would lose a value.
        CorruptError: The source is damaged.
        StorageError: The storage failed at either end.

    Example:
        Export a training state's parameters for Hugging Face:

        ```python
        sk.convert("run/9000", "model.safetensors", at="params", dtype="bfloat16")
        ```
    """
    began = time.perf_counter()
    monitor = _engine.Monitor()
    if max_shard_size is not None:
        _arguments.positive("max_shard_size", max_shard_size)
    destination = _arguments.location(target, storage_options)
    implied = _engine.implied_format(destination, template is not None, peft is not None)
    to_format = implied if to is None else to
    options = Conversion(
        to=_arguments.choice("to", to_format, "shardkeep", "orbax", "safetensors", "peft"),
        view=view_of(at=at, select=select, rename=rename, mapping=mapping),
        dtype=None if dtype is None else float_dtype(dtype).name,
        casting=Casting(_arguments.choice("casting", casting, "checked", "unsafe")),
        metadata=None if metadata is None else metadata_entries(metadata),
        overwrite=bool(overwrite),
        compression=_arguments.choice("compression", compression, "auto", "float", "none"),
        max_shard_size=_arguments.byte_limit(max_shard_size),
        memory_limit=_arguments.byte_limit(memory_limit),
    )
    if not isinstance(source, Mapping | Sequence) and pytrees.is_storable_key(source):
        raise MismatchError(f"source must be a path or a tree of arrays, not {source!r}")
    if isinstance(source, list | tuple) and source and all(map(sources.is_source, source)):
        raise MismatchError(
            "source is a list of paths, and convert reads one checkpoint. Convert each by itself,"
            " or pass an Average of them."
        )
    fills = fills_absent_chunks(absent_chunks)
    pending.wait_for(destination)
    with (
        _model_files(template, peft, storage_options) as model,
        progress_bar.show(progress, "Converting", monitor),
    ):
        options = options._replace(model=model)
        if sources.is_source(source):
            sizes = opening.read(
                sources.locate(cast(sources.Source, source), storage_options),
                lambda opened: _engine.convert(opened, destination, options, monitor),
                fill_absent_chunks=fills,
            )
        else:
            sizes = _engine.convert(lending.in_memory(source), destination, options, monitor)
    seconds = {"total": time.perf_counter() - began}
    return SaveReport(sizes.nbytes, sizes.stored_bytes, sizes.stored_bytes, seconds)


@contextlib.contextmanager
def _model_files(
    template: Path | None, peft: object, storage_options: Mapping[str, Any] | None
) -> Iterator[ModelFiles]:
    fields = None if peft is None else _as_json(peft)
    if template is None:
        yield ModelFiles(peft=fields)
        return
    if not isinstance(template, str | bytes | os.PathLike):
        raise MismatchError(f"template must be a model's folder or hf:// name, not {template!r}")
    with tempfile.TemporaryDirectory() as scratch:
        location = hub.locate_template(template, storage_options, scratch)
        yield ModelFiles(location, location.options, fields)


def _as_json(peft: object) -> str:
    def plain(value: Any) -> Any:
        # PEFT's own configs hold sets, and a program's may hold NumPy's numbers.
        return sorted(value) if isinstance(value, Set) else value.item()

    if isinstance(peft, Mapping):
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            return json.dumps(dict(peft), default=plain, allow_nan=False)
    raise MismatchError(f"peft must be a dict of values that JSON can hold, not {peft!r}")
