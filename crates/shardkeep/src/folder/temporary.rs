//! The names that a checkpoint has while it is on its way in or out.
//!
//! Each is the checkpoint's own name and an ending. Other versions of Shardkeep, and Orbax, go by
//! these spellings, so they never change.
//!
//! A draft that replaces a checkpoint, and a discarded folder, are [hidden](TemporaryName::hidden) by
//! a prefix. Flax prunes a run itself, and takes every name that begins like a step's for a step.

use std::fmt;

use shardkeep_format::native::{FileName, Owner, SaveId};
use shardkeep_format::orbax::{TEMPORARY, TOMBSTONE};

const REPLACED: &str = ".replaced";
/// After the underscore, Orbax still finds the number of a step.
const HIDDEN: &str = ".shardkeep_";
/// With the prefix and all endings, a longer name could exceed a file system's 255 bytes.
const LONGEST_HIDDEN: usize = 128;

/// What an entry with a temporary name is. `<save>` is spelt as a save's marker is, and so names
/// the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TemporaryName {
    /// `<name>.orbax-checkpoint-tmp-<save>` is being written in Orbax's format, or is the old
    /// checkpoint after an exchange.
    Draft(SaveId, Owner),
    /// `<name>.replaced-<save>` is the old checkpoint, whole, where folders cannot be exchanged.
    Replaced(SaveId, Owner),
    /// `<name>.orbax-checkpoint-tmp-<id>.discarded` was one of those two, and is being removed.
    Discarded(SaveId),
    /// `<name>.deleted.orbax-checkpoint-tmp` is a step that is being deleted.
    Deleted,
    /// `<name>.orbax-checkpoint-tmp-copy` is being filled by `shardkeep cp`, which can resume.
    Copy,
    /// `<name>.shardkeep-scrap` is on its way into or out of the fast tier.
    Scrap,
    /// The file `<name>.incomplete` lies beside a step on its way into or out of the durable tier.
    Incomplete,
}

impl TemporaryName {
    /// This name for the checkpoint `name`.
    pub fn of(self, name: impl fmt::Display) -> String {
        match self {
            Self::Draft(id, owner) => {
                format!("{name}{TEMPORARY}-{}", FileName::Pending { id, owner })
            }
            Self::Replaced(id, owner) => {
                format!("{name}{REPLACED}-{}", FileName::Pending { id, owner })
            }
            Self::Discarded(id) => format!("{name}{TEMPORARY}-{}", FileName::Discarded { id }),
            Self::Deleted => format!("{name}.{TOMBSTONE}"),
            Self::Copy => format!("{name}{TEMPORARY}-copy"),
            Self::Scrap => format!("{name}.shardkeep-scrap"),
            Self::Incomplete => format!("{name}.incomplete"),
        }
    }

    /// As [`of`](Self::of), for a `Draft` or a `Discarded` that must not begin as its checkpoint does.
    pub fn hidden(self, name: &str) -> String {
        let prefix = if name.len() <= LONGEST_HIDDEN { HIDDEN } else { "" };
        self.of(format!("{prefix}{name}"))
    }

    /// What `entry` would be called if it were not hidden.
    pub fn unhidden(entry: &str) -> &str {
        entry.strip_prefix(HIDDEN).unwrap_or(entry)
    }

    /// The checkpoint's own name and what `entry` is to it, if we have made that name.
    pub fn parse(entry: &str) -> Option<(&str, Self)> {
        for kind in [Self::Deleted, Self::Copy, Self::Scrap, Self::Incomplete] {
            if let Some(name) = entry.strip_suffix(&kind.of("")) {
                return Some((name, kind));
            }
        }
        let split = |infix: &str| {
            let (name, rest) = entry.rsplit_once(infix)?;
            Some((name, FileName::parse(rest.strip_prefix('-')?)?))
        };
        match (split(TEMPORARY), split(REPLACED)) {
            (Some((name, FileName::Pending { id, owner })), _) => {
                Some((Self::unhidden(name), Self::Draft(id, owner)))
            }
            (Some((name, FileName::Discarded { id })), _) => {
                Some((Self::unhidden(name), Self::Discarded(id)))
            }
            (_, Some((name, FileName::Pending { id, owner }))) => {
                Some((name, Self::Replaced(id, owner)))
            }
            _ => None,
        }
    }

    /// The name of the checkpoint for which `entry` is this name, if it is.
    pub fn strip(self, entry: &str) -> Option<&str> {
        Self::parse(entry).and_then(|(name, kind)| (kind == self).then_some(name))
    }

    /// Whether Orbax takes `entry` for an unfinished save. That goes for its own temporary names too.
    pub fn is_unfinished(entry: &str) -> bool {
        entry.contains(TEMPORARY)
    }
}

#[cfg(test)]
mod tests {
    use shardkeep_format::Hash;

    use super::TemporaryName::*;
    use super::*;

    #[test]
    fn every_name_is_recognised_whatever_the_checkpoint_is_called() {
        let id = SaveId(Hash(7));
        let owner = Owner { host: 1, pid: 2 };
        let kinds = [
            Draft(id, owner),
            Replaced(id, owner),
            Discarded(id),
            Deleted,
            Copy,
            Scrap,
            Incomplete,
        ];
        for kind in kinds {
            for name in ["100", "100.replaced", "100.orbax-checkpoint-tmp-5", &Deleted.of(100)] {
                assert_eq!(TemporaryName::parse(&kind.of(name)), Some((name, kind)));
            }
        }
        for kind in [Draft(id, owner), Discarded(id)] {
            for name in ["100", ".100"] {
                assert_eq!(TemporaryName::parse(&kind.of(name)), Some((name, kind)));
                assert_eq!(TemporaryName::parse(&kind.hidden(name)), Some((name, kind)));
            }
            let long = "x".repeat(160);
            assert_eq!(kind.hidden(&long), kind.of(&long));
        }
        for other in
            ["100", "100.replaced", "100.replaced-1", "100.orbax-checkpoint-tmp-5", TOMBSTONE]
        {
            assert_eq!(TemporaryName::parse(other), None);
        }
    }
}
