//! Patterns of axes in the notation of `einops.rearrange`, such as `(head row) e -> e head row`.

use std::collections::BTreeSet;

use shardkeep_format::limits;

use super::names::is_identifier;

pub(super) const ELLIPSIS: &str = "...";

/// One side of a pattern: for each axis of an array, the factors that it is the product of.
pub(super) type Side = Vec<Group>;

#[derive(Clone, Debug, Default)]
pub(super) struct Group {
    pub factors: Vec<String>,
    /// Outside parentheses, an ellipsis is several axes, and inside it is several factors.
    pub has_parentheses: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Pattern {
    pub left: Side,
    pub right: Side,
}

impl Pattern {
    /// The error completes a sentence about the rule.
    pub fn parse(text: &str) -> Result<Self, String> {
        let Some((left, right)) = text.split_once("->") else {
            return Err(format!("has axes {text:?} without \"->\""));
        };
        let (left, right) = (parse_side(left)?, parse_side(right)?);
        if left.iter().any(|group| group.has_parentheses && group.has(ELLIPSIS)) {
            return Err("has ... in parentheses on the left, where its length is unknown".into());
        }
        Ok(Self { left, right })
    }

    /// The factors that only one side has, along which elements repeat.
    pub fn one_sided(&self) -> Vec<&str> {
        let [left, right] = [&self.left, &self.right].map(|side| factors(side).collect());
        BTreeSet::symmetric_difference(&left, &right).copied().collect()
    }

    /// The same with `count` factors in place of the ellipsis.
    pub fn expanded(&self, count: usize) -> Self {
        let anonymous: Vec<_> = (0..count).map(|i| format!("{ELLIPSIS}{i}")).collect();
        let expand = |group: &Group| {
            let Some(at) = group.factors.iter().position(|factor| factor == ELLIPSIS) else {
                return vec![group.clone()];
            };
            if !group.has_parentheses {
                return anonymous.iter().map(|factor| Group::of(factor)).collect();
            }
            let factors = [&group.factors[..at], &anonymous, &group.factors[at + 1..]].concat();
            vec![Group { factors, has_parentheses: true }]
        };
        let [left, right] =
            [&self.left, &self.right].map(|side| side.iter().flat_map(expand).collect());
        Self { left, right }
    }
}

impl Group {
    fn of(factor: &str) -> Self {
        Self { factors: vec![factor.into()], has_parentheses: false }
    }

    pub fn has(&self, factor: &str) -> bool {
        self.factors.iter().any(|other| other == factor)
    }

    /// Whether a leaf has this axis. It lacks one that only `numbers` in its name count through.
    pub fn is_in_leaf(&self, numbers: &[String]) -> bool {
        self.factors.is_empty() || !self.factors.iter().all(|factor| numbers.contains(factor))
    }
}

pub(super) fn factors(side: &Side) -> impl Iterator<Item = &str> {
    side.iter().flat_map(|group| &group.factors).map(String::as_str)
}

fn parse_side(text: &str) -> Result<Side, String> {
    let mut side = Side::new();
    let mut open = None::<Group>;
    let mut seen = BTreeSet::new();
    let spaced = text.replace('(', " ( ").replace(')', " ) ");
    for word in spaced.split_whitespace() {
        match (word, &mut open) {
            ("(", None) => open = Some(Group { factors: Vec::new(), has_parentheses: true }),
            (")", Some(_)) => side.extend(open.take()),
            ("(" | ")", _) => return Err("has parentheses that nest or do not match".into()),
            ("1", None) => side.push(Group::default()),
            ("1", Some(_)) => {}
            _ if word != ELLIPSIS && !is_identifier(word) => {
                return Err(format!(
                    "has {word:?} among its axes, which is not a name, 1 or \"...\". \
                     Give lengths in sizes"
                ));
            }
            _ if !seen.insert(word) => {
                return Err(format!("has the axis {word} twice on one side"));
            }
            (_, Some(group)) => group.factors.push(word.into()),
            (_, None) => side.push(Group::of(word)),
        }
        if side.len().max(seen.len()) > limits::RANK {
            return Err(format!("has more than {} axes on one side", limits::RANK));
        }
    }
    if open.is_some() { Err("has a parenthesis that is not closed".into()) } else { Ok(side) }
}
