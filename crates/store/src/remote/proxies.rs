//! Keeps requests for this machine and for its metadata server away from proxies.
//!
//! A proxy would take such an address for its own. These requests also carry secrets without TLS,
//! which must stay off the network.

use std::net::{IpAddr, Ipv6Addr};

use async_trait::async_trait;
use http::Uri;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::{ClientConfigKey, ClientOptions};
use url::Host;

const DIRECT_NAMES: [&str; 2] = ["localhost", "metadata.google.internal"];
/// The metadata servers that are not link-local: EC2's, the EKS agent, and Google's.
const METADATA_ADDRESSES: [Ipv6Addr; 3] = [
    Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254),
    Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23),
    Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254),
];

/// A client that uses the proxy of `options` or of the environment, except where [`is_direct`].
pub(super) fn client(options: &ClientOptions) -> object_store::Result<HttpClient> {
    let connect = |options: &ClientOptions| ReqwestConnector::default().connect(options);
    let usual = connect(options)?;
    // Each client reads the system's certificates, which takes a while.
    if !may_have_proxy(options) {
        return Ok(usual);
    }
    // The library ignores the environment's proxy only if it is given another. So it gets one that
    // applies to no name and no address.
    let no_proxy = options
        .clone()
        .with_proxy_url("http://127.0.0.1:0")
        .with_proxy_excludes("*,0.0.0.0/0,::/0");
    Ok(HttpClient::new(Routed { usual, direct: connect(&no_proxy)? }))
}

fn may_have_proxy(options: &ClientOptions) -> bool {
    let is_set = |name: &str| std::env::var_os(name).is_some();
    options.get_config_value(&ClientConfigKey::ProxyUrl).is_some()
        || ["http_proxy", "https_proxy", "all_proxy"]
            .iter()
            .any(|name| is_set(name) || is_set(&name.to_uppercase()))
}

/// Whether `uri` leads to this machine, or to a server that only this machine can reach.
fn is_direct(uri: &Uri) -> bool {
    let address = match Host::parse(uri.host().unwrap_or_default()) {
        Ok(Host::Domain(name)) => return DIRECT_NAMES.contains(&name.trim_end_matches('.')),
        Ok(Host::Ipv4(address)) => IpAddr::V4(address),
        Ok(Host::Ipv6(address)) => address.to_canonical(),
        Err(_) => return false,
    };
    match address {
        IpAddr::V4(address) => address.is_loopback() || address.is_link_local(),
        IpAddr::V6(address) => {
            address.is_loopback()
                || address.is_unicast_link_local()
                || METADATA_ADDRESSES.contains(&address)
        }
    }
}

#[derive(Debug)]
struct Routed {
    usual: HttpClient,
    direct: HttpClient,
}

#[async_trait]
impl HttpService for Routed {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let client = if is_direct(request.uri()) { &self.direct } else { &self.usual };
        client.execute(request).await
    }
}

#[cfg(test)]
mod tests {
    use super::is_direct;

    /// The addresses are only parsed. No request is made.
    #[test]
    fn only_loopback_and_metadata_servers_bypass_a_proxy() {
        let decide = |host: &str| is_direct(&format!("http://{host}/path").parse().unwrap());
        for host in [
            "127.0.0.1:9000",
            "127.0.1.1",
            "[::1]:9000",
            "[::ffff:127.0.0.1]",
            "LocalHost",
            "169.254.169.254",
            "169.254.170.2",
            "169.254.170.23",
            "[fd00:ec2::23]",
            "[fd00:ec2::254]",
            "[fd20:ce::254]",
            "metadata.google.internal",
            "metadata.google.internal.",
        ] {
            assert!(decide(host), "{host}");
        }
        for host in [
            "storage.example",
            "localhost.example",
            "127.0.0.1.example",
            "localhost@storage.example",
            "192.0.2.1",
            "[fd00::1]",
        ] {
            assert!(!decide(host), "{host}");
        }
    }
}
