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
mod error;
mod folder;
mod formats;
mod live;
mod ops;
mod read;
mod run;
mod runtime;
mod view;

pub use api::{Checkpoint, Leaf, LoadOptions, SaveOptions, SaveReport, load, save};
pub use array::Array;
pub use error::{Error, Hint, Message, Result};
pub use formats::conversion::ConvertOptions;
pub use formats::native::write::Compression;
pub use ops::convert::convert;
pub use read::Format;
pub use shardkeep_array::{Casting, DType, Region};
pub use shardkeep_format::{Container, Tree, Value};
pub use view::WeightMap;

/// The engine under the API, for Shardkeep's own bindings, tests and benchmarks. It may change in
/// any release.
#[doc(hidden)]
pub mod engine {
    pub use {shardkeep_array as array, shardkeep_format as format, shardkeep_store as store};

    pub use crate::api::{open_in, save_to};
    pub use crate::commit::delete::{delete, delete_any};
    pub use crate::commit::hold::{Hold, new_holder};
    pub use crate::commit::metrics::{add_metrics, copy_added_metrics};
    pub use crate::commit::owner::has_ended;
    pub use crate::commit::{Tombstone, Transaction, read_summary, reclaim};
    pub use crate::error::{During, if_there};
    pub use crate::folder::{
        Folder, Inventory, ReadFolder, TemporaryName, Transfer, is_commit_marker, is_native_file,
    };
    pub use crate::formats::conversion::{ConvertTarget, Part, ReadAs, read_whole, scan};
    pub use crate::formats::detect::{model_files_among, watch};
    pub use crate::formats::hugging_face::is_companion;
    pub use crate::formats::native::write::{
        ArraySpec, Bytes, Existing, Feed, HeldBytes, Piece, Plan, ProcessReport, SaveSession,
        TransactionName, WriteOptions, assemble,
    };
    pub use crate::formats::orbax::committed::read_committed;
    pub use crate::formats::orbax::whole::{check_orbax_files, check_orbax_items};
    pub use crate::formats::orbax::write::{
        LeafKind, OrbaxArrays, OrbaxItem, OrbaxLeaf, OrbaxSession, OrbaxTree, Placement, Replace,
        abandoned_orbax_steps, adopt_orbax_step, clean_orbax_run, put_files, seal_orbax_step,
        staged_orbax_name,
    };
    pub use crate::formats::verdict::State;
    pub use crate::formats::watch::Watch;
    pub use crate::formats::zarr::write::{Export, Writers, ZarrArray, ZarrPiece, ZarrPlace};
    pub use crate::live::{
        Arrived, Draft, Log, LogListing, PatchReport, Publication, Publisher, Subscription,
    };
    pub use crate::ops::convert::convert_to;
    pub use crate::ops::copy::{Copied, Copier};
    pub use crate::read::{
        BufferPool, Contents, HostPiece, Lender, Reading, Source, Split, Target,
    };
    pub use crate::run::local::{
        HeldStep, Holders, Inspection, LocalStep, OtherLocalSteps, RunKey, SpreadStep,
        abandon_local_steps, begin_epoch, disown_local_steps, ensure_run_file, held_steps,
        is_at_home, note_local_step, note_saved, read_run_file, renew_run_file, serve_local_steps,
        shares_of,
    };
    pub use crate::run::{
        Cause, Cleanup, Deletion, Entry, Finding, NamedFolder, Run, SideFiles, StepMetrics,
        StepNotes, Steps, copy_folder, delete_folder, delete_step_folder, empty_folder, hold_step,
        move_folder, plain_step_number, read_side_files, read_step_notes, retire_step, set_aside,
        set_aside_in, step_name, summarize_steps,
    };
    pub use crate::runtime::{
        Budget, Location, LogSink, Monitor, Severity, StorageOptions, Urgency, host, log_to,
        map_in_parallel,
    };
    pub use crate::view::{Globs, ViewOptions, check_patterns, select};
}
