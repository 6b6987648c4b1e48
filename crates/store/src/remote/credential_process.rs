//! AWS credentials that a program prints: a profile's `credential_process`, or the `aws` command.

use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use chrono::DateTime;
use object_store::aws::AwsCredential;
use object_store::{CredentialProvider, Error, Result};
use serde_json::Value;

/// Credentials are renewed this long before they expire, but no more often than `SHORTEST_USE`.
const MARGIN: Duration = Duration::from_secs(300);
const SHORTEST_USE: Duration = Duration::from_secs(10);

/// With the time to renew them, if they expire.
type Lease = (Arc<AwsCredential>, Option<SystemTime>);

pub(super) struct CredentialProcess {
    command: Vec<String>,
    lease: tokio::sync::Mutex<Option<Lease>>,
}

impl CredentialProcess {
    pub fn new(command: &[String]) -> Self {
        Self { command: command.to_owned(), lease: tokio::sync::Mutex::default() }
    }
}

impl std::fmt::Debug for CredentialProcess {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("CredentialProcess")
    }
}

#[async_trait]
impl CredentialProvider for CredentialProcess {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> Result<Arc<AwsCredential>> {
        let mut lease = self.lease.lock().await;
        if let Some((credential, renewal)) = &*lease
            && renewal.is_none_or(|time| SystemTime::now() < time)
        {
            return Ok(Arc::clone(credential));
        }
        let command = self.command.clone();
        let fresh = tokio::task::spawn_blocking(move || run(&command)).await?;
        let fresh = fresh.map_err(|why| Error::Generic { store: "S3", source: why.into() })?;
        Ok(Arc::clone(&lease.insert(fresh).0))
    }
}

/// An error shows neither the arguments nor the output. An empty command is the lack of any source.
fn run(command: &[String]) -> Result<Lease, String> {
    let (program, arguments) = command.split_first().ok_or("AWS_EC2_METADATA_DISABLED is set")?;
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    let output = output.map_err(|error| format!("the profile needs `{program}`: {error}"))?;
    if !output.status.success() {
        return Err(format!("the profile's `{program}` ended with {}", output.status));
    }
    parse(&output.stdout).ok_or_else(|| format!("the profile's `{program}` printed none"))
}

fn parse(output: &[u8]) -> Option<Lease> {
    let json: Value = serde_json::from_slice(output).ok()?;
    let field = |name| {
        let text = json.get(name)?.as_str()?;
        text.bytes().all(|byte| byte.is_ascii_graphic()).then(|| text.to_owned())
    };
    let renewal = match field("Expiration") {
        Some(text) => {
            let expiry = SystemTime::from(DateTime::parse_from_rfc3339(&text).ok()?);
            Some((expiry - MARGIN).max(expiry.min(SystemTime::now() + SHORTEST_USE)))
        }
        None => None,
    };
    let (key_id, secret_key) = (field("AccessKeyId")?, field("SecretAccessKey")?);
    Some((Arc::new(AwsCredential { key_id, secret_key, token: field("SessionToken") }), renewal))
}
