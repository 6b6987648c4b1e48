"""The path objects that programs and their handlers get, for local folders and for buckets."""

import dataclasses
import fnmatch
import functools
import importlib
import io
import json
import os
import pathlib
import shutil
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeAlias

from shardkeep import _arguments, _engine
from shardkeep._arguments import Location
from shardkeep._errors import CorruptError, NotFoundError

PathLike: TypeAlias = str | os.PathLike[str]


class LocalPath(pathlib.PosixPath):
    """Stands in for `etils.epath.Path`, which Orbax's users expect, where etils is absent."""

    def rmtree(self, missing_ok: bool = False) -> None:
        if not missing_ok or self.exists():
            shutil.rmtree(self)


@dataclasses.dataclass(frozen=True, order=True)
class BucketPath:
    """A URL with the commonest methods of a path. It goes through Shardkeep's own stores."""

    url: Location

    def __fspath__(self) -> str:
        return self.url

    def __str__(self) -> str:
        return str(self.url)

    def as_posix(self) -> str:
        return str(self)

    def __truediv__(self, name: PathLike) -> "BucketPath":
        return BucketPath(self.url.child(os.fspath(name)))

    def joinpath(self, *names: PathLike) -> "BucketPath":
        return functools.reduce(BucketPath.__truediv__, names, self)

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "BucketPath":
        is_bucket_itself = self.url.count("/") <= 2
        above = self.url if is_bucket_itself else self.url.rpartition("/")[0]
        return BucketPath(Location(above, self.url.options))

    def is_dir(self) -> bool:
        return bool(names(self))

    def is_file(self) -> bool:
        return not self.is_dir() and self.name in (names(self.parent) or ())

    def exists(self) -> bool:
        return self.is_dir() or self.name in (names(self.parent) or ())

    def iterdir(self) -> Iterator["BucketPath"]:
        return (self / name for name in names(self) or ())

    def glob(self, pattern: str) -> Iterator["BucketPath"]:
        first, _, rest = pattern.partition("/")
        for child in self.iterdir():
            if fnmatch.fnmatchcase(child.name, first):
                yield from child.glob(rest) if rest else [child]

    def read_bytes(self) -> bytes:
        if (content := _engine.read_file(self.url)) is None:
            raise NotFoundError(f"there is no file at {_engine.printable(self.url)}")
        return content

    def read_text(self, encoding: str | None = None) -> str:
        return self.read_bytes().decode(encoding or "utf-8")

    def open(self, mode: str = "r", encoding: str | None = None) -> IO[Any]:
        if mode not in ("r", "rt", "rb"):
            raise io.UnsupportedOperation("in a bucket, write with write_bytes or write_text")
        return (
            io.BytesIO(self.read_bytes()) if "b" in mode else io.StringIO(self.read_text(encoding))
        )

    def write_bytes(self, content: bytes) -> int:
        _engine.put_files(self.parent.url, [(self.name, content)])
        return len(content)

    def write_text(self, text: str, encoding: str | None = None) -> int:
        self.write_bytes(text.encode(encoding or "utf-8"))
        return len(text)

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        """A bucket's folder exists as soon as there is a file in it."""

    def rmtree(self, missing_ok: bool = False) -> None:
        """A kill leaves each checkpoint under the folder either whole or unlisted."""
        _engine.remove_all(self.url)


# A local one is an `etils.epath.Path` if etils is installed.
Path: TypeAlias = LocalPath | BucketPath


@functools.cache
def _local_class() -> Callable[[str], LocalPath]:
    try:
        found: Callable[[str], LocalPath] = importlib.import_module("etils.epath").Path
    except ImportError:
        return LocalPath
    return found


def location(path: PathLike) -> Location:
    """`path` as the engine takes it."""
    return path.url if isinstance(path, BucketPath) else _arguments.location(path)


def as_path(path: PathLike) -> Path:
    """`path` as an absolute path object."""
    where = location(path)
    if where.is_local:
        return _local_class()(str(where))
    return BucketPath(Location(where.rstrip("/"), where.options))


def names(folder: PathLike) -> list[str] | None:
    """What is in a folder, or None if there is no such folder."""
    where = location(folder)
    if not where.is_local:
        return [name for name in _engine.folder_names(where) if name] or None
    try:
        return os.listdir(where)
    except (FileNotFoundError, NotADirectoryError):
        return None


def subfolders(folder: PathLike) -> list[str]:
    path = as_path(folder)
    return sorted(name for name in names(path) or () if (path / name).is_dir())


def read_json(file: PathLike) -> Any:
    """What a JSON file holds, or None if there is no such file."""
    try:
        content = as_path(file).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CorruptError(f"{_engine.printable(location(file))} is not JSON: {error}") from None
