//! S3's options, and the profiles in `~/.aws`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use object_store::aws::AmazonS3ConfigKey as Key;
use url::{Host, Url};

use super::{CloudRules, Pairs, Settings, is_true, variable};
use crate::remote::credentials::aws::Login;
use crate::remote::credentials::is_private;

const KEYS: [&str; 3] = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"];
const WEB_IDENTITY: [&str; 2] = ["aws_web_identity_token_file", "aws_role_arn"];
const CONTAINER: [&str; 2] =
    ["aws_container_credentials_relative_uri", "aws_container_credentials_full_uri"];
/// Where ECS and EKS serve credentials without TLS.
const CONTAINER_HOSTS: [&str; 3] = ["169.254.170.2", "169.254.170.23", "[fd00:ec2::23]"];
const VIRTUAL_HOSTED: &str = "aws_virtual_hosted_style_request";
const ENDPOINT: &str = "aws_endpoint";
const PROFILE: &str = "aws_profile";

pub(super) const RULES: CloudRules = CloudRules {
    prefix: "aws_",
    canonical,
    credentials: &[
        KEYS[0],
        KEYS[1],
        KEYS[2],
        WEB_IDENTITY[0],
        WEB_IDENTITY[1],
        PROFILE,
        "aws_skip_signature",
    ],
    endpoint: ENDPOINT,
    complete,
};

fn canonical(name: &str) -> Option<String> {
    let key = match name {
        "profile" | "aws_default_profile" | PROFILE => return Some(PROFILE.into()),
        "key" => Key::AccessKeyId,
        "secret" => Key::SecretAccessKey,
        "region_name" => Key::Region,
        "aws_ec2_metadata_service_endpoint" => Key::MetadataEndpoint,
        name => match name.parse().ok()? {
            Key::DefaultRegion => Key::Region,
            Key::S3Endpoint => Key::Endpoint,
            // The URL names the bucket, and no commit is safe without conditions.
            Key::Bucket | Key::ConditionalPut => return None,
            key => key,
        },
    };
    Some(key.as_ref().to_owned())
}

fn complete(settings: &mut Settings, environment: &Pairs) -> Result<(), String> {
    let chosen = settings.values.remove(PROFILE);
    let name = chosen.as_deref().unwrap_or("default");
    let profile = read_profile(name, environment);
    let has_credentials = settings.has_any(&KEYS[..2])
        || WEB_IDENTITY.iter().all(|key| settings.has(key))
        || settings.is_anonymous();
    if chosen.is_some() && profile.is_none() && !has_credentials {
        return Err(format!("the AWS profile \"{}\" does not exist", name.escape_debug()));
    }
    let profile = profile.unwrap_or_default();
    let entry = |names: &[&str]| names.iter().find_map(|name| profile.get(*name));
    if let Some(region) = entry(&["region"]) {
        settings.set_default("aws_region", region);
    }
    if let Some(endpoint) = entry(&["s3.endpoint_url", "endpoint_url"]) {
        settings.set_default(ENDPOINT, endpoint);
    }
    let bundle =
        variable(environment, "AWS_CA_BUNDLE").or(entry(&["ca_bundle"]).map(|path| &**path));
    settings.ca_bundle = settings.ca_bundle.take().or(bundle.map(PathBuf::from));
    if !has_credentials {
        log_in_by_profile(settings, name, &profile)?;
        if settings.aws_login.is_none() && !settings.has_any(&[KEYS[0], WEB_IDENTITY[0]]) {
            settings.aws_login = machine_login(settings, environment)?;
        }
    }
    if entry(&["s3.addressing_style"]).is_some_and(|style| style == "virtual") {
        put_bucket_in_host(settings);
    }
    if settings.bucket.ends_with("--x-s3") && !settings.has(ENDPOINT) {
        settings.set_default("aws_s3_express", "true");
    }
    // TLS already protects the body, and hashing it again would cost more than all else in a save.
    if settings.values.get(ENDPOINT).is_none_or(|endpoint| endpoint.starts_with("https:")) {
        settings.set_default("aws_unsigned_payload", "true");
    }
    Ok(())
}

/// The login of a container or an instance, unless it is one that the library makes.
fn machine_login(settings: &Settings, environment: &Pairs) -> Result<Option<Login>, String> {
    if settings.has(CONTAINER[0]) {
        return Ok(None);
    }
    let Some(url) = settings.values.get(CONTAINER[1]) else {
        let is_disabled = variable(environment, "AWS_EC2_METADATA_DISABLED").is_some_and(is_true);
        return Ok(is_disabled.then_some(Login::Nothing));
    };
    if settings.has("aws_container_authorization_token_file") {
        return Ok(None);
    }
    let is_agent = |url: &Url| url.host_str().is_some_and(|host| CONTAINER_HOSTS.contains(&host));
    if !Url::parse(url).is_ok_and(|url| is_private(&url) || is_agent(&url)) {
        return Err("AWS_CONTAINER_CREDENTIALS_FULL_URI must be on https://, on loopback, or the \
                    address of the ECS or EKS agent"
            .into());
    }
    let token = variable(environment, "AWS_CONTAINER_AUTHORIZATION_TOKEN").map(str::to_owned);
    Ok(Some(Login::Container { url: url.clone(), token }))
}

