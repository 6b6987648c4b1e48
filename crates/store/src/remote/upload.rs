//! Streams a large object up in parts of one size. One that fits a part takes a single request.

use std::io::{self, ErrorKind};
use std::pin::Pin;

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use object_store::{MultipartId, PutMode};
use shardkeep_array::Buffer;

use super::object::Object;
use super::parts::{SentPart, UploadMemory};
use super::process::{Process, Task, wait};
use super::stragglers::MOST_TWINS;
use crate::sync::Mutex;
use crate::{IfExists, Stop, Writer, optional};

/// S3 and GCS take up to 10,000 parts of 5 MiB to 5 GiB, and Azure 50,000 of up to 4,000 MiB.
pub(super) const PART: usize = 8 << 20;
const SMALLEST_PART: u64 = 5 << 20;
const LARGEST_PART: u64 = 4000 << 20;
const MOST_PARTS: usize = 10_000;
/// An object as large as its hint takes at most this many parts. Any after those grow.
const PLANNED_PARTS: usize = 5000;
/// An object that would have fewer parts gets smaller ones, which spread over more connections.
const ENOUGH_PARTS: u64 = 64;

/// A `usual` size above [`PART`] is meant to spare requests, so those parts never shrink.
fn part_size(usual: usize, size_hint: u64, number: usize) -> usize {
    let least = if usual == PART && size_hint > PART as u64 {
        (size_hint / ENOUGH_PARTS).clamp(SMALLEST_PART, PART as u64)
    } else {
        usual as u64
    };
    let planned = size_hint.div_ceil(PLANNED_PARTS as u64).max(least).min(LARGEST_PART);
    let doublings = number.saturating_sub(PLANNED_PARTS) / 400;
    (planned << doublings).min(LARGEST_PART) as usize
}

/// The requests that make an object appear.
type Ending = Pin<Box<dyn Future<Output = io::Result<()>> + Send>>;

#[derive(Default)]
struct State {
    /// Set from the first part until the upload is complete.
    id: Option<MultipartId>,
    filling: Buffer,
    filled: usize,
    size: u64,
    parts_started: usize,
    sending: Vec<Task<SentPart>>,
    sent: Vec<SentPart>,
    /// Set while the upload finishes in the background.
    ending: Option<Task<()>>,
    /// Once a part is lost, nothing may be finished.
    has_failed: bool,
}

pub(super) struct Upload {
    object: Object,
    size_hint: u64,
    usual_part: usize,
    memory: UploadMemory,
    if_exists: IfExists,
    state: Mutex<State>,
}

