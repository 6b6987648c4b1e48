import pathlib
from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from shardkeep._records import (
    ArraySpec,
    Arrived,
    Casting,
    Conversion,
    Entry,
    Finding,
    HeldStep,
    Layout,
    LocalName,
    Objects,
    OrbaxItem,
    OrbaxLeaf,
    ProcessReport,
    ReadRequest,
    RunEntry,
    SideFiles,
    Sizes,
    StepNotes,
    StepSummary,
    StoredArray,
    Transaction,
    TreeInMemory,
    View,
    ZarrDocument,
    ZarrPlace,
    ZarrWrite,
)

MAX_DEPTH: int
VERSION: str

def allocate(sizes: Sequence[int]) -> list[NDArray[np.uint8]]:
    """Zeroed buffers that JAX can adopt without a copy."""

def duplicate(arrays: Sequence[NDArray[np.uint8]]) -> list[NDArray[np.uint8]]:
    """Copies contiguous bytes to new buffers, on all cores. Nothing may write to them meanwhile."""

def free_memory() -> int | None:
    """The bytes that the machine or the container has left. None if the system does not say."""

def allotment() -> tuple[list[int], list[tuple[int, int]]]:
    """The cores that this process may run on, and the control groups that limit it."""

def set_neighbours(others: Sequence[tuple[list[int], list[tuple[int, int]]]]) -> None:
    """Takes the allotments of the job's other processes on this host."""

def share_of_cores() -> int: ...
def share_of_memory() -> int | None:
    """As `free_memory`, divided among the neighbours that draw on it."""

def cast(source: bytes, source_dtype: str, target_dtype: str, casting: Casting, /) -> bytes: ...
def dtype_names() -> list[tuple[str, bool]]:
    """Each dtype, and whether it is a real floating-point type."""

def leaf_name(path: Sequence[Any]) -> str: ...
def value_to_json(value: Any) -> str:
    """A key or a plain leaf, or a tuple of them, with its exact type and bits."""

def value_from_json(json: bytes) -> Any: ...
def command(words: Sequence[str], startup_folder: str | None = None) -> int:
    """Runs the `shardkeep` command, and returns its exit code."""

def convert(
    source: Source | TreeInMemory, target: str, given: Conversion, monitor: Monitor
) -> Sizes: ...
def implied_format(target: str, has_template: bool, has_peft: bool) -> str:
    """The format to convert to if the user names none."""

def model_files(names: Sequence[str]) -> list[str] | None:
    """Those of a folder's names that may each be a model. None if the folder is one checkpoint."""

def is_companion(name: str) -> bool:
    """Whether a file of this name is part of a model's config or tokenizer."""

class ListedLeaf:
    name: str
    shape: list[int]
    kind: str
    """The dtype of an array of numbers, "function", or else the leaf's Python type."""
    is_numeric_array: bool
    nbytes: int
    sharding: str | None
    nonfinite: int | None

def list_leaves(source: Source) -> list[ListedLeaf]: ...
def find_finite(source: Source, names: set[str], monitor: Monitor) -> list[str]:
    """Those of `names` that are finite leaves. It reads them only if the save did not count."""

def printable(text: str) -> str: ...
def set_failure_at_exit(has_failed: bool) -> None:
    """While this is set, the process exits with status 1 where it would have exited with 0."""

def resolve(path: str) -> str:
    """The absolute form of a path."""

def respell_mapping(text: bytes, inverse: bool) -> str:
    """Checks the JSON of a weight map, and returns its usual spelling, or that of its inverse."""

def match_globs(globs: Sequence[str], names: Sequence[str]) -> list[list[int]]:
    """For each name, the positions of the globs that match it."""

def check_patterns(view: View) -> None:
    """Raises if a load would refuse these patterns whatever the checkpoint."""

def step_name(number: int) -> str: ...

