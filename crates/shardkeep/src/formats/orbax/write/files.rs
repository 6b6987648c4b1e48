//! The plain files of a checkpoint: small ones, and those that users' handlers write.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use shardkeep_format::native::{FileName, SideFile};
use shardkeep_format::orbax::{COMMIT_MARKER, Checksums, STEP_METADATA};
use shardkeep_format::{Hash, printable};
use shardkeep_store::IfExists;

use crate::folder::{Folder, ListedFile};
use crate::runtime::{Monitor, map_in_parallel};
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
pub fn put_files(folder: &Folder, files: &[(String, Vec<u8>)]) -> Result<()> {
    files.iter().try_for_each(|(name, _)| check_name(name))?;
    folder.create()?;
    files.iter().try_for_each(|(name, bytes)| put_file(folder, name, bytes))
}

/// `name` may lead into folders, which are created.
pub(super) fn put_file(folder: &Folder, name: &str, bytes: &[u8]) -> Result<()> {
    if let Some((inner, file)) = name.rsplit_once('/') {
        let inner = folder.child(inner);
        inner.create()?;
        return put_file(&inner, file, bytes);
    }
    folder.write(name, bytes, IfExists::Replace)?;
    folder.sync()
}

/// The hashes of the small files that a handler has written in `folder`.
pub(super) fn hash_small_files(folder: &Folder) -> Result<Checksums> {
    // The folder may be the step's own, which has the files of its commit too.
    let is_handlers = |name: &str| {
        !name.starts_with('.')
            && ![STEP_METADATA, COMMIT_MARKER].contains(&name)
            && FileName::parse(name).is_none()
            && SideFile::parse(name).is_none()
    };
    let mut small = folder.walk()?.files;
    small.retain(|file| file.size <= LARGEST_HASHED && is_handlers(&file.name));
    if small.len() > MOST_HASHED {
        return Ok(Checksums::default());
    }
    let hash = |ListedFile { name, .. }: &ListedFile| {
        let contents = folder.read(name)?.ok_or_else(|| folder.missing(name))?;
        Ok((name.clone(), Hash::of(&contents)))
    };
    Ok(Checksums { files: map_in_parallel(&small, folder.tuning().in_flight, hash)? })
}

/// Copies all files under the local folder `source` into `folder`, and returns their bytes.
pub(super) fn upload(source: &Path, folder: &Folder, monitor: &Monitor) -> Result<u64> {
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
            return upload(&path, &folder.child(&name), monitor);
        }
        let file = File::open(&path).map_err(unreadable(&path))?;
        let size = file.metadata().map_err(unreadable(&path))?.len();
        let mut target = folder.new_file(&name, IfExists::Replace, size, UPLOAD_BUFFER)?;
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
