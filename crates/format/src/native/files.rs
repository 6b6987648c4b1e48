//! The names of the files in a checkpoint's folder.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Hash;

/// The file whose presence makes a folder a checkpoint.
pub const ROOT: &str = "root.shardkeep";

/// The random identity of one save, which starts the name of each of its files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SaveId(pub Hash);

impl SaveId {
    pub fn parse(text: &str) -> Option<Self> {
        Hash::try_from(text.to_owned()).ok().map(Self)
    }
}

impl fmt::Display for SaveId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The operating-system process that runs a save.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    /// Equal only where process ids mean the same: one boot of one host, in one namespace.
    /// Zero if unknown.
    pub host: u64,
    pub pid: u32,
}

/// A file that belongs to one save.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileName {
    Pack {
        id: SaveId,
        process: u32,
        number: u32,
    },
    Index {
        id: SaveId,
        process: u32,
    },
    /// Exists from before a save's first byte, and turns into its root.
    Pending {
        id: SaveId,
        owner: Owner,
    },
    /// Says that the save's files are garbage unless it is pending or the root names it.
    Discarded {
        id: SaveId,
    },
}

impl FileName {
    /// Accepts only the exact spelling that Shardkeep writes, since clean-up deletes what this accepts.
    pub fn parse(name: &str) -> Option<Self> {
        let (stem, extension) = name.split_once('.')?;
        let parts: Vec<_> = stem.split('-').collect();
        let id = SaveId::parse(parts[0])?;
        let process = |part: &str| part.strip_prefix('p')?.parse().ok();
        let parsed = match (extension, &parts[1..]) {
            ("pack", [p, number]) => {
                Self::Pack { id, process: process(p)?, number: number.parse().ok()? }
            }
            ("index", [p]) => Self::Index { id, process: process(p)? },
            ("pending", [host, pid]) => {
                let owner =
                    Owner { host: u64::from_str_radix(host, 16).ok()?, pid: pid.parse().ok()? };
                Self::Pending { id, owner }
            }
            ("discarded", []) => Self::Discarded { id },
            _ => return None,
        };
        (parsed.to_string() == name).then_some(parsed)
    }

    pub fn id(self) -> SaveId {
        let (Self::Pack { id, .. }
        | Self::Index { id, .. }
        | Self::Pending { id, .. }
        | Self::Discarded { id }) = self;
        id
    }

    /// The process that wrote this pack or index. Markers have none.
    pub fn process(self) -> Option<u32> {
        match self {
            Self::Pack { process, .. } | Self::Index { process, .. } => Some(process),
            Self::Pending { .. } | Self::Discarded { .. } => None,
        }
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pack { id, process, number } => write!(f, "{id}-p{process}-{number}.pack"),
            Self::Index { id, process } => write!(f, "{id}-p{process}.index"),
            Self::Pending { id, owner } => {
                write!(f, "{id}-{:016x}-{}.pending", owner.host, owner.pid)
            }
            Self::Discarded { id } => write!(f, "{id}.discarded"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_only_resemble_ours_are_not_ours() {
        let ours = FileName::Pack { id: SaveId(Hash(0xabc)), process: 2, number: 7 };
        let name = ours.to_string();
        assert_eq!(FileName::parse(&name), Some(ours));
        let upper = name.replace("abc", "ABC");
        for other in [&name[1..], &format!("{name}.bak"), &name.replace("-7", "-07"), &upper, ROOT]
        {
            assert_eq!(FileName::parse(other), None, "{other}");
        }
    }
}
