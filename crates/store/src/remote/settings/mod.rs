//! How to reach a bucket: the user's options, then the environment, then the cloud's own files.

mod aws;
mod azure;
mod google;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use super::address::{Address, Cloud};
use super::credentials;

/// Names and values, as the user passed them or as the environment has them.
pub type Pairs = [(String, String)];
/// Options, by the names that `object_store` gives them.
type Values = BTreeMap<String, String>;

/// It is not `Debug`, since it holds credentials.
#[derive(PartialEq, Eq)]
pub(super) struct Settings {
    pub cloud: Cloud,
    pub bucket: String,
    pub values: Values,
    /// Set if the credentials come from a source that the library lacks.
    pub aws_login: Option<credentials::aws::Login>,
    pub google_login: Option<credentials::google::Login>,
    /// Whether the user's options name the region. One from the environment is only a first guess.
    pub is_region_fixed: bool,
    pub ca_bundle: Option<PathBuf>,
    pub retry_timeout: Duration,
    pub stall_timeout: Duration,
    pub max_connections: usize,
}

/// What differs between clouds.
struct CloudRules {
    /// The prefix of the cloud's variables, and of the options that are meant for it alone.
    prefix: &'static str,
    /// The one name of an option that has several, in lower case.
    canonical: fn(&str) -> Option<String>,
    /// If the user passes one of these, none comes from the environment.
    credentials: &'static [&'static str],
    endpoint: &'static str,
    /// Adds what the cloud's own files and conventions say.
    complete: fn(&mut Settings, &Pairs) -> Result<(), String>,
}

const ALL_RULES: [&CloudRules; 3] = [&aws::RULES, &google::RULES, &azure::RULES];

fn variable<'a>(environment: &'a Pairs, name: &str) -> Option<&'a str> {
    let found = environment.iter().find(|(known, _)| known == name);
    found.map(|(_, value)| value.trim()).filter(|value| !value.is_empty())
}

fn is_true(value: &str) -> bool {
    ["1", "true", "on", "yes", "y"].iter().any(|word| word.eq_ignore_ascii_case(value))
}

fn is_switch(key: &str) -> bool {
    key.ends_with("skip_signature") || key.ends_with("use_azure_cli")
}

fn seconds(name: &str, value: &str) -> Result<Duration, String> {
    let number = value.parse().ok().filter(|seconds| (1e-3..=1e6).contains(seconds));
    let wrong = || format!("{name} in storage_options must be seconds, from 0.001 to 1000000");
    number.map(Duration::from_secs_f64).ok_or_else(wrong)
}

/// The bucket's URL, and nothing else.
impl std::fmt::Display for Settings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}://{}", self.cloud.scheme(), self.bucket)
    }
}

impl Settings {
    /// An error names an option, but never shows its value.
    pub fn new(address: &Address, options: &Pairs, environment: &Pairs) -> Result<Self, String> {
        let rules = ALL_RULES[address.cloud as usize];
        let mut this = Self {
            cloud: address.cloud,
            bucket: address.bucket.clone(),
            values: Values::new(),
            aws_login: None,
            google_login: None,
            is_region_fixed: false,
            ca_bundle: None,
            retry_timeout: Duration::from_secs(120),
            stall_timeout: Duration::from_secs(20),
            max_connections: 512,
        };
        for (name, value) in options {
            this.take_option(rules, &name.to_ascii_lowercase(), value.trim())?;
        }
        this.is_region_fixed = this.has("aws_region");
        let has_credentials = this.has_any(rules.credentials);
        // Of two names for one thing the later wins: AWS_REGION over AWS_DEFAULT_REGION, and
        // AWS_ENDPOINT_URL_S3 over AWS_ENDPOINT_URL.
        let ambient: BTreeMap<_, _> = environment.iter().map(|(k, v)| (k, v.trim())).collect();
        for (name, value) in ambient.into_iter().rev().filter(|(_, value)| !value.is_empty()) {
            let name = Some(name.to_ascii_lowercase())
                .filter(|n| n.starts_with(rules.prefix) && n != azure::SHARED_ENDPOINT);
            if let Some(key) = name.and_then(|name| (rules.canonical)(&name))
                && !(has_credentials && rules.credentials.contains(&key.as_str()))
            {
                this.set_default(&key, value);
            }
        }
        (rules.complete)(&mut this, environment)?;
        this.check(rules).map(|()| this)
    }

