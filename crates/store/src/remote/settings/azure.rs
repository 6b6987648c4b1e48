//! The options of Azure Blob Storage, and its connection strings.

use object_store::azure::AzureConfigKey as Key;
use url::Url;

use super::{CloudRules, Pairs, Settings};

const ACCOUNT: &str = "azure_storage_account_name";
const ACCOUNT_KEY: &str = "azure_storage_account_key";
const SAS: &str = "azure_storage_sas_key";
const ENDPOINT: &str = "azure_storage_endpoint";
const EMULATOR: &str = "azure_storage_use_emulator";
/// A variable that programs for other Azure services, such as OpenAI, set too.
pub(super) const SHARED_ENDPOINT: &str = "azure_endpoint";
const CONNECTION: &str = "azure_storage_connection_string";

pub(super) const RULES: CloudRules = CloudRules {
    prefix: "azure_",
    canonical,
    credentials: &[
        ACCOUNT_KEY,
        SAS,
        CONNECTION,
        "azure_storage_token",
        "azure_storage_client_secret",
        "azure_federated_token_file",
        "azure_use_azure_cli",
        "azure_skip_signature",
    ],
    endpoint: ENDPOINT,
    complete,
};

fn canonical(name: &str) -> Option<String> {
    let key = match name {
        "connection_string" | CONNECTION => return Some(CONNECTION.into()),
        "azure_storage_account" => Key::AccountName,
        "azure_storage_key" => Key::AccessKey,
        name => name.parse().ok()?,
    };
    (key != Key::ContainerName).then(|| key.as_ref().to_owned())
}

fn complete(settings: &mut Settings, environment: &Pairs) -> Result<(), String> {
    let connection = settings.values.remove(CONNECTION).unwrap_or_default();
    let field = |wanted: &str| {
        let mut fields = connection.split(';').filter_map(|field| field.split_once('='));
        fields.find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted)).map(|(_, v)| v.trim())
    };
    for (name, key) in [
        ("AccountName", ACCOUNT),
        ("AccountKey", ACCOUNT_KEY),
        ("SharedAccessSignature", SAS),
        ("BlobEndpoint", ENDPOINT),
        ("UseDevelopmentStorage", EMULATOR),
    ] {
        field(name).inspect(|value| settings.set_default(key, value));
    }
    if let Some((account, suffix)) = field("AccountName").zip(field("EndpointSuffix")) {
        let protocol = field("DefaultEndpointsProtocol").unwrap_or("https");
        settings.set_default(ENDPOINT, &format!("{protocol}://{account}.blob.{suffix}"));
    }
    if let Some(endpoint) = super::variable(environment, "AZURE_ENDPOINT")
        && is_for_storage(endpoint, settings.values.get(ACCOUNT))
    {
        settings.set_default(ENDPOINT, endpoint);
    }
    if let Some(endpoint) = super::variable(environment, "IDENTITY_ENDPOINT") {
        settings.set_default("azure_msi_endpoint", endpoint);
    }
    // Only a key signs with the account's name.
    if settings.has(ENDPOINT) && !settings.has(ACCOUNT_KEY) {
        settings.set_default(ACCOUNT, "account");
    }
    match settings.has_any(&[ACCOUNT, EMULATOR]) {
        true => Ok(()),
        false => Err("the storage account is not known. Set AZURE_STORAGE_ACCOUNT_NAME, or \
                      account_name in storage_options"
            .into()),
    }
}

/// Whether `endpoint` is like `account.blob.suffix`, or like an emulator's `host/account`.
fn is_for_storage(endpoint: &str, account: Option<&String>) -> bool {
    let Ok(url) = Url::parse(endpoint) else { return false };
    let mut labels = url.host_str().unwrap_or_default().split('.').skip(1);
    labels.any(|label| matches!(label, "blob" | "dfs"))
        || account.is_some_and(|account| url.path().trim_matches('/') == account)
}

impl Settings {
    /// The storage account's name and URL, as the library works them out. `None` for the emulator.
    pub fn azure_account(&self) -> Option<(String, String)> {
        let account = self.values.get(ACCOUNT).filter(|_| !self.is_on(EMULATOR))?;
        let endpoint = match self.values.get(ENDPOINT) {
            Some(endpoint) => endpoint.clone(),
            None if self.is_on("azure_use_fabric_endpoint") => {
                format!("https://{account}.blob.fabric.microsoft.com")
            }
            None => format!("https://{account}.blob.core.windows.net"),
        };
        Some((account.clone(), endpoint))
    }
}
