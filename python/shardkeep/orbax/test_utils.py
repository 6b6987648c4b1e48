"""What tutorials take from Orbax's module of this name."""

from shardkeep.orbax._paths import Path, PathLike, as_path

__all__ = ["erase_and_create_empty"]


def erase_and_create_empty(directory: PathLike) -> Path:
    """Deletes a local folder with all that is in it, if it exists, and makes it anew.

    Args:
        directory: The folder, whose parent must exist.

    Returns:
        Its path.
    """
    folder = as_path(directory)
    if folder.exists():
        folder.rmtree()
    folder.mkdir()
    return folder
