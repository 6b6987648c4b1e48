"""`load`: from the arguments to the arrays that are wanted, and from those to the tree."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, Unpack, overload

from numpy.typing import DTypeLike

from shardkeep import _arguments, _engine
from shardkeep._display import activity, progress_bar
from shardkeep._distributed import compare
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.operation import Operation
from shardkeep._errors import MismatchError, abridge, log, warn
from shardkeep._load import opening, scales, sources
from shardkeep._load.broadcast import read_and_broadcast
from shardkeep._load.matching import Matcher, Rules
from shardkeep._load.objects import Like
from shardkeep._load.options import LoadOptions, fills_absent_chunks, float_dtype, view_of
from shardkeep._load.positions import by_position
from shardkeep._load.reader import Reader
from shardkeep._load.resizing import Resize
from shardkeep._load.sources import Source
from shardkeep._load.stored import StoredTree
from shardkeep._load.target_sharding import chosen_spans_processes, spans_processes
from shardkeep._load.wanted import Wanted, released_on_failure, result_of
from shardkeep._load.warm_start import WarmStart, refuse_tracing
from shardkeep._load.weight_map import WeightMap
from shardkeep._records import Casting, NodeKind, View
from shardkeep._tree import child_names, dtypes
from shardkeep._tree.pytrees import Branch, Flattened

T = TypeVar("T")


@overload
def load(path: Source, like: None = ..., **options: Unpack[LoadOptions]) -> Any: ...
@overload
def load(path: Source, like: T, **options: Unpack[LoadOptions]) -> T: ...
def load(
    path: Source,
    like: Any = None,
    *,
    at: str | None = None,
    select: str | Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    mapping: WeightMap | None = None,
    dtype: DTypeLike | None = None,
    sharding: object = None,
    mesh: object = None,
    missing: Literal["error", "keep"] = "error",
    extra: Literal["error", "ignore"] = "error",
    resize: bool | str | Sequence[str] = False,
    init: Callable[[], Any] | None = None,
    casting: Literal["checked", "unsafe"] = "checked",
    absent_chunks: Literal["error", "fill"] = "error",
    broadcast: bool = False,
    memory_limit: int | None = None,
    timeout: float | None = 600,
    processes: Collection[int] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> Any:
    """Loads the checkpoint at `path` onto any mesh, or as NumPy arrays.

    In a `jax.distributed` job all `processes` must call this if the result spans processes, if
    `like` has a `PerProcess`, or with `broadcast`. Any other load involves only its caller.

    Args:
        path: A checkpoint of Shardkeep, Orbax, zarr, safetensors, Flax, T5X, NumPy, Equinox or
            PyTorch, an `hf://` name, a `Merged` or an `Average`.
        like: Arrays or `jax.ShapeDtypeStruct`s, which give the result's containers, dtypes,
            shardings, layouts and memory kinds. Without it the containers are dicts, lists and
            tuples. An object with `set_state` or `load_state_dict` is set in place, once the whole
            load has succeeded. An object that it holds twice is one object in the result.
        at: The name of a subtree, such as "model/params", that stands for the whole checkpoint
            in all that follows.
        select: Globs on leaf names, in which `*` crosses `/`.
        rename: `{regex: replacement}`, applied in turn to the selected names.
        mapping: A `WeightMap`, which then stacks, splits, transposes and renames leaves.
        dtype: The dtype for all floating-point arrays. A quantised weight that this or `like`
            widens is dequantised, unless `like` has its scale too.
        sharding: For all arrays: a `Sharding`, a `PartitionSpec`, a rule from
            `shardkeep.sharding`, or a tree with one of those for each part.
        mesh: The mesh for specs and rules, or for shardings in `like` whose mesh is abstract.
        missing: "keep" takes leaves that are not stored from `init`, or else from `like`, where
            they must be real. It is still an error if no stored array matches one in `like`.
        extra: "ignore" skips stored leaves that `like` lacks.
        resize: True pads arrays with zeros, or crops them, to the shapes in `like`. A glob or a
            list of globs does so only for the leaves that it names, and may do both to one leaf.
        init: Makes a tree of the form of `like`, which gives the missing leaves, and the padding
            in place of zeros. It is traced, and only those are computed, on their shardings. One
            that cannot be traced is called. It is not used if the checkpoint lacks nothing.
        casting: "checked" only lets a cast round floats. "unsafe" does as NumPy does.
        absent_chunks: "fill" reads the chunks that a checkpoint in JAX's pytree format lacks as
            zeros. JAX leaves out such chunks, but so does a save that was killed.
        broadcast: Read replicated data once for the whole job, and spread it between devices.
        memory_limit: Bytes of working memory beyond the arrays themselves.
        timeout: Seconds to wait for another process that makes no progress.
        processes: The indices of the processes that make this call. By default, all.
        storage_options: The endpoint, credentials and the like for `s3://`, `gs://` or `az://`.
        progress: Show a bar on standard error.

    Returns:
        A tree of the type of `like`, with the stored values. Without `like` or `sharding`, its
        arrays are NumPy's.

    Raises:
        NotFoundError: There is no checkpoint at `path`.
        MismatchError: The checkpoint does not fit `like` or `mapping`, a cast would change a value,
            or an argument is not valid. The message lists every difference.
        CorruptError: A file is damaged or missing.
        UnsupportedError: The checkpoint is of a format that this version cannot read.
        StorageError: The storage failed.
        PeerError: Another process failed, died or did not come.

    Example:
        ```python
        like = jax.eval_shape(make_state)
        state = sk.load("run/final", like, sharding=jax.sharding.PartitionSpec("data"), mesh=mesh)
        params = sk.load("run/final", at="params", dtype=jnp.bfloat16)
        ```
    """
    return run(path, like, Options.among(locals()))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(_arguments.Keywords):
    """The keyword arguments of `load`."""

    at: str | None = None
    select: str | Sequence[str] | None = None
    rename: Mapping[str, str] | None = None
    mapping: WeightMap | None = None
    dtype: Any = None
    sharding: Any = None
    mesh: Any = None
    missing: str = "error"
    extra: str = "error"
    resize: bool | str | Sequence[str] = False
    init: Callable[[], Any] | None = None
    casting: str = "checked"
    absent_chunks: str = "error"
    broadcast: bool = False
    memory_limit: int | None = None
    timeout: float | None = 600
    processes: Collection[int] | None = None
    storage_options: Mapping[str, Any] | None = None
    progress: bool = False
    # Whether training goes on from the result, which must then be the very state that was saved.
    is_resume: bool = False
    # Sets the results of the wanted arrays, unless they are broadcast.
    read: Callable[[Reader, Sequence[Wanted]], None] = Reader.read

    def view(self) -> View:
        return view_of(at=self.at, select=self.select, rename=self.rename, mapping=self.mapping)

    def rules(self) -> Rules:
        dtype = None if self.dtype is None else float_dtype(self.dtype)
        casting = Casting(_arguments.choice("casting", self.casting, "checked", "unsafe"))
        is_exact = self.is_resume and casting is Casting.CHECKED
        if self.init is not None and not callable(self.init):
            raise MismatchError(f"init must be a function, not a {type(self.init).__name__}")
        return Rules(
            dtype=dtype,
            sharding=self.sharding,
            mesh=self.mesh,
            keep_missing=_arguments.choice("missing", self.missing, "error", "keep") == "keep",
            ignore_extra=_arguments.choice("extra", self.extra, "error", "ignore") == "ignore",
            resize=Resize.of(self.resize),
            casting=casting,
            implied_casting=Casting.EXACT if is_exact else casting,
            by_name=bool(self.rename),
            has_init=self.init is not None,
        )


def run(
    path: Source | _engine.Source, like: Any, options: Options, *, collective: bool = False
) -> Any:
    """Does the work of `load`. If `collective`, all `processes` take part whatever they ask for."""
    group = ProcessGroup.of(options.processes)
    if options.mesh is not None and options.sharding is None and like is None:
        raise MismatchError("`mesh` alone shards nothing: pass `sharding` or `like` with it")
    if options.init is not None and like is None and not options.is_resume:
        raise MismatchError("`init` needs `like`, such as jax.eval_shape(init)")
    refuse_tracing()
    began = time.perf_counter()
    target = None if like is None else Like(like)
    together = group.size > 1 and (collective or _is_collective(target, options))
    members = group if together else ProcessGroup.alone()
    name = path.place if isinstance(path, _engine.Source) else path
    with Operation("load", members, subject=f"{name} {options.timeout}") as operation:
        operation.timeout = _arguments.seconds(options.timeout)
        checkpoint: Source | _engine.Source
        if isinstance(path, _engine.Source):
            checkpoint = path
            place = _engine.printable(path.place)
        else:
            checkpoint = sources.locate(path, options.storage_options, operation)
            place = _engine.printable(str(checkpoint))
        reader = functools.partial(_load, target, options, group, operation)
        fills = fills_absent_chunks(options.absent_chunks)
        loaded = opening.read(checkpoint, reader, retry=not together, fill_absent_chunks=fills)
    for line in abridge(loaded.resized):
        log.warning("%s: %s", place, line)
    for message in loaded.warnings:
        warn(message)
    if target is not None:
        target.set_objects()
    seconds = time.perf_counter() - began
    activity.record("restore", place, loaded.nbytes, seconds=seconds, stall=seconds)
    return loaded.tree


def load_within(
    operation: Operation,
    group: ProcessGroup,
    source: _engine.Source,
    target: Like | None,
    options: Options,
) -> Any:
    """A load as a part of the caller's operation. The caller then sets the objects of `target`."""
    loaded = _load(target, options, group, operation, source)
    for message in loaded.warnings:
        warn(message)
    return loaded.tree


