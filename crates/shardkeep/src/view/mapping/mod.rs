//! Weight maps: rules that give leaves other names and shapes, and that can be read backwards.
//!
//! A rule's pattern spans a space of *factors*, its elementary axes. Each source and each target of
//! the rule is a box in that space, with a grouping of the factors into axes. So a region of a
//! target is a few boxes, each of which overlaps some sources. The loader turns those into windows
//! on stored arrays, and still decodes each block once.
//!
//! A factor that only the targets have repeats each element. Of one that only the sources have, a
//! target takes the first index, and the whole becomes its *twin*, which each read compares with it.

mod apply;
mod axes;
mod boxes;
mod names;
mod problems;
mod rule;
mod search;
mod shapes;

use serde::{Deserialize, Serialize};
use shardkeep_format::{json, limits};

pub(super) use apply::apply;
use rule::{MapRule, Rule};

use crate::{Error, Result};

/// What becomes of the leaves that no rule takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Rest {
    #[default]
    Error,
    Keep,
    Drop,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with the fields `rules` and `rest`")]
struct Document {
    rules: Vec<MapRule>,
    #[serde(default)]
    rest: Rest,
}

/// Rules that rename, stack, split, transpose and scale leaves. `docs/mappings.md` describes them.
///
/// ```
/// let text = r#"{"rules": [{"source": "h.{l}.weight", "target": "w", "axes": "l f e -> l e f"}]}"#;
/// let mut options = shardkeep::LoadOptions::default();
/// options.mapping = Some(shardkeep::WeightMap::from_json(text)?);
/// # Ok::<(), shardkeep::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct WeightMap {
    rules: Vec<Rule>,
    rest: Rest,
}

impl WeightMap {
    /// Reads a mapping, and checks all of it that does not depend on a checkpoint.
    pub fn from_json(text: impl AsRef<[u8]>) -> Result<Self> {
        let refuse = |why: String| Error::mismatch(format!("the mapping {why}"));
        if text.as_ref().len() > limits::MAPPING_BYTES {
            return Err(refuse(format!("has more than {} bytes", limits::MAPPING_BYTES)));
        }
        // A byte-order mark selects UTF-16. Bytes that do not decode stay, for the error to name.
        let (decoded, _, is_undecodable) = encoding_rs::UTF_8.decode(text.as_ref());
        let text = if is_undecodable { text.as_ref() } else { decoded.as_bytes() };
        let Document { rules, rest } = json::parse(text).map_err(|why| {
            let typo = json::find_typo(text).map(|typo| format!("is malformed: it {typo}."));
            refuse(typo.unwrap_or_else(|| why.to_string()))
        })?;
        if rules.len() > limits::MAPPING_RULES {
            return Err(refuse(format!("has more than {} rules", limits::MAPPING_RULES)));
        }
        Ok(Self { rules: rules.into_iter().map(Rule::new).collect::<Result<_>>()?, rest })
    }

    /// The mapping as JSON, with one rule on each line.
    pub fn to_json(&self) -> String {
        let line = |rule: &Rule| format!("\n    {}", serde_json::json!(rule.written));
        let rules = self.rules.iter().map(line).collect::<Vec<_>>().join(",");
        let rest = serde_json::json!(self.rest);
        format!("{{\n  \"rules\": [{rules}\n  ],\n  \"rest\": {rest}\n}}\n")
    }

    /// The mapping that undoes this one. It fails if a rule loses what would be needed for that.
    pub fn inverse(&self) -> Result<Self> {
        let rules = self.rules.iter().map(Rule::inverse).collect::<Result<_>>()?;
        Ok(Self { rules, rest: self.rest })
    }
}
