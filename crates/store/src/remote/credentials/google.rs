//! Google's access tokens from a file, from federated or impersonated credentials, or for the machine.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use http::Request;
use http::request::Builder;
use object_store::client::HttpClient;
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use serde_json::{Value, json};
use url::{Url, form_urlencoded};

use super::{
    Fetched, Lease, Source, google_on_aws, google_program, header_safe, is_private, json,
    read_file, send, text, timestamp,
};
use crate::remote::transport::Connector;

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const USER_TOKEN_URL: &str = "https://oauth2.googleapis.com/token";
const STS_URL: &str = "https://sts.googleapis.com/v1/token";
/// How long a token lasts if its service does not say, and at most.
const USUAL_SECONDS: u64 = 3600;
const MOST_SECONDS: u64 = 12 * 3600;

/// The types of credentials file that the library does not read.
pub(in crate::remote) const TYPES: [&str; 3] =
    ["external_account", "external_account_authorized_user", "impersonated_service_account"];

const ALLOW_EXECUTABLES: &str = "GOOGLE_EXTERNAL_ACCOUNT_ALLOW_EXECUTABLES";
/// The environment's variables that such credentials may depend on.
pub(in crate::remote) const VARIABLES: [&str; 6] = [
    ALLOW_EXECUTABLES,
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
];

#[derive(Clone, PartialEq, Eq)]
pub(in crate::remote) enum Login {
    /// A file with an access token, which another program keeps fresh.
    TokenFile(String),
    /// A credentials file of one of the [`TYPES`], and those of the [`VARIABLES`] that are set.
    Document { document: Value, variables: Variables },
    /// The metadata server, by its name and by its address. The library asks it only if there are
    /// no credentials in the home folder, even if gcloud's folder is another.
    Machine { name: String, address: String },
}

pub(in crate::remote) struct Provider {
    pub login: Login,
    pub http: HttpClient,
}

type Variables = BTreeMap<String, String>;
type Token = Lease<GcpCredential>;

#[async_trait]
impl Source for Provider {
    type Credential = GcpCredential;

    async fn fetch(&self) -> Fetched<Token> {
        match &self.login {
            Login::TokenFile(path) => {
                let text = read_file(path).map_err(|error| format!("token_file: {error}"))?;
                let bearer = header_safe(text.trim()).ok_or("token_file holds no token")?;
                // Its expiry is unknown, so it is read for every request.
                let renewal = Some(SystemTime::UNIX_EPOCH);
                Ok(Lease { renewal, ..Lease::until(GcpCredential { bearer }, None) })
            }
            Login::Document { document, variables } => {
                let source = document.get("source_credentials").unwrap_or(document);
                let token = self.log_in(source, variables).await?;
                match document["service_account_impersonation_url"].as_str() {
                    Some(url) => self.impersonate(url, &token, &document["delegates"]).await,
                    None => Ok(token),
                }
            }
            Login::Machine { name, address } => match self.machine_token(name).await {
                Err(_) => self.machine_token(address).await,
                token => token,
            },
        }
    }
}

impl Provider {
    async fn log_in(&self, document: &Value, variables: &Variables) -> Fetched<Token> {
        match text(document, "type")? {
            "external_account" => self.exchange(document, variables).await,
            "authorized_user" | "external_account_authorized_user" => {
                let url = document["token_url"].as_str().or(document["token_uri"].as_str());
                let refresh_token = text(document, "refresh_token")?;
                let form = [("grant_type", "refresh_token"), ("refresh_token", refresh_token)];
                self.request_token(url.unwrap_or(USER_TOKEN_URL), &form, document).await
            }
            "service_account" => {
                let unusable = |_| "the source credentials are unusable";
                let library = GoogleCloudStorageBuilder::new()
                    .with_bucket_name("unused")
                    .with_http_connector(Connector)
                    .with_service_account_key(document.to_string());
                let library = library.build().map_err(unusable)?;
                let credential = library.credentials().get_credential().await.map_err(unusable)?;
                Ok(Lease { credential, renewal: Some(SystemTime::UNIX_EPOCH), expiry: None })
            }
            _ => Err("the source credentials are of an unknown type".into()),
        }
    }

