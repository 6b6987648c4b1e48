//! Sends a request again, with backoff, for a bounded time.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tracing::{debug, info};

use super::client::{Client, Connection};
use super::failure::{Class, Effect, Failure, NeedsOptions, is_throttled, is_wrong_region};
use super::process::Process;
use super::settings::Settings;
use super::throttle::{Outcome, backoff};
use super::transport::{Exchange, Watchdog};
use crate::Stop;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// The timeout for a server that has never answered, for an unexpected reply, and for clean-up.
const SHORT_TIMEOUT: Duration = Duration::from_secs(5);
/// The timeout for clean-up on a server where clean-up has just failed.
const LAST_TIMEOUT: Duration = Duration::from_secs(1);
/// A throttled request gets at least this many tries within its timeout.
const FEWEST_TRIES: u32 = 8;
/// While other requests succeed, a throttled one is tried for up to this many timeouts.
const MOST_TIMEOUTS: u32 = 10;

/// One bucket, as one operation uses it. It holds no connection, so it survives a fork.
pub(super) struct Bucket {
    pub settings: Arc<Settings>,
    /// Whether deletions must be sent one by one.
    pub refuses_batches: AtomicBool,
    seems_down: AtomicBool,
    has_writes_in_doubt: AtomicBool,
}

impl Bucket {
    pub fn new(settings: Settings) -> Self {
        let (refuses_batches, seems_down, has_writes_in_doubt) = Default::default();
        Self { settings: Arc::new(settings), refuses_batches, seems_down, has_writes_in_doubt }
    }

    pub fn retries(&self) -> Retries<'_> {
        let Settings { retry_timeout, stall_timeout, .. } = *self.settings;
        let is_brief = Stop::is_brief();
        let most = match (is_brief, self.seems_down.load(Relaxed)) {
            (false, _) => Duration::MAX,
            (true, false) => SHORT_TIMEOUT,
            (true, true) => LAST_TIMEOUT,
        };
        Retries {
            bucket: self,
            timeout: retry_timeout.min(most),
            stall_timeout: stall_timeout.min(most),
            is_brief,
            creates_object: false,
            began: Instant::now(),
            failures: 0,
            is_in_doubt: false,
            last: Exchange::default(),
        }
    }

    /// For a request that creates an object. The bucket remembers if an attempt may still land.
    pub fn retries_of_write(&self) -> Retries<'_> {
        let mut retries = self.retries();
        retries.creates_object = true;
        retries
    }

    pub fn client(&self) -> io::Result<Arc<Client>> {
        Process::current().client(&self.settings)
    }

    pub fn has_writes_in_doubt(&self) -> bool {
        self.has_writes_in_doubt.load(Relaxed)
    }

    /// For a request that does no harm if it takes effect twice.
    pub async fn request<T, F>(&self, send: impl Fn(Arc<Connection>) -> F) -> io::Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        self.retries().until_done(send).await
    }
}

/// The attempts at one request.
pub(super) struct Retries<'a> {
    bucket: &'a Bucket,
    timeout: Duration,
    /// How long an attempt may go without moving a byte.
    stall_timeout: Duration,
    is_brief: bool,
    creates_object: bool,
    began: Instant,
    failures: u32,
    /// Whether an attempt that did not succeed may have taken effect, or may yet.
    pub is_in_doubt: bool,
    pub last: Exchange,
}

impl Drop for Retries<'_> {
    fn drop(&mut self) {
        self.bucket.has_writes_in_doubt.fetch_or(self.creates_object && self.is_in_doubt, Relaxed);
    }
}

