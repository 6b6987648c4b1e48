//! Keeps what replaces a private file or folder as private as that was.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

const GROUP: u32 = 0o070;
const OTHERS_READ: u32 = 0o004;

/// What accounts other than the owner may do with something that not all of them may read.
#[derive(Clone, Copy, Debug)]
pub(super) struct Access {
    /// The permission bits of the group.
    group_bits: u32,
    group: u32,
}

impl Access {
    /// `None` if nothing is at `path`, or if every account may read it.
    pub fn of_private(path: &Path) -> io::Result<Option<Self>> {
        let found = match fs::metadata(path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(None);
            }
            found => found?,
        };
        let mut group_bits = found.mode() & GROUP;
        // A group that may read a file may also enter the folder that takes its place.
        if !found.is_dir() && group_bits & 0o040 != 0 {
            group_bits |= 0o010;
        }
        Ok((found.mode() & OTHERS_READ == 0).then_some(Self { group_bits, group: found.gid() }))
    }

    /// Allows only what both allow.
    pub fn stricter(one: Option<Self>, other: Option<Self>) -> Option<Self> {
        let (Some(one), Some(other)) = (one, other) else { return one.or(other) };
        let group_bits =
            if one.group == other.group { one.group_bits & other.group_bits } else { 0 };
        Some(Self { group_bits, ..one })
    }

    /// Creates a folder that is never more open than this.
    pub fn create_folder(self, path: &Path) -> io::Result<()> {
        match DirBuilder::new().mode(0o700).create(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists && path.is_dir() => Ok(()),
            created => created.and_then(|()| self.admit_group(&File::open(path)?, GROUP)),
        }
    }

    /// Makes a file that is already there no more open than this, where the storage has modes.
    pub fn restrict(self, file: &File) -> io::Result<()> {
        let _ = file.set_permissions(Permissions::from_mode(0o600));
        self.admit_group(file, 0o060)
    }

    /// Gives the group those of its bits that are in `mask`. If the storage or this account's
    /// rights do not allow that, the file stays its owner's alone.
    fn admit_group(self, file: &File, mask: u32) -> io::Result<()> {
        let bits = self.group_bits & mask;
        if bits == 0 {
            return Ok(());
        }
        let found = file.metadata()?;
        if found.gid() == self.group || fchown(file, None, Some(self.group)).is_ok() {
            let _ = file.set_permissions(Permissions::from_mode(found.mode() & 0o7777 | bits));
        }
        Ok(())
    }
}

/// Creates a new file that is never more open than `access`.
pub(super) fn create_file(path: &Path, access: Option<Access>) -> io::Result<File> {
    let Some(access) = access else { return File::create_new(path) };
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?;
    access.admit_group(&file, 0o060).map(|()| file)
}
