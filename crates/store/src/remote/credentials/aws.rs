//! AWS credentials from a program, or from a container's agent.

use async_trait::async_trait;
use object_store::aws::AwsCredential;
use object_store::client::HttpClient;

use super::{Fetched, Lease, Source, header_safe, json, run, send, timestamp};

#[derive(Clone, PartialEq, Eq)]
pub(in crate::remote) enum Login {
    /// There is no source, and the instance's metadata server must not be asked.
    Nothing,
    /// A profile's `credential_process`, or the `aws` command.
    Process(Vec<String>),
    /// The library knows this source only with a token that is in a file.
    Container { url: String, token: Option<String> },
}

pub(in crate::remote) struct Provider {
    pub login: Login,
    pub http: HttpClient,
}

#[async_trait]
impl Source for Provider {
    type Credential = AwsCredential;

    async fn fetch(&self) -> Fetched<Lease<AwsCredential>> {
        match &self.login {
            Login::Nothing => Err("AWS_EC2_METADATA_DISABLED is set".into()),
            Login::Process(command) => parse(&run(command, &[]).await?, "SessionToken")
                .ok_or_else(|| "the profile's program printed none".into()),
            Login::Container { url, token } => {
                let mut request = http::Request::get(url);
                if let Some(token) = token {
                    request = request.header("authorization", token);
                }
                parse(&send(&self.http, request, String::new()).await?, "Token")
                    .ok_or_else(|| "the container's agent gave none".into())
            }
        }
    }
}

pub(in crate::remote) fn parse(output: &[u8], token_field: &str) -> Option<Lease<AwsCredential>> {
    let json = json(output);
    let field = |name| header_safe(json[name].as_str()?);
    let expiry = timestamp(&json["Expiration"]);
    if expiry.is_none() && field("Expiration").is_some() {
        return None;
    }
    let (key_id, secret_key) = (field("AccessKeyId")?, field("SecretAccessKey")?);
    Some(Lease::until(AwsCredential { key_id, secret_key, token: field(token_field) }, expiry))
}
