//! Where a zarr array is, and what is there already.

use std::collections::hash_map::{Entry, HashMap};

use shardkeep_format::zarr::Version;

use super::overwrite::Side;
use crate::formats::ocdbt::keys::Keys;
use crate::formats::zarr::folder::open_array;
use crate::read::Source;
use crate::runtime::{Location, map_in_parallel};
use crate::{Error, Result};

/// Arrays that are opened at a time.
const OPENING: usize = 16;

#[derive(Clone)]
pub struct ZarrPlace {
    /// The array's folder, or that of its database.
    pub location: Location,
    /// In an OCDBT database, what its keys start with: nothing, or a path that ends with a slash.
    pub prefix: Option<String>,
}

impl ZarrPlace {
    /// The metadata that is there, if any.
    pub fn document(&self, version: Version) -> Result<Option<Vec<u8>>> {
        let Some(keys) = self.keys()? else { return Ok(None) };
        match keys.get(&self.key(version.file()))? {
            None if self.prefix.is_none() => keys.get(&Side::Staging.path(version.file())),
            found => Ok(found),
        }
    }

    /// The array at each place, if there is one. Those in one database see the same version of it.
    pub fn open_all(places: &[(Self, Version)]) -> Result<Vec<Option<Source>>> {
        let mut databases = HashMap::new();
        for (place, _) in places.iter().filter(|(place, _)| place.prefix.is_some()) {
            if let Entry::Vacant(slot) = databases.entry(place.location.spelling()) {
                slot.insert(place.keys()?);
            }
        }
        map_in_parallel(places, OPENING, |(place, version)| {
            let keys = match place.prefix {
                Some(_) => databases[&place.location.spelling()].clone(),
                None => place.keys()?,
            };
            let prefix = place.key("");
            match keys.map(|keys| open_array(&keys, prefix.trim_end_matches('/'), *version)) {
                Some(Err(Error::NotFound(_))) => Ok(None),
                found => found.transpose(),
            }
        })
    }

    /// The key of one of the array's files.
    pub(super) fn key(&self, name: &str) -> String {
        [self.prefix.as_deref().unwrap_or(""), name].concat()
    }

    fn keys(&self) -> Result<Option<Keys>> {
        let folder = self.location.folder()?;
        match self.prefix {
            Some(_) => Keys::database_in(&folder, ""),
            None => Ok(Some(Keys::under(&folder, ""))),
        }
    }
}
