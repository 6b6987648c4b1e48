//! The identity token that a program gives, for Google's federated credentials.

use std::time::UNIX_EPOCH;

use serde_json::Value;

use super::{Fetched, json, read_file, run, text};

const SAML: &str = "urn:ietf:params:oauth:token-type:saml2";
/// The version of the program's output that this reads.
const VERSION: u64 = 1;

/// `executable` is the part of the credentials file `document` that names the program.
pub(super) async fn subject_token(document: &Value, executable: &Value) -> Fetched<String> {
    let output_file = executable["output_file"].as_str();
    let cached =
        || json(output_file.and_then(|path| read_file(path).ok()).unwrap_or_default().as_bytes());
    // A cached token that does not say when it expires may have done so.
    let earlier = cached();
    if earlier["expiration_time"].is_number()
        && let Ok(token) = token_in(&earlier)
    {
        return Ok(token);
    }
    let email = impersonated_email(document);
    let mut environment = vec![
        ("GOOGLE_EXTERNAL_ACCOUNT_AUDIENCE", text(document, "audience")?),
        ("GOOGLE_EXTERNAL_ACCOUNT_TOKEN_TYPE", text(document, "subject_token_type")?),
        ("GOOGLE_EXTERNAL_ACCOUNT_ID", email.unwrap_or_default()),
        ("GOOGLE_EXTERNAL_ACCOUNT_INTERACTIVE", "0"),
        ("GOOGLE_EXTERNAL_ACCOUNT_REVOKE", "0"),
    ];
    environment.extend(email.map(|email| ("GOOGLE_EXTERNAL_ACCOUNT_IMPERSONATED_EMAIL", email)));
    environment.extend(output_file.map(|path| ("GOOGLE_EXTERNAL_ACCOUNT_OUTPUT_FILE", path)));
    let command = shlex::split(text(executable, "command")?).unwrap_or_default();
    let printed = run(&command, &environment).await?;
    token_in(&if printed.trim_ascii().is_empty() { cached() } else { json(&printed) })
}

/// The service account in a URL that ends in `/<email>:generateAccessToken`.
fn impersonated_email(document: &Value) -> Option<&str> {
    let url = document["service_account_impersonation_url"].as_str()?;
    let (account, _) = url.split_once(":generateAccessToken")?;
    Some(account.rsplit_once('/')?.1)
}

fn token_in(output: &Value) -> Fetched<String> {
    if output["version"].as_u64().is_some_and(|version| version > VERSION) {
        return Err("the credentials' program gave a token of an unknown version".into());
    }
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    if output["expiration_time"].as_f64().is_some_and(|expiry| expiry < now) {
        return Err("the credentials' program gave a token that has expired".into());
    }
    let id_token = output["id_token"].as_str().filter(|_| output["token_type"] != SAML);
    let token = id_token.or(output["saml_response"].as_str());
    let token = token.filter(|_| output["success"] == true);
    Ok(token.ok_or("the credentials' program printed no token")?.to_owned())
}
