"""The records that cross between the package and its engine.

The engine reads their fields by position, and `crates/python` declares them in the same order.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray


class NodeKind(enum.StrEnum):
    """What a node of a stored tree is."""

    ARRAY = enum.auto()
    # A number, a short string or None, which is stored in the tree itself.
    VALUE = enum.auto()
    # Something that is not stored, such as a function.
    PLACEHOLDER = enum.auto()
    DICT = enum.auto()
    LIST = enum.auto()
    TUPLE = enum.auto()
    PER_PROCESS = enum.auto()


class Entry(NamedTuple):
    """A node of a tree. A list of them has each parent before its children."""

    key: Any
    kind: NodeKind
    # An array's number, a value, or a container's number of children.
    content: Any


class Role(enum.StrEnum):
    """The kind of leaf that a stored array stands for, unless that is a `KeyRole`."""

    ARRAY = enum.auto()
    # A weakly typed JAX array.
    WEAK = enum.auto()
    # A NumPy scalar.
    SCALAR = enum.auto()
    BYTES = enum.auto()
    TEXT = enum.auto()


class KeyRole(NamedTuple):
    """The role of an array that holds the data of PRNG keys."""

    implementation: str

    def __str__(self) -> str:
        return f"key:{self.implementation}"


class UnreadableRole(NamedTuple):
    """The role of the stand-in for an array of another format that cannot be read."""

    # A sentence that starts with the leaf's name.
    reason: str
    # What to raise for an attempt to read it.
    error: type[Exception]
    # How a load can leave the array out.
    advice: str


class StoredArray(NamedTuple):
    """An array of an open checkpoint."""

    shape: tuple[int, ...]
    dtype: str
    role: Role | KeyRole | UnreadableRole


class SavedSharding(NamedTuple):
    """A `NamedSharding`, as a checkpoint describes it."""

    # The name and the size of each axis of the mesh.
    mesh: tuple[tuple[str, int], ...]
    # For each axis of the array, the mesh's axes over which it is split.
    spec: tuple[tuple[str, ...], ...]


class Layout(NamedTuple):
    """How an array is split into shards, and which processes hold them."""

    # The number of shards along each axis.
    grid: tuple[int, ...]
    # The same number of processes for each shard, one shard after another.
    holders: tuple[int, ...]
    sharding: SavedSharding | None


class ArraySpec(NamedTuple):
    """An array to save."""

    shape: tuple[int, ...]
    dtype: str
    role: Role | KeyRole
    # A position in the layouts of the save.
    layout: int
    # Whether each process has its own copy, which must equal the others'.
    compare: bool


class Piece(NamedTuple):
    """A region of an array to write. For a save, it is made of whole tiles."""

    # A position in the specs of the save.
    array: int
    start: Sequence[int]
    elements: NDArray[Any]


class Transaction(NamedTuple):
    """A save that the primary has begun."""

    id: str
    # The file that is in the folder for as long as the save may still commit.
    marker: str


class ProcessReport(NamedTuple):
    """What one process has made durable."""

    # What the primary needs to know of it.
    message: bytes
    written_bytes: int


class Sizes(NamedTuple):
    """The bytes in a new checkpoint's arrays, in all its files, and, for a save, in its root."""

    nbytes: int
    stored_bytes: int
    root_bytes: int = 0


class Arrived(NamedTuple):
    """A version of live weights. Later ones have higher positions, whatever their numbers."""

    position: int
    id: str
    number: int


class OrbaxLeaf(NamedTuple):
    """How a save in Orbax's format stores one array."""

    # What Orbax restores it as, if not as a NumPy array.
    is_jax: bool
    is_number: bool
    # As the file `_sharding` spells it.
    sharding: str | None
    # Another dtype than its own, a bound on its chunks, and the axes to cut first.
    dtype: str | None = None
    chunk_bytes: int | None = None
    first_axes: Sequence[int] = ()


class OrbaxTree(NamedTuple):
    """A pytree in such a save. Its arrays are positions in the specs of the whole save."""

    entries: Sequence[Entry]
    is_zarr3: bool
    compressed: bool
    # A data file ends once it has this many bytes, if not before.
    file_bytes: int | None
    has_array_metadata: bool
    # The user's own, as JSON.
    metadata: str


class OrbaxItem(NamedTuple):
    """One folder of such a save. The checkpoint's own has an empty name."""

    name: str
    tree: OrbaxTree | None
    files: Sequence[tuple[str, bytes]]
    has_handler: bool


class Casting(enum.StrEnum):
    """What a change of dtype may do to a value."""

    # Nothing.
    EXACT = enum.auto()
    # Round a float. An integer never changes, and nothing overflows.
    CHECKED = enum.auto()
    # Whatever NumPy does.
    UNSAFE = enum.auto()


class Objects(NamedTuple):
    """What a save notes about the objects of its tree, so that a load can put them together."""

    # For each object that the tree holds more than once, the names of its places.
    shared: list[list[str]]
    # For each node whose children have no keys, by its name, the names in its static data.
    child_names: dict[str, list[str]]


