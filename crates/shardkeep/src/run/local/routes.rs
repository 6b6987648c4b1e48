//! Opens a step whose shares lie on many hosts.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use shardkeep_array::Buffer;
use shardkeep_format::native::{FileName, Root};
use shardkeep_store::sync::Mutex;
use shardkeep_store::{Capabilities, ReadStore, Reader, Stop, Tuning};

use crate::folder::ReadFolder;
use crate::formats::native::read::Native;
use crate::read::{Copies, Source, StoredCopy};
use crate::runtime::stream::InMemory;
use crate::{Error, Result};

/// For each share, the step's folder on each host that has it, best first.
pub type Holders = HashMap<u32, Vec<ReadFolder>>;

/// A step that is read from its holders, and where they all fail from the same save in `directory`.
pub struct SpreadStep {
    place: String,
    root: Root,
    holders: Arc<Holders>,
    /// Where the step is, if the same snapshot was saved to `directory` too.
    durable: Option<ReadFolder>,
    opened: Mutex<HashMap<usize, Option<StoredCopy>>>,
    damaged: Mutex<BTreeSet<(u32, usize)>>,
}

impl SpreadStep {
    /// `place` stands for the step in messages.
    pub fn new(
        place: String,
        root: Root,
        holders: Holders,
        durable: Option<ReadFolder>,
    ) -> Arc<Self> {
        let opened = Mutex::default();
        let damaged = Mutex::default();
        Arc::new(Self { place, root, holders: Arc::new(holders), durable, opened, damaged })
    }

    pub fn source(self: &Arc<Self>) -> Source {
        let (store, native) = self.on_hosts(0);
        let contents = native.contents();
        let catalog = Arc::new(native);
        let first = StoredCopy { store: store.clone(), catalog: catalog.clone() };
        self.opened.lock().insert(0, Some(first));
        Source::new(store, self.place.clone(), contents, catalog).with_copies(self.clone())
    }

    /// The shares in which reads have found damage, each with the position of its holder.
    pub fn damaged(&self) -> Vec<(u32, usize)> {
        self.damaged.lock().iter().copied().collect()
    }

    fn on_hosts(&self, first: usize) -> (ReadFolder, Native) {
        let place = self.place.clone();
        let holders = Arc::clone(&self.holders);
        let store = ReadFolder::new(Routes { place, holders, first, known: None });
        (store.clone(), Native::with_root(store, self.root.clone()))
    }

    fn in_directory(&self) -> Result<Option<StoredCopy>> {
        let Some(store) = self.durable.clone() else { return Ok(None) };
        let native = match Native::open(store.clone()) {
            Err(Error::NotFound(_)) => return Ok(None),
            result => result?,
        };
        // Any other save of this step may have other values.
        let is_same = native.root.id == self.root.id && native.root.manifest == self.root.manifest;
        Ok(is_same.then(|| StoredCopy { store, catalog: Arc::new(native) }))
    }
}

impl Copies for SpreadStep {
    fn open(&self, position: usize) -> Result<Option<StoredCopy>> {
        let mut opened = self.opened.lock();
        if let Some(copy) = opened.get(&position) {
            return Ok(copy.clone());
        }
        let on_hosts = self.holders.values().map(Vec::len).max().unwrap_or(1);
        let copy = if position < on_hosts {
            let (store, native) = self.on_hosts(position);
            Some(StoredCopy { store, catalog: Arc::new(native) })
        } else if position == on_hosts {
            self.in_directory()?
        } else {
            None
        };
        opened.insert(position, copy.clone());
        Ok(copy)
    }

    fn note_damage(&self, position: usize, file: &str) {
        let share = FileName::parse(file).and_then(FileName::process);
        let has_holder = |share: &u32| position < self.holders.get(share).map_or(0, Vec::len);
        self.damaged.lock().extend(share.filter(has_holder).map(|share| (share, position)));
    }
}

/// A folder whose files are those of their shares' holders.
#[derive(Clone)]
pub(super) struct Routes {
    place: String,
    holders: Arc<Holders>,
    /// The position of the holder to try first. A share with fewer holders takes its last.
    first: usize,
    /// A file that is in memory, with its name.
    known: Option<(String, Arc<Vec<u8>>)>,
}

impl Routes {
    pub fn to_one_file(place: String, name: String, bytes: Arc<Vec<u8>>) -> Self {
        Self { place, holders: Arc::default(), first: 0, known: Some((name, bytes)) }
    }
}

impl ReadStore for Routes {
    fn location(&self) -> String {
        self.place.clone()
    }

    fn tuning(&self) -> Tuning {
        Tuning { write_size: 4 << 20, read_size: 4 << 20, read_gap: 0, in_flight: 4, part_size: 0 }
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn read_child(&self, name: &str) -> Arc<dyn ReadStore> {
        let place = format!("{}/{name}", self.place);
        Arc::new(Self { place, holders: Arc::default(), first: 0, known: None })
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn Reader>> {
        if let Some((_, bytes)) = self.known.as_ref().filter(|(known, _)| known == name) {
            return Ok(Box::new(InMemory(Arc::clone(bytes))));
        }
        let share = FileName::parse(name).and_then(FileName::process);
        let holders = share.and_then(|share| self.holders.get(&share)).map_or(&[][..], |h| h);
        let first = self.first.min(holders.len().saturating_sub(1));
        let mut others: Vec<_> = holders[first..].iter().rev().cloned().collect();
        let reader = open_next(&mut others, name, ErrorKind::NotFound.into())?;
        Ok(Box::new(Failover { name: name.into(), size: reader.size(), reader, others }))
    }
}

/// Opens a file at the last of `holders` that can, and takes those that it tries off the list.
fn open_next(
    holders: &mut Vec<ReadFolder>,
    name: &str,
    mut failure: io::Error,
) -> io::Result<Box<dyn Reader>> {
    while let Some(holder) = holders.pop().filter(|_| !Stop::caused(&failure)) {
        match holder.store().open(name) {
            Ok(reader) => return Ok(reader),
            // A holder that is out of reach may have the file, so it is not known to be missing.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// A file that goes on at another holder when one fails.
struct Failover {
    name: String,
    size: u64,
    reader: Box<dyn Reader>,
    /// The next is last.
    others: Vec<ReadFolder>,
}

impl Failover {
    fn trying<T>(
        &mut self,
        mut read: impl FnMut(&mut dyn Reader) -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            match read(&mut *self.reader) {
                Err(error) => self.reader = open_next(&mut self.others, &self.name, error)?,
                result => return result,
            }
        }
    }
}

impl Reader for Failover {
    fn size(&self) -> u64 {
        self.size
    }

    fn fetch(&mut self, range: Range<u64>, scratch: &mut Buffer) -> io::Result<Range<usize>> {
        self.trying(|reader| reader.fetch(range.clone(), scratch))
    }

    fn read_in_place(&mut self, offset: u64, parts: &mut [&mut [u8]]) -> io::Result<bool> {
        self.trying(|reader| reader.read_in_place(offset, parts))
    }
}
