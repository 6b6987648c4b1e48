"""Steps in Orbax's format whose items are a tree and the files of a handler of the user's own."""

import dataclasses
import types

import shardkeep.orbax as ocp


class FilesHandler(ocp.AsyncCheckpointHandler):
    async def async_save(self, directory, args):
        waits = args.write(directory) or []
        return [types.SimpleNamespace(result=wait) for wait in waits]

    def save(self, directory, args):
        args.write(directory)

    def restore(self, directory, args):
        raise NotImplementedError


@ocp.args.register_with_handler(FilesHandler, for_save=True, for_restore=True)
@dataclasses.dataclass
class Files(ocp.args.CheckpointArgs):
    """`write` gets the item's folder. It may return functions, for which the commit waits."""

    write: object


def save_step(path, tree, write, *, force=False, kind=ocp.Checkpointer):
    """Saves `tree` as the item "state", and what `write` puts in its folder as the item "own"."""
    items = ocp.args.Composite(state=ocp.args.PyTreeSave(tree), own=Files(write))
    with kind(ocp.CompositeCheckpointHandler()) as checkpointer:
        checkpointer.save(path, items, force=force)
