//! Single requests on one object, each repeated until it has an outcome.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use bytes::Bytes;
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, PutMode, UpdateVersion};

use super::process::wait;
use super::retry::Bucket;

#[derive(Clone)]
pub(super) struct Object {
    pub bucket: Arc<Bucket>,
    pub path: Path,
}

/// `None` in place of `NotFound`.
pub(super) fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub(super) fn version_of(meta: ObjectMeta) -> UpdateVersion {
    UpdateVersion { e_tag: meta.e_tag, version: meta.version }
}

impl Object {
    pub fn head(&self) -> io::Result<ObjectMeta> {
        let options = || GetOptions { head: true, ..GetOptions::default() };
        wait(self.bucket.request(|objects| async move {
            objects.get_opts(&self.path, options()).await.map(|found| found.meta)
        }))
    }

    pub fn get(&self, options: &GetOptions) -> io::Result<(Bytes, ObjectMeta)> {
        wait(self.bucket.request(|objects| async move {
            let found = objects.get_opts(&self.path, options.clone()).await?;
            let meta = found.meta.clone();
            Ok((found.bytes().await?, meta))
        }))
    }

    /// Fails with `AlreadyExists` if the condition in `mode` does not hold. An attempt whose reply
    /// was lost does not count against that.
    pub fn put(&self, bytes: &Bytes, mode: &PutMode) -> io::Result<UpdateVersion> {
        let mut tries = self.bucket.tries();
        let put = wait(tries.until_done(|objects| async move {
            objects.put_opts(&self.path, bytes.clone().into(), mode.clone().into()).await
        }));
        match put {
            Err(error) if error.kind() == ErrorKind::AlreadyExists && tries.is_in_doubt => {
                let found = optional(self.get(&GetOptions::default()))?;
                let ours = found.filter(|(found, _)| found == bytes);
                ours.map(|(_, meta)| version_of(meta)).ok_or(error)
            }
            result => result.map(UpdateVersion::from),
        }
    }
}