    /// Trades another identity provider's token for Google's, as in RFC 8693.
    async fn exchange(&self, document: &Value, variables: &Variables) -> Fetched<Token> {
        let subject_token = self.subject_token(document, variables).await?;
        let mut form = vec![
            ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
            ("requested_token_type", "urn:ietf:params:oauth:token-type:access_token"),
            ("scope", SCOPE),
            ("audience", text(document, "audience")?),
            ("subject_token_type", text(document, "subject_token_type")?),
            ("subject_token", &subject_token),
        ];
        // A client that logs in belongs to a project already.
        let project = document["workforce_pool_user_project"]
            .as_str()
            .filter(|_| document["client_id"].is_null());
        let options = project.map(|project| json!({ "userProject": project }).to_string());
        form.extend(options.as_deref().map(|options| ("options", options)));
        self.request_token(document["token_url"].as_str().unwrap_or(STS_URL), &form, document).await
    }

    /// The identity provider's token. It is fetched anew each time, since it expires too.
    async fn subject_token(&self, document: &Value, variables: &Variables) -> Fetched<String> {
        let source = &document["credential_source"];
        let found = if source.get("environment_id").is_some() {
            let audience = text(document, "audience")?;
            if source["environment_id"] != "aws1" {
                return Err("the credentials file has an unknown environment_id".into());
            }
            return google_on_aws::subject_token(&self.http, source, audience, variables).await;
        } else if let Some(executable) = source.get("executable") {
            if variables.get(ALLOW_EXECUTABLES).is_none_or(|value| value != "1") {
                return Err(format!(
                    "the credentials run a program, which needs {ALLOW_EXECUTABLES}=1"
                ));
            }
            return google_program::subject_token(document, executable).await;
        } else if let Some(path) = source["file"].as_str() {
            read_file(path).map_err(|error| format!("the identity token's file: {error}"))?
        } else {
            let mut request = Request::get(text(source, "url")?);
            for (name, value) in source["headers"].as_object().into_iter().flatten() {
                request = request.header(name, value.as_str().unwrap_or_default());
            }
            String::from_utf8_lossy(&send(&self.http, request, String::new()).await?).into_owned()
        };
        let token = match source["format"]["type"].as_str() {
            Some("json") => {
                let field = text(&source["format"], "subject_token_field_name")?;
                json(found.as_bytes())[field].as_str().unwrap_or_default().to_owned()
            }
            _ => found.trim().to_owned(),
        };
        if token.is_empty() { Err("the identity token is empty".into()) } else { Ok(token) }
    }

    /// An OAuth request for a token, in the name of the client that `document` has, if any.
    async fn request_token(
        &self,
        url: &str,
        form: &[(&str, &str)],
        document: &Value,
    ) -> Fetched<Token> {
        let mut request = post(url, "application/x-www-form-urlencoded")?;
        if let Some(id) = document["client_id"].as_str() {
            let pair = format!("{id}:{}", document["client_secret"].as_str().unwrap_or_default());
            let encoded = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, pair);
            request = request.header("authorization", format!("Basic {encoded}"));
        }
        let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        oauth_token(&send(&self.http, request, body).await?)
    }

    async fn machine_token(&self, server: &str) -> Fetched<Token> {
        let url =
            format!("http://{server}/computeMetadata/v1/instance/service-accounts/default/token");
        let request = Request::get(url).header("metadata-flavor", "Google");
        oauth_token(&send(&self.http, request, String::new()).await?)
    }

    async fn impersonate(&self, url: &str, source: &Token, delegates: &Value) -> Fetched<Token> {
        let bearer = format!("Bearer {}", source.credential.bearer);
        let request = post(url, "application/json")?.header("authorization", bearer);
        let delegates = delegates.as_array().cloned().unwrap_or_default();
        let body = json!({ "scope": [SCOPE], "delegates": delegates });
        let reply = json(&send(&self.http, request, body.to_string()).await?);
        lease(&reply["accessToken"], timestamp(&reply["expireTime"]))
    }
}

fn post(url: &str, content_type: &str) -> Fetched<Builder> {
    if !Url::parse(url).is_ok_and(|url| is_private(&url)) {
        return Err("the credentials name a token service that is not on https://".into());
    }
    Ok(Request::post(url).header("content-type", content_type))
}

fn oauth_token(reply: &[u8]) -> Fetched<Token> {
    let reply = json(reply);
    let seconds = reply["expires_in"].as_u64().unwrap_or(USUAL_SECONDS).min(MOST_SECONDS);
    lease(&reply["access_token"], Some(SystemTime::now() + Duration::from_secs(seconds)))
}

fn lease(token: &Value, expiry: Option<SystemTime>) -> Fetched<Token> {
    match token.as_str().and_then(header_safe).zip(expiry) {
        Some((bearer, expiry)) => Ok(Lease::until(GcpCredential { bearer }, Some(expiry))),
        None => Err("the token service gave no token".into()),
    }
}
