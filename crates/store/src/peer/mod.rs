//! Another host's folder, over HTTP: a server that only reads, and a store that reads from it.
//!
//! There are two requests, each with a bearer token. `HEAD /<path>` gives a file's size, and
//! `GET /<path>` with a `Range` gives those bytes. Both sides use hyper directly, which knows
//! nothing of proxies or redirects, so a request can go only to the address that it names.

mod client;
mod connections;
mod server;

pub use client::PeerStore;
pub use server::{PeerServer, is_bearer, requested_range};

/// The most bytes that one request may ask for.
pub const LARGEST_RANGE: u64 = 4 << 20;
