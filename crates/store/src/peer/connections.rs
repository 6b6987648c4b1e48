//! This process's connections to other hosts, of which only a few stay open between requests.
//!
//! A resume may read from thousands of hosts, and each connection takes a file descriptor.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Empty;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};

use crate::sync::{Mutex, ProcessLocal};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A server has few connections, which idle ones must not use up.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
/// A load takes one file after another, so it is at few hosts at a time.
const MOST_HOSTS: usize = 8;
const MOST_IDLE_PER_HOST: usize = 16;

type Client = hyper_util::client::legacy::Client<HttpConnector, Empty<Bytes>>;

/// The most recently used is last. Dropping a client closes its idle connections.
static CLIENTS: ProcessLocal<Mutex<Vec<(SocketAddr, Client)>>> = ProcessLocal::new();

pub(super) fn client_for(address: SocketAddr) -> Client {
    let mut clients = CLIENTS.get().lock();
    let client = match clients.iter().rposition(|(known, _)| *known == address) {
        Some(position) => clients.remove(position).1,
        None => new_client(),
    };
    if clients.len() == MOST_HOSTS {
        clients.remove(0);
    }
    clients.push((address, client.clone()));
    client
}

pub(super) fn close_idle() {
    CLIENTS.get().lock().clear();
}

fn new_client() -> Client {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .pool_max_idle_per_host(MOST_IDLE_PER_HOST)
        .build(connector)
}
