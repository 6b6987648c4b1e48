//! The options of Azure Blob Storage, and its connection strings.

use object_store::azure::AzureConfigKey as Key;

use super::{Dialect, Pairs, Settings};

const ACCOUNT: &str = "azure_storage_account_name";
const ACCOUNT_KEY: &str = "azure_storage_account_key";
const SAS: &str = "azure_storage_sas_key";
const ENDPOINT: &str = "azure_storage_endpoint";
const EMULATOR: &str = "azure_storage_use_emulator";
const CONNECTION: &str = "azure_storage_connection_string";

pub(super) const DIALECT: Dialect = Dialect {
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