    fn take_option(&mut self, rules: &CloudRules, name: &str, value: &str) -> Result<(), String> {
        let name = match name {
            "retry_timeout" => return seconds(name, value).map(|time| self.retry_timeout = time),
            "stall_timeout" => return seconds(name, value).map(|time| self.stall_timeout = time),
            "max_connections" => {
                let count = value.parse().ok().filter(|&count| count > 0);
                self.max_connections = count.ok_or("max_connections must be a positive integer")?;
                return Ok(());
            }
            "ca_bundle" => {
                self.ca_bundle = Some(value.into());
                return Ok(());
            }
            "anon" | "anonymous" => "skip_signature",
            "endpoint" | "endpoint_url" => rules.endpoint,
            name => name,
        };
        match (rules.canonical)(name) {
            // A way to log in that is switched off must not displace the environment's.
            Some(key) if is_switch(&key) && !is_true(value) => {}
            Some(key) => drop(self.values.insert(key, value.to_owned())),
            // One call may read from one cloud and write to another.
            None if ALL_RULES.iter().any(|other| {
                name.starts_with(other.prefix) && (other.canonical)(name).is_some()
            }) => {}
            None => {
                let name = name.escape_debug();
                let scheme = self.cloud.scheme();
                return Err(format!(
                    "storage_options has \"{name}\", which {scheme}:// does not take"
                ));
            }
        }
        Ok(())
    }

    /// The library panics on what it cannot put into a request.
    fn check(&mut self, rules: &CloudRules) -> Result<(), String> {
        let is_document = |key: &str| key.ends_with("service_account_key") || key.contains("_ca_");
        for (key, value) in &self.values {
            let is_in_host = key == "aws_region" || key == "azure_storage_account_name";
            if (value.contains(char::is_control) && !is_document(key))
                || (is_in_host && super::transport::word(value).is_none())
            {
                return Err(format!("{key} has characters that it cannot have"));
            }
        }
        let Some(endpoint) = self.values.get_mut(rules.endpoint) else { return Ok(()) };
        endpoint.truncate(endpoint.trim_end_matches('/').len());
        let parses = endpoint.parse::<http::Uri>().is_ok() && !endpoint.contains(['@', '?', '#']);
        match url::Url::parse(endpoint).as_ref().map(url::Url::scheme) {
            Ok("https") if parses => {}
            Ok("http") if parses => self.set_default("allow_http", "true"),
            _ => return Err("the endpoint must look like https://host or http://host:port".into()),
        }
        Ok(())
    }

    fn set_default(&mut self, key: &str, value: &str) {
        self.values.entry(key.to_owned()).or_insert_with(|| value.to_owned());
    }

    pub fn has(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    fn has_any(&self, keys: &[&str]) -> bool {
        keys.iter().any(|key| self.has(key))
    }

    fn is_on(&self, key: &str) -> bool {
        self.values.get(key).is_some_and(|value| is_true(value))
    }

    pub fn is_anonymous(&self) -> bool {
        self.values.iter().any(|(key, value)| key.ends_with("skip_signature") && is_true(value))
    }

    /// `text` from the library, without the values that it was given, or anything that it quotes.
    pub fn redact(&self, text: &str) -> String {
        let mut values: Vec<_> = self.values.iter().filter(|(_, value)| value.len() > 5).collect();
        values.sort_by_key(|(_, value)| std::cmp::Reverse(value.len()));
        let hide =
            |text: String, (key, value): (_, &String)| text.replace(value, &format!("<{key}>"));
        let text = values.into_iter().fold(text.to_owned(), hide);
        match (text.find('"'), text.rfind('"')) {
            (Some(first), Some(last)) => format!("{}...{}", &text[..first], &text[last + 1..]),
            _ => text,
        }
    }
}

#[cfg(test)]
mod tests;
