//! The proof of an AWS identity that Google's token service takes: a signed request to AWS's
//! `GetCallerIdentity`, which Google then sends.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::Request;
use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::client::{HttpClient, HttpRequestBody};
use serde_json::{Value, json};
use url::{Url, form_urlencoded};

use super::{Fetched, aws, header_safe, send};
use crate::remote::transport::word;

/// `source` is the `credential_source` of Google's credentials file. The region and the keys come
/// from the environment's `variables`, or else from the instance's metadata server.
pub(super) async fn subject_token(
    http: &HttpClient,
    source: &Value,
    audience: &str,
    variables: &BTreeMap<String, String>,
) -> Fetched<String> {
    let variable = |name: &str| header_safe(variables.get(name)?);
    let mut metadata = MetadataServer { http, source, session: None };
    let region = match variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION")) {
        Some(region) => region,
        None => {
            // A zone is its region and one letter.
            let mut zone = metadata.get("region_url", "").await?;
            zone.pop();
            zone
        }
    };
    let region = word(&region).ok_or("the AWS region has characters that it cannot have")?;
    let keys = match variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY")) {
        Some((key_id, secret_key)) => {
            Arc::new(AwsCredential { key_id, secret_key, token: variable("AWS_SESSION_TOKEN") })
        }
        None => {
            let role = metadata.get("url", "").await?;
            let keys = metadata.get("url", &format!("/{role}")).await?;
            aws::parse(keys.as_bytes(), "Token").ok_or("the instance has no AWS keys")?.credential
        }
    };
    let url = source["regional_cred_verification_url"].as_str().unwrap_or_default();
    let proof = sign(&url.replace("{region}", &region), audience, &keys, &region)
        .ok_or("the credentials file has an invalid audience or regional_cred_verification_url")?;
    // Google decodes this as a URL's path, in which a plus is no space.
    let encoded: String = form_urlencoded::byte_serialize(proof.to_string().as_bytes()).collect();
    Ok(encoded.replace('+', "%20"))
}

fn sign(url: &str, audience: &str, keys: &AwsCredential, region: &str) -> Option<Value> {
    let parsed = Url::parse(url).ok().filter(|url| url.scheme() == "https")?;
    let request = Request::post(parsed.as_str());
    let request = request.header("x-goog-cloud-target-resource", header_safe(audience)?);
    let mut request = request.body(HttpRequestBody::empty()).ok()?;
    AwsAuthorizer::new(keys, "sts", region).try_authorize(&mut request, None).ok()?;
    let mut headers = vec![json!({ "key": "host", "value": parsed.authority() })];
    for (name, value) in request.headers() {
        let name = if name == "authorization" { "Authorization" } else { name.as_str() };
        headers.push(json!({ "key": name, "value": value.to_str().ok()? }));
    }
    Some(json!({ "url": url, "method": "POST", "headers": headers }))
}

struct MetadataServer<'a> {
    http: &'a HttpClient,
    source: &'a Value,
    /// The token that version 2 of the server wants with each request.
    session: Option<String>,
}

impl MetadataServer<'_> {
    /// The text at the URL in the source's `field`, followed by `suffix`.
    async fn get(&mut self, field: &str, suffix: &str) -> Fetched<String> {
        let url = self.source[field].as_str();
        let url = url.ok_or_else(|| format!("the credentials file lacks {field}"))?;
        if let (None, Some(url)) = (&self.session, self.source["imdsv2_session_token_url"].as_str())
        {
            let request = Request::put(url).header("x-aws-ec2-metadata-token-ttl-seconds", "300");
            self.session = Some(self.text(request).await?);
        }
        let mut request = Request::get(format!("{}{suffix}", url.trim_end_matches('/')));
        if let Some(session) = &self.session {
            request = request.header("x-aws-ec2-metadata-token", session);
        }
        self.text(request).await
    }

    async fn text(&self, request: http::request::Builder) -> Fetched<String> {
        let body = send(self.http, request, String::new()).await?;
        Ok(String::from_utf8_lossy(&body).trim().to_owned())
    }
}
