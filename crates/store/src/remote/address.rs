//! The URL of a folder or file in an object store.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cloud {
    S3,
    Google,
    Azure,
}

impl Cloud {
    pub fn of_scheme(scheme: &str) -> Option<Self> {
        let all = [Self::S3, Self::Google, Self::Azure];
        all.into_iter().find(|cloud| cloud.scheme().eq_ignore_ascii_case(scheme))
    }

    pub fn scheme(self) -> &'static str {
        match self {
            Self::S3 => "s3",
            Self::Google => "gs",
            Self::Azure => "az",
        }
    }
}

/// As the clouds' own tools do, this takes a key as it is written: `%20` is no space.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub(super) cloud: Cloud,
    pub(super) bucket: String,
    /// Without empty parts, and so without a slash at either end.
    pub(super) key: String,
}

/// Why a URL is no address. It does not repeat the URL, which may hold a secret.
#[derive(Debug, PartialEq, Eq)]
pub enum AddressError {
    /// The URL holds a user, a port or a signature.
    HasOptions,
    /// The text completes a sentence about the URL.
    Malformed(&'static str),
}

impl Address {
    /// `rest` is what follows the scheme.
    pub fn parse(cloud: Cloud, rest: &str) -> Result<Self, AddressError> {
        let rest = rest.strip_prefix("//").or(rest.strip_prefix('/')).unwrap_or(rest);
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        let is_signed = rest.split(['?', '&']).skip(1).any(|pair| {
            let name = pair.split('=').next().unwrap_or_default().to_ascii_lowercase();
            name == "sig" || name.ends_with("signature")
        });
        if is_signed || bucket.contains([':', '@']) {
            return Err(AddressError::HasOptions);
        }
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        if !bucket.starts_with(|c: char| c.is_ascii_alphanumeric()) || !bucket.bytes().all(is_plain)
        {
            return Err(AddressError::Malformed("must start with the name of a bucket"));
        }
        if key.split('/').any(|part| part == "..") || key.contains(|c: char| c.is_ascii_control()) {
            return Err(AddressError::Malformed("cannot hold `..` or control characters"));
        }
        // Saves would succeed, but no listing would show them, and a run would start from scratch.
        if key.contains('\\') {
            return Err(AddressError::Malformed(
                "cannot hold a backslash, which some servers store as a slash",
            ));
        }
        Ok(Self { cloud, bucket: bucket.to_owned(), key: String::new() }.join(key))
    }

    pub fn join(&self, name: &str) -> Self {
        let parts = self.key.split('/').chain(name.split('/'));
        let parts: Vec<_> = parts.filter(|part| !matches!(*part, "" | ".")).collect();
        Self { key: parts.join("/"), ..self.clone() }
    }

    /// The folder that this is in, and its name there.
    pub fn split(&self) -> Option<(Self, String)> {
        let (parent, name) = self.key.rsplit_once('/').unwrap_or(("", &self.key));
        (!name.is_empty()).then(|| (Self { key: parent.into(), ..self.clone() }, name.into()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.key.is_empty() { "" } else { "/" };
        write!(f, "{}://{}{separator}{}", self.cloud.scheme(), self.bucket, self.key)
    }
}
