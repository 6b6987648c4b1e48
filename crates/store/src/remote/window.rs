//! Finds how many large transfers keep a link busy, in one direction.
//!
//! Where each connection is slow and the link is fast, twice the transfers move twice the bytes. So
//! while transfers wait for room, the window measures the throughput, doubles, and measures again.
//! It keeps the new size if that paid. Otherwise it goes back, and waits longer before the next trial.
//! It counts bytes as they move, since a transfer can take longer than all trials together.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::sync::Mutex;

/// The length of one measurement. A new connection needs some of it to get going.
const INTERVAL: Duration = Duration::from_millis(400);
/// A window of twice the size must raise the throughput by this factor.
const LEAST_GAIN: f64 = 1.25;
/// The most intervals between two trials.
const LONGEST_REST: u32 = 64;
/// A window that has not been used for this long is halved, since the link may have changed.
const MEMORY: Duration = Duration::from_secs(30);

pub(super) struct Window {
    /// All bytes that have moved in this direction.
    moved: AtomicU64,
    /// The window grows only while each transfer moves this many bytes a second.
    least_rate: f64,
    state: Mutex<State>,
    /// Transfers queue here, so that they start in order.
    queue: tokio::sync::Mutex<()>,
    has_room: Notify,
}

struct State {
    search: Search,
    in_flight: usize,
    /// When the current interval began, and the bytes moved until then.
    interval: (Instant, u64),
    /// The same for when the window last grew, or was last empty.
    epoch: (Instant, u64),
    last_used: Instant,
}

/// A transfer's place in a window.
pub(super) struct Ticket(Arc<Window>);

impl Window {
    pub fn new(first: usize, most: usize, least_rate: f64) -> Arc<Self> {
        let now = Instant::now();
        let search = Search::new(first, most);
        Arc::new(Self {
            moved: AtomicU64::new(0),
            least_rate,
            state: Mutex::new(State {
                search,
                in_flight: 0,
                interval: (now, 0),
                epoch: (now, 0),
                last_used: now,
            }),
            queue: tokio::sync::Mutex::default(),
            has_room: Notify::new(),
        })
    }

    pub fn note_moved(&self, bytes: usize) {
        self.moved.fetch_add(bytes as u64, Relaxed);
    }

    /// After a sign that the link or the service has too much to do.
    pub fn shrink(&self) {
        self.state.lock().search.shrink();
    }

    /// Waits until one more transfer may start.
    pub async fn enter(self: &Arc<Self>) -> Ticket {
        let _first_in_line = self.queue.lock().await;
        while let Some(pause) = self.try_enter() {
            let _ = tokio::time::timeout(pause, self.has_room.notified()).await;
        }
        Ticket(Arc::clone(self))
    }

    /// Takes a place, or else returns the time until the window may grow.
    fn try_enter(&self) -> Option<Duration> {
        let state = &mut *self.state.lock();
        let now = Instant::now();
        let unused = now - std::mem::replace(&mut state.last_used, now);
        let moved = self.moved.load(Relaxed);
        let rate_since =
            |(then, before): (Instant, u64)| (moved - before) as f64 / (now - then).as_secs_f64();
        if state.in_flight == 0 {
            state.epoch = (now, moved);
            if unused > MEMORY {
                state.search.shrink();
            }
        }
        let length = now - state.interval.0;
        let size = state.search.size;
        // Only a full window says anything about the link.
        if state.in_flight >= size && length >= INTERVAL {
            let is_brisk = rate_since(state.epoch) >= self.least_rate * state.in_flight as f64;
            let may_grow = is_brisk && length < 2 * INTERVAL;
            state.search.advance(rate_since(state.interval), state.in_flight, may_grow);
            state.interval = (now, moved);
            if state.search.size > size.max(state.in_flight) {
                state.epoch = (now, moved);
            }
        }
        if state.in_flight >= state.search.size {
            return Some(INTERVAL.saturating_sub(now - state.interval.0));
        }
        state.in_flight += 1;
        None
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.in_flight -= 1;
        state.last_used = Instant::now();
        self.0.has_room.notify_one();
    }
}

/// The search for the best size, one interval at a time.
struct Search {
    size: usize,
    least: usize,
    most: usize,
    phase: Phase,
    /// Intervals to rest after the next trial that fails.
    rest: u32,
    /// The throughput that the last trial failed to beat.
    unbeaten: Option<f64>,
}

#[derive(Clone, Copy)]
enum Phase {
    /// For this many more intervals.
    Resting(u32),
    Measuring,
    /// The window has just grown from `size`, at which it had this throughput.
    Trying {
        size: usize,
        throughput: f64,
    },
}

