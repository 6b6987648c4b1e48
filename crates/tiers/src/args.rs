//! The command line of `shardkeep serve`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use shardkeep::engine::During;
use shardkeep::{Error, Result};

/// What [`run`](crate::run) takes.
#[derive(clap::Args, Clone)]
pub struct Args {
    /// The folder that jobs save to. It must have the same path on their machines.
    #[arg(long, value_name = "DIR")]
    pub(crate) fast: PathBuf,
    /// The folder or bucket that finalized steps are copied to.
    #[arg(long, value_name = "PATH_OR_URL")]
    pub(crate) durable: PathBuf,
    /// The service's database. It is made, or rebuilt from the tiers, if it is not there.
    #[arg(long, value_name = "FILE")]
    pub(crate) state: PathBuf,
    /// Port 0 picks a free one. Any address but loopback needs a token.
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8750")]
    listen: String,
    /// Evict from the fast tier above this size, such as 500GB or 2TiB [default: never evict]
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    pub(crate) capacity: Option<i64>,
    /// How long a step is safe from eviction after it is resolved, prefetched or finalized.
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    pub(crate) lease: u32,
    /// How long an unfinalized step may go unwritten before it is given up.
    #[arg(long, value_name = "SECONDS", default_value_t = 3600)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) reservation: u32,
    /// The bearer token that every request must have. Other users can see it here, but not in the
    /// environment. Without one, the service makes a token for the requests that delete or replace.
    #[arg(long, env = "SHARDKEEP_TOKEN", hide_env_values = true)]
    pub(crate) token: Option<String>,
}

impl Args {
    /// Where to listen, if that is safe.
    pub(crate) fn address(&self) -> Result<SocketAddr> {
        let is_fit =
            |token: &String| !token.is_empty() && token.bytes().all(|b| b.is_ascii_graphic());
        if !self.token.iter().all(is_fit) {
            let why = "the token must be one or more ASCII characters, without spaces";
            return Err(Error::mismatch(why));
        }
        match self.listen.to_socket_addrs().during_at("listen on", &self.listen)?.next() {
            Some(address) if address.ip().is_loopback() || self.token.is_some() => Ok(address),
            Some(address) => Err(Error::mismatch(format!(
                "{address} is open to other machines, so it needs a token: set SHARDKEEP_TOKEN"
            ))),
            None => Err(Error::mismatch(format!("{:?} has no address", self.listen))),
        }
    }
}

fn parse_size(text: &str) -> Result<i64, &'static str> {
    let bytes = parse_size::parse_size(text.trim()).ok().and_then(|bytes| bytes.try_into().ok());
    bytes.ok_or("expected a size, such as 1000000, 500GB or 2TiB")
}

#[cfg(test)]
mod tests {
    use clap::{Args as _, FromArgMatches};

    use super::*;

    fn address(listen: &str, token: Option<&str>) -> Result<SocketAddr> {
        let words = ["serve", "--fast=f", "--durable=d", "--state=s", "--listen", listen];
        let matches = Args::augment_args(clap::Command::new("serve")).get_matches_from(words);
        Args { token: token.map(Into::into), ..Args::from_arg_matches(&matches).unwrap() }.address()
    }

    #[test]
    fn only_loopback_goes_without_a_token() {
        for open in ["0.0.0.0:1", "[::]:1", "192.0.2.1:1"] {
            assert!(address(open, None).unwrap_err().to_string().contains("needs a token"));
            assert!(address(open, Some("")).is_err());
            assert!(address(open, Some("secret")).is_ok());
        }
        assert!(address("127.0.0.1:0", None).is_ok() && address("[::1]:0", None).is_ok());
    }

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        let sizes = [("0", 0), ("1234", 1234), ("1.5 GB", 1_500_000_000), ("2TiB", 2 << 40)];
        sizes.iter().for_each(|&(text, size)| assert_eq!(parse_size(text), Ok(size)));
        ["", "-1", "GB", "3 apples"].iter().for_each(|text| assert!(parse_size(text).is_err()));
    }
}
