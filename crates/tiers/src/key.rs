//! The name of a step, which is also its path in either tier.

use std::fmt;

use shardkeep::engine::plain_step_number;

const LONGEST_ID: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key {
    pub execution: String,
    pub step: i64,
}

impl Key {
    /// The step that the folder `execution/name` would hold.
    pub fn from_names(execution: &str, name: &str) -> Option<Self> {
        let step = plain_step_number(name)?.try_into().ok()?;
        Some(Self { execution: checked_id(execution.into()).ok()?, step })
    }
}

/// An id is one plain name, so that it cannot lead out of a tier or to a hidden file in it.
pub(crate) fn checked_id(id: String) -> Result<String, String> {
    let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if is_plain && (1..=LONGEST_ID).contains(&id.len()) && !id.starts_with('.') {
        return Ok(id);
    }
    Err(format!(
        "execution_id must be an integer, or a name of up to {LONGEST_ID} letters, digits, \
         '_', '-' and '.' that does not start with '.'"
    ))
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.execution, self.step)
    }
}
