//! Keys and their values, whether each is a file or all are in one OCDBT database.

use std::sync::Arc;

use shardkeep_format::ocdbt::MANIFEST;
use shardkeep_format::{path, printable};

use super::read::Database;
use crate::folder::ReadFolder;
use crate::formats::extent::Extent;
use crate::{Error, Result};

/// What zarr calls a store. Clones share what has been read of a database.
#[derive(Clone)]
pub(crate) struct Keys {
    pub(crate) files: ReadFolder,
    folder: Arc<str>,
    pub(crate) database: Option<Arc<Database>>,
}

impl Keys {
    /// Each key is a file under `folder`.
    pub fn under(files: &ReadFolder, folder: &str) -> Self {
        Self { files: files.clone(), folder: folder.into(), database: None }
    }

    /// The database in `folder`, as it is now, or `None` if it has no manifest.
    pub fn database_in(files: &ReadFolder, folder: &str) -> Result<Option<Self>> {
        let keys =
            |database| Self { database: Some(Arc::new(database)), ..Self::under(files, folder) };
        Ok(Database::open(files, folder)?.map(keys))
    }

    /// The value of a key that holds metadata.
    pub fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        match &self.database {
            None => self.files.read(&self.file(key)?),
            Some(_) => self.find(key)?.map(|extent| self.read(&extent)).transpose(),
        }
    }

    fn file(&self, key: &str) -> Result<String> {
        if !path::is_inside(key) {
            let why = format!("{} refers to {}, which is outside it", self.files, printable(key));
            return Err(Error::corrupt(why));
        }
        Ok(path::join(&self.folder, key))
    }

    pub(crate) fn find(&self, key: &str) -> Result<Option<Extent>> {
        if let Some(database) = &self.database {
            return database.find(key.as_bytes());
        }
        let file = self.file(key)?;
        let size = self.files.open_if_there(&file)?.map(|reader| reader.size());
        Ok(size.map(|size| Extent { file: file.into(), range: 0..size, content: None }))
    }

    pub(crate) fn read(&self, Extent { file, range, content }: &Extent) -> Result<Vec<u8>> {
        match content {
            Some(bytes) => Ok(bytes[range.start as usize..range.end as usize].into()),
            None => self.files.read_range(file, &mut *self.files.open_needed(file)?, range.clone()),
        }
    }

    /// What a message calls a key.
    pub(crate) fn name(&self, key: &str) -> String {
        match &self.database {
            Some(_) => format!("{key} in {}", path::join(&self.folder, MANIFEST)),
            None => path::join(&self.folder, key),
        }
    }
}
