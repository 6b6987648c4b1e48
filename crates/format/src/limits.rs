//! Bounds on what a checkpoint may declare. Writers keep to them, and readers refuse what is past them.

/// Bytes in a root.
pub const ROOT_BYTES: usize = 1 << 30;
/// Containers around a leaf.
pub const DEPTH: usize = 200;
/// Tuples nested in one key.
pub const KEY_DEPTH: usize = 16;
/// Axes of an array, as in NumPy.
pub const RANK: usize = 64;
/// Decoded bytes in a tile.
pub const TILE_BYTES: usize = 64 << 20;
/// Decoded bytes in one file or node of another format's metadata.
pub const METADATA_BYTES: usize = 256 << 20;
/// Nodes in another format's tree, and entries in one node of OCDBT.
pub const NODES: usize = 1 << 22;
/// Chunks in one zarr array.
pub const CHUNKS: usize = 1 << 24;
