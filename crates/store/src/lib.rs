//! Where a checkpoint's files live: the traits of a store, local folders, object stores and
//! other hosts.

#[cfg(feature = "faulty")]
pub mod faulty;
mod local;
pub mod peer;
mod remote;
mod sequential;
mod stop;
pub mod sync;

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

pub use local::{Features, LocalStore, is_partial};
pub use peer::{PeerServer, PeerStore};
#[cfg(feature = "fuzzing")]
pub use remote::fuzzing;
pub use remote::{
    Address, AddressError, Cloud, Download, NeedsOptions, Object, ObjectVersion, RemoteStore, Sink,
    UploadMemory,
};
pub use sequential::SequentialWriter;
use shardkeep_array::Buffer;
pub use stop::Stop;

/// The sizes and the number of requests at which a store is fastest.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// Bytes per write, where memory allows.
    pub write_size: usize,
    /// Bytes up to which neighbouring reads are merged.
    pub read_size: usize,
    /// Unwanted bytes that cost less to read than another request does.
    pub read_gap: u64,
    /// Requests that keep the storage busy. Zero for memory, where a request is CPU work. An object
    /// store finds out by itself how many parts and downloads do that.
    pub in_flight: usize,
    /// Bytes that an object store holds for each file that is being written, and for each request
    /// that is on its way.
    pub part_size: usize,
}

/// What differs between kinds of storage, for callers that must act on it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    /// Whether a listing shows exactly what is there, which may be a symbolic link. An object store
    /// has no links, and may go on listing a folder that has been emptied.
    pub has_exact_listings: bool,
    /// Whether this is an object store. There a folder exists just as long as it holds something, and
    /// other libraries commit a checkpoint with a marker and not with a rename.
    pub is_bucket: bool,
    /// Whether even a small request takes milliseconds, so that it pays to make many at once.
    pub has_high_latency: bool,
    /// Whether the store tries a failed request again by itself. An error that still comes through
    /// is an outage, and says nothing about the file.
    pub retries_requests: bool,
}

/// What a write does if its file exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfExists {
    /// It fails with `AlreadyExists`.
    Fail,
    Replace,
}

impl IfExists {
    pub fn replace_if(overwrite: bool) -> Self {
        if overwrite { Self::Replace } else { Self::Fail }
    }
}

/// One folder of files, as far as reading goes. This is all that a load needs.
pub trait ReadStore: Send + Sync {
    /// The folder, for messages.
    fn location(&self) -> String;

    fn tuning(&self) -> Tuning;

    fn capabilities(&self) -> Capabilities;

    /// A folder in this one, which need not exist.
    fn read_child(&self, name: &str) -> Arc<dyn ReadStore>;

    /// Where a file is on this machine, if it is.
    fn local_path(&self, _name: &str) -> Option<PathBuf> {
        None
    }

    /// Where a file is in a bucket, if it is.
    fn bucket_object(&self, _name: &str) -> Option<Object> {
        None
    }

    /// `None` if files can only be opened by their names, as on another host.
    fn as_list_store(&self) -> Option<&dyn ListStore> {
        None
    }

    /// Makes the next [`open`](Self::open) see the files that other hosts have replaced, where the
    /// storage would otherwise answer from a cache.
    fn refresh(&self) {}

    /// `name` may lead into folders, through `/`.
    fn open(&self, name: &str) -> io::Result<Box<dyn Reader>>;

    /// Like [`open`](Self::open), for a file that is never replaced. Doing it again may cost nothing.
    fn open_immutable(&self, name: &str) -> io::Result<Box<dyn Reader>> {
        self.open(name)
    }

    /// Like [`open`](Self::open), for a caller who will read the first `length` bytes at once. An
    /// object store fetches them with the same request.
    fn open_for_start(&self, name: &str, _length: u64) -> io::Result<Box<dyn Reader>> {
        self.open(name)
    }
}

/// A name in a folder.
pub struct Entry {
    pub name: String,
    /// `None` if the listing does not say.
    pub kind: Option<EntryKind>,
}

/// What a name stands for. In a bucket, that can be both a file and a folder.
#[derive(Clone, Copy, Default)]
pub struct EntryKind {
    pub file_size: Option<u64>,
    pub is_folder: bool,
}

/// A folder that can say what it holds.
pub trait ListStore: ReadStore {
    /// The names of the files and folders in the folder, in any order.
    fn list(&self) -> io::Result<Vec<String>>;

    /// The same names, with what the listing says of each at no further cost.
    fn entries(&self) -> io::Result<Vec<Entry>> {
        Ok(self.list()?.into_iter().map(|name| Entry { name, kind: None }).collect())
    }

    fn modified(&self, name: &str) -> io::Result<SystemTime>;
}

/// One folder of files that are written once.
///
/// It needs no locks and no renames of folders, so that object stores can implement it too.
pub trait Store: ListStore {
    /// `None` for an object store.
    fn as_rename_store(&self) -> Option<&dyn RenameStore> {
        None
    }

    /// A folder in this one, which need not exist.
    fn child(&self, name: &str) -> Arc<dyn Store>;

    /// Creates the folder and its parents, durably. Returns whether it was missing. In an object
    /// store a folder exists just as long as it holds something, and this does nothing.
    fn create_folder(&self) -> io::Result<bool>;

    /// Removes the folder if it is empty. Of the object stores, only Azure Data Lake has one to remove.
    fn remove_folder(&self) -> io::Result<()>;

    /// Makes the appearance and removal of files so far durable.
    fn sync_folder(&self) -> io::Result<()>;

    /// Lets the files that are created from now on share `memory` for the parts on their way. Only
    /// a store with a [`Tuning::part_size`] sends parts.
    fn set_upload_memory(&self, _memory: &UploadMemory) {}

