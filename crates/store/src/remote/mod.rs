//! A folder in S3, Google Cloud Storage or Azure Blob Storage: the objects under one prefix.

mod address;
mod blob_deleter;
mod client;
mod credentials;
mod delete;
mod download;
mod failure;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod marker;
mod object;
mod parts;
pub(crate) mod process;
mod proxies;
mod reader;
mod retry;
mod settings;
mod stragglers;
mod throttle;
mod transport;
mod upload;
mod window;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

pub use address::{Address, AddressError, Cloud};
use bytes::Bytes;
pub use download::{Download, ObjectVersion, Sink};
pub use failure::NeedsOptions;
use marker::Commit;
pub use object::Object;
use object_store::list::PaginatedListOptions;
use object_store::path::Path;
use object_store::{GetOptions, PutMode, UpdateVersion};
pub use parts::UploadMemory;
use process::wait;
use reader::RemoteReader;
use retry::Bucket;
use settings::{Pairs, Settings};
use upload::Upload;

use crate::sync::Mutex;
use crate::{
    Capabilities, Entry, EntryKind, IfExists, ListStore, ReadStore, Reader, Stop, Store, Tuning,
    Writer, optional,
};

const IN_FLIGHT: usize = 32;
const DEFAULT_UPLOAD_MEMORY: usize = 8 * upload::PART;

pub struct RemoteStore {
    address: Address,
    bucket: Arc<Bucket>,
    upload_memory: Mutex<UploadMemory>,
    part_size: AtomicUsize,
    /// By name, the files that [`ReadStore::open_immutable`] has been asked for.
    opened: Mutex<HashMap<String, Arc<Mutex<Option<RemoteReader>>>>>,
    /// The last empty file that this made. If it is a marker, its commit need not ask for its version.
    made: Mutex<Option<(String, UpdateVersion)>>,
}

impl RemoteStore {
    /// Reads the environment and the cloud's files, but sends no request.
    pub fn new(address: Address, options: &Pairs) -> Result<Self, String> {
        let environment: Vec<_> = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
            .collect();
        let settings = Settings::new(&address, options, &environment)?;
        Ok(Self::in_bucket(address, Arc::new(Bucket::new(settings))))
    }

    fn in_bucket(address: Address, bucket: Arc<Bucket>) -> Self {
        let upload_memory = Mutex::new(UploadMemory::new(DEFAULT_UPLOAD_MEMORY));
        let part_size = AtomicUsize::new(upload::PART);
        Self {
            address,
            bucket,
            upload_memory,
            part_size,
            opened: Mutex::default(),
            made: Mutex::default(),
        }
    }

    fn object(&self, name: &str) -> io::Result<Object> {
        let key = self.address.join(name).key;
        if key.is_empty() {
            return Err(ErrorKind::IsADirectory.into());
        }
        let invalid = |_| io::Error::new(ErrorKind::InvalidInput, "no object can have that name");
        Ok(Object { bucket: Arc::clone(&self.bucket), path: Path::parse(key).map_err(invalid)? })
    }
}

impl ReadStore for RemoteStore {
    fn location(&self) -> String {
        self.address.to_string()
    }

    fn tuning(&self) -> Tuning {
        Tuning {
            write_size: 2 << 20,
            read_size: 8 << 20,
            read_gap: 1 << 20,
            in_flight: IN_FLIGHT,
            part_size: self.part_size.load(Relaxed),
        }
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            has_exact_listings: false,
            is_bucket: true,
            has_high_latency: true,
            retries_requests: true,
        }
    }

    fn as_list_store(&self) -> Option<&dyn ListStore> {
        Some(self)
    }

    fn read_child(&self, name: &str) -> Arc<dyn ReadStore> {
        self.child(name)
    }

    fn bucket_object(&self, name: &str) -> Option<Object> {
        self.object(name).ok()
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn Reader>> {
        Ok(Box::new(RemoteReader::open(self.object(name)?)?))
    }

    fn open_for_start(&self, name: &str, length: u64) -> io::Result<Box<dyn Reader>> {
        Ok(Box::new(RemoteReader::open_for_start(self.object(name)?, length)?))
    }

    fn open_immutable(&self, name: &str) -> io::Result<Box<dyn Reader>> {
        let slot = Arc::clone(self.opened.lock().entry(name.to_owned()).or_default());
        let mut known = slot.lock();
        if let Some(reader) = &*known {
            return Ok(Box::new(reader.clone()));
        }
        let reader = RemoteReader::open(self.object(name)?)?;
        *known = reader.for_later();
        Ok(Box::new(reader))
    }
}

