"""The engine's part in a save by thousands of processes, played one after another in this one."""

import secrets

from shardkeep import _arguments, _engine
from shardkeep._records import ArraySpec, Entry, Layout, NodeKind, Objects, Piece, Role
from shardkeep._tree.leaves import metadata_entries


def save_replicated(prefix, name, value, processes, played=None):
    """Saves `value` in a bucket, as an array of which each of the `processes` has a replica.

    If only the first few are `played`, the last must write nothing, and stands for the rest.
    """
    location = _arguments.location(prefix / name, prefix.options)
    layouts = [Layout((), tuple(range(processes)), None)]

    def start(process):
        return _engine.Save(
            location,
            tree=[Entry(None, NodeKind.ARRAY, 0)],
            arrays=[ArraySpec(value.shape, value.dtype.name, Role.ARRAY, 0, False)],
            layouts=layouts,
            objects=Objects([], {}),
            metadata=metadata_entries(None),
            metrics={},
            process=process,
            processes=processes,
            monitor=_engine.Monitor(),
        )

    primary, reports = start(0), []
    transaction = primary.begin(secrets.token_hex(16), "refuse")
    for process in range(played or processes):
        save = start(process) if process else primary
        assert save is primary or save.sees(transaction)
        if save.feed.shards(0, [0]):
            save.feed.push([Piece(0, (0,) * value.ndim, value)], False)
        save.feed.end()
        report = save.write(
            transaction, compression="none", base=None, base_is_optional=False, memory_limit=None
        )
        reports.append(report.message)
    primary.commit(reports + reports[-1:] * (processes - len(reports)))
