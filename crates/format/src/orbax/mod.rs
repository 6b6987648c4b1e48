//! The JSON files in which Orbax describes a step, a tree and its arrays.

mod arrays;
mod backup;
pub mod encode;
mod marker;
mod step;
mod tree;

pub use arrays::{decode_key_implementations, decode_shardings};
pub use backup::{BACKUP, BackupIndex};
pub use marker::Checksums;
pub use step::{Handler, StepMetadata, metrics};
pub use tree::{Leaf, LeafKind, TreeMetadata};

pub const STEP_METADATA: &str = "_CHECKPOINT_METADATA";
pub const COMMIT_MARKER: &str = "commit_success.txt";
/// An empty file that only the v1 API's `save` and `save_checkpointables` write.
pub const V1_MARKER: &str = "orbax.checkpoint";
/// In the name of a folder that is still being written.
pub const TEMPORARY: &str = ".orbax-checkpoint-tmp";
/// Marks a step whose deletion has begun: as a file in it, or as the end of its folder's name.
/// It is ours, but Orbax too takes either for an unfinished save.
pub const TOMBSTONE: &str = "deleted.orbax-checkpoint-tmp";
/// An empty file in a bucket's folder, while `shardkeep cp` fills that with another library's files.
/// Orbax takes it for an unfinished save too.
pub const COPYING: &str = "copying.orbax-checkpoint-tmp";
pub const METRICS: &str = "metrics/metrics";
pub const TREE_METADATA: &str = "_METADATA";
pub const SHARDINGS: &str = "_sharding";
pub const STRINGS: &str = "_strings.json";
pub const ARRAY_METADATA: &str = "array_metadatas";
/// The msgpack file of older versions.
pub const AGGREGATE: &str = "checkpoint";
