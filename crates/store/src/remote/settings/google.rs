//! The options of Google Cloud Storage. The library itself reads the usual credentials files.

use std::path::Path;

use object_store::gcp::GoogleConfigKey as Key;
use serde_json::Value;

use super::{CloudRules, Pairs, Settings, variable};
use crate::remote::credentials::google::{Login, TYPES, VARIABLES};
use crate::remote::credentials::read_file;

const TOKEN: &str = "google_bearer_token";
const TOKEN_FILE: &str = "google_token_file";
const ACCOUNT: [&str; 2] = ["google_service_account", "google_service_account_key"];
const DEFAULT_CREDENTIALS: &str = "google_application_credentials";
const ENDPOINT: &str = "google_base_url";
/// The file in gcloud's folder that has the application default credentials.
const GCLOUD_FILE: &str = "application_default_credentials.json";

pub(super) const RULES: CloudRules = CloudRules {
    prefix: "google_",
    canonical,
    credentials: &[
        TOKEN,
        TOKEN_FILE,
        ACCOUNT[0],
        ACCOUNT[1],
        DEFAULT_CREDENTIALS,
        "google_skip_signature",
    ],
    endpoint: ENDPOINT,
    complete,
};

fn canonical(name: &str) -> Option<String> {
    let key = match name {
        "token_file" | TOKEN_FILE => return Some(TOKEN_FILE.into()),
        "token" => Key::BearerToken,
        name => name.parse().ok()?,
    };
    (key != Key::Bucket).then(|| key.as_ref().to_owned())
}

fn complete(settings: &mut Settings, environment: &Pairs) -> Result<(), String> {
    if let Some(host) = variable(environment, "STORAGE_EMULATOR_HOST")
        && !settings.has(ENDPOINT)
    {
        let scheme = if host.contains("://") { "" } else { "http://" };
        settings.set_default(ENDPOINT, &format!("{scheme}{host}"));
        if !settings.has_any(RULES.credentials) {
            settings.set_default("google_skip_signature", "true");
        }
    }
    // Even so the library wants a token for writes, and would ask the metadata server for one.
    if settings.is_anonymous() {
        settings.set_default(TOKEN, "");
    }
    let token_file = settings.values.remove(TOKEN_FILE);
    if !settings.has(TOKEN) && !settings.has_any(&ACCOUNT) {
        let login = token_file.map(Login::TokenFile);
        settings.google_login = login.or_else(|| default_login(settings, environment));
    }
    Ok(())
}

/// Finds the application default credentials. `None` leaves them to the library.
fn default_login(settings: &mut Settings, environment: &Pairs) -> Option<Login> {
    let in_home =
        variable(environment, "HOME").map(|home| format!("{home}/.config/gcloud/{GCLOUD_FILE}"));
    if let Some(folder) = variable(environment, "CLOUDSDK_CONFIG")
        && !settings.has(DEFAULT_CREDENTIALS)
    {
        let path = format!("{folder}/{GCLOUD_FILE}");
        if !Path::new(&path).is_file() {
            // Those in the home folder are then another identity's, which the library would take.
            return Path::new(&in_home?).exists().then(|| machine_login(environment));
        }
        settings.set_default(DEFAULT_CREDENTIALS, &path);
    }
    federated_login(settings.values.get(DEFAULT_CREDENTIALS).or(in_home.as_ref())?, environment)
}

fn machine_login(environment: &Pairs) -> Login {
    let name = variable(environment, "GCE_METADATA_HOST")
        .or_else(|| variable(environment, "GCE_METADATA_ROOT"))
        .unwrap_or("metadata.google.internal");
    let address = variable(environment, "GCE_METADATA_IP").unwrap_or("169.254.169.254");
    Login::Machine { name: name.into(), address: address.into() }
}

/// The credentials in a file, if they are of a type that the library does not read. A file that
/// cannot be read or parsed is left to the library, which reports that.
fn federated_login(path: &str, environment: &Pairs) -> Option<Login> {
    let document: Value = serde_json::from_str(&read_file(path).ok()?).ok()?;
    let pair = |name: &str| Some((name.to_owned(), variable(environment, name)?.to_owned()));
    let variables = VARIABLES.into_iter().filter_map(pair).collect();
    let is_ours = TYPES.contains(&document["type"].as_str()?);
    is_ours.then_some(Login::Document { document, variables })
}
