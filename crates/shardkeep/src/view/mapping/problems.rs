//! All that keeps a mapping from fitting a checkpoint, for one error to list.

use std::collections::{BTreeMap, HashMap};

use shardkeep_format::abridge;

use crate::{Error, Result};

/// Lines of each kind in an error.
pub(super) const MOST_LISTED: usize = 300;
/// Lines of each kind that those are chosen from. The rest are only counted.
const MOST_KEPT: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Problem {
    Untaken,
    UntakenScale,
    TakenTwice,
    UnusedRule,
    NothingLeft,
    Gap,
    Misfit,
    Clash,
}

impl Problem {
    fn heading(self) -> &'static str {
        match self {
            Self::Untaken => "No rule takes these leaves. Add rules, or set rest to keep or drop:",
            Self::UntakenScale => {
                "No rule takes these scales, without which their quantised weights are wrong. To \
                 dequantise those, ask for a wider float:"
            }
            Self::TakenTwice => {
                "Several rules take these leaves. Narrow their names, or set copy in all but one:"
            }
            Self::UnusedRule => "These rules match no leaf, and are not optional:",
            Self::NothingLeft => "Every leaf would be dropped, since no rule matches any:",
            Self::Gap => "These leaves are missing from a stack or a list:",
            Self::Misfit => "These leaves do not fit their rules:",
            Self::Clash => "These names cannot be given:",
        }
    }
}

#[derive(Default)]
pub(super) struct Problems(BTreeMap<Problem, Lines>);

#[derive(Default)]
struct Lines {
    kept: Vec<String>,
    count: usize,
}

impl Problems {
    /// `line` is printable.
    pub fn add(&mut self, problem: Problem, line: String) {
        let lines = self.0.entry(problem).or_default();
        lines.count += 1;
        if lines.kept.len() < MOST_KEPT {
            lines.kept.push(line);
        }
    }

    pub fn check(self, place: &str) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut message = format!("{place} does not fit the mapping.");
        for (problem, Lines { kept: mut lines, count }) in self.0 {
            if count > MOST_LISTED {
                lines = varied_first(lines);
            }
            let lines = abridge(lines, count, MOST_LISTED).join("\n    ");
            message += &format!("\n  {}\n    {lines}", problem.heading());
        }
        Err(Error::mismatch(message))
    }
}

/// Moves to the end the lines that repeat earlier ones but for their numbers, as layers' names do.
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
