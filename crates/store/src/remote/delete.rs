//! Deletes objects, in batches where the server takes them, and the directories of Azure Data Lake.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::Error;
use object_store::path::Path;

use super::IN_FLIGHT;
use super::address::Cloud;
use super::blob_deleter::failed;
use super::failure::is_transient;
use super::object::Object;
use super::process::wait;
use super::retry::Bucket;
use crate::optional;

pub(super) fn delete_all(bucket: &Bucket, paths: &[Path]) -> io::Result<()> {
    let per_request = match bucket.settings.cloud {
        Cloud::S3 if !bucket.settings.has("aws_disable_bulk_delete") => 1000,
        Cloud::Azure => 256,
        _ => 1,
    };
    let batches = stream::iter(paths.chunks(per_request)).map(Ok);
    wait(batches.try_for_each_concurrent(IN_FLIGHT, |batch| delete_batch(bucket, batch)))
}

async fn delete_batch(bucket: &Bucket, batch: &[Path]) -> io::Result<()> {
    if !bucket.refuses_batches.load(Relaxed) {
        let mut retries = bucket.retries();
        let deleted = retries.until_done(|objects| async move {
            let mut results = objects.delete_stream(stream::iter(batch.to_vec()).map(Ok).boxed());
            while let Some(result) = results.next().await {
                match result {
                    Ok(_) | Err(Error::NotFound { .. }) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        });
        let Err(error) = deleted.await else { return Ok(()) };
        let is_refused = retries.last.status.is_some() && !is_transient(&retries.last);
        if bucket.settings.cloud != Cloud::Azure || !is_refused {
            return optional::<()>(Err(error)).map(drop);
        }
        tracing::debug!("a batch was refused, so blobs are deleted one by one: {error}");
        bucket.refuses_batches.store(true, Relaxed);
    }
    let paths = stream::iter(batch).map(Ok);
    paths.try_for_each_concurrent(IN_FLIGHT, |path| delete_blob(bucket, path)).await
}

async fn delete_blob(bucket: &Bucket, path: &Path) -> io::Result<()> {
    let deleted = bucket.request(|connection| async move {
        let deleter = connection.blob_deleter.as_ref();
        deleter.ok_or_else(|| failed("this is not Azure"))?.delete(path).await
    });
    optional(deleted.await).map(drop)
}

/// An Azure account with a hierarchical namespace has real directories, which outlive their files.
/// This removes one if it is empty, and leaves a blob of that name alone.
pub(super) fn delete_directory(directory: &Object) -> io::Result<()> {
    let Object { bucket, path } = directory;
    let mut retries = bucket.retries();
    let found = wait(directory.head_within(&mut retries));
    if retries.last.is_directory {
        wait(delete_blob(bucket, path))
    } else {
        optional(found).map(drop)
    }
}