@final
class Run:
    """The folder of a run, as if the `ignored` names were not in it. Every call looks anew."""

    def __new__(cls, folder: str, ignored: set[str] = ...) -> Run: ...
    def entries(self, names: Sequence[str]) -> list[RunEntry]:
        """For a manager that names its steps itself. Only folders can be checkpoints here."""
    def saved_steps(self) -> dict[int, RunEntry]:
        """The steps that were once saved whole, by Shardkeep or by another library, ascending."""
    def plain_steps(self, skip: set[int]) -> dict[int, RunEntry]:
        """The entries that are named as our steps are. Those in `skip` cost no request."""
    def step_above(self, number: int) -> int | None:
        """The highest step that is not damaged, if it is above `number`. It never waits long."""
    def find(self, number: int) -> str:
        """Where a step is, or would be."""
    def other_weights(self) -> list[Finding]:
        """For a folder without steps: the entries that hold weights, or have held a step."""
    def later_entries(self, resumed: int | None) -> list[Finding]:
        """The entries that are not listed, but may be or have been steps above `resumed`."""
    def plan_rollback(self, target: int) -> list[Deletion]: ...
    def reclaim(self, numbers: Sequence[int]) -> tuple[list[int], list[str]]:
        """Clears steps of debris. Returns those that had just a checkpoint, and what failed."""

def entry_at(step: str) -> RunEntry:
    """What is at a path, in any format and whatever its name."""

def summarize_steps(steps: Sequence[str]) -> list[StepSummary | None]:
    """None for a root that is gone, or cannot be decoded."""

def is_taken(step: str) -> bool:
    """Whether a finished checkpoint of any format is there."""

def read_side_files(steps: Sequence[tuple[str, str]]) -> list[SideFiles | None]:
    """For each step and its save's id. None for one that is gone, or has damaged metrics."""

def add_metrics(step: str, metrics: dict[str, Any]) -> None: ...
def delete_step(step: str, save_id: str, revision: str | None) -> int | None:
    """Deletes a step for retention, and returns its stored bytes.

    Returns None if it stays, because it is another save by now, is held, or has another revision.
    """

