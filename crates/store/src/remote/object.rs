//! Single requests on one object, each repeated until it has an outcome.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use bytes::Bytes;
use object_store::path::Path;
use object_store::{CopyOptions, GetOptions, ObjectMeta, PutMode, UpdateVersion};

use super::process::wait;
use super::retry::{Bucket, Retries};
use crate::optional;

/// An object in a bucket. Outside this crate it serves only as the source of a copy or a download.
#[derive(Clone)]
pub struct Object {
    pub(super) bucket: Arc<Bucket>,
    pub(super) path: Path,
}

pub(super) fn version_of(meta: ObjectMeta) -> UpdateVersion {
    UpdateVersion { e_tag: meta.e_tag, version: meta.version }
}

impl Object {
    pub(super) fn head(&self) -> io::Result<ObjectMeta> {
        wait(self.head_within(&mut self.bucket.retries()))
    }

    /// A HEAD, whose reply is left in `retries`.
    pub(super) async fn head_within(&self, retries: &mut Retries<'_>) -> io::Result<ObjectMeta> {
        let options = || GetOptions { head: true, ..GetOptions::default() };
        let found = retries.until_done(|o| async move { o.get_opts(&self.path, options()).await });
        Ok(found.await?.meta)
    }

    /// Has the server copy `source`, of the same bucket, to this new name. A server can answer a copy
    /// with success and not make it, so only an object of the right size counts.
    pub(super) fn copy_from(&self, source: &Self) -> io::Result<()> {
        let size = source.head()?.size;
        let from = &source.path;
        let to = &self.path;
        let mut retries = self.bucket.retries_of_write();
        wait(async {
            loop {
                retries
                    .until_done(|o| async move { o.copy_opts(from, to, CopyOptions::new()).await })
                    .await?;
                // The copy may have taken long, and the look at its result needs time of its own.
                let mut looks = self.bucket.retries();
                let mut found = optional(self.head_within(&mut looks).await)?;
                while looks.last.copy_status.as_deref() == Some("pending") {
                    looks.pause(io::Error::other("the copy has not ended")).await?;
                    found = optional(self.head_within(&mut looks).await)?;
                }
                if let Some(status) = looks.last.copy_status.take_if(|status| status != "success") {
                    return Err(io::Error::other(format!("the copy is {status}")));
                }
                if found.is_some_and(|copy| copy.size == size) {
                    return Ok(());
                }
                let missing = io::Error::other("the server reported a copy that it did not make");
                retries.pause_briefly(missing).await?;
            }
        })
    }

    pub(super) fn get(&self, options: &GetOptions) -> io::Result<(Bytes, ObjectMeta)> {
        wait(self.fetch(options))
    }

    async fn fetch(&self, options: &GetOptions) -> io::Result<(Bytes, ObjectMeta)> {
        let fetched = self.bucket.request(|objects| async move {
            let found = objects.get_opts(&self.path, options.clone()).await?;
            let meta = found.meta.clone();
            Ok((found.bytes().await?, meta))
        });
        fetched.await
    }

    /// Fails with `AlreadyExists` if the condition in `mode` does not hold. An attempt whose reply
    /// was lost does not count against that.
    pub(super) fn put(&self, bytes: &Bytes, mode: &PutMode) -> io::Result<UpdateVersion> {
        wait(self.send(bytes, mode))
    }

    /// [`put`](Self::put), as a future.
    pub(super) async fn send(&self, bytes: &Bytes, mode: &PutMode) -> io::Result<UpdateVersion> {
        // An empty object is a marker, and one that arrives late spoils no checkpoint.
        let mut retries = if bytes.is_empty() || matches!(mode, PutMode::Update(_)) {
            self.bucket.retries()
        } else {
            self.bucket.retries_of_write()
        };
        let put = retries.until_done(|objects| async move {
            objects.put_opts(&self.path, bytes.clone().into(), mode.clone().into()).await
        });
        match put.await {
            Err(error) if error.kind() == ErrorKind::AlreadyExists && retries.is_in_doubt => {
                let found = optional(self.fetch(&GetOptions::default()).await)?;
                let ours = found.filter(|(found, _)| found == bytes);
                ours.map(|(_, meta)| version_of(meta)).ok_or(error)
            }
            result => result.map(UpdateVersion::from),
        }
    }
}
