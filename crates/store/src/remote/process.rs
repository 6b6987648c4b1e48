//! The threads and connections of this process. They start with its first request, and a forked
//! child starts its own.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::JoinHandle;

use super::client::Client;
use super::settings::Settings;
use crate::Stop;
use crate::sync::{Mutex, ProcessLocal};

/// How often a waiting thread looks whether it should stop.
const POLL: Duration = Duration::from_millis(25);
/// A request that is told to stop gets this long to end by itself, so that its outcome is known.
pub(super) const GRACE: Duration = Duration::from_secs(1);
const MOST_CLIENTS: usize = 16;
const MOST_THREADS: usize = 32;

static CURRENT: ProcessLocal<Process> = ProcessLocal::new();

#[derive(Default)]
pub(crate) struct Process {
    runtime: Mutex<Option<Runtime>>,
    /// The most recently used is last.
    clients: Mutex<Vec<(Arc<Settings>, Arc<Client>)>>,
}

impl Process {
    pub fn current() -> &'static Self {
        CURRENT.get()
    }

    pub fn runtime(&self) -> io::Result<Handle> {
        let mut slot = self.runtime.lock();
        if let Some(runtime) = &*slot {
            return Ok(runtime.handle().clone());
        }
        let threads = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(threads).thread_name("sk-network").enable_io().enable_time();
        Ok(slot.insert(builder.build()?).handle().clone())
    }

    /// Runs `work` on the network's threads.
    pub(super) fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = io::Result<T>> + Send + 'static,
    ) -> io::Result<Task<T>> {
        Ok(Task(Some(self.runtime()?.spawn(work))))
    }

    /// Calls with equal settings share connections and tokens.
    pub(super) fn client(&self, settings: &Arc<Settings>) -> io::Result<Arc<Client>> {
        let mut clients = self.clients.lock();
        let same = |(known, _): &(Arc<_>, _)| Arc::ptr_eq(known, settings) || known == settings;
        let client = match clients.iter().rposition(same) {
            Some(position) => clients.remove(position).1,
            None => Arc::new(Client::new(settings)?),
        };
        if clients.len() == MOST_CLIENTS {
            clients.remove(0);
        }
        clients.push((Arc::clone(settings), Arc::clone(&client)));
        Ok(client)
    }
}

/// Requests in the background, and a future of their outcome. Dropping this gives them up.
pub(super) struct Task<T>(Option<JoinHandle<io::Result<T>>>);

impl<T> Task<T> {
    pub fn has_ended(&self) -> bool {
        self.0.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Gives the task up unless it ends by `deadline`, and waits until it is gone.
    pub async fn stop_at(mut self, deadline: Instant) -> io::Result<T> {
        if let Ok(outcome) = tokio::time::timeout_at(deadline.into(), &mut self).await {
            return outcome;
        }
        self.0.iter().for_each(JoinHandle::abort);
        self.await
    }
}

impl<T> Future for Task<T> {
    type Output = io::Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(handle) = &mut self.0 else {
            return Poll::Ready(Err(io::Error::other("its request has ended already")));
        };
        let outcome = ready!(Pin::new(handle).poll(context));
        self.0 = None;
        Poll::Ready(outcome.map_err(io::Error::other)?)
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.iter().for_each(JoinHandle::abort);
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Runs `work` on this thread until it ends or [`Stop`] says so. Unlike the runtime's own
/// `block_on`, this may be called from a task of another runtime.
pub(crate) fn wait<T, E: From<io::Error>>(
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    Stop::check()?;
    let runtime = Process::current().runtime()?;
    let _context = runtime.enter();
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut work = pin!(tokio::task::unconstrained(work));
    let mut stopped = None;
    loop {
        if let Poll::Ready(result) = work.as_mut().poll(&mut Context::from_waker(&waker)) {
            return result;
        }
        if let Err(error) = Stop::check()
            && stopped.get_or_insert_with(Instant::now).elapsed() > GRACE
        {
            return Err(error.into());
        }
        thread::park_timeout(POLL);
    }
}
