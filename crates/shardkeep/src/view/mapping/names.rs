//! Leaf names with `{placeholders}`: matching a name, and formatting one.

use std::collections::BTreeSet;

use shardkeep_format::limits;

use super::search::{Bindings, Piece, Search, TooManySplits};

#[derive(Clone, Debug)]
pub(super) struct Template(Vec<Piece>);

pub(super) fn is_identifier(word: &str) -> bool {
    word.starts_with(|c: char| !c.is_numeric())
        && word.chars().all(|c| c.is_alphanumeric() || c == '_')
}

impl Template {
    /// `{{` and `}}` stand for braces. The error completes a sentence about the rule.
    pub fn parse(name: &str) -> Result<Self, String> {
        if name.len() > limits::MAPPING_NAME_BYTES {
            return Err(format!("has a name of more than {} bytes", limits::MAPPING_NAME_BYTES));
        }
        let mut pieces = Vec::new();
        let mut text = String::new();
        let mut rest = name;
        while let Some(at) = rest.find(['{', '}']) {
            let (brace, after) = (&rest[at..=at], &rest[at + 1..]);
            text.push_str(&rest[..at]);
            if let Some(after) = after.strip_prefix(brace) {
                text.push_str(brace);
                rest = after;
                continue;
            }
            let inside = after.split_once('}').filter(|(word, _)| is_identifier(word));
            let (Some((word, after)), "{") = (inside, brace) else {
                return Err(format!(
                    "has a brace in {name:?} that is not part of a placeholder such as {{layer}}. \
                     Write {{{{ or }}}} for a brace in a name"
                ));
            };
            if text.is_empty() && !pieces.is_empty() {
                return Err(format!("has two placeholders with nothing between them in {name:?}"));
            }
            pieces
                .extend([Piece::Text(std::mem::take(&mut text)), Piece::Placeholder(word.into())]);
            rest = after;
        }
        pieces.push(Piece::Text(text + rest));
        match pieces.len() / 2 <= limits::MAPPING_PLACEHOLDERS {
            true => Ok(Self(pieces)),
            false => Err(format!("has more than {} placeholders", limits::MAPPING_PLACEHOLDERS)),
        }
    }

    /// The placeholders, each once, in order.
    pub fn placeholders(&self) -> Vec<&str> {
        let mut seen = BTreeSet::new();
        let words = self.0.iter().filter_map(Piece::placeholder);
        words.filter(|word| seen.insert(*word)).collect()
    }

    /// What the placeholders are in `name`, if it matches. Those in `numbers` take only digits, and
    /// the others any text without a slash. Each takes as little as it can.
    pub fn matches<'a>(
        &'a self,
        name: &'a str,
        numbers: &[String],
    ) -> Result<Option<Bindings<'a>>, TooManySplits> {
        Search::run(&self.0, name, numbers)
    }

    /// The texts between the placeholders.
    pub fn literals(&self) -> Vec<&str> {
        let texts = self.0.iter().filter_map(|piece| match piece {
            Piece::Text(text) => Some(text.as_str()),
            Piece::Placeholder(_) => None,
        });
        texts.collect()
    }

    pub fn format(&self, bindings: &Bindings<'_>) -> String {
        let texts = self.0.iter().map(|piece| match piece {
            Piece::Text(text) => text.as_str(),
            Piece::Placeholder(word) => bindings[word.as_str()],
        });
        texts.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(template: &str, name: &str) -> Option<String> {
        let template = Template::parse(template).unwrap();
        let bindings = template.matches(name, &["n".into()]).unwrap()?;
        Some(bindings.into_values().collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn a_placeholder_takes_the_least_that_it_can_within_one_part() {
        assert_eq!(found("h.{a}.{b}", "h.0.mlp.w").unwrap(), "0 mlp.w");
        assert_eq!(found("{a}.{n}.w", "x.y.12.w").unwrap(), "x.y 12");
        assert_eq!(found("{{{a}}}/{a}", "{é}/é").unwrap(), "é");
        for (template, name) in [("{a}", "x/y"), ("h{a}", "h"), ("{n}", "1a"), ("{a}/{a}", "x/y")] {
            assert_eq!(found(template, name), None, "{template}");
        }
    }

    #[test]
    fn a_near_miss_does_not_try_every_split() {
        assert_eq!(found("{a}.{b}.{c}.{d}.{e}.{f}.{g}/{n}", &(".".repeat(2000) + "/x")), None);
        assert_eq!(found("{a}.{b}.{c}.{d}.{e}.{f}.{g}/{a}", &(".".repeat(2000) + "/x")), None);
    }
}