def callers(like: Any, options: Options) -> ProcessGroup:
    """The processes that must all make a load with these arguments."""
    group = ProcessGroup.of(options.processes)
    together = group.size > 1 and _is_collective(None if like is None else Like(like), options)
    return group if together else ProcessGroup.alone()


class _Loaded(NamedTuple):
    tree: Any
    nbytes: int
    warnings: list[str]
    resized: list[str]


def _load(
    target: Like | None,
    options: Options,
    group: ProcessGroup,
    operation: Operation,
    source: _engine.Source,
) -> _Loaded:
    like = None if target is None else target.flat
    rules = options.rules()
    limit = _arguments.byte_limit(options.memory_limit)
    stored = _stored_tree(source, target, options, rules.dtype)
    source = stored.source
    if source.matches_by_name:
        rules = dataclasses.replace(rules, by_name=True)
    # Equinox's arrays are a list, unless `rename` or `mapping` has given them names.
    if like is not None and source.format == "equinox" and stored.root.kind is NodeKind.LIST:
        stored = by_position(stored, like)
    matcher = Matcher(stored, rules, group)
    if target is None:
        arrays = matcher.all_arrays()
    else:
        like = target.fitted_to(stored, group)
        objects = source.objects()
        child_names.check(source.place, like, objects.child_names)
        ties = target.ties(like, objects.shared, is_resume=options.is_resume)
        leaves = matcher.match(like, ties, target.object_paths)

    claim = (source.identity, source.place)
    operation.gather("begin", claim, functools.partial(_same_checkpoint, group))
    operation.phase = "read"
    warm_start = None
    # Only now that all processes are known to be here, since `init` may wait for them.
    if matcher.fresh and options.init is not None and target is not None and like is not None:
        warm_start = WarmStart(options.init, matcher.fresh)
        if warm_start.ties:
            # `jax.eval_shape` makes two objects out of one, and `init` shows which.
            also = warm_start.ties
            ties = target.ties(like, objects.shared, is_resume=options.is_resume, also=also)
            matcher = Matcher(stored, rules, group)
            leaves = matcher.match(like, ties, target.object_paths)
    wanted = matcher.wanted
    source = scales.checked(source, wanted, asked=[] if like is None else leaves)
    scales.check_narrowing(source, wanted, rules.casting)
    reader = Reader(source, limit, operation.monitor)
    nbytes = sum(array.nbytes for array in wanted)
    with released_on_failure(wanted):
        with progress_bar.show(options.progress, "Loading", operation.monitor, nbytes):
            if options.broadcast and len(operation.ranks) > 1:
                read_and_broadcast(reader, wanted, operation)
            else:
                options.read(reader, wanted)
        matcher.check_copies()
        operation.barrier("end")
        if warm_start is not None and like is not None:
            paths = (path for path, _ in like.leaves())
            values = dict(zip(paths, map(result_of, leaves), strict=True))
            leaves = list(warm_start.fill(values, matcher.fresh).values())
    if target is None or like is None:
        tree = stored.build(lambda node: arrays[node].result if node.is_array else node.content)
    else:
        tree = target.rebuild(like, map(result_of, leaves), ties)
    return _Loaded(tree, nbytes, matcher.warnings, list(matcher.resized.values()))


