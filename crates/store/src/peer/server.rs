//! Serves ranges of chosen files to whoever has the token. Nothing that it is sent is stored.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use shardkeep_array::Buffer;
use subtle::ConstantTimeEq;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::Instant;

use super::LARGEST_RANGE;
use crate::remote::process::Process;
use crate::sync::Mutex;
use crate::{ReadStore, Reader};

const MOST_CONNECTIONS: usize = 512;
/// Connections that may wait for their turn.
const BACKLOG: u32 = 4096;
/// Replies that are being read or sent. With [`LARGEST_RANGE`] this bounds the memory.
const MOST_REPLIES: usize = 32;
/// Buffers that are kept for later replies, since a new one costs page faults.
const MOST_SPARE_BUFFERS: usize = 4;
const LARGEST_HEAD: usize = 8 << 10;
/// A connection is closed if it takes longer to send a request, or to begin the next one.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection on which no request begins for this long is closed, even in the middle of a reply.
/// Otherwise a frozen host would count against [`MOST_REPLIES`] for ever.
const REPLY_TIMEOUT: Duration = Duration::from_secs(40);

type Reply = Response<Full<Bytes>>;

/// Serves until it is dropped, on the threads that also serve connections to object stores.
pub struct PeerServer {
    address: SocketAddr,
    /// `None` only while it is being dropped.
    task: Option<AbortHandle>,
    pid: u32,
}

