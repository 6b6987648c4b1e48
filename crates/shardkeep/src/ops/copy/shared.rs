//! Finds the files that a copy has written already for another step, so that steps which share
//! packs go on sharing them.

use std::collections::HashMap;

use shardkeep_format::Hash;
use shardkeep_format::native::FileName;
use shardkeep_store::sync::Mutex;

use crate::Result;
use crate::folder::{Folder, ListedFile, Transfer};

/// Bytes at each end of a pack by which it is looked up.
const SAMPLE: u64 = 64 << 10;

/// Packs with the same key are probably one pack under two names.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum PackKey {
    /// On a file system, the device and the inode.
    Identity((u64, u64)),
    /// In a bucket, each step has its own copy of a shared pack.
    Sample { size: u64, ends: Hash },
}

impl PackKey {
    /// `None` for a file that is no pack.
    pub fn of(store: &Folder, file: &ListedFile) -> Result<Option<Self>> {
        let ListedFile { name, size, .. } = file;
        if !matches!(FileName::parse(name), Some(FileName::Pack { .. })) {
            return Ok(None);
        }
        if let Some(identity) = file.identity {
            return Ok(Some(Self::Identity(identity)));
        }
        let mut reader = store.open(name)?;
        let mut ends = Vec::new();
        for range in [0..SAMPLE.min(*size), size.saturating_sub(SAMPLE)..*size] {
            ends.extend(store.fetch(name, &mut *reader, range)?);
        }
        Ok(Some(Self::Sample { size: *size, ends: Hash::of(&ends) }))
    }
}

/// A pack in the target: its step's folder, and its name there.
type Placed = (Folder, String);

/// The packs that have been copied so far.
#[derive(Default)]
pub(super) struct SharedPacks(Mutex<HashMap<PackKey, Placed>>);

impl SharedPacks {
    pub fn add(&self, key: PackKey, folder: &Folder, name: &str) {
        self.0.lock().insert(key, (folder.clone(), name.to_owned()));
    }

    /// Makes the pack `name` from an earlier copy, if there is one with its bytes and the target can
    /// link. Returns whether it did.
    pub fn link(&self, key: PackKey, transfer: &Transfer<'_>, name: &str) -> Result<bool> {
        let Some((folder, earlier)) = self.0.lock().get(&key).cloned() else { return Ok(false) };
        let with_earlier = Transfer { to: &folder, ..*transfer };
        Ok(with_earlier.has_arrived(name, &earlier)?
            && transfer.to.link(name, &folder, &earlier).is_ok())
    }
}
