//! Views of a checkpoint: which leaves are taken, and under which names.

mod rename;
mod select;
mod subtree;

pub use select::{check_patterns, select};

use crate::Result;
use crate::read::{Contents, Source};

/// What to make of a checkpoint's tree. The steps apply in the order of the fields.
#[derive(Clone, Copy, Debug, Default)]
pub struct ViewOptions<'a> {
    /// The name of the subtree that stands for the whole.
    pub at: Option<&'a str>,
    /// Globs on leaf names.
    pub select: Option<&'a [String]>,
    /// Regular expressions and their replacements.
    pub rename: &'a [(String, String)],
}

impl Source {
    /// The checkpoint as `options` make it look. No array is read, and the result is read as any
    /// other source is.
    pub fn view(&self, options: ViewOptions<'_>) -> Result<Self> {
        let contents = self.contents();
        let (mut notes, mut item) = (contents.notes.clone(), contents.item.clone());
        let part = match options.at.map(|at| at.trim_end_matches('/')).filter(|at| !at.is_empty()) {
            None => None,
            Some(at) => {
                (notes.item, item) = (None, None);
                let found = subtree::subtree(&contents.tree, at)
                    .or_else(|| subtree::subtree(&contents.other_tree()?, at));
                Some(found.ok_or_else(|| subtree::not_found(&self.place(), &contents.tree, at))?)
            }
        };
        let tree = select(part.as_ref().unwrap_or(&contents.tree), options.select, options.rename)?;
        notes.by_name |= !options.rename.is_empty();
        Ok(self.showing(Contents { notes, item, ..contents.with_tree(tree) }))
    }

    /// The other tree that a caller may have in mind: an Orbax step's item, or an item's step.
    pub fn other_view(&self) -> Option<Self> {
        let tree = self.contents().other_tree()?;
        Some(self.showing(Contents { item: None, ..self.contents().with_tree(tree) }))
    }
}