@final
class Deletion:
    """The plan to delete one step, whole or not. Making it raises if the step is not ours."""

    def __new__(cls, step: str) -> Deletion: ...
    @property
    def place(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    def run(self) -> None: ...

def new_holder() -> str:
    """A name for a new hold of this process."""

@final
class Hold:
    """Keeps retention off a step. Making it raises `NotFoundError` if that comes too late."""

    def __new__(cls, step: str) -> Hold: ...
    def release(self) -> None: ...

def set_aside(step: str) -> str:
    """Moves a step to a free name such as `<step>.damaged`, and returns its new path."""

def folder_names(folder: str) -> list[str]:
    """The names of the files and folders in a folder, sorted. Empty if it does not exist."""

def read_step_notes(steps: Sequence[str]) -> list[StepNotes]: ...
def check_orbax_files(folder: str) -> None:
    """Raises `CorruptError` if a small file of a step or an item is not as we wrote it."""

def check_orbax_items(step: str) -> None:
    """Raises `CorruptError` if a step lacks some of its items, or the file that lists them."""

@final
class Watch:
    """Tells whether the checkpoint at a path has been replaced or deleted since this was made."""

    def __new__(cls, path: str) -> Watch: ...
    @property
    def identity(self) -> str: ...
    def has_changed(self) -> bool: ...

def delete_folder(folder: str) -> int:
    """Deletes all in a step, and returns its bytes. After a kill it is whole, or not listed."""

def remove_orbax_step(step: str, trash: str | None, *, by_retention: bool) -> int | None:
    """Deletes a step and returns its bytes, or moves it to `trash`. None if it must stay."""

def copy_folder(step: str, target: str) -> None:
    """Copies a step, in place of what is at `target`. The two share bytes where storage can."""

def read_file(file: str) -> bytes | None:
    """A whole file, if it is there."""

def total_size(folder: str) -> int:
    """The bytes in all objects under a folder of a bucket."""

def remove_all(folder: str) -> None:
    """Removes all objects under a folder of a bucket."""

@final
class Monitor:
    def progress(self) -> tuple[int, int]:
        """Bytes done, and bytes known to need doing."""
    def cancel(self) -> None: ...
    def send_to_background(self) -> None:
        """From now on a save runs at a low priority, except during an `Urgency`."""
    def should_yield(self) -> bool: ...

@final
class Urgency:
    """No save yields from its creation until its `with` block ends, or else until it is freed."""

    def __enter__(self) -> None: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Reads:
    """What the reads of one load share: its monitor, scratch memory, and a limit on threads.

    They may overlap. The threads of a later one then start as those of an earlier one end.
    """

    def __new__(cls, monitor: Monitor) -> Reads: ...
    def cancel(self) -> None: ...

@final
class Source:
    def __new__(cls, path: str) -> Source: ...
    @property
    def format(self) -> str: ...
    @property
    def matches_by_name(self) -> bool:
        """Whether the stored keys may have lost their kinds or their nesting."""
    @property
    def identity(self) -> str: ...
    @property
    def place(self) -> str: ...
    @property
    def unchecked(self) -> str | None:
        """What `verify` cannot vouch for in this format."""
    def take_warnings(self) -> list[str]:
        """What the reads so far had to guess."""
    @property
    def created(self) -> float | None: ...
    def metrics(self) -> dict[str, Any]:
        """Those saved with it, and those added since."""
    def metadata(self) -> list[Entry]: ...
    def objects(self) -> Objects: ...
    def arrays(self) -> list[StoredArray]: ...
    def tree(self) -> list[Entry]: ...
    def view(self, view: View, widens: bool = False) -> Source:
        """The checkpoint as `view` makes it look, dequantised if the caller `widens` floats."""
    def merged(self, adapter: Source) -> Source: ...
    @staticmethod
    def average(sources: Sequence[Source], weights: Sequence[float]) -> Source: ...
    def dequantised(self) -> Source:
        """The same, with each weight dequantised unless `taking` has named it or its scale."""
    def origins(self, array: int) -> list[int]:
        """The stored arrays whose elements are in an array of this view."""
    def is_computed(self, array: int) -> bool: ...
    def filling_absent_chunks(self) -> Source:
        """The same, where the chunks that JAX's pytree format lacks read as the fill value."""
    @property
    def has_scales(self) -> bool:
        """Whether a quantised weight has a scale beside it, in this view or not."""
    def is_scale(self, array: int) -> bool: ...
    def taking(self, arrays: Sequence[int], numbers: Sequence[float]) -> Source:
        """The same, for a caller who loads these. It may widen the weights that they scale."""
    def check_widening(self, wanted: Sequence[tuple[int, str]]) -> None:
        """Raises if one of these arrays would need its scale to have that dtype."""
    def check_narrowing(self, wanted: Sequence[tuple[int, str]], casting: Casting) -> None:
        """Raises if `casting` does not let one of these arrays be rounded to so narrow a dtype."""
    def other_view(self) -> Source | None:
        """An Orbax step's only tree, or the step around such a tree."""
    def edges(self, array: int) -> list[list[int]]:
        """For each axis, the indices at which a tile starts."""
    def read(
        self,
        requests: Sequence[ReadRequest],
        memory_limit: int | None,
        reads: Reads,
    ) -> None:
        """Fills the memory of each request. None may overlap another."""
    def verify(self, monitor: Monitor) -> None: ...

@final
class Feed:
    """The end of a save at which the caller's thread hands over arrays."""

    def shards(self, array: int, held: Sequence[int]) -> list[int]:
        """Those of the held shards that this process must push."""
    def own_regions(self, array: int, shard: int) -> list[tuple[list[int], list[int]]]:
        """The starts and shapes of a few regions with just those tiles that this process pushes."""
    def edges(self, array: int) -> list[list[int]]: ...
    def push(self, pieces: Sequence[tuple[int, Sequence[int], object]], charged: bool) -> bool:
        """Lends the pieces to the save. False if the save has ended.

        Each has the fields of a `Piece`, and its elements may also be a DLPack capsule.

        Nothing may write to them until `write` returns or, if they are charged, `wait_below(0)`.
        """
    def wait_below(self, limit: int) -> None:
        """Waits until the charged pieces still in use have at most this many bytes."""
    def held_bytes(self) -> int:
        """The bytes of the charged pieces still in use."""
    def end(self) -> None: ...

@final
class Save:
    def __new__(
        cls,
        path: str,
        *,
        tree: Sequence[Entry],
        arrays: Sequence[ArraySpec],
        layouts: Sequence[Layout],
        objects: Objects,
        metadata: Sequence[Entry],
        metrics: dict[str, Any],
        process: int,
        processes: int,
        monitor: Monitor,
    ) -> Save: ...
    @property
    def feed(self) -> Feed: ...
    def outline(self) -> list[tuple[str, str]]:
        """The name (up to a tab) and description of each node that processes must agree on."""
    def fingerprint(self) -> str:
        """A hash of the outline."""
    def begin(self, id: str, existing: str) -> Transaction:
        """On the primary: puts the save's marker in the folder. `existing` is an `Existing`."""
    def sees(self, transaction: Transaction) -> bool: ...
    def write(
        self,
        to: Transaction | LocalStep,
        *,
        compression: str,
        base: str | None,
        base_is_optional: bool,
        memory_limit: int | None,
    ) -> ProcessReport:
        """Writes until the feed ends. A local step needs no `begin`."""
    def commit(self, reports: Sequence[bytes]) -> Sizes:
        """On the primary, with the message of each process's report."""
    def abort(self) -> None:
        """Lets go of all pieces, and undoes a transaction that has not committed."""
    def abort_during_writes(self) -> bool:
        """As `abort`. Returns whether a tombstone may be left for what others still write."""
    def finish_abort(self) -> None:
        """Removes that tombstone, once the other processes have left."""
    def put_draft(self, local: LocalStep, reports: Sequence[bytes]) -> tuple[Sizes, list[int]]:
        """On the primary: drafts a local step's root. Also returns the shares that it has."""

    def nonfinite_names(self) -> list[str]:
        """On the primary, once it has made the root: the leaves with NaNs or infinities."""

@final
class Publisher:
    def __new__(cls, path: str, full_every: int | None) -> Publisher: ...
    def sweep(self) -> None:
        """Removes what no subscriber can need, as far as the storage lets it."""

@final
class Publication:
    """One process's part in publishing a version. `live/publication.rs` has the order of calls."""

    def __new__(
        cls,
        publisher: Publisher,
        number: int,
        *,
        tree: Sequence[Entry],
        arrays: Sequence[ArraySpec],
        layouts: Sequence[Layout],
        objects: Objects,
        dtype: str | None,
        process: int,
        processes: int,
        monitor: Monitor,
    ) -> Publication: ...
    @property
    def feed(self) -> Feed: ...
    @property
    def nbytes(self) -> int: ...
    def outline(self) -> list[tuple[str, str]]: ...
    def fingerprint(self) -> str: ...
    def begin(self, id: str) -> str:
        """On the primary: the version's position and id, as the name of its full checkpoint."""
    def scan(self, name: str, memory_limit: int | None) -> tuple[str | None, int]:
        """Returns the id of the version with which it compared, and the bytes that changed."""
    def written(self) -> int: ...
    def finish_patch(self) -> bytes: ...
    def full(self, monitor: Monitor) -> Save:
        """A save of the version, whose feed has had all tiles."""
    def commit(self, reports: Sequence[bytes] | None) -> Sizes: ...
    def tidy(self) -> bool:
        """On the primary: sweeps, and says whether a full version is due."""
    def keep(self) -> None: ...
    def abort(self) -> None: ...

@final
class Subscription:
    def __new__(cls, path: str, memory_limit: int | None) -> Subscription: ...
    def advance(self, rehearse: Callable[[Source], None], monitor: Monitor) -> bool:
        """Goes on to any newer version. Of a full one, it takes what `rehearse` reads."""
    def arrived(self) -> Arrived | None: ...
    def pin(self) -> tuple[Arrived, Source] | None: ...
    def fetched_bytes(self) -> int: ...

def parse_local_name(name: str) -> LocalName: ...
def held_steps(
    folder: str, inspect: bool, run: tuple[int, list[int]] | None = None
) -> list[HeldStep]:
    """The steps in a host's local folder, but for those of other accounts.

    Given the hash of a run's path and its ids, only that run's, which must all be readable.
    """

@final
class RunFile:
    """The record of a run, in its `directory`. `run/local/run_file.rs` describes each change."""

    @staticmethod
    def read(run: str) -> RunFile | None: ...
    @staticmethod
    def ensure(run: str) -> RunFile: ...
    @staticmethod
    def renew(run: str, kept: str | None) -> RunFile: ...
    @staticmethod
    def begin_epoch(run: str) -> RunFile: ...
    @staticmethod
    def abandon(run: str, first: int, epoch: int) -> RunFile: ...
    @staticmethod
    def note_saved(run: str) -> RunFile: ...
    @staticmethod
    def note_local_step(run: str, name: str) -> RunFile | None: ...
    @staticmethod
    def disown(run: str, first: int, last: int | None, leaves_none: bool) -> None: ...
    def is_at_home(self, run: str) -> bool: ...
    @property
    def ids(self) -> list[int]:
        """The run's own, and then those of the runs of which it is a copy."""
    @property
    def path(self) -> str | None: ...
    @property
    def epoch(self) -> int: ...
    @property
    def has_saved(self) -> bool: ...
    @property
    def has_local_steps(self) -> bool: ...
    @property
    def newest_local_step(self) -> int | None: ...
    def admits(self, name: str) -> bool: ...
    def has_inherited(self, name: str, directory: int) -> bool: ...
    def is_originals_later_step(self, name: str) -> bool: ...
    def name_for(self, step: int, directory: int, save_id: str) -> str: ...

def interface_addresses() -> list[tuple[str, int, str]]:
    """The addresses of the interfaces that are up, each after its interface's name and index."""

@final
class PeerServer:
    """Serves one run's local steps on `address`, until it is dropped. Port 0 is any free one."""

    def __new__(
        cls, folder: str, directory: int, runs: list[int], address: str, token: str
    ) -> PeerServer: ...
    @property
    def address(self) -> str: ...

@final
class LocalStep:
    """This host's folder for one save. Hosts are given by address, and this one as None."""

    def __new__(cls, folder: str, name: str, token: str) -> LocalStep: ...
    def begin(self) -> None: ...
    def fetch_draft(self, host: str | None, seconds: int, monitor: Monitor) -> None:
        """Waits up to `seconds` until that host has the draft of the root, and copies it."""
    def copy_root(self, hosts: Sequence[str | None], monitor: Monitor) -> None:
        """Makes the first intact root this host's draft."""
    def copy_shares(self, shares: dict[int, list[str | None]], monitor: Monitor) -> None:
        """Each tile comes from the first of its share's hosts that has it intact."""
    def publish(self) -> None:
        """Turns the draft into the root."""
    def remove(self) -> None: ...
    def open(
        self,
        place: str,
        roots: Sequence[str | None],
        shares: dict[int, list[str | None]],
        durable: str,
    ) -> SpreadStep: ...

@final
class SpreadStep:
    def source(self) -> Source: ...
    def damaged(self) -> list[tuple[int, int]]:
        """The shares in which reads have found damage, each with its host's place in their list."""

@final
class OrbaxSave:
    """As `Save`, in Orbax's format. Unless it `commits`, it writes in another save's folder.

    `handlers` and `metadata` are the JSON of those fields of `_CHECKPOINT_METADATA`.
    """

    def __new__(
        cls,
        path: str,
        *,
        items: Sequence[OrbaxItem],
        arrays: Sequence[ArraySpec],
        leaves: Sequence[OrbaxLeaf],
        layouts: Sequence[Layout],
        handlers: str,
        metadata: str,
        commits: bool,
        process: int,
        processes: int,
        monitor: Monitor,
    ) -> OrbaxSave: ...
    @property
    def feed(self) -> Feed: ...
    def outline(self) -> list[tuple[str, str]]: ...
    def fingerprint(self) -> str: ...
    def begin(self, replace: str) -> Transaction: ...
    def sees(self, transaction: Transaction) -> bool: ...
    def local_folder(self, item: str) -> pathlib.Path | None:
        """Once the save has begun: where an item is written. None in a bucket."""
    def write(self, memory_limit: int | None) -> ProcessReport: ...
    def make_way(self) -> None:
        """On the primary, before any `upload`: ends a checkpoint in a bucket that this replaces."""
    def upload(self, item: str, source: pathlib.Path) -> int:
        """Copies all files under a local folder into an item, and returns their bytes."""
    def commit(self, reports: Sequence[bytes]) -> Sizes: ...
    def stop(self) -> None:
        """After a failure: lets go of all pieces."""
    def abort(self) -> None:
        """Then, on the primary and in the last process to stop: removes what was written."""

def sync_tree(folder: str) -> None:
    """Makes all under a folder durable, whoever wrote it."""

def staged_orbax_name(name: str, *, replaces: bool = False) -> str:
    """A new name under which Orbax can finish the checkpoint `name`, before it is committed."""

def abandoned_orbax_steps(target: str, failed: list[str]) -> list[str]:
    """The folders beside `target` that were staged under a `failed` name, or by a dead process."""

def seal_orbax_step(step: str) -> None:
    """Gives a step that Orbax has committed the checksums of its small files, and syncs it."""

def adopt_orbax_step(
    staged: str, target: str, *, by_rename: bool, overwrite: bool, fields: Sequence[str]
) -> None:
    """Seals a step that Orbax has finished beside `target`, and commits it there.

    `fields` are the JSON of its handlers, its custom metadata and its metrics.
    """

def clean_orbax_run(run: str) -> list[str]:
    """Clears up after dead saves in Orbax's format into `run`, and returns what they had left."""

def put_files(folder: str, files: Sequence[tuple[str, bytes]]) -> None:
    """Creates a folder, and gives each file these contents, durably and all at once."""

def zarr_document(
    version: int, shape: Sequence[int], chunks: Sequence[int], dtype: str, compressed: bool
) -> str:
    """The `.zarray` or `zarr.json` of a row-major array."""

def parse_zarr_document(version: int, text: str) -> ZarrDocument:
    """Raises unless an array with this document can be written and read."""

def stored_zarr_document(place: ZarrPlace) -> bytes | None: ...
def open_zarr(places: Sequence[ZarrPlace]) -> list[Source | None]:
    """For each place, a source of the one array there, if there is one."""

@final
class Export:
    def __new__(cls, writes: Sequence[ZarrWrite], monitor: Monitor) -> Export: ...
    def write(self, separately: bool) -> bytes:
        """Makes the chunks durable, and returns this process's share.

        `separately` says that other processes write and commit the other chunks by themselves.
        """
    def publish(self, shares: Sequence[bytes]) -> bytes:
        """On the primary. Returns which shares their own processes must publish."""
    def publish_rest(self, rest: bytes, rank: int) -> None: ...
    def install(self) -> None:
        """After the commit of an overwrite, puts this process's chunks in their places."""
    def conclude(self) -> None:
        """Ends an overwrite, once all processes have installed their chunks."""
