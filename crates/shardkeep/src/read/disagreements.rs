//! The leaves in which the sources of a mean differ. They fail only a caller who asks for them.

use super::contents::{Disagreement, Item};
use super::scales::dotted;
use super::source::Source;
use crate::Result;
use crate::error::ensure_no_problems;

impl Source {
    pub(crate) fn disagreements(&self) -> &[Disagreement] {
        &self.disagreements
    }

    pub(crate) fn with_disagreements(mut self, disagreements: Vec<Disagreement>) -> Self {
        self.disagreements = disagreements.into();
        self
    }

    /// Fails if this is a mean whose sources differ within `at`, or without it anywhere. Every view
    /// checks this.
    pub fn check_agreement(&self, at: Option<&str>) -> Result<()> {
        let prefixes = self.prefixes_for(at);
        let is_wanted = |leaf: &&Disagreement| {
            let name = format!("{}.", leaf.name);
            prefixes.iter().any(|prefix| name.starts_with(prefix))
        };
        let lines = self.disagreements.iter().filter(is_wanted).map(|leaf| leaf.line.clone());
        ensure_no_problems(format!("{} has leaves without a mean", self.place), lines.collect())
    }

    /// How the names under `at` may begin. It may be a name in an Orbax step, or in its only item.
    fn prefixes_for(&self, at: Option<&str>) -> Vec<String> {
        let Some(at) = at else { return vec![String::new()] };
        let prefix = format!("{}.", dotted(at));
        let other = match &self.stored.item {
            Some(Item::Only(item)) => Some(format!("{item}.{prefix}")),
            Some(Item::Opened(item)) => prefix.strip_prefix(&format!("{item}.")).map(Into::into),
            None => None,
        };
        other.into_iter().chain([prefix]).collect()
    }
}
