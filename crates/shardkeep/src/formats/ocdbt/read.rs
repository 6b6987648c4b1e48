//! Looks keys up in the newest version of an OCDBT database, reading each node when it is needed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use shardkeep_format::ocdbt::{Entry, MANIFEST, Manifest, Node, Reference, Version};
use shardkeep_format::{limits, path, printable};
use shardkeep_store::sync::Mutex;

use crate::folder::ReadFolder;
use crate::formats::extent::Extent;
use crate::{Error, Result};

pub(crate) struct Database {
    files: ReadFolder,
    folder: String,
    pub version: Version,
    root: Slot,
    /// Bytes in the nodes under `root`.
    held: AtomicUsize,
}

/// Threads that want one node wait for the first, and leave the other nodes free.
type Slot = Mutex<Option<Arc<Loaded>>>;

struct Loaded {
    node: Node,
    file: Arc<str>,
    /// By entry.
    children: Mutex<HashMap<usize, Arc<Slot>>>,
}

impl Database {
    /// `None` if `folder` has no manifest.
    pub fn open(files: &ReadFolder, folder: &str) -> Result<Option<Self>> {
        let manifest = |name: &str| files.decode(&path::join(folder, name), Manifest::decode);
        let Some(mut found) = manifest(MANIFEST)? else { return Ok(None) };
        if found.config.is_numbered {
            let is_numbered = |name: &&str| {
                let number = name.strip_prefix("manifest.").unwrap_or_default();
                number.len() == 16 && number.bytes().all(|digit| digit.is_ascii_hexdigit())
            };
            let names = files.listing(folder)?.unwrap_or_default();
            let newest = names.visible().filter(is_numbered).last();
            found = newest.map(manifest).transpose()?.flatten().unwrap_or(found);
        }
        let version = found.versions.pop().unwrap_or_default();
        Ok(Some(Self {
            files: files.clone(),
            folder: folder.into(),
            version,
            root: Slot::default(),
            held: AtomicUsize::new(0),
        }))
    }

    fn root(&self) -> Result<Option<Arc<Loaded>>> {
        let load = |place| self.load(&self.root, place, self.version.height, &self.held);
        self.version.root.as_ref().map(load).transpose()
    }

    fn child(&self, parent: &Loaded, entry: usize, place: &Reference) -> Result<Arc<Loaded>> {
        let slot = Arc::clone(parent.children.lock().entry(entry).or_default());
        self.load(&slot, place, parent.node.height - 1, &self.held)
    }

    /// Nodes are compressed, and many entries may lead to one, so a small file can decode to any size.
    fn charge(&self, spent: &AtomicUsize, bytes: usize) -> Result<()> {
        if spent.fetch_add(bytes, Relaxed) + bytes <= limits::DATABASE_BYTES {
            return Ok(());
        }
        Err(Error::unsupported(format!(
            "{}: {} has more than {} bytes of nodes and keys",
            self.files,
            printable(&path::join(&self.folder, MANIFEST)),
            limits::DATABASE_BYTES
        )))
    }

    fn load(
        &self,
        slot: &Slot,
        place: &Reference,
        height: u8,
        spent: &AtomicUsize,
    ) -> Result<Arc<Loaded>> {
        let mut slot = slot.lock();
        if let Some(loaded) = &*slot {
            return Ok(Arc::clone(loaded));
        }
        let files = &self.files;
        let Extent { file, range, .. } = self.extent(place);
        let bytes = files.read_range(&file, &mut *files.open_needed(&file)?, range)?;
        let node = Node::decode(&bytes, place).map_err(|error| files.undecodable(&file, error))?;
        self.charge(spent, bytes.len().max(node.footprint))?;
        // Heights that fall also rule out cycles.
        if node.height != height {
            return Err(files.damaged(&file, "has a node at the wrong height"));
        }
        Ok(Arc::clone(slot.insert(Arc::new(Loaded { node, file, children: Mutex::default() }))))
    }

    fn extent(&self, place: &Reference) -> Extent {
        let file = path::join(&self.folder, &place.file).into();
        Extent { file, range: place.offset..place.offset + place.length, content: None }
    }

    pub fn find(&self, mut key: &[u8]) -> Result<Option<Extent>> {
        let Some(mut at) = self.root()? else { return Ok(None) };
        while let Some(entry) = at.node.locate(key) {
            let found = at.node.key(entry);
            match &at.node.entries[entry] {
                Entry::Child { node, shared } => {
                    let Some(rest) = key.strip_prefix(&found[..*shared]) else { break };
                    key = rest;
                    at = self.child(&at, entry, node)?;
                }
                _ if found != key => break,
                Entry::Indirect(place) => return Ok(Some(self.extent(place))),
                Entry::Inline(range) => {
                    return Ok(Some(Extent {
                        file: Arc::clone(&at.file),
                        range: range.start as u64..range.end as u64,
                        content: Some(Arc::clone(&at.node.body)),
                    }));
                }
            }
        }
        Ok(None)
    }

    /// Visits every key, ascending.
    pub fn walk(&self, visit: &mut impl FnMut(&[u8])) -> Result<()> {
        let mut nodes = limits::NODES;
        let spent = AtomicUsize::new(0);
        self.root()?.map_or(Ok(()), |root| self.walk_from(&root, &[], &mut nodes, &spent, visit))
    }

    fn walk_from(
        &self,
        at: &Loaded,
        prefix: &[u8],
        nodes: &mut usize,
        spent: &AtomicUsize,
        visit: &mut impl FnMut(&[u8]),
    ) -> Result<()> {
        // A few nodes that all point to the next can make a tree of any size.
        let too_many = || {
            self.files
                .damaged(&at.file, &format!("is in a tree of more than {} keys", limits::NODES))
        };
        *nodes = nodes.checked_sub(at.node.entries.len()).ok_or_else(too_many)?;
        for (number, entry) in at.node.entries.iter().enumerate() {
            let key = [prefix, at.node.key(number)].concat();
            self.charge(spent, key.len())?;
            if let Entry::Child { node, shared } = entry {
                let child = self.load(&Slot::default(), node, at.node.height - 1, spent)?;
                self.walk_from(&child, &key[..prefix.len() + shared], nodes, spent, visit)?;
            } else {
                visit(&key);
            }
        }
        Ok(())
    }
}
