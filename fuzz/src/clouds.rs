//! The clouds' credential files and error replies. Nothing here sends a request.

use std::io::Write;

use shardkeep::engine::store::fuzzing;

pub const SEEDS: [&str; 6] = [
    "[profile work]\nregion = far\nservices = own\ncredential_process = \"get keys\" --now\n\
     [services own]\ns3 =\n  endpoint_url = https://s3.test\n  addressing_style = virtual\n\
     [work]\n; a note\naws_access_key_id = key\naws_secret_access_key = secret\n",
    r#"{"AccessKeyId": "key", "SecretAccessKey": "secret", "Expiration": "2030-01-02T03:04:05Z"}"#,
    r#"{"type": "external_account", "audience": "pool", "credential_source": {"file": "token"}}"#,
    "DefaultEndpointsProtocol=https;AccountName=me;AccountKey=a==;EndpointSuffix=x.test",
    "<Error><Code>NoSuchKey</Code></Error><Error><Code>SlowDown</Code></Error>",
    r#"{"error": "invalid_grant", "error_description": "it has expired"}"#,
];

fn in_file<T>(bytes: &[u8], read: impl FnOnce(&str) -> T) -> T {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    read(file.path().to_str().unwrap())
}

/// These go into URLs and headers, where the library panics on a control character.
fn assert_sendable(values: Vec<String>) {
    assert!(!values.concat().contains(char::is_control));
}

pub fn aws_profile(bytes: &[u8]) -> Option<()> {
    in_file(bytes, |file| fuzzing::aws_profile(file, "work")).map(assert_sendable)
}

pub fn google_credentials(bytes: &[u8]) -> Option<()> {
    in_file(bytes, fuzzing::google_credentials)
}

pub fn azure_connection(bytes: &[u8]) -> Option<()> {
    fuzzing::azure_connection(str::from_utf8(bytes).ok()?).map(assert_sendable)
}

/// The code is shown to the user, so it must be one short word.
pub fn error_reply(bytes: &[u8]) -> Option<()> {
    let code = fuzzing::error_code(&String::from_utf8_lossy(bytes))?;
    assert!(code.len() <= 64 && code.bytes().all(|byte| byte.is_ascii_graphic()));
    Some(())
}