impl Search {
    fn new(first: usize, most: usize) -> Self {
        let size = first.min(most);
        Self { size, least: size, most, phase: Phase::Resting(1), rest: 1, unbeaten: None }
    }

    fn shrink(&mut self) {
        self.size = (self.size / 2).max(self.least);
        self.phase = Phase::Resting(1);
        self.rest = 1;
        self.unbeaten = None;
    }

    /// The factor by which growing from `size` must pay. The last step may be less than a doubling.
    fn least_gain(&self, size: usize) -> f64 {
        1.0 + (LEAST_GAIN - 1.0) * (self.size - size) as f64 / size as f64
    }

    /// Ends an interval.
    fn advance(&mut self, throughput: f64, in_flight: usize, may_grow: bool) {
        // The transfers of a failed trial run on. If the throughput changes meanwhile, the trial was
        // judged too early: they were slow to start, or sockets had yet to fill their buffers.
        let differs = |other: f64| throughput.max(other) > throughput.min(other) * LEAST_GAIN;
        if matches!(self.phase, Phase::Measuring)
            && in_flight > self.size
            && self.unbeaten.take_if(|unbeaten| may_grow && differs(*unbeaten)).is_some()
        {
            self.size = in_flight;
            self.rest = 1;
        }
        self.phase = match self.phase {
            Phase::Resting(left @ 2..) => Phase::Resting(left - 1),
            Phase::Measuring if may_grow && in_flight == self.size && self.size < self.most => {
                let size = self.size;
                self.size = (2 * size).min(self.most);
                Phase::Trying { size, throughput }
            }
            Phase::Resting(_) | Phase::Measuring => Phase::Measuring,
            Phase::Trying { size, throughput: before }
                if throughput > before * self.least_gain(size) =>
            {
                self.rest = 1;
                Phase::Measuring
            }
            Phase::Trying { size, throughput: before } => {
                let rest = self.rest;
                self.unbeaten = Some(before);
                self.size = size;
                self.rest = (2 * rest).min(LONGEST_REST);
                Phase::Resting(rest)
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    /// The size in each of 200 intervals, on a link that `connections` of them fill.
    fn sizes(search: &mut Search, connections: usize) -> Vec<usize> {
        let interval = |_| {
            search.advance(search.size.min(connections) as f64, search.size, true);
            search.size
        };
        (0..200).map(interval).collect()
    }

    #[test]
    fn the_window_doubles_for_as_long_as_that_pays() {
        let sizes = sizes(&mut Search::new(32, 512), usize::MAX);
        assert_eq!(sizes[..8], [32, 64, 64, 128, 128, 256, 256, 512]);
        assert!(sizes[8..].iter().all(|&size| size == 512));
    }

    #[test]
    fn on_a_full_link_a_larger_window_is_tried_ever_more_rarely() {
        for (connections, best) in [(0, 32), (10, 32), (100, 128)] {
            let sizes = sizes(&mut Search::new(32, 512), connections);
            let trials = sizes[100..].iter().filter(|&&size| size != best).count();
            assert_eq!(sizes.iter().max(), Some(&(2 * best)));
            assert!((1..=2).contains(&trials), "{sizes:?}");
        }
    }

    #[test]
    fn the_window_follows_a_link_that_gets_faster_and_shrinks_when_told() {
        let mut search = Search::new(32, 300);
        sizes(&mut search, 10);
        assert_eq!(sizes(&mut search, 1000).last(), Some(&300));
        let shrunk = [(); 5].map(|()| {
            search.shrink();
            search.size
        });
        assert_eq!(shrunk, [150, 75, 37, 32, 32]);
    }

    #[test]
    fn a_failed_trial_is_void_if_the_throughput_changes_while_its_transfers_run() {
        for (later, size) in [(100.0, 32), (200.0, 128), (10.0, 128)] {
            let mut search = Search::new(32, 512);
            for (throughput, in_flight) in
                [(100.0, 32), (100.0, 32), (100.0, 64), (later, 64), (later, 64)]
            {
                search.advance(throughput, in_flight, true);
            }
            assert_eq!(search.size, size);
        }
    }

    #[test]
    fn a_window_with_room_to_spare_does_not_grow() {
        let mut search = Search::new(32, 512);
        (1..20).for_each(|step| search.advance(f64::from(1 << step), 32, false));
        assert_eq!(search.size, 32);
    }

    #[tokio::test]
    async fn a_transfer_waits_for_a_place() {
        let window = Window::new(64, 2, 0.0);
        let mut tickets = vec![window.enter().await, window.enter().await];
        assert!(window.enter().now_or_never().is_none());
        tickets.pop();
        assert!(window.enter().now_or_never().is_some());
    }
}
