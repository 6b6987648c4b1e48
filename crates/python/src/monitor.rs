//! Long calls that let go of the GIL, and still notice Ctrl-C.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use shardkeep::engine;
use shardkeep::engine::store::sync::Mutex;

use crate::errors::raise;
use crate::logging;

/// How often a long call takes the GIL: to run signal handlers, and to free finished arrays.
pub const POLL: Duration = Duration::from_millis(50);

#[pyclass(frozen, module = "shardkeep._engine")]
pub struct Monitor(pub Arc<engine::Monitor>);

#[pymethods]
impl Monitor {
    #[new]
    fn new() -> Self {
        Self(Arc::default())
    }

    fn progress(&self) -> (u64, u64) {
        self.0.progress()
    }

    fn cancel(&self) {
        self.0.cancel();
    }

    fn send_to_background(&self) {
        self.0.send_to_background();
    }

    fn should_yield(&self) -> bool {
        self.0.should_yield()
    }
}

/// It lasts until its `with` block ends, or else until it is freed.
#[pyclass(frozen, module = "shardkeep._engine")]
pub struct Urgency(Mutex<Option<engine::Urgency>>);

#[pymethods]
impl Urgency {
    #[new]
    fn new() -> Self {
        Self(Mutex::new(Some(engine::Urgency::begin())))
    }

    fn __enter__(&self) {}

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.0.lock().take();
    }
}

/// Runs `work` on another thread. If a signal handler raises, cancels it through `monitor`.
pub fn interruptible<T: Send>(
    py: Python<'_>,
    monitor: &engine::Monitor,
    work: impl FnOnce() -> shardkeep::Result<T> + Send,
) -> PyResult<T> {
    polling(py, monitor, work, || {})
}

/// As [`interruptible`], and calls `tend` with the GIL now and then, and once `work` has ended.
pub fn polling<T: Send>(
    py: Python<'_>,
    monitor: &engine::Monitor,
    work: impl FnOnce() -> shardkeep::Result<T> + Send,
    tend: impl Fn(),
) -> PyResult<T> {
    logging::forward(py)?;
    thread::scope(|scope| {
        let (running, ended) = mpsc::channel::<()>();
        let ended = Mutex::new(ended);
        let worker =
            thread::Builder::new().name("sk-engine".into()).spawn_scoped(scope, move || {
                let _running = running;
                monitor.watching(work)
            })?;
        let mut interruption = Ok(());
        while py.detach(|| ended.lock().recv_timeout(POLL)) == Err(mpsc::RecvTimeoutError::Timeout)
        {
            tend();
            interruption =
                interruption.and_then(|()| py.check_signals()).and_then(|()| logging::forward(py));
            if interruption.is_err() {
                monitor.cancel();
            }
        }
        let result =
            py.detach(|| worker.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        tend();
        interruption.and_then(|()| logging::forward(py)).and_then(|()| result.map_err(raise))
    })
}

/// For a call that has no monitor, but may wait on an object store.
pub fn waiting<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> shardkeep::Result<T> + Send,
) -> PyResult<T> {
    interruptible(py, &engine::Monitor::default(), work)
}