def _stored_tree(
    source: _engine.Source, target: Like | None, options: Options, floats: dtypes.DType | None
) -> StoredTree:
    """The view to load, in which quantised weights that are wanted wider are dequantised."""
    view = options.view()
    if target is None:
        return StoredTree(source.view(view, scales.is_wide(floats)))
    if not source.has_scales or (options.is_resume and floats is None):
        return _view(source, target.flat, view)
    dequantising = source
    # A view that names weights as they are once dequantised has no stored form.
    with contextlib.suppress(MismatchError):
        lenient = view._replace(mapping=scales.lenient(options.mapping))
        as_stored = _view(source, target.flat, lenient)
        dequantising = source.taking(*scales.named_by(target, as_stored, floats))
    try:
        return _view(dequantising.dequantised(), target.flat, view)
    except MismatchError:
        # A selection or a rule may name a scale.
        with contextlib.suppress(MismatchError):
            return _view(source, target.flat, view)
        raise


def _view(source: _engine.Source, like: Flattened, view: View) -> StoredTree:
    """The view of an Orbax step or of its only tree item, whichever is more like `like`."""
    if (other := source.other_view()) is None:
        return StoredTree(source.view(view))
    try:
        second = StoredTree(other.view(view))
    except MismatchError:
        return StoredTree(source.view(view))
    try:
        first = StoredTree(source.view(view))
    except MismatchError:
        return second
    names = {_engine.leaf_name(path) for path, _ in like.leaves()}

    def fit(tree: StoredTree) -> int:
        leaves = (n for n in tree.nodes.values() if n.kind in (NodeKind.ARRAY, NodeKind.VALUE))
        return sum(_engine.leaf_name(leaf.path) in names for leaf in leaves)

    return max(first, second, key=fit)


def _is_collective(like: Like | None, options: Options) -> bool:
    """This goes by the arguments alone, so a process that cannot open the path still joins."""
    nodes = [node for _, node in like.flat.nodes] if like else []
    return (
        options.broadcast
        or any(node.kind is NodeKind.PER_PROCESS for node in nodes if type(node) is Branch)
        or chosen_spans_processes(options.sharding, options.mesh)
        or any(spans_processes(node, options.mesh) for node in nodes)
    )


def _same_checkpoint(group: ProcessGroup, claims: list[tuple[str, str]]) -> None:
    identities, places = zip(*claims, strict=True)
    if (other := compare.first_differing(identities)) is not None:
        raise MismatchError(
            f"processes opened different checkpoints: process {group.primary} has {places[0]},"
            f" and process {group.ranks[other]} has another at {places[other]}"
        )
