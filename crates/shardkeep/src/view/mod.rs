//! Views of a checkpoint: which leaves are taken, under which names, and in which shapes.

mod computed;
mod mapping;
mod rebuild;
mod rename;
mod select;
mod shortlist;
mod subtree;
mod tally;

pub use mapping::WeightMap;
use rename::{compile_rename, rename};
pub use select::Globs;
use select::{compile_glob, pick_by_all};
use shardkeep_format::Tree;

use crate::read::{Contents, Source};
use crate::{Error, Result};

/// What to make of a checkpoint's tree. The steps apply in the order of the fields.
#[derive(Clone, Copy, Debug, Default)]
pub struct ViewOptions<'a> {
    /// The name of the subtree that stands for the whole.
    pub at: Option<&'a str>,
    /// Globs on leaf names.
    pub select: Option<&'a [String]>,
    /// Regular expressions and their replacements.
    pub rename: &'a [(String, String)],
    pub mapping: Option<&'a WeightMap>,
}

impl Source {
    /// The checkpoint as `options` make it look. No array is read, and the result is read as any
    /// other source is.
    pub fn view(&self, options: ViewOptions<'_>) -> Result<Self> {
        let contents = self.contents();
        let mut notes = contents.notes.clone();
        let mut item = contents.item.clone();
        let at = options.at.map(|at| at.trim_end_matches('/')).filter(|at| !at.is_empty());
        self.check_agreement(at)?;
        let part = match at {
            None => None,
            Some(at) => {
                notes.item = None;
                item = None;
                notes.objects = notes.objects.within(at);
                let found = subtree::subtree(&contents.tree, at)
                    .or_else(|| subtree::subtree(&contents.other_tree()?, at));
                Some(found.ok_or_else(|| subtree::not_found(&self.place(), &contents.tree, at))?)
            }
        };
        let tree = select(part.as_ref().unwrap_or(&contents.tree), options.select, options.rename)?;
        notes.by_name |= !options.rename.is_empty();
        let Some(mapping) = options.mapping else {
            let shown = Contents { notes, item, ..contents.with_tree(tree) };
            return Ok(self.showing(shown, Vec::new()).with_disagreements(Vec::new()));
        };
        if self.has_composites() {
            return Err(Error::unsupported("a mapping cannot apply to the result of another"));
        }
        let (tree, added, twins) = mapping::apply(mapping, self, &tree)?;
        notes.by_name = true;
        notes.item = None;
        let shown = Contents { notes, item: None, ..contents.with_tree(tree) };
        Ok(self.showing(shown, added).with_twins(twins).with_disagreements(Vec::new()))
    }

    /// As [`view`](Self::view), of the [`dequantised`](Self::dequantised) checkpoint if the caller
    /// `widens` its floats. A view that fits only with the scales in it gets them.
    pub fn view_as(&self, options: ViewOptions<'_>, widens: bool) -> Result<Self> {
        if !widens || !self.has_scales() {
            return self.view(options);
        }
        self.dequantised()?.view(options).or_else(|error| self.view(options).or(Err(error)))
    }

    /// For each of `globs`, whether it matches a leaf.
    pub fn matches(&self, globs: &[String]) -> Result<Vec<bool>> {
        select::pick(&self.contents().tree, globs).map(|picked| picked.used)
    }

    /// The other tree that a caller may have in mind: an Orbax step's item, or an item's step.
    pub fn other_view(&self) -> Option<Self> {
        let tree = self.contents().other_tree()?;
        Some(self.showing(Contents { item: None, ..self.contents().with_tree(tree) }, Vec::new()))
    }
}

/// The part of `tree` whose names match any of `globs`, with `renames` applied to them in turn.
/// Items dropped from a list or a tuple leave `None`, so that the others keep their positions.
pub fn select(
    tree: &Tree<usize>,
    globs: Option<&[String]>,
    renames: &[(String, String)],
) -> Result<Tree<usize>> {
    let picked = globs.map_or_else(|| Ok(tree.clone()), |globs| pick_by_all(tree, globs))?;
    if renames.is_empty() { Ok(picked) } else { rename(&picked, renames) }
}

/// Fails if [`select`] would refuse these patterns whatever the tree.
pub fn check_patterns(globs: &[String], renames: &[(String, String)]) -> Result<()> {
    globs.iter().try_for_each(|glob| compile_glob(glob).map(drop))?;
    renames.iter().try_for_each(|(pattern, template)| compile_rename(pattern, template).map(drop))
}
