//! Streams a large object up in parts of one size. One that fits a part takes a single request.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::stream::FuturesUnordered;
use object_store::multipart::PartId;
use object_store::{MultipartId, PutMode};
use shardkeep_array::Buffer;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use super::object::Object;
use super::process::{Process, wait};
use crate::sync::Mutex;
use crate::{IfExists, Stop, Writer, optional};

/// S3 and GCS take up to 10,000 parts of 5 MiB to 5 GiB, and Azure 50,000 of up to 4,000 MiB.
pub(super) const PART: usize = 8 << 20;
const LARGEST_PART: u64 = 4000 << 20;
const MOST_PARTS: usize = 10_000;
/// An object as large as its hint takes at most this many parts. Any after those grow.
const PLANNED_PARTS: usize = 5000;

fn part_size(least: usize, size_hint: u64, number: usize) -> usize {
    let planned = size_hint.div_ceil(PLANNED_PARTS as u64).max(least as u64).min(LARGEST_PART);
    let doublings = number.saturating_sub(PLANNED_PARTS) / 400;
    (planned << doublings).min(LARGEST_PART) as usize
}

/// The request for one part. Dropping this gives it up.
struct PartTask(JoinHandle<io::Result<(usize, PartId)>>);

impl Drop for PartTask {
    fn drop(&mut self) {
        self.0.abort();
    }
}

#[derive(Default)]
struct State {
    /// Set from the first part until the upload is complete.
    id: Option<MultipartId>,
    filling: Buffer,
    filled: usize,
    size: u64,
    parts_started: usize,
    tasks: Vec<PartTask>,
    uploaded: Vec<(usize, PartId)>,
    /// Once a part is lost, nothing may be finished.
    has_failed: bool,
}

pub(super) struct Upload {
    object: Object,
    size_hint: u64,
    /// Parts are larger than this only if the object would otherwise have too many.
    least_part: usize,
    /// One for each part that may be on its way, shared with other uploads.
    slots: Arc<Semaphore>,

    if_exists: IfExists,
    state: Mutex<State>,
}

impl Upload {
    pub fn new(
        object: Object,
        size_hint: u64,
        least_part: usize,
        slots: Arc<Semaphore>,
        if_exists: IfExists,
    ) -> Self {
        Self { object, size_hint, least_part, slots, if_exists, state: Mutex::default() }
    }

    fn take_filled(state: &mut State) -> Bytes {
        let filled = std::mem::take(&mut state.filled);
        Bytes::from_owner(std::mem::take(&mut state.filling)).slice(..filled)
    }

    fn start_part(&self, state: &mut State) -> io::Result<()> {
        let object = self.object.clone();
        let number = state.parts_started;
        if number == MOST_PARTS {
            return Err(ErrorKind::FileTooLarge.into());
        }
        let path = &self.object.path;
        let id = match &state.id {
            Some(id) => id.clone(),
            None => wait(object.bucket.request(|o| async move { o.create_multipart(path).await }))?,
        };
        state.id = Some(id.clone());
        state.parts_started = number + 1;
        let slot =
            wait(async { self.slots.clone().acquire_owned().await.map_err(io::Error::other) })?;
        Self::join_parts(state, |task| task.0.is_finished())?;
        let bytes = Self::take_filled(state);
        let send = async move {
            let _slot = slot;
            let (path, id, bytes) = (&object.path, &id, &bytes);
            let part = object.bucket.request(|objects| async move {
                objects.put_part(path, id, number, bytes.clone().into()).await
            });
            Ok((number, part.await?))
        };
        state.tasks.push(PartTask(Process::current().runtime()?.spawn(send)));
        Ok(())
    }

    /// Waits for the chosen parts to be uploaded.
    fn join_parts(state: &mut State, chosen: impl Fn(&PartTask) -> bool) -> io::Result<()> {
        let tasks = state.tasks.extract_if(.., |task| chosen(task));
        let join = async |mut task: PartTask| (&mut task.0).await.map_err(io::Error::other)?;
        let joined: FuturesUnordered<_> = tasks.map(join).collect();
        state.uploaded.append(&mut wait(joined.try_collect())?);
        Ok(())
    }

