//! A store that records each operation of another, and makes chosen ones fail.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use shardkeep_array::Buffer;

use crate::sync::Mutex;
use crate::{
    Capabilities, IfExists, ListStore, Object, ReadStore, Reader, RenameStore, Store, Tuning,
    Writer,
};

/// One call on a store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operation {
    /// The name of the method.
    pub call: &'static str,
    /// Empty for the folder.
    pub file: String,
    /// The bytes that a read asked for.
    pub range: Range<u64>,
}

/// What becomes of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Succeed,
    /// It has no effect, and reports a full disk.
    Fail,
    /// It takes effect, and reports a full disk all the same.
    FailAfter,
}

type Policy = dyn Fn(usize, &Operation) -> Outcome + Send + Sync;

struct Injector {
    policy: Box<Policy>,
    log: Mutex<Vec<Operation>>,
    poses_as_bucket: AtomicBool,
}

impl Injector {
    fn run<T>(
        &self,
        call: &'static str,
        file: &str,
        act: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        self.run_operation(Operation { call, file: file.to_owned(), range: 0..0 }, act)
    }

    fn run_operation<T>(
        &self,
        operation: Operation,
        act: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        let number = {
            let mut log = self.log.lock();
            log.push(operation.clone());
            log.len() - 1
        };
        match (self.policy)(number, &operation) {
            Outcome::Succeed => return act(),
            Outcome::FailAfter => drop(act()),
            Outcome::Fail => {}
        }
        Err(rustix::io::Errno::NOSPC.into())
    }
}

#[derive(Clone)]
pub struct FaultyStore {
    inner: Arc<dyn Store>,
    injector: Arc<Injector>,
}

impl FaultyStore {
    /// `policy` is asked before each operation, with its number. It may also block, or act on the files.
    pub fn new(
        inner: impl Store + 'static,
        policy: impl Fn(usize, &Operation) -> Outcome + Send + Sync + 'static,
    ) -> Self {
        let injector = Arc::new(Injector {
            policy: Box::new(policy),
            log: Mutex::default(),
            poses_as_bucket: AtomicBool::new(false),
        });
        Self { inner: Arc::new(inner), injector }
    }

    /// Makes it claim to be an object store, which cannot rename.
    pub fn posing_as_bucket(self) -> Self {
        self.injector.poses_as_bucket.store(true, Relaxed);
        self
    }

    /// The operations so far, in the order in which they began.
    pub fn log(&self) -> Vec<Operation> {
        self.injector.log.lock().clone()
    }

    fn renaming(&self) -> io::Result<&dyn RenameStore> {
        self.inner.as_rename_store().ok_or(io::ErrorKind::Unsupported.into())
    }

    fn wrap<F>(&self, name: &str, inner: F) -> Box<FaultyFile<F>> {
        Box::new(FaultyFile { inner, name: name.to_owned(), injector: Arc::clone(&self.injector) })
    }
}

impl ReadStore for FaultyStore {
    fn location(&self) -> String {
        self.inner.location()
    }

    fn tuning(&self) -> Tuning {
        self.inner.tuning()
    }

    fn capabilities(&self) -> Capabilities {
        let mut capabilities = self.inner.capabilities();
        if self.injector.poses_as_bucket.load(Relaxed) {
            capabilities.is_bucket = true;
            capabilities.has_high_latency = true;
        }
        capabilities
    }

    fn as_list_store(&self) -> Option<&dyn ListStore> {
        Some(self)
    }

    fn read_child(&self, name: &str) -> Arc<dyn ReadStore> {
        self.child(name)
    }

    fn bucket_object(&self, name: &str) -> Option<Object> {
        self.inner.bucket_object(name)
    }

    fn local_path(&self, name: &str) -> Option<PathBuf> {
        self.inner.local_path(name)
    }

    fn refresh(&self) {
        self.inner.refresh();
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn Reader>> {
        Ok(self.wrap(name, self.injector.run("open", name, || self.inner.open(name))?))
    }
}

impl ListStore for FaultyStore {
    fn list(&self) -> io::Result<Vec<String>> {
        self.injector.run("list", "", || self.inner.list())
    }

    fn modified(&self, name: &str) -> io::Result<SystemTime> {
        self.injector.run("modified", name, || self.inner.modified(name))
    }
}

impl Store for FaultyStore {
    fn as_rename_store(&self) -> Option<&dyn RenameStore> {
        (!self.capabilities().is_bucket).then_some(self)
    }

