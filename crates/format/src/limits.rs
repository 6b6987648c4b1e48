//! Bounds on what a checkpoint may declare. Writers keep to them, and readers refuse what is past them.
//!
//! `docs/format.md` states them for users.

use crate::error::{Result, ensure};

/// Bytes in a root.
pub const ROOT_BYTES: usize = 1 << 30;
/// JSON values in a root.
pub const ROOT_VALUES: usize = 1 << 26;
/// Nodes in a tree, values in most JSON files, and entries in one node of OCDBT.
pub const NODES: usize = 1 << 22;
/// Bytes in the names of all nodes of a tree. A name repeats the keys of its parents.
pub const NAME_BYTES: usize = 512 << 20;
/// Containers around a leaf.
pub const DEPTH: usize = 200;
/// Tuples nested in one key.
pub const KEY_DEPTH: usize = 16;
/// Axes of an array, as in NumPy.
pub const RANK: usize = 64;
/// Decoded bytes in a tile.
pub const TILE_BYTES: usize = 64 << 20;
/// Tiles in one array.
pub const TILES: usize = 1 << 26;
/// Bytes in any file, as in POSIX. Sums of a few offsets then cannot overflow.
pub const FILE_BYTES: u64 = i64::MAX as u64;

/// Bytes in a part of a patch of live weights, and in each of its streams once decoded.
pub const PART_BYTES: usize = 64 << 20;
/// Positions in the log of live weights, whose names have twelve digits.
pub const POSITION: u64 = 999_999_999_999;

/// Decoded bytes in one file or node of another format's metadata.
pub const METADATA_BYTES: usize = 256 << 20;
/// Lists and objects around a value in JSON, which is what `serde_json` reads.
pub const JSON_DEPTH: usize = 127;
/// Bytes in the header of a `.npy` file, and in the line of JSON that may start an Equinox file.
pub const NUMPY_HEADER_BYTES: usize = 1 << 20;
/// Opcodes in a pickle. A tensor takes about 30.
pub const PICKLE_OPCODES: usize = 1 << 24;
/// Bytes in the keys, values and shapes of a pickle's tree, counted at each place that has them.
pub const PICKLED_TREE_BYTES: usize = 512 << 20;
/// Slabs of up to 1 MiB in the tensors of a PyTorch file, whose strides can repeat a few bytes.
pub const SLABS: usize = 1 << 22;
/// Values in a JSON file of Orbax's that spends dozens on each leaf.
pub const LEAF_LIST_VALUES: usize = 1 << 24;
/// Places in the sequences of an Orbax tree that its metadata leaves out.
pub const GAPS: usize = 1 << 16;
/// Decoded bytes in the nodes that are read of one OCDBT database.
pub const DATABASE_BYTES: usize = 2 << 30;
/// Bytes in the chunks of one zarr array.
pub const ZARR_BYTES: usize = 1 << 46;
/// Chunks in one zarr array.
pub const CHUNKS: usize = 1 << 24;
/// Chunks that one read looks for.
pub const WANTED_CHUNKS: usize = 1 << 26;
/// Missing chunks among those. They take no storage, so a tiny checkpoint can declare many.
pub const MISSING_CHUNKS: usize = 1 << 21;

/// Bytes in the JSON of a weight map.
pub const MAPPING_BYTES: usize = 16 << 20;
/// Rules in a weight map.
pub const MAPPING_RULES: usize = 1 << 16;
/// Names in a rule's list of sources or of targets.
pub const MAPPING_LIST: usize = 1 << 12;
/// Bytes in one of those names.
pub const MAPPING_NAME_BYTES: usize = 1 << 12;
/// Placeholders in one of those names.
pub const MAPPING_PLACEHOLDERS: usize = 16;
/// Ways of splitting one leaf's name that are tried for a name that repeats a placeholder.
pub const MAPPING_SPLITS: usize = 1 << 17;
/// Bytes in a name that a rename has made longer.
pub const RENAMED_BYTES: usize = 1 << 16;

/// Bytes in a `config.json` or an `adapter_config.json` that merging or dequantising reads.
pub const CONFIG_BYTES: usize = 16 << 20;
/// Entries in an adapter's `rank_pattern` or `alpha_pattern`.
pub const LORA_PATTERNS: usize = 1 << 12;
/// Means and merges around a path on the command line.
pub const RECIPE_DEPTH: usize = 16;

pub(crate) fn check_rank(rank: usize) -> Result<()> {
    ensure!(rank <= RANK, "has an array of more than {RANK} axes");
    Ok(())
}

pub(crate) fn check_depth(depth: usize) -> Result<()> {
    ensure!(depth <= DEPTH, "is nested more than {DEPTH} deep");
    Ok(())
}

pub(crate) fn check_nodes(nodes: usize) -> Result<()> {
    ensure!(nodes <= NODES, "has more than {NODES} nodes");
    Ok(())
}
