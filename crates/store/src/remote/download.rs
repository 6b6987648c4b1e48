//! Fetches a range of an object and hands on its bytes as they arrive. A transfer that breaks, or is
//! far too slow, is picked up where it has got to.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use futures_util::TryStreamExt;
use object_store::{GetOptions, ObjectMeta};

use super::object::Object;
use super::process::{Process, Task, wait};
use crate::sync::Mutex;

/// An attempt that brings this much starts the clock of its retries again.
const PROGRESS: u64 = 64 << 10;

/// Takes the bytes of a download, on the network's threads. It must never wait.
pub trait Sink: Send + 'static {
    /// The bytes that follow those of the call before.
    fn accept(&mut self, bytes: &[u8]);

    /// No more will come. `UnexpectedEof` means that the object has another size than was expected.
    fn fail(&mut self, error: io::Error);
}

/// A download in the background. Dropping this gives it up.
pub struct Download(Task<()>);

impl Download {
    pub fn has_ended(&self) -> bool {
        self.0.has_ended()
    }
}

/// An object whose ranges all come from one version of it: the first that a reply shows.
#[derive(Clone)]
pub struct ObjectVersion {
    object: Object,
    expected_size: Option<u64>,
    /// The version's ETag and size.
    seen: Arc<OnceLock<(Option<String>, u64)>>,
}

/// What a transfer and its twins share.
struct Delivery<F> {
    /// The first byte that has not been handed on.
    next: u64,
    accept: F,
}

pub(super) fn ranged(range: Range<u64>) -> GetOptions {
    GetOptions { range: Some(range.into()), ..GetOptions::default() }
}

fn replaced() -> io::Error {
    io::Error::new(ErrorKind::StaleNetworkFileHandle, "it was replaced while it was read")
}

impl ObjectVersion {
    /// Sends no request.
    pub fn new(object: Object, expected_size: Option<u64>) -> Self {
        Self { object, expected_size, seen: Arc::default() }
    }

    pub(super) fn known(object: Object, meta: ObjectMeta) -> Self {
        let seen = Arc::new(OnceLock::from((meta.e_tag, meta.size)));
        Self { object, expected_size: None, seen }
    }

    /// Waits until the link has room for one more download, and starts it. It takes no thread.
    pub fn download(&self, range: Range<u64>, mut sink: impl Sink) -> io::Result<Download> {
        let client = self.object.bucket.client()?;
        let ticket = wait(async { io::Result::Ok(client.downloads.window.enter().await) })?;
        let this = self.clone();
        let transfer = async move {
            let _ticket = ticket;
            if let Err(error) = this.transfer(range, |bytes| sink.accept(bytes)).await {
                sink.fail(error);
            }
            Ok(())
        };
        Process::current().spawn(transfer).map(Download)
    }

    /// Calls `accept` with each byte of `range` once, in order.
    pub(super) async fn transfer(
        &self,
        range: Range<u64>,
        accept: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let client = self.object.bucket.client()?;
        let delivery = Mutex::new(Delivery { next: range.start, accept });
        let allows_twin = || !client.throttle.is_holding_back();
        let send = || self.fetch_rest(&delivery, range.end);
        client.downloads.stragglers.race(range.end - range.start, allows_twin, send).await
    }

    async fn fetch_rest(
        &self,
        delivery: &Mutex<Delivery<impl FnMut(&[u8])>>,
        end: u64,
    ) -> io::Result<()> {
        let mut retries = self.object.bucket.retries();
        let next = || delivery.lock().next;
        while let start = next()
            && start < end
        {
            let attempt = retries.attempt(|objects| async move {
                let found = objects.get_opts(&self.object.path, ranged(start..end)).await?;
                if let Err(error) = self.check(&found.meta, end) {
                    return Ok(Err(error));
                }
                let mut body = found.into_stream();
                let mut position = start;
                while let Some(bytes) = body.try_next().await? {
                    let wanted = (bytes.len() as u64).min(end - position);
                    delivery.lock().offer(position, &bytes[..wanted as usize]);
                    position += wanted;
                }
                Ok(Ok(()))
            });
            let is_answered = match attempt.await {
                Ok(outcome) => outcome.transpose()?.is_some(),
                Err(error) if error.kind() == ErrorKind::UnexpectedEof && self.reached(end) => {
                    return Err(replaced());
                }
                Err(error) => return Err(error),
            };
            if next() >= start + PROGRESS {
                retries.note_progress();
            } else if is_answered && next() < end {
                retries.pause(io::Error::other("the reply was cut short")).await?;
            }
        }
        Ok(())
    }

    /// Whether the version that has been seen has the bytes up to `end`.
    fn reached(&self, end: u64) -> bool {
        self.seen.get().is_some_and(|&(_, size)| end <= size)
    }

    fn check(&self, found: &ObjectMeta, end: u64) -> io::Result<()> {
        let (tag, size) = self.seen.get_or_init(|| (found.e_tag.clone(), found.size));
        if (tag, *size) != (&found.e_tag, found.size) {
            return Err(replaced());
        }
        if end > *size || self.expected_size.is_some_and(|expected| expected != *size) {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(())
    }
}

impl<F: FnMut(&[u8])> Delivery<F> {
    /// Hands on those of `bytes`, which lie at `position`, that no twin has brought yet.
    fn offer(&mut self, position: u64, bytes: &[u8]) {
        let new = bytes.get((self.next - position) as usize..).unwrap_or_default();
        (self.accept)(new);
        self.next += new.len() as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn twins_that_overtake_each_other_deliver_each_byte_once() {
        let data: Vec<u8> = (0..20).collect();
        let mut delivered = Vec::new();
        let accept = |bytes: &[u8]| delivered.extend_from_slice(bytes);
        let mut delivery = Delivery { next: 2, accept };
        for range in [2..5, 5..9, 5..7, 7..12, 9..10, 10..12, 12..20, 12..13] {
            delivery.offer(range.start as u64, &data[range]);
        }
        assert_eq!(delivered, data[2..]);
    }
}
