//! A folder in any storage, with errors that name the file.
//!
//! A [`ReadFolder`] lists, walks and reads. A [`Folder`] is one that can also be written, and it
//! copies, moves and removes. Code outside this module and the stores does none of that by itself.

mod inventory;
mod moving;
mod new_file;
mod read;
mod temporary;
mod transfer;
mod walk;
mod write;

pub use inventory::{Inventory, is_commit_marker, is_native_file};
pub(crate) use new_file::NewFile;
pub(crate) use read::{LONGEST_POINTER, unless_pointer};
pub use read::{Listing, ReadFolder};
pub use temporary::TemporaryName;
pub use transfer::Transfer;
pub use walk::{ListedFile, Walk};
pub use write::Folder;
