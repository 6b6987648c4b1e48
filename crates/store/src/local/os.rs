//! The system calls that differ between platforms. Elsewhere than on Linux, each declines.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::IntoRawFd;
use std::path::Path;

#[cfg(target_os = "linux")]
pub use linux::*;
#[cfg(not(target_os = "linux"))]
pub use portable::*;

/// Whether the file system lacks the call, as opposed to having failed at it.
pub fn is_refusal(error: &io::Error) -> bool {
    use ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    matches!(error.kind(), InvalidInput | Unsupported | PermissionDenied)
        || error.raw_os_error() == Some(libc::ENOTSUP)
}

/// The kinds of file system that are driven in different ways.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileSystem {
    Memory,
    /// It may be a mount of a bucket, which streams a file up as it is written.
    Fuse,
    Other,
}

impl FileSystem {
    /// The kind that `path` is on, or would be on if it existed.
    pub fn of(path: &Path) -> Self {
        const TMPFS: u32 = 0x0102_1994;
        const FUSE: u32 = 0x6573_5546;
        match path.ancestors().find_map(file_system_type) {
            Some(TMPFS) => Self::Memory,
            Some(FUSE) => Self::Fuse,
            _ => Self::Other,
        }
    }
}

/// Closes a file that was written. Dropping it would hide an error, and on NFS and on mounts of
/// buckets this call is the one that stores the data.
pub fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor is open and ours alone, and it is not used again whatever the result.
    let status = unsafe { libc::close(file.into_raw_fd()) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub fn sync(file: &File) -> io::Result<()> {
    or_plain_fsync(file, file.sync_all())
}

pub fn sync_data(file: &File) -> io::Result<()> {
    or_plain_fsync(file, file.sync_data())
}

/// On macOS the standard library's syncs also flush the drive's cache, which network shares refuse.
fn or_plain_fsync(file: &File, synced: io::Result<()>) -> io::Result<()> {
    let unsupported = [libc::ENOTSUP, libc::EOPNOTSUPP, libc::ENOTTY].map(Some);
    match synced {
        Err(error) if unsupported.contains(&error.raw_os_error()) => {
            tracing::debug!("a full sync was refused, so a plain fsync is used: {error}");
            Ok(rustix::fs::fsync(file)?)
        }
        result => result,
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::collections::HashMap;
    use std::ffi::CString;
    use std::fs::File;
    use std::io::{self, IoSliceMut};
    use std::ops::Range;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::MetadataExt;
    use std::path::Path;
    use std::sync::{Arc, Weak};

    use memmap2::{MmapOptions, MmapRaw};
    use rustix::fs::{self, CWD, FallocateFlags, OFlags, RenameFlags};

    use crate::sync::{Mutex, ProcessLocal};

    pub fn file_system_type(path: &Path) -> Option<u32> {
        let path = CString::new(path.as_os_str().as_bytes()).ok()?;
        // SAFETY: zeros are a valid `statfs`.
        let mut info: libc::statfs = unsafe { std::mem::zeroed() };
        // SAFETY: `path` is a C string, and `info` has room for the answer.
        let status = unsafe { libc::statfs(path.as_ptr(), &raw mut info) };
        (status == 0).then_some(info.f_type as u32)
    }

    pub fn set_direct(file: &File, direct: bool) -> io::Result<()> {
        let mut flags = fs::fcntl_getfl(file)?;
        flags.set(OFlags::DIRECT, direct);
        Ok(fs::fcntl_setfl(file, flags)?)
    }

    pub fn preallocate(file: &File, size: u64) -> io::Result<()> {
        Ok(fs::fallocate(file, FallocateFlags::empty(), 0, size)?)
    }

    pub fn rename_exclusively(from: &Path, to: &Path) -> io::Result<()> {
        Ok(fs::renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE)?)
    }

    pub fn exchange(one: &Path, other: &Path) -> io::Result<()> {
        Ok(fs::renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE)?)
    }

    /// Takes sole use of `file` until it is closed, with the kind of lock that TensorStore takes.
    /// Fails with `WouldBlock` if another has it.
    pub fn try_lock(file: &File) -> io::Result<()> {
        // SAFETY: zeros are a valid `flock`, which covers the whole file.
        let mut lock: libc::flock = unsafe { std::mem::zeroed() };
        lock.l_type = libc::F_WRLCK as _;
        let descriptor = std::os::fd::AsRawFd::as_raw_fd(file);
        // SAFETY: the descriptor is open, and this command takes a pointer to a `flock`.
        let status = unsafe { libc::fcntl(descriptor, libc::F_OFD_SETLK, &raw const lock) };
        match (status != 0).then(io::Error::last_os_error) {
            None => Ok(()),
            // POSIX allows this code too for a lock that is held, and SMB mounts use it.
            Some(error) if error.raw_os_error() == Some(libc::EACCES) => {
                Err(io::ErrorKind::WouldBlock.into())
            }
            Some(error) => Err(error),
        }
    }

    pub fn read_vectored(file: &File, parts: &mut [IoSliceMut<'_>], at: u64) -> io::Result<usize> {
        Ok(rustix::io::preadv(file, parts, at)?)
    }

    /// Tells which parts of a file are in the page cache, without bringing any there.
    pub struct CacheProbe(Arc<MmapRaw>);

    /// A file's device, inode and size.
    type FileId = (u64, u64, u64);

    /// Readers of one file share its mapping. Making or removing one takes a lock of the whole
    /// process, and with many cores nearly every read opens its file anew.
    static MAPPINGS: ProcessLocal<Mutex<HashMap<FileId, Weak<MmapRaw>>>> = ProcessLocal::new();

    impl CacheProbe {
        pub fn new(file: &File) -> Option<Self> {
            let metadata = file.metadata().ok()?;
            let id = (metadata.dev(), metadata.ino(), metadata.len());
            let mappings = MAPPINGS.get();
            if let Some(mapping) = mappings.lock().get(&id).and_then(Weak::upgrade) {
                return Some(Self(mapping));
            }
            let mapping = Arc::new(MmapOptions::new().map_raw_read_only(file).ok()?);
            let mut mappings = mappings.lock();
            mappings.retain(|_, mapping| mapping.strong_count() > 0);
            mappings.insert(id, Arc::downgrade(&mapping));
            Some(Self(mapping))
        }

        /// Judges by the page in the middle of `range`.
        pub fn is_cached(&self, range: &Range<u64>) -> bool {
            let page = rustix::param::page_size();
            let offset = range.start.midpoint(range.end) as usize / page * page;
            let address = self.0.as_mut_ptr().wrapping_add(offset);
            let mut resident = 0u8;
            // SAFETY: `mincore` reads no memory, and writes one byte for the one page asked about.
            let failed = unsafe { libc::mincore(address.cast(), 1, &raw mut resident) } != 0;
            failed || resident & 1 == 1
        }
    }
}

#[cfg(any(test, not(target_os = "linux")))]
#[cfg_attr(test, allow(dead_code))]
mod portable {
    use std::fs::File;
    use std::io::{self, ErrorKind, IoSliceMut};
    use std::ops::Range;
    use std::os::unix::fs::FileExt;
    use std::path::Path;

    pub fn file_system_type(_: &Path) -> Option<u32> {
        None
    }

    pub fn set_direct(_: &File, _: bool) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    pub fn preallocate(_: &File, _: u64) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    pub fn rename_exclusively(_: &Path, _: &Path) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    pub fn exchange(_: &Path, _: &Path) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    pub fn try_lock(file: &File) -> io::Result<()> {
        Ok(file.try_lock()?)
    }

    pub fn read_vectored(file: &File, parts: &mut [IoSliceMut<'_>], at: u64) -> io::Result<usize> {
        parts.first_mut().map_or(Ok(0), |part| file.read_at(part, at))
    }

    pub struct CacheProbe;

    impl CacheProbe {
        pub fn new(_: &File) -> Option<Self> {
            None
        }

        pub fn is_cached(&self, _: &Range<u64>) -> bool {
            true
        }
    }
}
