//! A store that records each operation of another, and makes chosen ones fail.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use shardkeep_array::Buffer;

use crate::sync::Mutex;
use crate::{Reader, Store, Tuning, Writer};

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
pub enum Fate {
    Succeed,
    /// It has no effect, and reports a full disk.
    Fail,
    /// It takes effect, and reports a full disk all the same.
    FailAfter,
}

type Judge = dyn Fn(usize, &Operation) -> Fate + Send + Sync;

struct Script {
    judge: Box<Judge>,
    log: Mutex<Vec<Operation>>,
}

impl Script {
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
        match (self.judge)(number, &operation) {
            Fate::Succeed => return act(),
            Fate::FailAfter => drop(act()),
            Fate::Fail => {}
        }
        Err(rustix::io::Errno::NOSPC.into())
    }
}

pub struct FaultyStore {
    inner: Arc<dyn Store>,
    script: Arc<Script>,
}

impl FaultyStore {
    /// `judge` is asked before each operation, with its number. It may also block, or act on the files.
    pub fn new(
        inner: impl Store + 'static,
        judge: impl Fn(usize, &Operation) -> Fate + Send + Sync + 'static,
    ) -> Self {
        let script = Arc::new(Script { judge: Box::new(judge), log: Mutex::default() });
        Self { inner: Arc::new(inner), script }
    }

    /// The operations so far, in the order in which they began.
    pub fn log(&self) -> Vec<Operation> {
        self.script.log.lock().clone()
    }

    fn wrap<F>(&self, name: &str, inner: F) -> Box<FaultyFile<F>> {
        Box::new(FaultyFile { inner, name: name.to_owned(), script: Arc::clone(&self.script) })
    }
}

impl Store for FaultyStore {
    fn location(&self) -> String {
        self.inner.location()
    }

    fn tuning(&self) -> Tuning {
        self.inner.tuning()
    }

    fn child(&self, name: &str) -> Arc<dyn Store> {
        Arc::new(Self { inner: self.inner.child(name), script: Arc::clone(&self.script) })
    }

    fn local_path(&self, name: &str) -> Option<PathBuf> {
        self.inner.local_path(name)
    }

    fn create_folder(&self) -> io::Result<bool> {
        self.script.run("create_folder", "", || self.inner.create_folder())
    }

    fn remove_folder(&self) -> io::Result<()> {
        self.script.run("remove_folder", "", || self.inner.remove_folder())
    }

    fn sync_folder(&self) -> io::Result<()> {
        self.script.run("sync_folder", "", || self.inner.sync_folder())
    }

    fn list(&self) -> io::Result<Vec<String>> {
        self.script.run("list", "", || self.inner.list())
    }

    fn modified(&self, name: &str) -> io::Result<SystemTime> {
        self.script.run("modified", name, || self.inner.modified(name))
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn Reader>> {
        Ok(self.wrap(name, self.script.run("open", name, || self.inner.open(name))?))
    }

    fn create(&self, name: &str, size_hint: u64) -> io::Result<Box<dyn Writer>> {
        Ok(self.wrap(name, self.script.run("create", name, || self.inner.create(name, size_hint))?))
    }

    fn stage(&self, name: &str, size_hint: u64, replace: bool) -> io::Result<Box<dyn Writer>> {
        let stage = || self.inner.stage(name, size_hint, replace);
        Ok(self.wrap(name, self.script.run("stage", name, stage)?))
    }

    fn put(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.script.run("put", name, || self.inner.put(name, bytes))
    }

    fn touch(&self, name: &str) -> io::Result<()> {
        self.script.run("touch", name, || self.inner.touch(name))
    }

    fn link(&self, name: &str, source: &dyn Store, source_name: &str) -> io::Result<()> {
        self.script.run("link", name, || self.inner.link(name, source, source_name))
    }

    fn publish(&self, marker: &str, name: &str, bytes: &[u8], replace: bool) -> io::Result<()> {
        self.script.run("publish", name, || self.inner.publish(marker, name, bytes, replace))
    }

    fn revoke(&self, marker: &str, name: &str) -> io::Result<bool> {
        self.script.run("remove", marker, || self.inner.revoke(marker, name))
    }

    fn swap(&self, name: &str, expected: Option<&[u8]>, bytes: &[u8]) -> io::Result<bool> {
        self.script.run("swap", name, || self.inner.swap(name, expected, bytes))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.script.run("remove", name, || self.inner.remove(name))
    }
}

struct FaultyFile<F> {
    inner: F,
    name: String,
    script: Arc<Script>,
}

impl Reader for FaultyFile<Box<dyn Reader>> {
    fn size(&self) -> u64 {
        self.inner.size()
    }

    fn read<'a>(&mut self, range: Range<u64>, scratch: &'a mut Buffer) -> io::Result<&'a [u8]> {
        let operation = Operation { call: "read", file: self.name.clone(), range: range.clone() };
        self.script.run_operation(operation, || self.inner.read(range, scratch))
    }
}

impl Writer for FaultyFile<Box<dyn Writer>> {
    fn alignment(&self) -> usize {
        self.inner.alignment()
    }

    fn append(&self, bytes: &[u8]) -> io::Result<u64> {
        self.script.run("append", &self.name, || self.inner.append(bytes))
    }

    fn finish(&self, size: u64) -> io::Result<()> {
        self.script.run("finish", &self.name, || self.inner.finish(size))
    }
}
