//! Fast, atomic, checksummed checkpoints of sharded arrays.
//!
//! ```
//! use shardkeep::{Array, DType, LoadOptions, SaveOptions, Tree};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("final");
//! let weights = Array::new(DType::UInt8, &[2, 2], vec![1, 2, 3, 4])?;
//! shardkeep::save(&path, &Tree::dict([("w", Tree::Array(weights))]), &SaveOptions::default())?;
//!
//! let tree = shardkeep::load(&path, &LoadOptions::default())?;
//! let loaded = tree.get("w").and_then(Tree::as_array);
//! assert_eq!(loaded.and_then(Array::bytes), Some(&[1, 2, 3, 4][..]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod api;
mod array;
mod commit;
mod control;
mod convert;
mod error;
mod export;
mod foreign;
mod load;
mod location;
mod save;
mod steps;

pub use api::{Checkpoint, Leaf, LoadOptions, SaveOptions, SaveReport, load, save};
pub use array::Array;
pub use convert::{ConvertOptions, Format, convert};
pub use error::{Error, Result};
pub use save::Compression;
pub use shardkeep_array::{Casting, DType, Region};
pub use shardkeep_format::{Container, Tree, Value};

/// The engine under the API, for Shardkeep's own bindings, tests and benchmarks. It may change in
/// any release.
#[doc(hidden)]
pub mod engine {
    pub use {shardkeep_array as array, shardkeep_format as format, shardkeep_store as store};

    pub use crate::api::save_to;
    pub use crate::commit::{
        Cleaning, Transaction, clean, delete, names, read_summary, reclaim, relocate, sees_marker,
        take_part,
    };
    pub use crate::control::{Budget, Monitor, map_in_parallel};
    pub use crate::convert::{Destination, Part, convert_to, read_whole, scan};
    pub use crate::export::{Export, ZarrArray, ZarrPiece, ZarrPlace};
    pub use crate::foreign::Keys;
    pub use crate::load::{Contents, Desks, Reading, Source, Split, Target, select};
    pub use crate::location::{Location, StorageOptions};
    pub use crate::save::{
        ArraySpec, Bytes, Feed, Intake, Piece, Plan, Share, WriteOptions, assemble, feed,
        write_share,
    };
    pub use crate::steps::{StepState, list_steps, locate_step, named_steps};
}