    fn child(&self, name: &str) -> Arc<dyn Store> {
        Arc::new(Self { inner: self.inner.child(name), injector: Arc::clone(&self.injector) })
    }

    fn create_folder(&self) -> io::Result<bool> {
        self.injector.run("create_folder", "", || self.inner.create_folder())
    }

    fn remove_folder(&self) -> io::Result<()> {
        self.injector.run("remove_folder", "", || self.inner.remove_folder())
    }

    fn sync_folder(&self) -> io::Result<()> {
        self.injector.run("sync_folder", "", || self.inner.sync_folder())
    }

    fn set_upload_memory(&self, memory: &crate::UploadMemory) {
        self.inner.set_upload_memory(memory);
    }

    fn set_part_size(&self, size: usize) {
        self.inner.set_part_size(size);
    }

    fn restrict_like(&self, model: &dyn ReadStore, name: &str) -> io::Result<()> {
        self.inner.restrict_like(model, name)
    }

    fn create(&self, name: &str, size_hint: u64) -> io::Result<Box<dyn Writer>> {
        Ok(self
            .wrap(name, self.injector.run("create", name, || self.inner.create(name, size_hint))?))
    }

    fn stage(
        &self,
        name: &str,
        size_hint: u64,
        if_exists: IfExists,
    ) -> io::Result<Box<dyn Writer>> {
        let stage = || self.inner.stage(name, size_hint, if_exists);
        Ok(self.wrap(name, self.injector.run("stage", name, stage)?))
    }

    fn put(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.injector.run("put", name, || self.inner.put(name, bytes))
    }

    fn touch(&self, name: &str) -> io::Result<()> {
        self.injector.run("touch", name, || self.inner.touch(name))
    }

    fn link(&self, name: &str, source: &dyn ReadStore, source_name: &str) -> io::Result<()> {
        self.injector.run("link", name, || self.inner.link(name, source, source_name))
    }

    fn create_marker(&self, marker: &str) -> io::Result<()> {
        self.injector.run("put", marker, || self.inner.create_marker(marker))
    }

    fn publish(
        &self,
        marker: &str,
        name: &str,
        bytes: &[u8],
        if_exists: IfExists,
    ) -> io::Result<()> {
        self.injector.run("publish", name, || self.inner.publish(marker, name, bytes, if_exists))
    }

    fn revoke(&self, marker: &str, name: &str) -> io::Result<bool> {
        self.injector.run("remove", marker, || self.inner.revoke(marker, name))
    }

    fn is_sealed(&self, marker: &str, name: &str) -> io::Result<bool> {
        self.inner.is_sealed(marker, name)
    }

    fn swap(&self, name: &str, expected: Option<&[u8]>, bytes: &[u8]) -> io::Result<bool> {
        self.injector.run("swap", name, || self.inner.swap(name, expected, bytes))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.injector.run("remove", name, || self.inner.remove(name))
    }
}

impl RenameStore for FaultyStore {
    fn move_here(&self, name: &str, source: &dyn ReadStore, source_name: &str) -> io::Result<()> {
        self.injector
            .run("move_here", name, || self.renaming()?.move_here(name, source, source_name))
    }

    fn exchange(&self, first: &str, second: &str) -> io::Result<()> {
        self.injector.run("exchange", second, || self.renaming()?.exchange(first, second))
    }

    fn remove_tree(&self, name: &str) -> io::Result<()> {
        self.injector.run("remove_tree", name, || self.renaming()?.remove_tree(name))
    }

    fn sync_tree(&self) -> io::Result<()> {
        self.injector.run("sync_tree", "", || self.renaming()?.sync_tree())
    }
}

struct FaultyFile<F> {
    inner: F,
    name: String,
    injector: Arc<Injector>,
}

impl Reader for FaultyFile<Box<dyn Reader>> {
    fn size(&self) -> u64 {
        self.inner.size()
    }

    fn fetch(&mut self, range: Range<u64>, scratch: &mut Buffer) -> io::Result<Range<usize>> {
        let operation = Operation { call: "read", file: self.name.clone(), range: range.clone() };
        self.injector.run_operation(operation, || self.inner.fetch(range, scratch))
    }
}

impl Writer for FaultyFile<Box<dyn Writer>> {
    fn alignment(&self) -> usize {
        self.inner.alignment()
    }

    fn append(&self, bytes: &[u8]) -> io::Result<u64> {
        self.injector.run("append", &self.name, || self.inner.append(bytes))
    }

    fn finish(&self, size: u64) -> io::Result<()> {
        self.injector.run("finish", &self.name, || self.inner.finish(size))
    }
}
