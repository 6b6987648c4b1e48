"""The values of `temporary_path_class`. Every save here satisfies both, so they change nothing."""

__all__ = ["AtomicRenameTemporaryPath", "CommitFileTemporaryPath"]


class AtomicRenameTemporaryPath:
    """Asks that a checkpoint be renamed into place, as each is on a file system."""


class CommitFileTemporaryPath:
    """Asks that a finished checkpoint have the file `commit_success.txt`, as each does."""
