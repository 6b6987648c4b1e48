//! Settings are resolved here without any request.

use super::*;

fn resolve(cloud: Cloud, options: &[(&str, &str)], environment: &[(&str, &str)]) -> Settings {
    let own = |pairs: &[(&str, &str)]| -> Vec<_> {
        pairs.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect()
    };
    let address = Address::parse(cloud, "//bucket").unwrap();
    Settings::new(&address, &own(options), &own(environment)).unwrap()
}

fn values<const N: usize>(settings: &Settings, keys: [&str; N]) -> [String; N] {
    keys.map(|key| settings.values.get(key).cloned().unwrap_or_default())
}

const AWS: [&str; 4] = ["aws_access_key_id", "aws_session_token", "aws_region", "aws_endpoint"];

#[test]
fn options_win_over_variables_and_credentials_are_never_mixed() {
    let environment = [
        ("AWS_ACCESS_KEY_ID", "ambient"),
        ("AWS_SESSION_TOKEN", "token"),
        ("AWS_REGION", "here"),
        ("AWS_DEFAULT_REGION", "there"),
        ("AWS_ENDPOINT_URL", "https://all"),
        ("AWS_ENDPOINT_URL_S3", "https://s3/"),
    ];
    let ambient = resolve(Cloud::S3, &[("google_bearer_token", "other")], &environment);
    assert_eq!(values(&ambient, AWS), ["ambient", "token", "here", "https://s3"]);
    let options = [("key", "given"), ("secret", "x"), ("endpoint_url", "http://given")];
    let given = resolve(Cloud::S3, &options, &environment);
    assert_eq!(values(&given, AWS), ["given", "", "here", "http://given"]);
    let transport = ["allow_http", "aws_unsigned_payload"];
    assert_eq!(values(&ambient, transport), ["", "true"]);
    assert_eq!(values(&given, transport), ["true", ""]);
}

#[test]
fn a_profile_is_read_from_both_files() {
    let home = tempfile::tempdir().unwrap();
    let write = |name, text| std::fs::write(home.path().join(".aws").join(name), text).unwrap();
    std::fs::create_dir(home.path().join(".aws")).unwrap();
    write(
        "config",
        "[default]\nregion = near\n[profile  work] ; mine\n# region = no\nregion=far\nservices = own\n\
         aws_access_key_id = loses\n[services own]\ns3 =\n  endpoint_url = https://own\n\
         sts =\n  endpoint_url = https://sts\n\
         [profile pod]\nrole_arn = role\nweb_identity_token_file = /token\n",
    );
    write("credentials", "[default]\naws_access_key_id = a\n[work]\r\naws_access_key_id = b\r\n");
    let home = ("HOME", home.path().to_str().unwrap());
    assert_eq!(values(&resolve(Cloud::S3, &[], &[home]), AWS), ["a", "", "near", ""]);
    let ambient = [home, ("AWS_ACCESS_KEY_ID", "ambient"), ("AWS_PROFILE", "work")];
    assert_eq!(values(&resolve(Cloud::S3, &[], &ambient), AWS)[0], "ambient");
    let chosen = resolve(Cloud::S3, &[("profile", "work")], &ambient);
    assert_eq!(values(&chosen, AWS), ["b", "", "far", "https://own"]);
    let pod = resolve(Cloud::S3, &[("profile", "pod")], &ambient);
    assert_eq!(values(&pod, ["aws_role_arn", "aws_web_identity_token_file"]), ["role", "/token"]);
    assert!(pod.aws_login.is_none());
}

#[test]
fn a_connection_string_is_taken_apart() {
    let text = "DefaultEndpointsProtocol=https;AccountName=me;AccountKey=a==;EndpointSuffix=x.test";
    let settings = resolve(Cloud::Azure, &[], &[("AZURE_STORAGE_CONNECTION_STRING", text)]);
    let keys =
        ["azure_storage_account_name", "azure_storage_account_key", "azure_storage_endpoint"];
    assert_eq!(values(&settings, keys), ["me", "a==", "https://me.blob.x.test"]);
}

#[test]
fn googles_emulator_needs_no_token() {
    let settings = resolve(Cloud::Google, &[], &[("STORAGE_EMULATOR_HOST", "127.0.0.1:4443")]);
    assert_eq!(values(&settings, ["google_base_url"]), ["http://127.0.0.1:4443"]);
    assert!(settings.is_anonymous() && settings.has("google_bearer_token"));
}

#[test]
fn a_login_that_is_switched_off_leaves_the_environments() {
    let environment = [("AZURE_STORAGE_ACCOUNT_NAME", "me"), ("AZURE_STORAGE_ACCOUNT_KEY", "a==")];
    let options = [("use_azure_cli", "false"), ("anonymous", "false")];
    let settings = resolve(Cloud::Azure, &options, &environment);
    assert_eq!(values(&settings, ["azure_storage_account_key"]), ["a=="]);
}

#[test]
fn azure_endpoint_counts_only_if_it_leads_to_storage() {
    for (endpoint, is_used) in [
        ("https://me.openai.azure.com", false),
        ("https://blob.openai.azure.com", false),
        ("http://127.0.0.1:4000/v1", false),
        ("https://me.blob.core.usgovcloudapi.net", true),
        ("http://127.0.0.1:10000/me", true),
    ] {
        let environment = [("AZURE_STORAGE_ACCOUNT_NAME", "me"), ("AZURE_ENDPOINT", endpoint)];
        let (_, found) = resolve(Cloud::Azure, &[], &environment).azure_account().unwrap();
        assert_eq!(found, if is_used { endpoint } else { "https://me.blob.core.windows.net" });
    }
}

#[test]
fn the_default_profile_and_its_addressing_style_are_honoured() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "[profile work]\ns3 =\n  addressing_style = virtual\n").unwrap();
    let environment =
        [("AWS_CONFIG_FILE", config.path().to_str().unwrap()), ("AWS_DEFAULT_PROFILE", "work")];
    let addressing = |options: &[_]| {
        let settings = resolve(Cloud::S3, options, &environment);
        values(&settings, ["aws_endpoint", "aws_virtual_hosted_style_request"])
    };
    assert_eq!(addressing(&[]), ["", "true"]);
    assert_eq!(addressing(&[("endpoint", "https://x.test")]), ["https://bucket.x.test", "true"]);
    assert_eq!(addressing(&[("endpoint", "http://127.0.0.1:1")]), ["http://127.0.0.1:1", ""]);
}

#[test]
fn a_directory_bucket_is_known_by_its_name() {
    let address = Address::parse(Cloud::S3, "//fast--usw2-az1--x-s3").unwrap();
    let settings = Settings::new(&address, &[], &[]).unwrap();
    let key = object_store::aws::AmazonS3ConfigKey::S3Express;
    assert!(settings.is_on(key.as_ref()));
    assert!(!resolve(Cloud::S3, &[], &[]).has(key.as_ref()));
}

#[test]
fn a_containers_token_never_crosses_a_network_in_the_clear() {
    let address = Address::parse(Cloud::S3, "//bucket").unwrap();
    for (url, is_taken) in [("https://agent.test/", true), ("http://agent.test/", false)] {
        let environment = [("AWS_CONTAINER_CREDENTIALS_FULL_URI".into(), url.into())];
        assert_eq!(Settings::new(&address, &[], &environment).is_ok(), is_taken);
    }
}
