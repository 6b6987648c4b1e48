//! All that keeps a mapping from fitting a checkpoint, for one error to list.

use std::collections::{BTreeMap, HashMap};

use shardkeep_format::abridge;

use crate::{Error, Result};

/// Lines of each kind in an error.
pub(super) const MOST_LISTED: usize = 300;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Problem {
    Untaken,
    TakenTwice,
    UnusedRule,
    Gap,
    Misfit,
    Clash,
}

impl Problem {
    fn heading(self) -> &'static str {
        match self {
            Self::Untaken => "No rule takes these leaves. Add rules, or set rest to keep or drop:",
            Self::TakenTwice => "Several rules take these leaves:",
            Self::UnusedRule => "These rules match no leaf:",
            Self::Gap => "These leaves are missing from a stack or a list:",
            Self::Misfit => "These leaves do not fit their rules:",
            Self::Clash => "These names cannot be given:",
        }
    }
}

#[derive(Default)]
pub(super) struct Problems(BTreeMap<Problem, Vec<String>>);

impl Problems {
    /// `line` is printable.
    pub fn add(&mut self, problem: Problem, line: String) {
        self.0.entry(problem).or_default().push(line);
    }

    pub fn check(self, place: &str) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut message = format!("{place} does not fit the mapping.");
        for (problem, mut lines) in self.0 {
            let count = lines.len();
            if count > MOST_LISTED {
                lines = varied_first(lines);
            }
            let lines = abridge(lines, count, MOST_LISTED).join("\n    ");
            message += &format!("\n  {}\n    {lines}", problem.heading());
        }
        Err(Error::Mismatch(message))
    }
}

/// Puts off the lines that differ from earlier ones only in their numbers, as a model's layers do.
fn varied_first(lines: Vec<String>) -> Vec<String> {
    let mut seen = HashMap::<String, usize>::new();
    let with_turn = |line: String| {
        let turn = seen.entry(line.replace(|c: char| c.is_ascii_digit(), "")).or_default();
        *turn += 1;
        (*turn, line)
    };
    let mut lines: Vec<_> = lines.into_iter().map(with_turn).collect();
    lines.sort_by_key(|(turn, _)| *turn);
    lines.into_iter().map(|(_, line)| line).collect()
}
