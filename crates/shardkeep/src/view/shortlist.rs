//! Finds the few patterns that may match a name, so that not every pattern is tried on every name.

use std::collections::{BTreeMap, HashMap};

use aho_corasick::{AhoCorasick, AhoCorasickKind};

use crate::{Error, Result};

/// Files each pattern under one piece of text that all its matches contain.
pub(super) struct Shortlist {
    finder: AhoCorasick,
    /// For each text of the finder, the patterns that are filed under it.
    filed: Vec<Vec<usize>>,
    /// The patterns that require no text.
    unfiled: Vec<usize>,
}

impl Shortlist {
    /// `required` has, for each pattern, texts that a name must contain to match it.
    pub fn new<T: AsRef<str>>(required: &[Vec<T>]) -> Result<Self> {
        let mut counts = HashMap::<&str, usize>::new();
        for text in required.iter().flatten() {
            *counts.entry(text.as_ref()).or_default() += 1;
        }
        let mut filed = BTreeMap::<&str, Vec<usize>>::new();
        let mut unfiled = Vec::new();
        for (pattern, texts) in required.iter().enumerate() {
            let texts = texts.iter().map(T::as_ref).filter(|text| !text.is_empty());
            // The text that the fewest other patterns share tells this one apart best.
            match texts.min_by_key(|text| (counts[text], std::cmp::Reverse(text.len()))) {
                Some(text) => filed.entry(text).or_default().push(pattern),
                None => unfiled.push(pattern),
            }
        }
        // This kind is the quickest to build, and it searches each name only once.
        let finder = AhoCorasick::builder()
            .kind(Some(AhoCorasickKind::NoncontiguousNFA))
            .prefilter(false)
            .build(filed.keys())
            .map_err(|error| Error::mismatch(format!("the patterns are too long: {error}")))?;
        Ok(Self { finder, filed: filed.into_values().collect(), unfiled })
    }

    /// The positions of the patterns that may match `name`, ascending.
    pub fn candidates(&self, name: &str) -> Vec<usize> {
        let found = self.finder.find_overlapping_iter(name);
        let mut texts: Vec<_> = found.map(|found| found.pattern().as_usize()).collect();
        texts.sort_unstable();
        texts.dedup();
        let filed = texts.into_iter().flat_map(|text| &self.filed[text]);
        let mut patterns: Vec<_> = filed.chain(&self.unfiled).copied().collect();
        patterns.sort_unstable();
        patterns
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_meets_only_the_patterns_whose_rarest_text_it_has() {
        let mut required: Vec<_> =
            (0..1000).map(|i| vec!["model.layers".to_owned(), format!(".{i}.")]).collect();
        required.push(vec![String::new()]);
        let shortlist = Shortlist::new(&required).unwrap();
        assert_eq!(shortlist.candidates("model.layers.17.3.17.w"), [3, 17, 1000]);
        assert_eq!(shortlist.candidates("model.layers"), [1000]);
    }
}