    fn buffer(&self, state: &mut State, mut bytes: &[u8]) -> io::Result<u64> {
        if state.has_failed {
            return Err(io::Error::other("an earlier part of it could not be written"));
        }
        let offset = state.size;
        while !bytes.is_empty() {
            // A full part waits for the next byte, since it may be the only one.
            if state.filled > 0 && state.filled == state.filling.len() {
                self.start_part(state)?;
            }
            if state.filled == 0 {
                let size = part_size(self.least_part, self.size_hint, state.parts_started);
                state.filling = Buffer::paged(size)?;
            }
            let (now, later) = bytes.split_at(bytes.len().min(state.filling.len() - state.filled));
            state.filling[state.filled..][..now.len()].copy_from_slice(now);
            state.filled += now.len();
            state.size += now.len() as u64;
            bytes = later;
        }
        Ok(offset)
    }

    fn complete(&self, state: &mut State, size: u64) -> io::Result<()> {
        if state.filled > 0 {
            self.start_part(state)?;
        }
        Self::join_parts(state, |_| true)?;
        let mut parts = std::mem::take(&mut state.uploaded);
        let id = &state.id.clone().unwrap_or_default();
        parts.sort_unstable_by_key(|(number, _)| *number);
        let parts: Vec<_> = parts.into_iter().map(|(_, part)| part).collect();
        // Completing takes no condition.
        if self.if_exists == IfExists::Fail && optional(self.object.head())?.is_some() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        let mut retries = self.object.bucket.retries();
        let path = &self.object.path;
        let parts = &parts;
        let completed = wait(retries.until_done(|objects| async move {
            objects.complete_multipart(path, id, parts.clone()).await
        }));
        self.object.bucket.note_write(&retries);
        match completed {
            // The upload is gone because an attempt whose reply was lost has completed it.
            Err(error) if error.kind() == ErrorKind::NotFound && retries.is_in_doubt => {
                optional(self.object.head())?.filter(|meta| meta.size == size).ok_or(error)?;
            }
            result => drop(result?),
        }
        state.id = None;
        Ok(())
    }
}

impl Writer for Upload {
    fn alignment(&self) -> usize {
        1
    }

    fn append(&self, bytes: &[u8]) -> io::Result<u64> {
        let mut state = self.state.lock();
        self.buffer(&mut state, bytes).inspect_err(|_| state.has_failed = true)
    }

    fn finish(&self, size: u64) -> io::Result<()> {
        let state = &mut *self.state.lock();
        let excess = state.size.checked_sub(size).filter(|&excess| excess <= state.filled as u64);
        // Whatever comes of this call, there is no second one.
        let has_failed = std::mem::replace(&mut state.has_failed, true);
        let Some(excess) = excess.filter(|_| !has_failed) else {
            return Err(io::Error::other("it was not written as a whole"));
        };
        state.filled -= excess as usize;
        if state.parts_started > 0 {
            return self.complete(state, size);
        }
        let mode =
            if self.if_exists == IfExists::Replace { PutMode::Overwrite } else { PutMode::Create };
        self.object.put(&Self::take_filled(state), &mode).map(drop)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let State { id: Some(id), tasks, .. } = self.state.get_mut() else { return };
        tasks.clear();
        let Object { bucket, path } = &self.object;
        let id = &*id;
        let _ = Stop::briefly(|| {
            wait(bucket.request(|objects| async move { objects.abort_multipart(path, id).await }))
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_stay_within_the_limits_and_hold_five_tebibytes_whatever_the_hint() {
        for hint in [0, 1 << 30, 100 << 30, 5 << 40, u64::MAX] {
            let sizes: Vec<_> = (0..MOST_PARTS).map(|n| part_size(PART, hint, n) as u64).collect();
            assert!(sizes.iter().all(|size| (5 << 20..=4000 << 20).contains(size)));
            assert!(sizes.iter().sum::<u64>() >= 5 << 40, "{hint}");
        }
    }
}
