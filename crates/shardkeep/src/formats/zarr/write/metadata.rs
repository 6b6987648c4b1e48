//! An array's metadata files: whether the stored ones fit what is written, and which are lacking.

use shardkeep_format::printable;
use shardkeep_format::zarr::{Metadata, Version, has_note, with_note};

use super::PlannedArray;
use crate::folder::Folder;
use crate::{Error, Result};

/// A metadata file that is yet to be written.
pub(super) struct MetadataFile {
    pub name: &'static str,
    pub bytes: Vec<u8>,
    /// Whether it takes the place of a stored one, which lacks only the note.
    pub is_update: bool,
}

impl PlannedArray {
    /// Takes on the `stored` document of the array that this one replaces, which must fit.
    pub(super) fn adopt(&mut self, stored: Vec<u8>, store: &Folder) -> Result<()> {
        let found = self.decode(&stored, store)?;
        // We add this codec by default, and other writers do not.
        self.metadata.encoding.crc32c = found.encoding.crc32c;
        self.ensure_fits(&found)?;
        self.metadata = found;
        self.document = stored;
        Ok(())
    }

    /// What must be written for the array to have its document, and to say that all its chunks are
    /// stored. The document comes last. `read` gives one of the array's files by its name.
    pub(super) fn lacking_files(
        &self,
        store: &Folder,
        read: impl Fn(&str) -> Result<Option<Vec<u8>>>,
    ) -> Result<Vec<MetadataFile>> {
        let version = self.metadata.version;
        let stored = read(version.file())?;
        if let Some(stored) = &stored {
            self.ensure_fits(&self.decode(stored, store)?)?;
        }
        let noted = |old: Option<&[u8]>, new: &[u8]| {
            if old.is_some_and(|old| has_note(version, old)) {
                return Ok(None);
            }
            let name = version.attributes_file();
            let bytes = with_note(version, old.unwrap_or(new))
                .map_err(|error| Error::decoding(store, &printable(&self.key(name)), error))?;
            Ok::<_, Error>(Some(MetadataFile { name, bytes, is_update: old.is_some() }))
        };
        if version == Version::V3 {
            return Ok(Vec::from_iter(noted(stored.as_deref(), &self.document)?));
        }
        let mut files = Vec::new();
        // Without a fill value, no reader of ours takes an absent chunk for anything but lost.
        if self.metadata.fill_value.is_some() {
            files.extend(noted(read(version.attributes_file())?.as_deref(), b"{}")?);
        }
        if stored.is_none() {
            let bytes = self.document.clone();
            files.push(MetadataFile { name: version.file(), bytes, is_update: false });
        }
        Ok(files)
    }

    fn decode(&self, stored: &[u8], store: &Folder) -> Result<Metadata> {
        let version = self.metadata.version;
        Metadata::decode(version, stored)
            .map_err(|error| Error::decoding(store, &printable(&self.key(version.file())), error))
    }

    /// Fails unless this array's chunks will be read rightly under the metadata that was `found`.
    fn ensure_fits(&self, found: &Metadata) -> Result<()> {
        let ours = &self.metadata;
        // Every chunk is written, so the fill value makes no difference.
        if (Metadata { fill_value: ours.fill_value.clone(), ..found.clone() }) == *ours {
            return Ok(());
        }
        let [found, ours] =
            [found, ours].map(|m| format!("{}{:?} in chunks of {:?}", m.dtype, m.shape, m.chunks));
        let difference = if found == ours { "other codecs".into() } else { ours };
        Err(Error::mismatch(format!(
            "{} already holds {found}, and cannot take {difference}. Delete it, or write elsewhere.",
            self.name()
        )))
    }
}
