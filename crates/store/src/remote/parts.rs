//! The parts of an upload: the memory that they share, and how one is sent.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use bytes::Bytes;
use object_store::MultipartId;
use object_store::multipart::PartId;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::object::Object;
use super::process::GRACE;
use super::window::Ticket;

/// Memory is counted in these, since a semaphore hands out only so many permits at once.
const UNIT: usize = 1 << 20;
/// A buffer that holds any bytes may take a whole huge page.
const HUGE_PAGE: usize = 2 << 20;

/// The memory for the parts that are on their way to an object store. Clones share it.
#[derive(Clone)]
pub struct UploadMemory(Arc<Shares>);

struct Shares {
    room: Arc<Semaphore>,
    /// How much of `room` may go to parts that are kept until their upload is complete.
    for_keeping: Arc<Semaphore>,
    /// No part counts for more, so that any part can be sent, whatever is kept.
    largest_charge: usize,
    /// Until when the files of an abandoned save may go on finishing.
    end_of_grace: OnceLock<Instant>,
}

impl UploadMemory {
    /// One part at a time is sent even if it is larger than `bytes`.
    pub fn new(bytes: usize) -> Self {
        let units = (bytes / UNIT).clamp(1, 1 << 24);
        let for_keeping = units / 4;
        Self(Arc::new(Shares {
            room: Arc::new(Semaphore::new(units)),
            for_keeping: Arc::new(Semaphore::new(for_keeping)),
            largest_charge: units - for_keeping,
            end_of_grace: OnceLock::new(),
        }))
    }

    /// The files that share this memory share one period of grace too, however many they are.
    pub(super) fn end_of_grace(&self) -> Instant {
        *self.0.end_of_grace.get_or_init(|| Instant::now() + GRACE)
    }

    /// Waits until both the memory and the link have room for `filled` bytes of a buffer of `size`.
    pub(super) async fn admit(
        &self,
        object: &Object,
        filled: usize,
        size: usize,
    ) -> io::Result<Admission> {
        let bytes = filled.next_multiple_of(HUGE_PAGE).min(size);
        let charge = bytes.div_ceil(UNIT).clamp(1, self.0.largest_charge) as u32;
        let room = Arc::clone(&self.0.room).acquire_many_owned(charge).await;
        let room = room.map_err(io::Error::other)?;
        let ticket = object.bucket.client()?.uploads.window.enter().await;
        Ok(Admission { memory: self.clone(), room, _ticket: ticket })
    }
}

/// The right to send one part, or one small file.
pub(super) struct Admission {
    memory: UploadMemory,
    room: OwnedSemaphorePermit,
    _ticket: Ticket,
}

impl Admission {
    /// The right to keep the part in memory after it has been sent, if there is room for that.
    fn try_keep(&self) -> Option<OwnedSemaphorePermit> {
        let charge = self.room.num_permits() as u32;
        Arc::clone(&self.memory.0.for_keeping).try_acquire_many_owned(charge).ok()
    }
}

/// A part that the server has.
pub(super) struct SentPart {
    pub number: usize,
    pub id: PartId,
    /// Set if another copy of the part may still arrive. That has the same bytes, but an encrypted
    /// bucket gives it another ETag, and then refuses to complete the upload with ours.
    kept: Option<(Bytes, [OwnedSemaphorePermit; 2])>,
}

impl SentPart {
    pub async fn send(
        object: Object,
        upload: MultipartId,
        number: usize,
        bytes: Bytes,
        admission: Admission,
    ) -> io::Result<Self> {
        let client = object.bucket.client()?;
        let mut keeping = None;
        let allows_twin = || {
            if client.throttle.is_holding_back() {
                return false;
            }
            keeping = keeping.take().or_else(|| admission.try_keep());
            keeping.is_some()
        };
        let send = || put_part(&object, &upload, number, &bytes);
        let race = client.uploads.stragglers.race(bytes.len() as u64, allows_twin, send);
        let (id, is_in_doubt) = race.await?;
        if is_in_doubt {
            keeping = keeping.or_else(|| admission.try_keep());
        }
        Ok(Self { number, id, kept: keeping.map(|keeping| (bytes, [keeping, admission.room])) })
    }

    pub fn is_kept(&self) -> bool {
        self.kept.is_some()
    }

    /// If the part is kept, puts it in the place of any late copy.
    pub async fn send_again(&mut self, object: &Object, upload: &MultipartId) -> io::Result<()> {
        if let Some((bytes, _)) = &self.kept {
            (self.id, _) = put_part(object, upload, self.number, bytes).await?;
        }
        Ok(())
    }
}

/// Also returns whether an attempt that failed may still arrive.
async fn put_part(
    object: &Object,
    upload: &MultipartId,
    number: usize,
    bytes: &Bytes,
) -> io::Result<(PartId, bool)> {
    let mut retries = object.bucket.retries();
    let id = retries.until_done(|objects| async move {
        objects.put_part(&object.path, upload, number, bytes.clone().into()).await
    });
    Ok((id.await?, retries.is_in_doubt))
}