impl ListStore for RemoteStore {
    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.entries()?.into_iter().map(|entry| entry.name).collect())
    }

    fn entries(&self) -> io::Result<Vec<Entry>> {
        let key = &self.address.key;
        let prefix = (!key.is_empty()).then(|| format!("{key}/"));
        let prefix = prefix.as_deref();
        let mut kinds = BTreeMap::<String, EntryKind>::new();
        let mut exists = key.is_empty();
        let mut options =
            PaginatedListOptions { delimiter: Some("/".into()), ..Default::default() };
        let mut tokens = BTreeSet::new();
        loop {
            let asked = &options;
            let page = wait(self.bucket.request(|objects| async move {
                objects.list_paginated(prefix, asked.clone()).await
            }))?;
            let files = page.result.objects.iter().map(|meta| (&meta.location, Some(meta.size)));
            let folders = page.result.common_prefixes.iter().map(|path| (path, None));
            for (path, size) in files.chain(folders) {
                exists = true;
                // Consoles mark a folder with an object of its own name.
                let Some(name) = path.as_ref().strip_prefix(prefix.unwrap_or("")) else { continue };
                let kind = kinds.entry(name.to_owned()).or_default();
                kind.file_size = kind.file_size.or(size);
                kind.is_folder |= size.is_none();
            }
            options.page_token = page.page_token.filter(|token| !token.is_empty());
            let Some(token) = &options.page_token else {
                let entries =
                    kinds.into_iter().map(|(name, kind)| Entry { name, kind: Some(kind) });
                return exists.then(|| entries.collect()).ok_or(ErrorKind::NotFound.into());
            };
            if !tokens.insert(token.clone()) {
                return Err(io::Error::other(
                    "the server repeats a page, so its listing never ends",
                ));
            }
        }
    }

    fn modified(&self, name: &str) -> io::Result<SystemTime> {
        Ok(self.object(name)?.head()?.last_modified.into())
    }
}

impl Store for RemoteStore {
    fn child(&self, name: &str) -> Arc<dyn Store> {
        Arc::new(Self::in_bucket(self.address.join(name), Arc::clone(&self.bucket)))
    }

    fn create_folder(&self) -> io::Result<bool> {
        Ok(false)
    }

    fn remove_folder(&self) -> io::Result<()> {
        if self.address.cloud == Cloud::Azure && !self.address.key.is_empty() {
            delete::delete_directory(&self.object("")?)
        } else {
            Ok(())
        }
    }

    fn sync_folder(&self) -> io::Result<()> {
        Ok(())
    }

    fn set_upload_memory(&self, memory: &UploadMemory) {
        *self.upload_memory.lock() = memory.clone();
    }

    fn set_part_size(&self, size: usize) {
        self.part_size.fetch_max(size, Relaxed);
    }

    fn create(&self, name: &str, size_hint: u64) -> io::Result<Box<dyn Writer>> {
        self.stage(name, size_hint, IfExists::Replace)
    }

    fn stage(
        &self,
        name: &str,
        size_hint: u64,
        if_exists: IfExists,
    ) -> io::Result<Box<dyn Writer>> {
        let memory = self.upload_memory.lock().clone();
        let part = self.part_size.load(Relaxed);
        Ok(Box::new(Upload::new(self.object(name)?, size_hint, part, memory, if_exists)))
    }

    fn put(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let version = self.object(name)?.put(&Bytes::copy_from_slice(bytes), &PutMode::Create)?;
        if bytes.is_empty() {
            *self.made.lock() = Some((name.to_owned(), version));
        }
        Ok(())
    }

    fn touch(&self, name: &str) -> io::Result<()> {
        marker::touch(&self.object(name)?)
    }

    fn link(&self, name: &str, source: &dyn ReadStore, source_name: &str) -> io::Result<()> {
        let source = source.bucket_object(source_name);
        let source = source.filter(|other| other.bucket.settings == self.bucket.settings);
        self.object(name)?.copy_from(&source.ok_or(ErrorKind::CrossesDevices)?)
    }

    fn publish(
        &self,
        marker: &str,
        name: &str,
        bytes: &[u8],
        if_exists: IfExists,
    ) -> io::Result<()> {
        let made = self.made.lock().take().filter(|(made, _)| made == marker);
        let mut commit = Commit {
            marker: &self.object(marker)?,
            root: &self.object(name)?,
            bytes: Bytes::copy_from_slice(bytes),
            if_exists,
            is_in_doubt: false,
        };
        match commit.run(made.map(|(_, version)| (Bytes::new(), version))) {
            Err(error) if commit.is_in_doubt => Err(io::Error::new(
                error.kind(),
                format!("{error}. The commit may still arrive, so the save's files are kept"),
            )),
            result => {
                // A marker that stays does no harm, and goes with the next save here.
                let _ = Stop::briefly(|| self.remove(marker));
                result
            }
        }
    }

    fn revoke(&self, marker: &str, name: &str) -> io::Result<bool> {
        let is_revoked = marker::revoke(&self.object(marker)?, &self.object(name)?)?;
        if is_revoked { self.remove(marker).map(|()| true) } else { Ok(false) }
    }

    fn has_writes_in_doubt(&self) -> bool {
        self.bucket.has_writes_in_doubt()
    }

    fn is_sealed(&self, marker: &str, name: &str) -> io::Result<bool> {
        marker::is_sealed(&self.object(marker)?, &self.object(name)?)
    }

    fn swap(&self, name: &str, expected: Option<&[u8]>, bytes: &[u8]) -> io::Result<bool> {
        let object = self.object(name)?;
        let mode = match optional(object.get(&GetOptions::default()))? {
            None if expected.is_none() => PutMode::Create,
            Some((found, meta)) if expected == Some(&found) => {
                PutMode::Update(object::version_of(meta))
            }
            _ => return Ok(false),
        };
        match object.put(&Bytes::copy_from_slice(bytes), &mode) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            result => result.map(|_| true),
        }
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.remove_all(&[name.to_owned()])
    }

    fn remove_all(&self, names: &[String]) -> io::Result<()> {
        let paths = names.iter().map(|name| self.object(name).map(|object| object.path));
        let paths = paths.collect::<io::Result<Vec<_>>>()?;
        self.opened.lock().clear();
        delete::delete_all(&self.bucket, &paths)
    }
}
