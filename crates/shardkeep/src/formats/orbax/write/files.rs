//! The plain files of a checkpoint: small ones, and those that users' handlers write.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::sync::Arc;

use shardkeep_format::native::{FileName, SideFile};
use shardkeep_format::orbax::{COMMIT_MARKER, Checksums, STEP_METADATA};
use shardkeep_format::{Hash, path, printable};
use shardkeep_store::Store;

use crate::error::During;
use crate::formats::conversion::file::NewFile;
use crate::runtime::{Files, Monitor, map_in_parallel, names};
use crate::{Error, Result};

/// The memory through which a file is uploaded.
const UPLOAD_BUFFER: usize = 8 << 20;

/// Every reader of an item reads all files that have hashes. So of a handler's files, only those up
/// to this size get one, and only if there are no more than this many.
const LARGEST_HASHED: u64 = 1 << 20;
const MOST_HASHED: usize = 64;

/// Fails unless `name` stays within its folder.
pub(super) fn check_name(name: &str) -> Result<()> {
    if name.contains('\0') || name.split('/').any(|part| matches!(part, "" | "." | "..")) {
        let name = printable(name);
        return Err(Error::mismatch(format!("\"{name}\" cannot name a file in a checkpoint")));
    }
    Ok(())
}

/// Creates a folder, and gives each file in it these contents, durably and all at once.
pub fn put_files(folder: &dyn Store, files: &[(String, Vec<u8>)]) -> Result<()> {
    files.iter().try_for_each(|(name, _)| check_name(name))?;
    folder.create_folder().during("create", folder, "")?;
    files.iter().try_for_each(|(name, bytes)| put_file(folder, name, bytes))
}

/// `name` may lead into folders, which are created.
pub(super) fn put_file(folder: &dyn Store, name: &str, bytes: &[u8]) -> Result<()> {
    if let Some((inner, file)) = name.rsplit_once('/') {
        let inner = folder.child(inner);
        inner.create_folder().during("create", &*inner, "")?;
        return put_file(&*inner, file, bytes);
    }
    NewFile::publish(folder, name, bytes, true)?;
    folder.sync_folder().during("sync", folder, "")
}

/// Every file under `folder`, with its size. Symbolic links are left out.
pub(super) fn walk(folder: &Arc<dyn Store>) -> Result<Vec<(String, u64)>> {
    let is_slow = folder.capabilities().has_high_latency;
    let threads = if is_slow { folder.tuning().in_flight } else { 1 };
    let (files, mut found) = (Files { store: folder.clone() }, Vec::new());
    let mut level = names(&**folder)?;
    while !level.is_empty() {
        level.retain(|name| {
            !name.is_empty()
                && !name.ends_with('/')
                && folder.local_path(name).is_none_or(|path| {
                    path.symlink_metadata().is_ok_and(|found| found.is_file() || found.is_dir())
                })
        });
        let look = |name: &String| match files.open(name)? {
            Some(file) => Ok((Some((name.clone(), file.size())), Vec::new())),
            None => {
                let inside = names(&*folder.child(name))?;
                Ok((None, inside.iter().map(|inner| path::join(name, inner)).collect()))
            }
        };
        let seen = map_in_parallel(&level, threads, look)?;
        level.clear();
        for (file, inside) in seen {
            found.extend(file);
            level.extend(inside);
        }
    }
    Ok(found)
}

/// The hashes of the small files that a handler has written in `folder`.
pub(super) fn hash_small_files(folder: &Arc<dyn Store>) -> Result<Checksums> {
    // The folder may be the step's own, which has the files of its commit too.
    let is_handlers = |name: &str| {
        !name.starts_with('.')
            && ![STEP_METADATA, COMMIT_MARKER].contains(&name)
            && FileName::parse(name).is_none()
            && SideFile::parse(name).is_none()
    };
    let mut small = walk(folder)?;
    small.retain(|(name, size)| *size <= LARGEST_HASHED && is_handlers(name));
    if small.len() > MOST_HASHED {
        return Ok(Checksums::default());
    }
    let files = Files { store: folder.clone() };
    let hash = |(name, _): &(String, u64)| {
        let contents = files.read(name)?.ok_or_else(|| files.missing(name))?;
        Ok((name.clone(), Hash::of(&contents)))
    };
    Ok(Checksums { files: map_in_parallel(&small, folder.tuning().in_flight, hash)? })
}

/// Copies all files under the local folder `source` into `folder`, and returns their bytes.
pub(super) fn upload(source: &Path, folder: &dyn Store, monitor: &Monitor) -> Result<u64> {
    let unreadable = |path: &Path| {
        let context = format!("cannot read {}", printable(&path.to_string_lossy()));
        move |source| Error::Storage { context, source }
    };
    let entries = fs::read_dir(source).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let copy = |entry: &fs::DirEntry| {
        let path = entry.path();
        let name = entry.file_name().into_string().map_err(|name| {
            let name = printable(&name.to_string_lossy());
            Error::unsupported(format!("a bucket cannot hold {name}, whose name is not UTF-8"))
        })?;
        if path.is_dir() {
            return upload(&path, &*folder.child(&name), monitor);
        }
        let file = File::open(&path).map_err(unreadable(&path))?;
        let size = file.metadata().map_err(unreadable(&path))?.len();
        let mut target = NewFile::new(folder, &name, true, size, UPLOAD_BUFFER)?;
        let mut reader = BufReader::with_capacity(1 << 20, file);
        while let bytes @ [_, ..] = reader.fill_buf().map_err(unreadable(&path))? {
            monitor.check()?;
            target.write(bytes)?;
            let count = bytes.len();
            reader.consume(count);
        }
        target.finish()
    };
    Ok(map_in_parallel(&entries.map_err(unreadable(source))?, 4, copy)?.into_iter().sum())
}
