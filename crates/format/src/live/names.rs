//! The names in a folder of live weights. Each starts with a position in the folder's log.
//!
//! Only the exact spelling that Shardkeep writes is accepted, since clean-up deletes what is.

use std::fmt;

use crate::limits;
use crate::native::SaveId;

/// The folder that holds the parts of all patches.
pub const PATCHES: &str = "patches";

/// The file that commits a position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RecordName(pub u64);

/// The folder of a checkpoint that holds all of a version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FullName {
    pub position: u64,
    pub id: SaveId,
}

/// A file in [`PATCHES`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PartName {
    pub position: u64,
    pub id: SaveId,
    pub process: u32,
    pub number: u32,
}

fn parse_position(text: &str) -> Option<u64> {
    text.parse().ok().filter(|&position| position <= limits::POSITION)
}

fn if_spelt_as<T: ToString>(name: &str, parsed: T) -> Option<T> {
    (parsed.to_string() == name).then_some(parsed)
}

impl RecordName {
    pub fn parse(name: &str) -> Option<Self> {
        if_spelt_as(name, Self(parse_position(name.strip_suffix(".record")?)?))
    }
}

impl FullName {
    pub fn parse(name: &str) -> Option<Self> {
        let (position, id) = name.strip_suffix(".full")?.split_once('-')?;
        if_spelt_as(name, Self { position: parse_position(position)?, id: SaveId::parse(id)? })
    }
}

impl PartName {
    pub fn parse(name: &str) -> Option<Self> {
        let mut fields = name.strip_suffix(".patch")?.split('-');
        let parsed = Self {
            position: parse_position(fields.next()?)?,
            id: SaveId::parse(fields.next()?)?,
            process: fields.next()?.strip_prefix('p')?.parse().ok()?,
            number: fields.next()?.parse().ok()?,
        };
        if_spelt_as(name, parsed)
    }
}

impl fmt::Display for RecordName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012}.record", self.0)
    }
}

impl fmt::Display for FullName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012}-{}.full", self.position, self.id)
    }
}

impl fmt::Display for PartName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { position, id, process, number } = self;
        write!(f, "{position:012}-{id}-p{process}-{number}.patch")
    }
}
