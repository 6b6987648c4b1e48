"""`hf://NAME[@REVISION][/PATH]`: fetches the files that a read needs into Hugging Face's cache.

The command calls this module too, so it imports neither NumPy nor JAX.
"""

import contextlib
import glob
import json
import os
import posixpath
import re
import tempfile
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shardkeep import _arguments, _engine
from shardkeep._arguments import Location, Path
from shardkeep._errors import (
    CheckpointError,
    MismatchError,
    NotFoundError,
    StorageError,
    UnsupportedError,
    abridge,
)

if TYPE_CHECKING:
    from shardkeep._distributed.operation import Operation

# `pathlib` leaves one slash of the two.
_SCHEME = "hf:/"
_URL = re.compile(
    r"hf://?(models/)?(?P<name>[\w.-]+(/[\w.-]+)?)"
    r"(@(?P<revision>refs/pr/\d+|[^/]+))?(/(?P<path>.*))?"
)
# The Hub's own URLs start so for what is not a model.
_OTHER_KINDS = re.compile(r"hf://?(datasets|spaces|kernels|buckets)/")
# Merging and dequantising read these.
_CONFIGS = ("config.json", "adapter_config.json")
# The format allows no longer header.
_HEADER_BYTES = 100_000_000
_USUAL_HEADER_BYTES = 1 << 16


class Fetched(NamedTuple):
    """A local file or folder, and the files to copy, by their paths in that folder."""

    path: str
    files: Sequence[str] = ()


def locate(
    path: Path,
    storage_options: Mapping[str, Any] | None = None,
    operation: "Operation | None" = None,
) -> Location:
    """Where to read `path` from. All processes of an `operation` take the same commit."""
    if (url := _url(path)) is None:
        return _arguments.location(path, storage_options)
    with _explained(url):
        model = _Model(url, operation)
        model.fetch(model.weights() + model.beside(_CONFIGS))
        return Location(model.cached(model.entry))


def locate_template(
    path: Path, storage_options: Mapping[str, Any] | None, scratch: str
) -> Location:
    """As `locate`, for a model whose elements are not read. It may use the folder `scratch`."""
    if (url := _url(path)) is None:
        return _arguments.location(path, storage_options)
    return Location(fetch_template(url, scratch).path)


@contextlib.contextmanager
def locate_headers(path: Path, storage_options: Mapping[str, Any] | None) -> Iterator[Location]:
    """As `locate`, for a checkpoint that is only described."""
    if (url := _url(path)) is None:
        yield _arguments.location(path, storage_options)
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield Location(fetch_headers(url, scratch).path)


def fetch_weights(url: str) -> Fetched:
    return Fetched(locate(url))


def fetch_model(url: str) -> Fetched:
    """The weights with their config and tokenizer."""
    with _explained(url):
        model = _Model(url)
        return model.fetch(model.weights() + model.companions())


def fetch_headers(url: str, scratch: str) -> Fetched:
    """As `fetch_weights`, for a caller that reads no elements. It may use the folder `scratch`."""
    with _explained(url):
        model = _Model(url)
        return model.fetch_hollow(model.weights() + model.beside(_CONFIGS), scratch)


def fetch_template(url: str, scratch: str) -> Fetched:
    """As `fetch_headers`, with the tokenizer."""
    with _explained(url):
        model = _Model(url)
        return model.fetch_hollow(model.weights() + model.companions(), scratch)


def _url(path: Path) -> str | None:
    text = os.fsdecode(path)
    return text if text.startswith(_SCHEME) else None


