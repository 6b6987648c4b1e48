//! The tier service, `shardkeep serve`: jobs save to a fast folder, and it makes the steps durable.
//!
//! Requests (`http`, `service`) only change a step's record in the `catalog`. The `workers` do
//! what a pure function of the records (`plan`) says is due. Every action can be run again from any
//! point, so a restart needs no recovery of its own.

mod args;
mod catalog;
mod durable;
mod evaluators;
mod fast;
mod http;
mod key;
mod log;
mod native;
mod plan;
mod report;
mod scan;
mod service;
mod step;
mod token;
mod workers;

use std::io::Write;
use std::sync::Arc;

pub use args::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use shardkeep::Result;
use shardkeep::engine::{During, StorageOptions};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};

use crate::service::Service;
use crate::token::{Token, TokenFile};

/// Connections that may wait to be accepted: all processes of a large job call at once.
const BACKLOG: u32 = 16384;

/// Serves until SIGINT or SIGTERM. `options` are for the durable tier.
pub fn run(args: Args, options: &StorageOptions) -> Result<()> {
    let address = args.address()?;
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let service = Arc::new(Service::open(&args, options)?);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(64)
        .enable_all()
        .build()
        .during_at("start", "the service")?;
    let served = runtime.block_on(async {
        let listener = listen(address).during_at("listen on", address)?;
        let mut interrupt = signal(SignalKind::interrupt()).during_at("catch", "SIGINT")?;
        let mut terminate = signal(SignalKind::terminate()).during_at("catch", "SIGTERM")?;
        tokio::select! {
            result = serve(listener, Arc::clone(&service), &args) => result,
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
        }
    });
    service.stop();
    runtime.shutdown_background();
    served
}

fn listen(address: std::net::SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

async fn serve(listener: TcpListener, service: Arc<Service>, args: &Args) -> Result<()> {
    let address = listener.local_addr().during_at("find", "the port")?;
    let token = match &args.token {
        Some(secret) => Token::Given(secret.clone()),
        None => Token::Made(TokenFile::create(&args.state, address)?),
    };
    scan::start(&service).await?;
    workers::start(&service)?;
    let _ = writeln!(std::io::stdout(), "listening on http://{address}");
    http::serve(listener, service, token).await;
    Ok(())
}
