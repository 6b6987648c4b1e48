//! The options of Google Cloud Storage. The library itself finds application default credentials.

use object_store::gcp::GoogleConfigKey as Key;

use super::{Dialect, Pairs, Settings, variable};

const TOKEN: &str = "google_bearer_token";
const ENDPOINT: &str = "google_base_url";

pub(super) const DIALECT: Dialect = Dialect {
    prefix: "google_",
    canonical,
    credentials: &[
        TOKEN,
        "google_service_account",
        "google_service_account_key",
        "google_application_credentials",
        "google_skip_signature",
    ],
    endpoint: ENDPOINT,
    complete,
};

fn canonical(name: &str) -> Option<String> {
    let key = if name == "token" { Key::BearerToken } else { name.parse().ok()? };
    (key != Key::Bucket).then(|| key.as_ref().to_owned())
}

fn complete(settings: &mut Settings, environment: &Pairs) -> Result<(), String> {
    if let Some(host) = variable(environment, "STORAGE_EMULATOR_HOST")
        && !settings.has(ENDPOINT)
    {
        let scheme = if host.contains("://") { "" } else { "http://" };
        settings.set_default(ENDPOINT, &format!("{scheme}{host}"));
        if !settings.has_any(DIALECT.credentials) {
            settings.set_default("google_skip_signature", "true");
        }
    }
    // Even so the library wants a token for writes, and would ask the metadata server for one.
    if settings.is_anonymous() {
        settings.set_default(TOKEN, "");
    }
    Ok(())
}
