//! Reads the files that another host serves.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::{Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use shardkeep_array::Buffer;

use super::{LARGEST_RANGE, connections};
use crate::remote::process::wait;
use crate::{Capabilities, ReadStore, Reader, Stop, Tuning};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// The pauses between the attempts at one request.
const PAUSES: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(200)];

struct Host {
    address: SocketAddr,
    token: String,
    /// Why it did not answer. Later requests then fail at once, and their callers turn elsewhere.
    outage: OnceLock<String>,
}

/// A folder of a [`PeerServer`](super::PeerServer). Its files cannot be listed.
#[derive(Clone)]
pub struct PeerStore {
    host: Arc<Host>,
    /// Empty, or starts with a slash.
    path: String,
}

impl PeerStore {
    pub fn new(address: SocketAddr, token: &str) -> Self {
        let host = Host { address, token: token.into(), outage: OnceLock::new() };
        Self { host: Arc::new(host), path: String::new() }
    }

    fn join(&self, name: &str) -> Self {
        Self { host: Arc::clone(&self.host), path: format!("{}/{name}", self.path) }
    }

    /// Repeats `attempt` for as long as the connection is at fault or cannot be opened, and a few
    /// times at most.
    fn retrying<T>(&self, mut attempt: impl AsyncFnMut() -> io::Result<T>) -> io::Result<T> {
        let mut pauses = PAUSES.into_iter();
        loop {
            if let Some(outage) = self.host.outage.get() {
                return Err(io::Error::new(ErrorKind::HostUnreachable, outage.clone()));
            }
            let outcome = wait(async {
                let timed = tokio::time::timeout(REQUEST_TIMEOUT, attempt()).await;
                timed.unwrap_or_else(|elapsed| Err(broken(&elapsed)))
            });
            match outcome {
                Err(error) if error.kind() == ErrorKind::HostUnreachable => match pauses.next() {
                    Some(pause) => Stop::check().map(|()| std::thread::sleep(pause))?,
                    None => drop(self.host.outage.set(error.to_string())),
                },
                // This says nothing of the host, so later requests still go there.
                Err(error) if is_out_of_descriptors(&error) => {
                    connections::close_idle();
                    let Some(pause) = pauses.next() else { return Err(error) };
                    Stop::check().map(|()| std::thread::sleep(pause))?;
                }
                outcome => return outcome,
            }
        }
    }

    /// Asks for a range of this file, or without one for its size.
    async fn ask(&self, range: Option<Range<u64>>) -> io::Result<Response<Incoming>> {
        let request = Request::builder()
            .uri(self.location())
            .header(header::AUTHORIZATION, format!("Bearer {}", self.host.token));
        let request = match range {
            Some(Range { start, end }) => {
                request.header(header::RANGE, format!("bytes={start}-{}", end - 1))
            }
            None => request.method(Method::HEAD),
        };
        let request = request.body(Empty::new()).map_err(io::Error::other)?;
        let client = connections::client_for(self.host.address);
        let reply = client.request(request).await.map_err(|error| broken(&error))?;
        match reply.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => Ok(reply),
            StatusCode::NOT_FOUND => Err(ErrorKind::NotFound.into()),
            StatusCode::RANGE_NOT_SATISFIABLE => Err(ErrorKind::UnexpectedEof.into()),
            status => Err(io::Error::other(format!("the host answered {status}"))),
        }
    }

    async fn fetch(&self, start: u64, mut out: &mut [u8]) -> io::Result<()> {
        let mut body = self.ask(Some(start..start + out.len() as u64)).await?.into_body();
        let misfit = || io::Error::other("the host sent another length than was asked for");
        while let Some(frame) = body.frame().await {
            let bytes = frame.map_err(|error| broken(&error))?.into_data().unwrap_or_default();
            out.split_off_mut(..bytes.len()).ok_or_else(misfit)?.copy_from_slice(&bytes);
        }
        if out.is_empty() { Ok(()) } else { Err(misfit()) }
    }
}

fn broken(error: &(dyn Error + 'static)) -> io::Error {
    let cause = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
    let shortage = cause.downcast_ref::<io::Error>().filter(|cause| is_out_of_descriptors(cause));
    match shortage.and_then(io::Error::raw_os_error) {
        Some(code) => io::Error::from_raw_os_error(code),
        None => {
            io::Error::new(ErrorKind::HostUnreachable, format!("the host does not answer: {cause}"))
        }
    }
}

fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

impl ReadStore for PeerStore {
    fn location(&self) -> String {
        format!("http://{}{}", self.host.address, self.path)
    }

    fn tuning(&self) -> Tuning {
        let read_size = LARGEST_RANGE as usize;
        Tuning { write_size: read_size, read_size, read_gap: 64 << 10, in_flight: 4, part_size: 0 }
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { retries_requests: true, ..Capabilities::default() }
    }

    fn read_child(&self, name: &str) -> Arc<dyn ReadStore> {
        Arc::new(self.join(name))
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn Reader>> {
        let file = self.join(name);
        let reply = file.retrying(async || file.ask(None).await)?;
        let length = reply.headers().get(header::CONTENT_LENGTH);
        let size = length.and_then(|length| length.to_str().ok()?.parse().ok());
        // hyper leaves out the length of an empty file.
        Ok(Box::new(PeerReader { file, size: size.unwrap_or(0) }))
    }
}

struct PeerReader {
    file: PeerStore,
    size: u64,
}

impl Reader for PeerReader {
    fn size(&self) -> u64 {
        self.size
    }

    fn fetch(&mut self, range: Range<u64>, scratch: &mut Buffer) -> io::Result<Range<usize>> {
        if range.end > self.size {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let out = scratch.reserve((range.end - range.start) as usize)?;
        let starts = range.step_by(LARGEST_RANGE as usize);
        for (start, part) in starts.zip(out.chunks_mut(LARGEST_RANGE as usize)) {
            self.file.retrying(async || self.file.fetch(start, part).await)?;
        }
        Ok(0..out.len())
    }
}
