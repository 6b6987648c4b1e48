//! Side files: what others add to a checkpoint after its commit. A load never reads them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Owner, SaveId, envelope};
use crate::Value;
use crate::error::{Result, ensure};

/// Bytes in one file of added metrics.
pub const METRICS_BYTES: usize = 1 << 20;
/// What a local store adds to the name of a file that it is still writing.
const DRAFT: &str = ".__lock";

pub type Metrics = BTreeMap<String, Value>;

/// One reader that holds a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder {
    pub owner: Owner,
    /// Random, since one process may hold a checkpoint twice.
    pub nonce: u64,
}

impl Holder {
    pub fn parse(text: &str) -> Option<Self> {
        let [host, pid, nonce] = text.split('-').collect::<Vec<_>>()[..] else { return None };
        let owner = Owner { host: u64::from_str_radix(host, 16).ok()?, pid: pid.parse().ok()? };
        let parsed = Self { owner, nonce: u64::from_str_radix(nonce, 16).ok()? };
        (parsed.to_string() == text).then_some(parsed)
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{}-{:016x}", self.owner.host, self.owner.pid, self.nonce)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SideKind {
    /// Added metrics. Of two values for a name, the one with the higher sequence number counts.
    Metrics { sequence: u32 },
    /// Added metrics that are still being written, or whose writer was killed.
    Draft,
    /// Asks retention to spare the checkpoint.
    Hold(Holder),
}

/// A side file. It means something only while the root is that of save `id`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SideFile {
    pub name: String,
    pub id: SaveId,
    pub kind: SideKind,
}

impl SideFile {
    pub fn metrics(id: SaveId, sequence: u32, nonce: u64) -> Self {
        let name = format!("{id}-{sequence}-{nonce:016x}.metrics");
        Self { name, id, kind: SideKind::Metrics { sequence } }
    }

    /// A file without metrics, whose name any writer can guess. It shows that `sequence` is taken.
    pub fn tally(id: SaveId, sequence: u32) -> Self {
        Self::metrics(id, sequence, 0)
    }

    pub fn is_tally(&self) -> bool {
        self.name.ends_with("-0000000000000000.metrics")
    }

    pub fn hold(id: SaveId, holder: Holder) -> Self {
        Self { name: format!("{id}-{holder}.hold"), id, kind: SideKind::Hold(holder) }
    }

    /// Accepts only the spelling that Shardkeep writes, since clean-up deletes what this accepts.
    pub fn parse(name: &str) -> Option<Self> {
        let (id, rest) = name.split_once('-')?;
        let id = SaveId::parse(id)?;
        if let Some(holder) = rest.strip_suffix(".hold") {
            return Some(Self::hold(id, Holder::parse(holder)?)).filter(|file| file.name == name);
        }
        let (sequence, nonce) = rest.split_once(".metrics")?.0.split_once('-')?;
        let file = Self::metrics(id, sequence.parse().ok()?, u64::from_str_radix(nonce, 16).ok()?);
        match name.strip_prefix(&file.name)? {
            "" => Some(file),
            end if end.starts_with(DRAFT) => {
                Some(Self { name: name.into(), id, kind: SideKind::Draft })
            }
            _ => None,
        }
    }

    /// Its sequence number, if it holds added metrics.
    pub fn sequence(&self) -> Option<u32> {
        if let SideKind::Metrics { sequence } = self.kind { Some(sequence) } else { None }
    }
}

/// The contents of a file of added metrics.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AddedMetrics {
    pub metrics: Metrics,
}

impl AddedMetrics {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let bytes = envelope::encode(self)?;
        Self::decode(&bytes).map(|_| bytes)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() <= METRICS_BYTES, "is larger than {METRICS_BYTES} bytes");
        let added: Self = envelope::parse(envelope::body(bytes)?)?;
        ensure!(added.metrics.values().all(Value::is_well_formed), "has a malformed metric");
        Ok(added)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Hash;

    #[test]
    fn names_that_only_resemble_side_files_are_not_ours() {
        let id = SaveId(Hash(0xabc));
        let holder = Holder { owner: Owner { host: 1, pid: 2 }, nonce: 3 };
        for file in [SideFile::metrics(id, 7, 9), SideFile::hold(id, holder)] {
            let name = &file.name;
            for other in [&name[1..], &format!("{name}.bak"), &name.replacen('-', "-0", 1)] {
                assert_eq!(SideFile::parse(other), None, "{other}");
            }
            assert_eq!(SideFile::parse(name).as_ref(), Some(&file));
        }
    }
}
