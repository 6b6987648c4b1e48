//! Sends a transfer a second time if it is far slower than its peers, and takes the first to end.
//!
//! The loser is cut off, but what it has sent may reach the server at any later time. So only reads
//! and parts get such a twin. Neither can change an object: a part counts only once a completion
//! names it. A whole PUT gets none, with or without a condition, since it could arrive after its
//! object has been deleted. Nor does a deletion, which could arrive after its name is in use again.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use crate::sync::Mutex;

/// How often a transfer is compared with its peers.
const CHECK: Duration = Duration::from_millis(250);
const FEWEST_PEERS: usize = 8;
const MOST_PEERS: usize = 128;
/// A straggler has taken this many times as long as nine tenths of its peers did, and `SLACK` more.
const SLOWNESS: f64 = 1.5;
const SLACK: Duration = Duration::from_secs(1);
/// This many transfers pay for one twin.
const PRICE: u32 = 16;
const MOST_SAVINGS: u32 = 32 * PRICE;
/// A twin can be unlucky too.
pub(super) const MOST_TWINS: usize = 2;

/// The recent transfers in one direction, and the budget for twins.
pub(super) struct Stragglers(Mutex<State>);

struct State {
    /// The bytes of each, and how long it took.
    peers: VecDeque<(u64, Duration)>,
    savings: u32,
}

impl Default for Stragglers {
    fn default() -> Self {
        Self(Mutex::new(State { peers: VecDeque::new(), savings: PRICE }))
    }
}

impl Stragglers {
    /// Runs the transfer of `bytes` that `send` makes, and a twin if it is due and `allows_twin`.
    pub async fn race<T, F>(
        &self,
        bytes: u64,
        mut allows_twin: impl FnMut() -> bool,
        send: impl Fn() -> F,
    ) -> io::Result<T>
    where
        F: Future<Output = io::Result<T>>,
    {
        self.0.lock().earn();
        let start = |number: usize| send().map(move |outcome| (number, outcome));
        let began = Instant::now();
        let mut running = FuturesUnordered::from_iter([start(0)]);
        let mut last_start = began;
        let mut twins = 0;
        loop {
            match tokio::time::timeout(CHECK, running.next()).await {
                Ok(Some((number, Ok(value)))) => {
                    if number == 0 {
                        self.0.lock().note_peer(bytes, began.elapsed());
                    }
                    return Ok(value);
                }
                Ok(Some((_, Err(error)))) if running.is_empty() => return Err(error),
                Ok(_) => {}
                Err(_) => {
                    let mut state = self.0.lock();
                    let is_due = twins < MOST_TWINS && state.is_due(bytes, last_start.elapsed());
                    if is_due && allows_twin() {
                        state.savings -= PRICE;
                        twins += 1;
                        last_start = Instant::now();
                        running.push(start(twins));
                    }
                }
            }
        }
    }
}

impl State {
    fn earn(&mut self) {
        self.savings = (self.savings + 1).min(MOST_SAVINGS);
    }

    fn note_peer(&mut self, bytes: u64, took: Duration) {
        if self.peers.len() == MOST_PEERS {
            self.peers.pop_front();
        }
        self.peers.push_back((bytes, took));
    }

    /// Whether a transfer that has taken `age` so far is a straggler, and the budget has a twin.
    fn is_due(&self, bytes: u64, age: Duration) -> bool {
        if age < SLACK || self.savings < PRICE {
            return false;
        }
        // A much smaller transfer says little, since its time is mostly latency.
        let alike = self.peers.iter().filter(|&&(size, _)| size >= bytes / 2);
        let scaled = |&(size, took): &(u64, Duration)| {
            took.mul_f64((bytes as f64 / size.max(1) as f64).max(1.0))
        };
        let mut times: Vec<_> = alike.map(scaled).collect();
        times.sort_unstable();
        times.len() >= FEWEST_PEERS && age > times[times.len() * 9 / 10].mul_f64(SLOWNESS) + SLACK
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    fn with_peers(count: usize, bytes: u64, seconds: u64) -> Stragglers {
        let stragglers = Stragglers::default();
        (0..count).for_each(|_| stragglers.0.lock().note_peer(bytes, Duration::from_secs(seconds)));
        stragglers
    }

    #[test]
    fn a_straggler_is_far_slower_than_enough_peers_of_its_size() {
        let is_due = |peers, bytes, age| {
            with_peers(peers, 1000, 10).0.lock().is_due(bytes, Duration::from_secs(age))
        };
        assert!(is_due(8, 1000, 17) && is_due(8, 10, 17) && is_due(8, 2000, 32));
        assert!(!is_due(8, 1000, 15) && !is_due(8, 10, 15) && !is_due(8, 2000, 30));
        assert!(!is_due(7, 1000, 9999) && !is_due(8, 3000, 9999));
    }

    #[tokio::test]
    async fn twins_win_for_as_long_as_the_budget_lasts() {
        let stragglers = with_peers(8, 1000, 0);
        let twins = AtomicUsize::new(0);
        let transfer = async |_| {
            let sent = AtomicUsize::new(0);
            let send = async || {
                match sent.fetch_add(1, Relaxed) {
                    0 => tokio::time::sleep(SLACK + 4 * CHECK).await,
                    _ => drop(twins.fetch_add(1, Relaxed)),
                }
                Ok(())
            };
            stragglers.race(1000, || true, send).await.unwrap();
        };
        (0..64).map(transfer).collect::<FuturesUnordered<_>>().count().await;
        assert!((1..=1 + 64 / 16).contains(&twins.into_inner()));
    }
}