impl Upload {
    pub fn new(
        object: Object,
        size_hint: u64,
        usual_part: usize,
        memory: UploadMemory,
        if_exists: IfExists,
    ) -> Self {
        Self { object, size_hint, usual_part, memory, if_exists, state: Mutex::default() }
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
        let admission = wait(self.memory.admit(&object, state.filled, state.filling.len()))?;
        let ended = state.sending.extract_if(.., |task| task.has_ended()).collect();
        state.sent.append(&mut wait(join_parts(ended))?);
        let send = SentPart::send(object, id, number, Self::take_filled(state), admission);
        state.sending.push(Process::current().spawn(send)?);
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
                let size = part_size(self.usual_part, self.size_hint, state.parts_started);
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

    /// Cuts the object to `size`, sends its last part, and returns what is left to do.
    fn seal(&self, state: &mut State, size: u64) -> io::Result<Ending> {
        let excess = state.size.checked_sub(size).filter(|&excess| excess <= state.filled as u64);
        // Whatever comes of this call, there is no second one.
        let has_failed = std::mem::replace(&mut state.has_failed, true);
        let Some(excess) = excess.filter(|_| !has_failed) else {
            return Err(io::Error::other("it was not written as a whole"));
        };
        state.filled -= excess as usize;
        let object = self.object.clone();
        let if_exists = self.if_exists;
        if state.parts_started == 0 {
            let bytes = Self::take_filled(state);
            let mode =
                if if_exists == IfExists::Replace { PutMode::Overwrite } else { PutMode::Create };
            return Ok(Box::pin(async move { object.send(&bytes, &mode).await.map(drop) }));
        }
        if state.filled > 0 {
            self.start_part(state)?;
        }
        let id = state.id.clone().unwrap_or_default();
        let sending = std::mem::take(&mut state.sending);
        let mut parts = std::mem::take(&mut state.sent);
        Ok(Box::pin(async move {
            parts.append(&mut join_parts(sending).await?);
            parts.sort_unstable_by_key(|part| part.number);
            complete(&object, &id, parts, size, if_exists).await
        }))
    }
}

async fn join_parts(tasks: Vec<Task<SentPart>>) -> io::Result<Vec<SentPart>> {
    tasks.into_iter().collect::<FuturesUnordered<_>>().try_collect().await
}

async fn complete(
    object: &Object,
    id: &MultipartId,
    mut parts: Vec<SentPart>,
    size: u64,
    if_exists: IfExists,
) -> io::Result<()> {
    let find = async || optional(object.head_within(&mut object.bucket.retries()).await);
    // Each late copy of a part can spoil one completion.
    let mut late_copies = MOST_TWINS * parts.iter().filter(|part| part.is_kept()).count();
    loop {
        // Completing takes no condition.
        if if_exists == IfExists::Fail && find().await?.is_some() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        let ids: &Vec<_> = &parts.iter().map(|part| part.id.clone()).collect();
        let mut retries = object.bucket.retries_of_write();
        let completed = retries.until_done(|objects| async move {
            objects.complete_multipart(&object.path, id, ids.clone()).await
        });
        match completed.await {
            // The upload is gone because an attempt whose reply was lost has completed it.
            Err(error) if error.kind() == ErrorKind::NotFound && retries.is_in_doubt => {
                return find().await?.filter(|meta| meta.size == size).map(drop).ok_or(error);
            }
            Err(_) if retries.last.code() == "InvalidPart" && late_copies > 0 => late_copies -= 1,
            result => return result.map(drop),
        }
        try_join_all(parts.iter_mut().map(|part| part.send_again(object, id))).await?;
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

    fn start_finishing(&self, size: u64) -> io::Result<()> {
        let state = &mut *self.state.lock();
        let is_whole = state.parts_started == 0;
        let admit = || wait(self.memory.admit(&self.object, state.filled, state.filling.len()));
        let admission = is_whole.then(admit).transpose()?;
        let ending = self.seal(state, size)?;
        state.ending = Some(Process::current().spawn(async move {
            let _admission = admission;
            ending.await
        })?);
        Ok(())
    }

    fn is_finishing(&self) -> bool {
        self.state.lock().ending.as_ref().is_some_and(|task| !task.has_ended())
    }

    fn finish(&self, size: u64) -> io::Result<()> {
        let state = &mut *self.state.lock();
        match &mut state.ending {
            Some(task) => wait(task)?,
            None => wait(self.seal(state, size)?)?,
        }
        state.ending = None;
        state.id = None;
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let State { id, sending, ending, .. } = self.state.get_mut();
        sending.clear();
        if let Some(task) = ending.take() {
            // Only once the task is gone does the bucket know whether a write is in doubt.
            let stopped = Stop::briefly(|| wait(task.stop_at(self.memory.end_of_grace())));
            if stopped.is_ok() {
                return;
            }
        }
        let Some(id) = &*id else { return };
        let Object { bucket, path } = &self.object;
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

    #[test]
    fn a_small_object_has_small_parts_unless_it_fits_one_or_the_job_is_large() {
        let sizes = |usual| [8, 9, 384, 1024].map(|mib| part_size(usual, mib << 20, 0) >> 20);
        assert_eq!(sizes(PART), [8, 5, 6, 8]);
        assert_eq!(sizes(2 * PART), [16; 4]);
    }
}
