//! The parsers of credentials and of error replies, for the fuzz targets.
//!
//! Each returns what it found, if anything. None sends a request, runs a program, or looks at the
//! process's own environment.

use super::address::{Address, Cloud};
use super::settings::Settings;
use super::{credentials, transport};

fn settings(cloud: Cloud, environment: &[(&str, &str)]) -> Option<Settings> {
    let own = environment.iter().map(|&(name, value)| (name.to_owned(), value.to_owned()));
    Settings::new(&Address::parse(cloud, "bucket").ok()?, &[], &Vec::from_iter(own)).ok()
}

/// The options of a profile, from a file that stands for both of AWS's.
pub fn aws_profile(file: &str, profile: &str) -> Option<Vec<String>> {
    let environment = [
        ("AWS_CONFIG_FILE", file),
        ("AWS_SHARED_CREDENTIALS_FILE", file),
        ("AWS_PROFILE", profile),
    ];
    Some(settings(Cloud::S3, &environment)?.values.into_values().collect())
}

/// The keys that a `credential_process` prints.
pub fn aws_keys(output: &[u8]) -> Option<()> {
    credentials::aws::parse(output, "SessionToken").map(drop)
}

/// A file of Google's, of a type that the library does not read.
pub fn google_credentials(file: &str) -> Option<()> {
    settings(Cloud::Google, &[("GOOGLE_APPLICATION_CREDENTIALS", file)])?.google_login.map(drop)
}

/// The options in a connection string.
pub fn azure_connection(text: &str) -> Option<Vec<String>> {
    let settings = settings(Cloud::Azure, &[("AZURE_STORAGE_CONNECTION_STRING", text)])?;
    Some(settings.values.into_values().collect())
}

/// The code in the body of a failed request.
pub fn error_code(body: &str) -> Option<String> {
    transport::error_code(body)
}