class ReadRequest(NamedTuple):
    """A region of a stored array to read. It has the shape of `memory`."""

    array: int
    start: Sequence[int]
    dtype: str
    memory: NDArray[Any]
    casting: Casting = Casting.CHECKED


class View(NamedTuple):
    """What to make of a checkpoint's tree, step by step."""

    at: str | None
    select: Sequence[str] | None
    rename: Sequence[tuple[str, str]]
    # A weight map, as JSON.
    mapping: str | None


class TreeInMemory(NamedTuple):
    """The source of a conversion that is no checkpoint."""

    tree: Sequence[Entry]
    arrays: Sequence[StoredArray]
    objects: Objects
    # Gives pieces that make up each `(array, start, shape)`. It is called from another thread.
    lend: Callable[[Sequence[tuple[int, Sequence[int], Sequence[int]]]], Sequence[Piece]]


class ModelFiles(NamedTuple):
    """Where the files come from that `convert` writes beside a model's or an adapter's weights."""

    template: str | None = None
    storage_options: Sequence[tuple[str, str]] = ()
    # A JSON object.
    peft: str | None = None


class Conversion(NamedTuple):
    """The options of `convert`, each already checked."""

    to: str
    view: View
    dtype: str | None
    casting: Casting
    metadata: Sequence[Entry] | None
    overwrite: bool
    compression: str
    max_shard_size: int | None
    memory_limit: int | None
    model: ModelFiles = ModelFiles()


class ZarrPlace(NamedTuple):
    """Where a zarr array is, and its version of zarr."""

    location: str
    # In an OCDBT database, what the array's keys start with. None for a folder.
    prefix: str | None
    version: int


class ZarrDocument(NamedTuple):
    """A `.zarray` or a `zarr.json`, and what it says."""

    text: str
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: str


class ZarrPiece(NamedTuple):
    """A region of a zarr array to write."""

    start: Sequence[int]
    elements: NDArray[Any]


class ZarrWrite(NamedTuple):
    """This process's part of one zarr array, safe from donation and deletion."""

    place: ZarrPlace
    # As JSON, for a database that does not exist yet.
    config: str
    document: str
    # False if another process writes the document.
    with_document: bool
    # Of the pieces. It is not the stored dtype where the spec asks for a cast.
    dtype: str
    # What that cast may do. It only rounds, unless the spec has the `cast` driver.
    casting: Casting
    pieces: list[ZarrPiece]


class State(enum.Enum):
    """What is under a name in the folder of a run. `formats/verdict.rs` describes each."""

    COMMITTED = enum.auto()
    DAMAGED = enum.auto()
    UNFINISHED = enum.auto()
    HALF_DELETED = enum.auto()
    OTHER = enum.auto()
    EMPTY = enum.auto()


class RunEntry(NamedTuple):
    """One name in the folder of a run. Each manager decides which entries are its steps."""

    name: str
    state: State
    # As `describe` names it, or None if its files do not tell.
    format: str | None
    is_link: bool

    @property
    def was_saved(self) -> bool:
        """Whether it was once whole, so that its run is not a fresh one."""
        return self.state in (State.COMMITTED, State.DAMAGED)

    @property
    def is_native(self) -> bool:
        return self.format == "shardkeep"

    @property
    def is_foreign(self) -> bool:
        """Whether it is a checkpoint in another format than Shardkeep's."""
        return self.was_saved and not self.is_native


class Finding(NamedTuple):
    """An entry that is no step to resume from, but may hold the run's weights."""

    name: str
    # A clause that says where it is, and what.
    text: str
    # Whether it has no files left.
    is_emptied: bool = False


class StepNotes(NamedTuple):
    """What a step of any format says of its save. The times are in nanoseconds from 1970."""

    began: int | None
    committed: int | None
    # The engine gives those of an Orbax step as the bytes of their JSON file.
    metrics: Any
    has_damaged_metrics: bool


class StepSummary(NamedTuple):
    """What a step's root says of its save."""

    save_id: str
    # Seconds from 1970 to the commit.
    created: float
    metrics: dict[str, Any]
    # The names of the leaves in which it counted NaNs or infinities.
    nonfinite: list[str]


class SideFiles(NamedTuple):
    """What a step's side files say."""

    added_metrics: dict[str, Any]
    # Changes whenever metrics are added.
    revision: str
    is_held: bool


class LocalName(NamedTuple):
    """What the name of a local step's folder says."""

    step: int
    # A hash of the path of the run's `directory`, and the id in its run file.
    directory: int
    run: int
    save_id: str


class HeldStep(NamedTuple):
    """What one host holds of one save of a local step."""

    name: str
    # Intact or not. Then the step was committed.
    has_root: bool
    shares: list[int]
    # The rest is known only after an inspection that has found the root intact.
    damaged_shares: list[int]
    created: float | None
    # Those of all hosts.
    all_shares: list[int] | None