impl Retries<'_> {
    pub async fn until_done<T, F>(&mut self, send: impl Fn(Arc<Connection>) -> F) -> io::Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        loop {
            if let Some(value) = self.attempt(&send).await? {
                return Ok(value);
            }
        }
    }

    /// Sends one request. `None` means that it failed, and that now is the time to try again.
    pub async fn attempt<T, F>(
        &mut self,
        send: impl FnOnce(Arc<Connection>) -> F,
    ) -> io::Result<Option<T>>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        Stop::check()?;
        let settings = &self.bucket.settings;
        let client = self.bucket.client()?;
        // Clean-up has only a few seconds, and cannot wait its turn.
        let slot = if self.is_brief { None } else { Some(client.throttle.admit().await) };
        Stop::check()?;
        let connection = client.connection();
        let mut has_logged_in = false;
        let work = async {
            if !settings.is_anonymous() {
                connection.log_in(settings).await?;
            }
            has_logged_in = true;
            send(Arc::clone(&connection)).await
        };
        // Should this future be dropped midway, the doubt remains.
        let was_in_doubt = std::mem::replace(&mut self.is_in_doubt, true);
        let (outcome, exchange) = Watchdog::run(
            work,
            self.stall_timeout,
            &client.uploads.window,
            &client.downloads.window,
        )
        .await;
        self.is_in_doubt = was_in_doubt;
        self.last = exchange;
        if has_logged_in && self.last.status.is_some() {
            client.has_answered.store(true, Relaxed);
        }
        // The slot is free again from here on, whatever the outcome.
        if let Some(slot) = slot.filter(|_| has_logged_in) {
            if is_throttled(&self.last) {
                slot.report(Outcome::Throttled(self.timeout / FEWEST_TRIES));
            } else if matches!(outcome, Some(Ok(_))) {
                slot.report(Outcome::Served);
            }
        }
        let has_stalled = outcome.is_none();
        if has_stalled || is_throttled(&self.last) {
            client.uploads.window.shrink();
            client.downloads.window.shrink();
        }
        let failure = match outcome {
            Some(Ok(value)) => {
                self.bucket.seems_down.store(false, Relaxed);
                return Ok(Some(value));
            }
            Some(Err(error)) if has_logged_in => Failure::of_request(settings, &error, &self.last),
            Some(Err(error)) => Failure::of_login(settings, &error, &self.last),
            None => {
                let failure = Failure::stalled(&self.last, self.stall_timeout);
                // The server may have been at work, on a large copy for one.
                self.stall_timeout =
                    (self.stall_timeout * 2).min(self.timeout.max(self.stall_timeout));
                failure
            }
        };
        self.is_in_doubt |= failure.effect == Effect::InDoubt;
        if let Some(region) = self.last.region.as_ref().filter(|_| is_wrong_region(&self.last))
            && client.redirect(region, &connection, settings)?
        {
            return Ok(None);
        }
        let timeout = match failure.class {
            Class::Permanent => return Err(failure.error),
            // On a slow link a first attempt can be under way for longer than the whole timeout.
            Class::Transient if self.failures == 0 && !has_stalled && !self.is_brief => {
                self.note_progress();
                self.timeout
            }
            Class::Transient if is_throttled(&self.last) && !self.is_brief => {
                self.patience(client.throttle.last_success())
            }
            Class::Transient => self.timeout,
            Class::Unreachable if client.has_answered.load(Relaxed) => self.timeout,
            Class::Unreachable | Class::Unclear => self.timeout.min(SHORT_TIMEOUT),
        };
        self.pause_within(timeout, failure.error).await.map(|()| None)
    }

    /// The timeout of a throttled request. It runs from the last success of any other, which shows
    /// that the service is only busy.
    fn patience(&self, last_success: Option<Instant>) -> Duration {
        let extra = last_success.map(|success| success.saturating_duration_since(self.began));
        let most = self.timeout.saturating_mul(MOST_TIMEOUTS);
        self.timeout.saturating_add(extra.unwrap_or_default()).min(most)
    }

    /// Waits before the next attempt, or fails with `error` if the time is up.
    pub async fn pause(&mut self, error: io::Error) -> io::Result<()> {
        self.pause_within(self.timeout, error).await
    }

    /// Like [`pause`](Self::pause), after a reply that makes no sense.
    pub async fn pause_briefly(&mut self, error: io::Error) -> io::Result<()> {
        self.pause_within(self.timeout.min(SHORT_TIMEOUT), error).await
    }

    /// Starts the clock again, after an attempt that got some way.
    pub fn note_progress(&mut self) {
        self.began = Instant::now();
        self.failures = 0;
    }

    async fn pause_within(&mut self, timeout: Duration, error: io::Error) -> io::Result<()> {
        let spent = self.began.elapsed();
        let number = self.failures + 1;
        let settings = &self.bucket.settings;
        if spent >= timeout {
            self.bucket.seems_down.fetch_or(self.is_brief, Relaxed);
            let seconds = spent.as_secs_f64();
            let message = format!("{error}. Gave up on try {number}, after {seconds:.1} s");
            info!("{settings}: {message}");
            return Err(match NeedsOptions::caused(&error) {
                true => io::Error::new(error.kind(), NeedsOptions(message)),
                false => io::Error::new(error.kind(), message),
            });
        }
        let longest = match is_throttled(&self.last) {
            true => LONGEST_PAUSE.min(self.timeout / FEWEST_TRIES),
            false => LONGEST_PAUSE,
        };
        let pause = backoff(FIRST_PAUSE, self.failures, longest);
        let pause = pause.max(self.last.retry_after.unwrap_or_default());
        let pause = pause.min(timeout - spent);
        if is_throttled(&self.last) {
            info!("{settings}: throttled on try {number}, so waiting {pause:.2?}: {error}");
        } else {
            debug!("{settings}: try {number} failed, so trying again in {pause:.2?}: {error}");
        }
        self.failures = number;
        tokio::time::sleep(pause).await;
        Ok(())
    }
}
