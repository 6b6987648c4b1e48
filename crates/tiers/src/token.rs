//! The secret that callers show: the operator's, or one that the service makes at each start.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde_json::json;
use shardkeep::Result;
use shardkeep::engine::{During, new_holder};

pub(crate) enum Token {
    /// Every request needs it.
    Given(String),
    /// Only requests that delete or replace need it.
    Made(TokenFile),
}

impl Token {
    pub fn secret(&self) -> &str {
        match self {
            Self::Given(secret) | Self::Made(TokenFile { secret, .. }) => secret,
        }
    }
}

/// A token in a file that only the service's account can read.
///
/// A refusal tells the client where the file is. But any server can say that, so the file also says
/// which address on which machine the token is for, and it is locked for as long as that address is
/// the service's. The client sends the token nowhere else.
pub(crate) struct TokenFile {
    pub path: PathBuf,
    secret: String,
    _lock: File,
}

impl TokenFile {
    /// Writes `<state>.token`, for a service that has locked `state` and listens on `address`.
    pub fn create(state: &Path, address: SocketAddr) -> Result<Self> {
        let mut path = std::path::absolute(state).during_at("find", state.display())?;
        path.as_mut_os_string().push(".token");
        let holder = new_holder()?.to_string();
        let write = || {
            let mut bytes = [0; 32];
            getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
            let secret: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
            // An existing file could have another owner or mode, or be a link.
            match fs::remove_file(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                removed => removed?,
            }
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
            file.lock()?;
            let fields = json!({
                "token": secret,
                "ip": address.ip(),
                "port": address.port(),
                "holder": holder,
            });
            file.write_all(fields.to_string().as_bytes())?;
            Ok::<_, io::Error>(Self { path: path.clone(), secret, _lock: file })
        };
        write().during_at("write a token, since SHARDKEEP_TOKEN gives none, to", path.display())
    }
}
