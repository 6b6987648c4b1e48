//! How to reach a bucket: the user's options, then the environment, then the cloud's own files.

mod aws;
mod azure;
mod google;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use super::address::{Address, Cloud};

/// Names and values, as the user passed them or as the environment has them.
pub type Pairs = [(String, String)];
/// By `object_store`'s own name for each.
type Values = BTreeMap<String, String>;

/// It is not `Debug`, since it holds credentials.
#[derive(PartialEq, Eq)]
pub(super) struct Settings {
    pub cloud: Cloud,
    pub bucket: String,
    pub values: Values,
    pub credential_process: Option<Vec<String>>,
    pub ca_bundle: Option<PathBuf>,
    pub retry_timeout: Duration,
    pub stall_timeout: Duration,
}

/// What differs between clouds.
struct Dialect {
    /// Of the cloud's variables, and of the options that are meant for it alone.
    prefix: &'static str,
    /// The one name of an option that has several, in lower case.
    canonical: fn(&str) -> Option<String>,
    /// If the user passes one of these, none comes from the environment.
    credentials: &'static [&'static str],
    endpoint: &'static str,
    /// Adds what the cloud's own files and conventions say.
    complete: fn(&mut Settings, &Pairs) -> Result<(), String>,
}

const DIALECTS: [&Dialect; 3] = [&aws::DIALECT, &google::DIALECT, &azure::DIALECT];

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

impl Settings {
    /// An error names an option, but never shows its value.
    pub fn new(address: &Address, options: &Pairs, environment: &Pairs) -> Result<Self, String> {
        let dialect = DIALECTS[address.cloud as usize];
        let mut this = Self {
            cloud: address.cloud,
            bucket: address.bucket.clone(),
            values: Values::new(),
            credential_process: None,
            ca_bundle: None,
            retry_timeout: Duration::from_secs(120),
            stall_timeout: Duration::from_secs(20),
        };
        for (name, value) in options {
            this.take_option(dialect, &name.to_ascii_lowercase(), value.trim())?;
        }
        let has_credentials = this.has_any(dialect.credentials);
        // Of two names for one thing the later wins: AWS_REGION over AWS_DEFAULT_REGION, and
        // AWS_ENDPOINT_URL_S3 over AWS_ENDPOINT_URL.
        let ambient: BTreeMap<_, _> = environment.iter().map(|(k, v)| (k, v.trim())).collect();
        for (name, value) in ambient.into_iter().rev().filter(|(_, value)| !value.is_empty()) {
            let name = Some(name.to_ascii_lowercase()).filter(|n| n.starts_with(dialect.prefix));
            if let Some(key) = name.and_then(|name| (dialect.canonical)(&name))
                && !(has_credentials && dialect.credentials.contains(&key.as_str()))
            {
                this.set_default(&key, value);
            }
        }
        (dialect.complete)(&mut this, environment)?;
        this.check(dialect).map(|()| this)
    }

    fn take_option(&mut self, dialect: &Dialect, name: &str, value: &str) -> Result<(), String> {
        let name = match name {
            "retry_timeout" => return seconds(name, value).map(|time| self.retry_timeout = time),
            "stall_timeout" => return seconds(name, value).map(|time| self.stall_timeout = time),
            "ca_bundle" => {
                self.ca_bundle = Some(value.into());
                return Ok(());
            }
            "anon" | "anonymous" => "skip_signature",
            "endpoint" | "endpoint_url" => dialect.endpoint,
            name => name,
        };
        match (dialect.canonical)(name) {
            // A way to log in that is switched off must not displace the environment's.
            Some(key) if is_switch(&key) && !is_true(value) => {}
            Some(key) => drop(self.values.insert(key, value.to_owned())),
            // One call may read from one cloud and write to another.
            None if DIALECTS.iter().any(|other| {
                name.starts_with(other.prefix) && (other.canonical)(name).is_some()
            }) => {}
            None => {
                let (name, scheme) = (name.escape_debug(), self.cloud.scheme());
                return Err(format!(
                    "storage_options has \"{name}\", which {scheme}:// does not take"
                ));
            }
        }
        Ok(())
    }

    /// The library panics on what it cannot put into a request.
    fn check(&mut self, dialect: &Dialect) -> Result<(), String> {
        let is_document = |key: &str| key.ends_with("service_account_key") || key.contains("_ca_");
        for (key, value) in &self.values {
            let is_in_host = key == "aws_region" || key == "azure_storage_account_name";
            if (value.contains(char::is_control) && !is_document(key))
                || (is_in_host && super::transport::word(value).is_none())
            {
                return Err(format!("{key} has characters that it cannot have"));
            }
        }
        let Some(endpoint) = self.values.get_mut(dialect.endpoint) else { return Ok(()) };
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