/// Asks for `bucket.host/key` in place of `host/bucket/key`, where that can work: an address has no
/// subdomains, and no certificate covers a bucket with a dot.
fn put_bucket_in_host(settings: &mut Settings) {
    if settings.has(VIRTUAL_HOSTED) || settings.bucket.contains('.') {
        return;
    }
    // The library takes such an endpoint to name the bucket already.
    if let Some(endpoint) = settings.values.get_mut(ENDPOINT) {
        let Ok(mut url) = Url::parse(endpoint) else { return };
        let Some(Host::Domain(host)) = url.host() else { return };
        if host == "localhost"
            || url.set_host(Some(&format!("{}.{host}", settings.bucket))).is_err()
        {
            return;
        }
        *endpoint = url.into();
    }
    settings.set_default(VIRTUAL_HOSTED, "true");
}

type Section = BTreeMap<String, String>;

fn log_in_by_profile(settings: &mut Settings, name: &str, profile: &Section) -> Result<(), String> {
    let has = |key: &str| profile.contains_key(key);
    let mut copy = |keys: &[&str]| {
        for key in keys {
            let value = profile.get(*key).or_else(|| profile.get(&key["aws_".len()..]));
            settings.values.remove(*key);
            settings.values.extend(value.map(|value| ((*key).to_owned(), value.clone())));
        }
    };
    if has("web_identity_token_file") && has("role_arn") {
        copy(&WEB_IDENTITY);
    } else if ["role_arn", "sso_session", "sso_start_url", "login_session"].into_iter().any(has) {
        // These take logins and caches that only AWS's own command keeps.
        let command = ["aws", "configure", "export-credentials", "--format=process"];
        let command = command.map(String::from).into_iter().chain([format!("--profile={name}")]);
        settings.aws_login = Some(Login::Process(command.collect()));
    } else if has(KEYS[0]) {
        copy(&KEYS);
    } else if let Some(line) = profile.get("credential_process") {
        let words = shlex::split(line).filter(|words| !words.is_empty());
        settings.aws_login = Some(Login::Process(words.ok_or("credential_process is no command")?));
    }
    Ok(())
}

/// The profile's entries in both files. Those of the credentials file win.
fn read_profile(name: &str, environment: &Pairs) -> Option<Section> {
    let read = |override_name, file| {
        let home = Path::new(variable(environment, "HOME").unwrap_or("/"));
        let path = Path::new(variable(environment, override_name).unwrap_or(file));
        let path = path.strip_prefix("~").map_or(path.to_owned(), |rest| home.join(rest));
        std::fs::read_to_string(path).unwrap_or_default()
    };
    let config = read("AWS_CONFIG_FILE", "~/.aws/config");
    let credentials = read("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials");
    let sections = [
        section(&config, name).filter(|_| name == "default"),
        section(&config, &format!("profile {name}")),
        section(&credentials, name),
    ];
    let mut profile = sections.into_iter().flatten().reduce(|mut all, more| {
        all.extend(more);
        all
    })?;
    let services = profile.get("services").and_then(|n| section(&config, &format!("services {n}")));
    profile.extend(services.unwrap_or_default());
    Some(profile)
}

/// An entry that is indented under `s3 =` gets a name such as `s3.endpoint_url`.
fn section(text: &str, title: &str) -> Option<Section> {
    let mut found = None::<Section>;
    let mut is_inside = false;
    let mut group = None;
    for line in text.lines().filter(|line| !line.trim_start().starts_with(['#', ';'])) {
        if let Some((heading, _)) = line.trim().strip_prefix('[').and_then(|l| l.split_once(']')) {
            is_inside = heading.split_whitespace().eq(title.split_whitespace());
            group = None;
            if is_inside {
                found.get_or_insert_default();
            }
        } else if let Some((key, value)) = line.split_once('=').filter(|_| is_inside) {
            let (key, value) = (key.trim().to_ascii_lowercase(), value.trim());
            let key = match &group {
                Some(group) if line.starts_with([' ', '\t']) => format!("{group}.{key}"),
                _ => {
                    group = value.is_empty().then(|| key.clone());
                    key
                }
            };
            found.get_or_insert_default().extend((!value.is_empty()).then(|| (key, value.into())));
        }
    }
    found
}
