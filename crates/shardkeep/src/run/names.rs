//! What the name of a file or a folder says about the step in it.

use crate::formats::orbax::step::step_number;

/// What libraries write before the number of a step. After another word, as in `resnet50`, a number
/// may mean anything.
const STEP_WORDS: [&str; 7] =
    ["checkpoint", "chkpt", "ckpt", "global_step", "iter", "iteration", "step"];
const FILE_SUFFIXES: [&str; 2] = [".msgpack", ".safetensors"];

/// The name that Shardkeep gives a step.
pub fn step_name(number: u64) -> String {
    number.to_string()
}

/// The step that Shardkeep would give this name: `100`, but not `0100` or `+100`.
pub fn plain_step_number(name: &str) -> Option<u64> {
    name.parse().ok().filter(|&number| step_name(number) == name)
}

/// A name that ends in a step's number, such as `000100`, `ckpt100` or `step-100.msgpack`.
#[derive(Clone, Copy)]
pub(super) struct NumberedName<'a> {
    pub name: &'a str,
    pub prefix: &'a str,
    pub number: u64,
}

impl<'a> NumberedName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let stem = FILE_SUFFIXES.iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name);
        let prefix = stem.trim_end_matches(|c: char| c.is_ascii_digit());
        let found = Self { name, prefix, number: stem[prefix.len()..].parse().ok()? };
        (found.is_orbax_style() || found.has_step_prefix()).then_some(found)
    }

    /// Whether Orbax's manager can give a step this name. It takes any prefix.
    pub fn is_orbax_style(self) -> bool {
        step_number(self.name).is_some()
    }

    /// Whether the name alone says that its number counts steps.
    pub fn has_step_prefix(self) -> bool {
        let word = self.prefix.strip_suffix(['_', '-', '.']).unwrap_or(self.prefix);
        self.prefix.is_empty() || STEP_WORDS.iter().any(|known| word.eq_ignore_ascii_case(known))
    }

    /// Whether `other` has this prefix and a number that is not whole, as Flax allows. Which of the
    /// two is the later step is then not for us to say.
    pub fn has_fractional_sibling(self, other: &str) -> bool {
        let number = other.strip_prefix(self.prefix).unwrap_or_default();
        number.parse::<u64>().is_err() && number.parse().is_ok_and(f64::is_finite)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_counts_only_where_it_clearly_is_a_step() {
        let number = |name| NumberedName::parse(name).map(|found| found.number);
        for name in ["040", "ckpt40", "Step-40", "checkpoint_40.msgpack", "run2_40"] {
            assert_eq!(number(name), Some(40), "{name}");
        }
        for name in ["checkpoint_0.5", "checkpoint_-4", "resnet50", "epoch2-step40", "-4", "step"] {
            assert_eq!(number(name), None, "{name}");
        }
    }
}