    /// Raises [`Tuning::part_size`] for the files that are created from now on, if there is one.
    fn set_part_size(&self, _size: usize) {}

    /// If not every account may read the file `name` in `model`, or that folder for an empty name,
    /// keeps this folder and its files as private when they are created from now on. Object stores
    /// have no such rights.
    fn restrict_like(&self, _model: &dyn ReadStore, _name: &str) -> io::Result<()> {
        Ok(())
    }

    /// A large file with a name that no other has, which will take about `size_hint` bytes.
    fn create(&self, name: &str, size_hint: u64) -> io::Result<Box<dyn Writer>>;

    /// Like [`create`](Self::create), but the file appears all at once, when it is finished, and
    /// leaves nothing if it is dropped before. A file that replaces a private one is as private.
    ///
    /// `if_exists` applies when the file is finished. That check is not atomic for a large file in
    /// an object store, or on a file system with neither exclusive renames nor hard links.
    fn stage(&self, name: &str, size_hint: u64, if_exists: IfExists)
    -> io::Result<Box<dyn Writer>>;

    /// A new small file. Its contents are durable on return.
    fn put(&self, name: &str, bytes: &[u8]) -> io::Result<()>;

    /// Sets the modification time of an existing small file to now.
    fn touch(&self, name: &str) -> io::Result<()>;

    /// Makes `name` share the contents of a file in another folder, without moving them here.
    fn link(&self, name: &str, source: &dyn ReadStore, source_name: &str) -> io::Result<()>;

    /// A new empty file, to be [published](Self::publish). Storage that could never publish it says
    /// so now, before any data is written.
    fn create_marker(&self, marker: &str) -> io::Result<()> {
        self.put(marker, &[])
    }

    /// Turns the file `marker` into `name` with these contents, which appear all at once.
    ///
    /// Fails with `NotFound` if `marker` is gone or [revoked](Self::revoke).
    fn publish(
        &self,
        marker: &str,
        name: &str,
        bytes: &[u8],
        if_exists: IfExists,
    ) -> io::Result<()>;

    /// Removes `marker`, so that it cannot be published as `name` from now on. Returns `false`, and
    /// leaves it, if it is too late for that: a request that publishes it may be on its way.
    fn revoke(&self, marker: &str, _name: &str) -> io::Result<bool> {
        self.remove(marker).map(|()| true)
    }

    /// Whether a request that creates a file got no answer, so that the file may appear at any time.
    fn has_writes_in_doubt(&self) -> bool {
        false
    }

    /// Whether it is too late to [revoke](Self::revoke) `marker`.
    fn is_sealed(&self, _marker: &str, _name: &str) -> io::Result<bool> {
        Ok(false)
    }

    /// Gives a small file these contents, all at once, if it holds `expected` or, for `None`, does
    /// not exist. Returns whether it did.
    fn swap(&self, name: &str, expected: Option<&[u8]>, bytes: &[u8]) -> io::Result<bool>;

    /// Removes a file. One that is already gone is no error.
    fn remove(&self, name: &str) -> io::Result<()>;

    fn remove_all(&self, names: &[String]) -> io::Result<()> {
        names.iter().try_for_each(|name| self.remove(name))
    }
}

/// The calls on whole folders that only a file system has. Orbax's format commits with them there.
pub trait RenameStore {
    /// Renames a file or a folder of `source` to `name` in this folder, all at once. That fails with
    /// `AlreadyExists` if `name` is a folder that holds anything, and where the file system has
    /// exclusive renames, if it exists at all.
    fn move_here(&self, name: &str, source: &dyn ReadStore, source_name: &str) -> io::Result<()>;

    /// Makes two folders in this one swap names, all at once, or fails with `Unsupported`.
    fn exchange(&self, first: &str, second: &str) -> io::Result<()>;

    /// Removes a file, or a folder with all that it holds, and follows no link.
    fn remove_tree(&self, name: &str) -> io::Result<()>;

    /// Makes all files and folders under this one durable, whoever wrote them.
    fn sync_tree(&self) -> io::Result<()>;
}

/// An open file, used by one thread.
pub trait Reader: Send {
    fn size(&self) -> u64;

    /// Reads the bytes of `range` into `scratch`, and returns where they are in it.
    fn fetch(&mut self, range: Range<u64>, scratch: &mut Buffer) -> io::Result<Range<usize>>;

    /// The bytes of `range`, read into some part of `scratch`.
    fn read<'a>(&mut self, range: Range<u64>, scratch: &'a mut Buffer) -> io::Result<&'a [u8]> {
        let fetched = self.fetch(range, scratch)?;
        Ok(&scratch[fetched])
    }

    /// Fills `parts` with the bytes from `offset` on, if that is cheaper than [`read`](Self::read)
    /// and a copy. Returns whether it did.
    fn read_in_place(&mut self, _offset: u64, _parts: &mut [&mut [u8]]) -> io::Result<bool> {
        Ok(false)
    }
}

/// A file that many threads extend at once.
pub trait Writer: Send + Sync {
    /// The number of which each appended length must be a multiple. It divides the page size.
    fn alignment(&self) -> usize;

    /// Adds `bytes`, which start on a page, and returns their offset in the file.
    fn append(&self, bytes: &[u8]) -> io::Result<u64>;

    /// Does the work of [`finish`](Self::finish) in the background, if the storage can. That must
    /// still be called, with the same `size`, and gives the outcome.
    fn start_finishing(&self, _size: u64) -> io::Result<()> {
        Ok(())
    }

    /// Whether that work is still under way.
    fn is_finishing(&self) -> bool {
        false
    }

    /// Cuts the file to `size`, makes its contents durable, and closes it.
    fn finish(&self, size: u64) -> io::Result<()>;
}

/// `None` in place of `NotFound`.
fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
