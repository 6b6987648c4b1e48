//! The manifest: a database's settings, and the root of its newest version.

use super::fields::{Fields, unwrap};
use super::{MANIFEST_MAGIC, Reference};
use crate::error::{Result, ensure, unsupported};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub uuid: [u8; 16],
    /// Whether the versions are in files named `manifest.<generation>`, and not in this one.
    pub is_numbered: bool,
    pub max_inline_value_bytes: u64,
    pub max_decoded_node_bytes: u64,
    pub version_tree_arity_log2: u8,
    /// Set if nodes are compressed.
    pub zstd_level: Option<i32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Version {
    pub generation: u64,
    /// `None` if there are no keys.
    pub root: Option<Reference>,
    pub height: u8,
    pub keys: u64,
    pub tree_bytes: u64,
    pub indirect_value_bytes: u64,
    /// Nanoseconds from 1970.
    pub commit_time: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Manifest {
    pub config: Config,
    /// The newest few, ascending. There is one at least, unless the manifest is numbered.
    pub versions: Vec<Version>,
}

impl Manifest {
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let body = unwrap(bytes, MANIFEST_MAGIC)?;
        let mut fields = Fields::new(&body);
        let config = config(&mut fields)?;
        let versions = if config.is_numbered { Vec::new() } else { versions(&mut fields)? };
        Ok(Self { config, versions })
    }
}

pub(super) fn config(fields: &mut Fields<'_>) -> Result<Config> {
    let newer = || unsupported!("is of a newer version of OCDBT");
    Ok(Config {
        uuid: fields.array()?,
        is_numbered: match fields.varint()? {
            kind @ (0 | 1) => kind == 1,
            _ => return Err(newer()),
        },
        max_inline_value_bytes: fields.varint()?,
        max_decoded_node_bytes: fields.varint()?,
        version_tree_arity_log2: u8::from_le_bytes(fields.array()?),
        zstd_level: match fields.varint()? {
            0 => None,
            1 => Some(i32::from_le_bytes(fields.array()?)),
            _ => return Err(newer()),
        },
    })
}

pub(super) fn versions(fields: &mut Fields<'_>) -> Result<Vec<Version>> {
    let table = fields.file_table("")?;
    let count = fields.count()?;
    ensure!((1..=1 << 16).contains(&count), "has an impossible number of versions");
    let generations = fields.column(count)?;
    let heights = fields.take(count as u64)?;
    let columns = fields.column(6 * count)?;
    let version = |i: usize| {
        let [file, offset, length, keys, tree_bytes, indirect_value_bytes] =
            std::array::from_fn(|column| columns[column * count + i]);
        let is_empty = offset == u64::MAX && length == u64::MAX;
        Ok(Version {
            generation: generations[i],
            root: (!is_empty).then(|| table.refer(file, offset, length)).transpose()?,
            height: heights[i],
            keys,
            tree_bytes,
            indirect_value_bytes,
            commit_time: u64::from_le_bytes(fields.array()?),
        })
    };
    (0..count).map(version).collect()
}
