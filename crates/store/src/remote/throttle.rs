//! Makes all of a process's requests to one service back off together when it is throttled.
//!
//! As in TCP, a refusal halves the requests that may be in flight, and successes raise that limit
//! again. Each refusal in a row also doubles a pause in which none starts.

use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::sync::Mutex;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// This many successes allow one more request in flight.
const SUCCESSES_PER_SLOT: usize = 4;
/// After this long with no refusal, the limit is lifted.
const MEMORY: Duration = Duration::from_secs(30);

/// How a request ended, as far as the service's load goes.
#[derive(Clone, Copy)]
pub(super) enum Outcome {
    Served,
    /// The service asked for fewer requests. The pause for that is at most this long.
    Throttled(Duration),
}

pub(super) struct Throttle {
    /// The limit on requests in flight while the service does not throttle.
    most: usize,
    state: Mutex<State>,
    /// Requests queue here, so that they start in order and none starves.
    queue: tokio::sync::Mutex<()>,
    has_room: Notify,
}

#[derive(Default)]
struct State {
    in_flight: usize,
    /// Set while the service is throttling.
    limit: Option<Limit>,
    /// How often the limit has been cut. Requests that were in flight together cut it only once.
    cuts: u64,
    last_success: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Limit {
    slots: usize,
    successes: usize,
    cuts_in_a_row: u32,
    resume_at: Instant,
}

/// A request in flight.
pub(super) struct Slot<'a> {
    throttle: &'a Throttle,
    cuts_before: u64,
}

impl Throttle {
    pub fn new(most: usize) -> Self {
        let (state, queue, has_room) = Default::default();
        Self { most, state, queue, has_room }
    }

    /// Waits until one more request may start.
    pub async fn admit(&self) -> Slot<'_> {
        let _first_in_line = self.queue.lock().await;
        loop {
            let (resume_at, now) = {
                let mut state = self.state.lock();
                let now = Instant::now();
                state.limit.take_if(|limit| now > limit.resume_at + MEMORY);
                match state.limit {
                    Some(limit) if now < limit.resume_at || state.in_flight >= limit.slots => {
                        (limit.resume_at, now)
                    }
                    _ if state.in_flight >= self.most => (now, now),
                    _ => {
                        state.in_flight += 1;
                        return Slot { throttle: self, cuts_before: state.cuts };
                    }
                }
            };
            if now < resume_at {
                tokio::time::sleep(resume_at - now).await;
            } else {
                self.has_room.notified().await;
            }
        }
    }

    /// Whether requests are slow because they wait here, so that more of them would not help.
    pub fn is_holding_back(&self) -> bool {
        let state = self.state.lock();
        let now = Instant::now();
        let holds = |limit: Limit| now < limit.resume_at || state.in_flight >= limit.slots;
        state.in_flight >= self.most || state.limit.is_some_and(holds)
    }

    /// When the service last carried out a request of this process.
    pub fn last_success(&self) -> Option<Instant> {
        self.state.lock().last_success
    }
}

impl Slot<'_> {
    pub fn report(self, outcome: Outcome) {
        let state = &mut *self.throttle.state.lock();
        match outcome {
            Outcome::Served => {
                state.last_success = Some(Instant::now());
                if let Some(limit) = &mut state.limit {
                    limit.successes += 1;
                    limit.slots += limit.successes / SUCCESSES_PER_SLOT;
                    limit.successes %= SUCCESSES_PER_SLOT;
                    limit.cuts_in_a_row = 0;
                }
            }
            Outcome::Throttled(longest) if self.cuts_before == state.cuts => {
                let earlier = state.limit.map_or(0, |limit| limit.cuts_in_a_row);
                let pause = backoff(FIRST_PAUSE, earlier, LONGEST_PAUSE.min(longest));
                state.cuts += 1;
                state.limit = Some(Limit {
                    slots: (state.in_flight / 2).max(1),
                    successes: 0,
                    cuts_in_a_row: earlier + 1,
                    resume_at: Instant::now() + pause,
                });
            }
            Outcome::Throttled(_) => {}
        }
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.throttle.state.lock().in_flight -= 1;
        self.throttle.has_room.notify_one();
    }
}

/// A pause that doubles with each earlier failure, from `first` up to `longest`.
pub(super) fn backoff(first: Duration, earlier_failures: u32, longest: Duration) -> Duration {
    // Processes that were throttled together must not come back together.
    let share = 0.5 + f64::from(getrandom::u32().unwrap_or(0) % 512) / 1024.0;
    (first * (1 << earlier_failures.min(16))).min(longest).mul_f64(share)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const NO_PAUSE: Outcome = Outcome::Throttled(Duration::ZERO);

    /// As many slots as there are now, up to 100.
    fn fill(throttle: &Throttle) -> Vec<Slot<'_>> {
        let admit = || tokio::task::unconstrained(throttle.admit()).now_or_never();
        std::iter::from_fn(admit).take(100).collect()
    }

    #[tokio::test]
    async fn requests_that_are_refused_together_halve_the_limit_once_and_successes_restore_it() {
        let throttle = Throttle::new(512);
        let mut limits = Vec::new();
        for outcome in [[NO_PAUSE; 8], [Outcome::Served; 8], [Outcome::Served; 8]].concat() {
            let slots = fill(&throttle);
            limits.push(slots.len());
            slots.into_iter().for_each(|slot| slot.report(outcome));
        }
        assert_eq!(limits[..9], [100, 50, 25, 12, 6, 3, 1, 1, 1]);
        assert!(limits[8..].is_sorted() && limits[23] >= 16, "{limits:?}");
    }

    #[tokio::test]
    async fn no_more_requests_start_than_there_may_be_connections() {
        let throttle = Throttle::new(5);
        let mut slots = fill(&throttle);
        assert!(slots.len() == 5 && throttle.is_holding_back());
        slots.pop();
        assert!(!throttle.is_holding_back());
    }

    #[tokio::test]
    async fn a_refusal_pauses_every_request() {
        let throttle = Throttle::new(512);
        let began = Instant::now();
        throttle.admit().await.report(Outcome::Throttled(Duration::MAX));
        throttle.admit().await;
        assert!(began.elapsed() >= FIRST_PAUSE / 2);
    }
}
