"""Reads the file of a JSON item, for the handlers of v0 and v1."""

import json
from typing import Any

from shardkeep import _engine
from shardkeep._errors import CorruptError, NotFoundError
from shardkeep._load import opening
from shardkeep.orbax import _paths
from shardkeep.orbax._paths import PathLike


class DamagedJsonError(CorruptError, ValueError):
    """Orbax lets the parser's `ValueError` through."""


def read(folder: PathLike, *names: str) -> Any:
    """The value in the first of these files that `folder` has."""
    where = _paths.location(folder)

    def read_first() -> Any:
        try:
            _engine.check_orbax_files(where)
        except CorruptError as error:
            raise DamagedJsonError(*error.args) from None
        for name in names:
            file = _paths.as_path(folder) / name
            try:
                return json.loads(file.read_bytes())
            except FileNotFoundError:
                continue
            except (ValueError, RecursionError) as error:
                raise DamagedJsonError(_engine.printable(f"{file} is not JSON: {error}")) from None
        raise NotFoundError(_engine.printable(f"there is no {names[0]} in {where}"))

    return opening.from_one_save(where, read_first)