class _Model:
    """One commit of a repository, and a file or a folder in it."""

    def __init__(self, url: str, operation: "Operation | None" = None) -> None:
        import huggingface_hub

        parts = _URL.fullmatch(url)
        if parts is None:
            raise MismatchError("a model on the Hub is named hf://OWNER/NAME[@REVISION][/PATH]")
        if other := _OTHER_KINDS.match(url):
            raise UnsupportedError(
                f"hf:// reads only the Hub's models, and not its {other[1]}. Download the files,"
                " and pass their path."
            )
        self._hub = huggingface_hub
        self._url = _engine.printable(url)
        self._name = parts["name"]
        self._operation = operation
        self._path = (parts["path"] or "").strip("/")
        # What to open, once the weights are fetched.
        self.entry = self._path

        def resolve(urls: list[str]) -> str:
            if any(other != url for other in urls):
                raise MismatchError(f"not all processes are reading {self._url}")
            revision = parts["revision"] and urllib.parse.unquote(parts["revision"])
            return huggingface_hub.resolve_revision(self._name, revision=revision).resolved

        if operation is None:
            self._commit = resolve([url])
        else:
            self._commit = operation.gather("revision", url, resolve)
        cache = os.path.expanduser(huggingface_hub.constants.HF_HUB_CACHE)
        repository = "--".join(["models", *self._name.split("/")])
        self._snapshot = os.path.abspath(os.path.join(cache, repository, "snapshots", self._commit))
        self._is_listing_cached = False
        # Why only the cached files are known, if that is so.
        self._outage: Exception | None = None
        self._sizes = self._list()
        self._folder = posixpath.dirname(self._path) if self._path in self._sizes else self._path

    def _list(self) -> dict[str, int]:
        """The size of each file of the commit."""
        hub = self._hub
        with contextlib.suppress(hub.errors.CachedRepoTreeNotFoundError):
            files = hub.get_cached_repo_tree(self._name, revision=self._commit)
            self._is_listing_cached = True
            return {file.path: file.size for file in files}
        try:
            entries = hub.list_repo_tree(self._name, revision=self._commit, recursive=True)
            return {file.path: file.size for file in entries if isinstance(file, hub.RepoFile)}
        except (hub.errors.RepositoryNotFoundError, hub.errors.RevisionNotFoundError):
            raise
        except Exception as error:
            # Another library may have filled the cache, file by file and without a listing.
            if not os.path.isdir(self._snapshot):
                raise
            self._outage = error
        names = glob.glob("**", root_dir=self._snapshot, recursive=True, include_hidden=True)
        return {name: 0 for name in names if not self.lacks(name)}

    def cached(self, file: str) -> str:
        return os.path.normpath(os.path.join(self._snapshot, file))

    def lacks(self, file: str) -> bool:
        return not os.path.isfile(self.cached(file))

    def _inside(self) -> list[str]:
        """All files under the folder, by their paths in it."""
        start = posixpath.join(self._folder, "")
        return [file.removeprefix(start) for file in self._sizes if file.startswith(start)]

    def beside(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that the folder has, by their paths in the repository."""
        files = (posixpath.normpath(posixpath.join(self._folder, name)) for name in names)
        return [file for file in files if file in self._sizes]

    def companions(self) -> list[str]:
        if self._outage is not None:
            raise self._outage
        return self.beside(filter(_engine.is_companion, self._inside()))

    def weights(self) -> list[str]:
        """The files of the one checkpoint that opening the path would find."""
        if self._path in self._sizes:
            return self._with_shards(self._path)
        names = sorted({name.split("/")[0] for name in self._inside()})
        models = _engine.model_files(names)
        if models is None:
            return self.beside(self._inside())
        # Flax's copy has other names than the model that transformers loads.
        others = _engine.model_files([name for name in names if ".msgpack" not in name])
        if others and others != models:
            models = others
            self.entry = posixpath.join(self._folder, models[0])
        if len(models) == 1:
            return self._with_shards(*self.beside(models))
        if self._outage is not None:
            raise self._outage
        if not names:
            raise NotFoundError(f"{self._url}: the repository has no such file or folder")
        problem = "several models" if models else "no model in a known format"
        choices = ", ".join(abridge([_engine.printable(name) for name in models or names]))
        raise NotFoundError(
            f"{self._url} has {problem}. Add the path of a file or a folder. It has {choices}."
        )

    def _with_shards(self, file: str) -> list[str]:
        if not (".index." in file and file.endswith(".json")):
            return [file]
        self.fetch([file])
        # The engine says what is wrong with an index.
        with (
            open(self.cached(file), "rb") as index,
            contextlib.suppress(ValueError, LookupError, TypeError, AttributeError),
        ):
            return [file, *self.beside(sorted({*json.load(index)["weight_map"].values()}))]
        return [file]

    def fetch(self, files: list[str]) -> Fetched:
        # This call also caches the listing, by which a later one knows offline what is missing.
        is_current = self._is_listing_cached or self._outage is not None
        if files and (not is_current or any(map(self.lacks, files))):
            self._hub.snapshot_download(
                self._name,
                revision=self._commit,
                allow_patterns=[glob.escape(file) for file in files],
                tqdm_class=self._bar_class(),
            )
            self._is_listing_cached = True
        names = {posixpath.relpath(file, self._folder or ".") for file in files}
        return Fetched(self.cached(self._path), sorted(names))

    def fetch_hollow(self, files: list[str], scratch: str) -> Fetched:
        """As `fetch`, but a safetensors file that is not cached is only a header in `scratch`."""
        hollow = {file for file in files if file.endswith(".safetensors") and self.lacks(file)}
        self.fetch([file for file in files if file not in hollow])
        if not hollow:
            return Fetched(self.cached(self.entry))
        for file in set(files):
            copy = os.path.join(scratch, file)
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            if file in hollow:
                self._write_header(file, copy)
            else:
                os.symlink(self.cached(file), copy)
        return Fetched(os.path.join(scratch, self.entry))

    def _bar_class(self) -> Any:
        """The library's progress bar, which also keeps other processes from giving up on this."""
        operation = self._operation

        class Bar(self._hub.utils.tqdm):  # type: ignore[misc, name-defined]
            def update(self, n: float | None = 1) -> Any:
                if operation is not None:
                    operation.downloaded += abs(int(n or 0))
                return super().update(n)

        return Bar

    def _write_header(self, file: str, copy: str) -> None:
        """Makes `copy` a sparse file with the size and the header of a safetensors file."""
        start = self._start_of(file, _USUAL_HEADER_BYTES)
        length = 8 + int.from_bytes(start[:8], "little")
        if len(start) < length <= _HEADER_BYTES:
            start = self._start_of(file, length)
        with open(copy, "wb") as sparse:
            sparse.write(start)
            sparse.truncate(self._sizes[file])

    def _start_of(self, file: str, length: int) -> bytes:
        hub = self._hub
        url = hub.hf_hub_url(self._name, file, revision=self._commit)
        headers = hub.utils.build_hf_headers() | {"range": f"bytes=0-{length - 1}"}
        timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        with hub.get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
            hub.utils.hf_raise_for_status(response)
            # A mirror may ignore the range, and send the whole file.
            return next(response.iter_bytes(length), b"")


@contextlib.contextmanager
def _explained(url: str) -> Iterator[None]:
    """Turns the errors of `huggingface_hub` into ours."""
    try:
        from huggingface_hub import errors, is_offline_mode, resolve_revision  # noqa: F401
    except ImportError as error:
        raise UnsupportedError(
            "hf:// needs huggingface_hub 2.8 or later. Run `pip install 'shardkeep[hub]'`."
        ) from error
    shown = _engine.printable(url)
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    try:
        yield
    except CheckpointError:
        raise
    except errors.GatedRepoError as error:
        raise StorageError(
            f"{shown} is gated. Ask for access on its page at the Hub, and {log_in}."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise NotFoundError(
            f"{shown}: the Hub has no model of this name. If it is private, {log_in}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise NotFoundError(f"{shown}: the model has no such branch, tag or commit") from error
    except errors.HFValidationError as error:
        raise MismatchError(f"{shown}: {_engine.printable(str(error))}") from error
    except Exception as error:
        if is_offline_mode():
            raise StorageError(
                f"{shown} is not all in the cache, and HF_HUB_OFFLINE is set. Unset that, or"
                " first fetch the model with `hf download`."
            ) from error
        # The query of a download's URL is its signature.
        cause = re.sub(r"\?\S+", "", " ".join(str(error).split()))
        raise StorageError(f"cannot fetch {shown}: {_engine.printable(cause)}") from error