impl PeerServer {
    /// Listens on `address`, where port 0 stands for any free one. Of the files in `store`, it serves
    /// those whose paths `allows`.
    pub fn start(
        address: SocketAddr,
        token: &str,
        store: Arc<dyn ReadStore>,
        allows: impl Fn(&str) -> bool + Send + Sync + 'static,
    ) -> io::Result<Self> {
        if address.ip().is_unspecified() || token.is_empty() {
            return Err(io::Error::new(
                ErrorKind::InvalidInput,
                "it needs one address and a token",
            ));
        }
        let runtime = Process::current().runtime()?;
        let _context = runtime.enter();
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // The connections of a server that has just ended would block its port for a minute.
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let listener = socket.listen(BACKLOG)?;
        let address = listener.local_addr()?;
        let files = Arc::new(ServedFiles {
            store,
            allows: Box::new(allows),
            token: token.into(),
            turns: Arc::new(Semaphore::new(MOST_REPLIES)),
            spare_buffers: Mutex::default(),
        });
        let task = runtime.spawn(accept(listener, files)).abort_handle();
        Ok(Self { address, task: Some(task), pid: std::process::id() })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for PeerServer {
    fn drop(&mut self) {
        match self.task.take() {
            Some(task) if self.pid == std::process::id() => task.abort(),
            // In a forked child the task is the parent's, and its locks may be held for ever.
            inherited => std::mem::forget(inherited),
        }
    }
}

/// Dropping this future closes the port and every connection.
async fn accept(listener: TcpListener, files: Arc<ServedFiles>) {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= MOST_CONNECTIONS {
            connections.join_next().await;
        }
        match listener.accept().await {
            Ok((stream, _)) => {
                connections.spawn(converse(stream, Arc::clone(&files), REPLY_TIMEOUT));
            }
            Err(error) => {
                tracing::info!("a connection from another host could not be accepted: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn converse(stream: TcpStream, files: Arc<ServedFiles>, timeout: Duration) {
    let _ = stream.set_nodelay(true);
    let deadline = Mutex::new(Instant::now() + timeout);
    let service = service_fn(|request| {
        *deadline.lock() = Instant::now() + timeout;
        let files = Arc::clone(&files);
        async move { Ok::<_, Infallible>(files.answer(request).await.unwrap_or_else(refusal)) }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(LARGEST_HEAD);
    let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));
    loop {
        let until = *deadline.lock();
        let has_ended = tokio::time::timeout_at(until, &mut connection).await.is_ok();
        if has_ended || *deadline.lock() == until {
            return;
        }
    }
}

fn refusal(status: StatusCode) -> Reply {
    let mut reply = Reply::default();
    *reply.status_mut() = status;
    if status == StatusCode::UNAUTHORIZED {
        reply.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        reply.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    reply
}

/// Whether an `Authorization` header gives `token`. The comparison takes constant time.
pub fn is_bearer(header: &str, token: &str) -> bool {
    let (scheme, given) = header.split_once(' ').unwrap_or_default();
    scheme.eq_ignore_ascii_case("bearer") && given.as_bytes().ct_eq(token.as_bytes()).into()
}

/// What a `Range` header asks for, if that is one range with both ends, and not too long.
pub fn requested_range(header: &str) -> Option<Range<u64>> {
    let (first, last) = header.strip_prefix("bytes=")?.split_once('-')?;
    let range = first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?;
    (range.start < range.end && range.end - range.start <= LARGEST_RANGE).then_some(range)
}

struct ServedFiles {
    store: Arc<dyn ReadStore>,
    allows: Box<dyn Fn(&str) -> bool + Send + Sync>,
    token: String,
    turns: Arc<Semaphore>,
    spare_buffers: Mutex<Vec<Buffer>>,
}

impl ServedFiles {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Reply, StatusCode> {
        let text = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
        if !is_bearer(text(header::AUTHORIZATION).unwrap_or_default(), &self.token) {
            return Err(StatusCode::UNAUTHORIZED);
        }
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            return Err(StatusCode::METHOD_NOT_ALLOWED);
        }
        let path = request.uri().path().strip_prefix('/').filter(|path| (self.allows)(path));
        let path = path.ok_or(StatusCode::FORBIDDEN)?.to_owned();
        let range = text(header::RANGE).and_then(requested_range);
        if range.is_none() && request.method() == Method::GET {
            return Err(StatusCode::RANGE_NOT_SATISFIABLE);
        }
        let turn = Arc::clone(&self.turns).acquire_owned().await;
        let turn = turn.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
        let reading = tokio::task::spawn_blocking(move || {
            self.read(&path, range, turn).map_err(|error| match error.kind() {
                ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::IsADirectory => {
                    StatusCode::NOT_FOUND
                }
                ErrorKind::UnexpectedEof => StatusCode::RANGE_NOT_SATISFIABLE,
                _ => {
                    tracing::info!("{path} could not be read for another host: {error}");
                    StatusCode::INTERNAL_SERVER_ERROR
                }
            })
        });
        reading.await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?
    }

    /// Without a `range`, the reply has only the file's size.
    fn read(
        self: &Arc<Self>,
        path: &str,
        range: Option<Range<u64>>,
        turn: OwnedSemaphorePermit,
    ) -> io::Result<Reply> {
        let mut file = self.open(path)?;
        let Some(Range { start, end }) = range else {
            let reply = Response::builder().header(header::CONTENT_LENGTH, file.size());
            return reply.body(Full::default()).map_err(io::Error::other);
        };
        let mut buffer = self.spare_buffers.lock().pop().unwrap_or_default();
        let filled = file.fetch(start..end, &mut buffer)?;
        let body = ReplyBytes { buffer, filled, files: Arc::clone(self), _turn: turn };
        Response::builder()
            .status(StatusCode::PARTIAL_CONTENT)
            .header(header::CONTENT_RANGE, format!("bytes {start}-{}/{}", end - 1, file.size()))
            .body(Full::new(Bytes::from_owner(body)))
            .map_err(io::Error::other)
    }

    /// A link could lead out of the folder, so it counts as missing.
    fn open(&self, path: &str) -> io::Result<Box<dyn Reader>> {
        let folders = path.match_indices('/').map(|(slash, _)| &path[..slash]);
        let is_link = |part| self.store.local_path(part).is_some_and(|path| path.is_symlink());
        if folders.chain([path]).any(is_link) {
            return Err(ErrorKind::NotFound.into());
        }
        self.store.open(path)
    }
}

/// A reply's bytes, which keep its turn until they have been sent.
struct ReplyBytes {
    buffer: Buffer,
    filled: Range<usize>,
    files: Arc<ServedFiles>,
    _turn: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for ReplyBytes {
    fn as_ref(&self) -> &[u8] {
        &self.buffer[self.filled.clone()]
    }
}

impl Drop for ReplyBytes {
    fn drop(&mut self) {
        let mut spare = self.files.spare_buffers.lock();
        if spare.len() < MOST_SPARE_BUFFERS {
            spare.push(std::mem::take(&mut self.buffer));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;
    use crate::{Features, LocalStore};

    #[test]
    fn a_reader_that_freezes_in_a_reply_loses_its_turn() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("pack"), vec![7; LARGEST_RANGE as usize]).unwrap();
        let turns = Arc::new(Semaphore::new(1));
        let files = Arc::new(ServedFiles {
            store: Arc::new(LocalStore::new(folder.path().into(), Features::default())),
            allows: Box::new(|_| true),
            token: "token".into(),
            turns: Arc::clone(&turns),
            spare_buffers: Mutex::default(),
        });
        let mut reader = Process::current().runtime().unwrap().block_on(async {
            let socket = TcpSocket::new_v4().unwrap();
            // Otherwise the kernel might take the whole reply.
            socket.set_send_buffer_size(4096).unwrap();
            socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
            let listener = socket.listen(1).unwrap();
            let mut reader = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let range = format!("range: bytes=0-{}", LARGEST_RANGE - 1);
            let request =
                format!("GET /pack HTTP/1.1\r\nauthorization: Bearer token\r\n{range}\r\n\r\n");
            reader.write_all(request.as_bytes()).unwrap();
            let (stream, _) = listener.accept().await.unwrap();
            let serve_and_free = async {
                converse(stream, files, Duration::from_millis(500)).await;
                turns.acquire().await
            };
            drop(tokio::time::timeout(Duration::from_secs(60), serve_and_free).await.unwrap());
            reader
        });
        let mut reply = Vec::new();
        reader.read_to_end(&mut reply).unwrap();
        assert!(reply.len() < LARGEST_RANGE as usize);
    }
}
