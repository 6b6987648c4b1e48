//! An open checkpoint of any format, and what it knows without reading its arrays.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use shardkeep_array::{DType, Region};
use shardkeep_format::{ArrayInfo, Hash, Tree};
use shardkeep_store::sync::Mutex;

use super::Format;
use super::catalog::{Blocks, Catalog, Split};
use super::composite::{Composite, Twins};
use super::contents::{Contents, Disagreement};
use super::formula::Formula;
use super::loader::Loader;
use super::scales::{Scales, Taken};
use super::spares::Copies;
use super::supplied::{Supplied, Supplier};
use crate::folder::ReadFolder;
use crate::runtime::Budget;
use crate::{Error, Result};

/// An open checkpoint. `load.rs` reads its arrays, and `verify.rs` checks them.
#[derive(Clone)]
pub struct Source {
    pub(super) store: ReadFolder,
    pub(super) place: String,
    pub(super) catalog: Arc<dyn Catalog>,
    /// What the files hold. Messages name arrays as it does.
    pub(super) stored: Arc<Contents>,
    /// What callers see, which in a view is something else.
    pub(super) shown: Arc<Contents>,
    /// The arrays of `shown` that come after the stored ones.
    pub(super) composites: Arc<[Composite]>,
    /// The arrays of `stored` that are computed, and not read as they are.
    pub(super) formulas: Arc<HashMap<usize, Formula>>,
    /// The checkpoints that have their operands. The first has `store` and `catalog`.
    pub(super) inputs: Arc<[Source]>,
    pub(super) disagreements: Arc<[Disagreement]>,
    /// What must equal arrays of `shown`.
    pub(super) twins: Arc<Twins>,
    /// The scales of the quantised weights in `stored`. They are found on first use.
    pub(super) scales: Arc<Mutex<Option<Arc<Scales>>>>,
    pub(super) taken: Arc<Taken>,
    warnings: Arc<Mutex<Vec<String>>>,
    /// Set if `store` and `catalog` are only the first of several copies.
    pub(super) copies: Option<Arc<dyn Copies>>,
    fills_absent_chunks: bool,
}

impl Source {
    pub(crate) fn new(
        store: ReadFolder,
        place: String,
        contents: Contents,
        catalog: Arc<dyn Catalog>,
    ) -> Self {
        let stored = Arc::new(contents);
        let shown = Arc::clone(&stored);
        Self {
            store,
            place,
            catalog,
            stored,
            shown,
            composites: [].into(),
            formulas: Arc::default(),
            inputs: [].into(),
            disagreements: [].into(),
            twins: Arc::default(),
            scales: Arc::default(),
            taken: Arc::default(),
            warnings: Arc::default(),
            copies: None,
            fills_absent_chunks: false,
        }
    }

    /// The same checkpoint, whose save the caller knows to have finished. In JAX's pytree format,
    /// which cannot show that, an absent chunk then reads as the fill value.
    pub fn filling_absent_chunks(&self) -> Self {
        let inputs = self.inputs.iter().map(Self::filling_absent_chunks).collect();
        Self { fills_absent_chunks: true, inputs, ..self.clone() }
    }

    pub(crate) fn with_copies(self, copies: Arc<dyn Copies>) -> Self {
        Self { copies: Some(copies), ..self }
    }

    pub(crate) fn supplied(place: String, contents: Contents, supplier: Arc<dyn Supplier>) -> Self {
        let copy = Arc::new(contents.with_tree(Tree::Placeholder));
        let supplied = Arc::new(Supplied { supplier, contents: copy, place: place.clone() });
        Self::new(ReadFolder::shared(supplied.clone()), place, contents, supplied)
    }

    /// The same view, of stored arrays that `supplier` has a copy of in `place`. It has those that
    /// are computed here in `dtypes`.
    pub(crate) fn supplied_by(
        &self,
        place: &str,
        supplier: Arc<dyn Supplier>,
        dtypes: &HashMap<usize, DType>,
    ) -> Self {
        let stored = Arc::new(self.stored.with_dtypes(dtypes));
        let contents = Arc::clone(&stored);
        let supplied = Arc::new(Supplied { supplier, contents, place: place.into() });
        Self {
            store: ReadFolder::shared(supplied.clone()),
            catalog: supplied,
            stored,
            formulas: Arc::default(),
            copies: None,
            ..self.clone()
        }
    }

    /// The same checkpoint with other contents, whose arrays keep their numbers. Those that are
    /// `added` get the next ones.
    pub(crate) fn showing(&self, mut shown: Contents, added: Vec<(ArrayInfo, Composite)>) -> Self {
        let (infos, added): (Vec<_>, Vec<_>) = added.into_iter().unzip();
        shown.arrays.extend(infos);
        let composites = self.composites.iter().cloned().chain(added).collect();
        Self { shown: Arc::new(shown), composites, ..self.clone() }
    }

    /// The same files as the first of `inputs`, under other contents that have `formulas`.
    pub(super) fn with_formulas(
        &self,
        place: String,
        contents: Contents,
        inputs: Vec<Self>,
        formulas: HashMap<usize, Formula>,
    ) -> Self {
        let stored = Arc::new(contents);
        Self {
            place,
            shown: Arc::clone(&stored),
            stored,
            formulas: Arc::new(formulas),
            inputs: inputs.into(),
            scales: Arc::default(),
            ..self.clone()
        }
    }

    /// The checkpoints that this is computed from, or else itself alone.
    pub(crate) fn inputs(&self) -> &[Self] {
        if self.inputs.is_empty() { std::slice::from_ref(self) } else { &self.inputs }
    }

    /// Whether some of the arrays are computed.
    pub fn has_formulas(&self) -> bool {
        !self.formulas.is_empty()
    }

    pub(crate) fn is_view(&self) -> bool {
        !Arc::ptr_eq(&self.stored, &self.shown)
    }

    /// Whether an array is, or is made of, one that is computed.
    pub fn is_computed(&self, array: usize) -> bool {
        self.has_formulas() && self.origins(array).any(|n| self.formulas.contains_key(&n))
    }

    pub(crate) fn with_twins(self, twins: Twins) -> Self {
        Self { twins: Arc::new(twins), ..self }
    }

    /// `None` for an array that is stored as it is.
    pub(crate) fn composite(&self, array: usize) -> Option<&Composite> {
        self.composites.get(array.checked_sub(self.stored.arrays.len())?)
    }

    pub(crate) fn has_composites(&self) -> bool {
        !self.composites.is_empty()
    }

    pub(crate) fn has_fixed_blocks(&self) -> bool {
        self.catalog.has_fixed_blocks()
    }

    /// A sort key for reading many arrays. Composites that share stored arrays become neighbours,
    /// so that those can be released early. Stored arrays come first, and keep their order.
    pub(crate) fn read_order(&self, array: usize) -> usize {
        if self.composite(array).is_some() { array } else { 0 }
    }

    /// The stored arrays whose elements are in `array`.
    pub fn origins(&self, array: usize) -> impl Iterator<Item = usize> {
        let composite = self.composite(array);
        let inputs = composite.into_iter().flat_map(Composite::inputs).map(|input| input.array);
        inputs.chain(composite.is_none().then_some(array))
    }

    pub fn contents(&self) -> &Contents {
        &self.shown
    }

    pub(crate) fn store(&self) -> &ReadFolder {
        &self.store
    }

    /// Where the checkpoint is, fit for a message.
    pub fn place(&self) -> String {
        self.place.clone()
    }

    /// The same checkpoint, which messages call `place`.
    pub fn with_place(self, place: String) -> Self {
        Self { place, ..self }
    }

    /// Checks that the files are large enough for the sizes that these arrays claim. Call it before
    /// allocating or planning by those sizes.
    pub(crate) fn ensure_plausible(&self, arrays: &[usize]) -> Result<()> {
        let mut by_input = vec![BTreeSet::new(); self.inputs().len()];
        for array in arrays.iter().flat_map(|&array| self.origins(array)) {
            match self.formulas.get(&array) {
                Some(formula) => {
                    formula.operands().for_each(|one| _ = by_input[one.input].insert(one.array));
                }
                None => _ = by_input[0].insert(array),
            }
        }
        let mut inputs = self.inputs().iter().zip(by_input);
        inputs
            .try_for_each(|(input, arrays)| input.catalog.ensure_plausible(&Vec::from_iter(arrays)))
    }

    /// For each axis of an array, the indices at which a read can be cut without reading a block twice.
    pub fn edges(&self, array: usize) -> Vec<Vec<usize>> {
        match self.composite(array) {
            Some(composite) => composite.edges(|input| self.edges(input)),
            None => match self.formulas.get(&array) {
                Some(formula) => formula.edges(|one| self.inputs[one.input].edges(one.array)),
                None => self.catalog.edges(array),
            },
        }
    }

    pub fn layout(&self, array: usize) -> Split {
        match self.composite(array) {
            None if !self.is_computed(array) => self.catalog.split(array),
            _ => Split::none(&self.shown.arrays[array]),
        }
    }

    /// Milliseconds from 1970.
    pub fn created(&self) -> Option<u64> {
        self.stored.created
    }

    /// Bytes in the files of array data.
    pub fn stored_bytes(&self) -> Result<u64> {
        self.catalog.stored_bytes(self.index_threads(Budget::new(None)?))
    }

    /// The regions of an array for whose elements the format has a hash.
    pub fn hashes(&self, array: usize) -> Result<Vec<(Region, Hash)>> {
        if self.stored.format != Format::Shardkeep
            || self.composite(array).is_some()
            || self.is_computed(array)
        {
            return Ok(Vec::new());
        }
        let mut found =
            self.find(&[(array, &self.stored.arrays[array].region())], Budget::new(None)?)?;
        let hashes = found.blocks.into_iter().filter_map(|block| Some((block.region, block.hash?)));
        found.damage.pop().map_or_else(|| Ok(hashes.collect()), Err)
    }

    /// Warnings about what the reads so far had to guess. The caller shows them to the user.
    pub fn take_warnings(&self) -> Vec<String> {
        self.inputs().iter().flat_map(|input| std::mem::take(&mut *input.warnings.lock())).collect()
    }

    pub(super) fn loader(&self) -> Loader<'_> {
        Loader { store: &self.store, place: &self.place, contents: &self.stored, survey: None }
    }

    pub(super) fn find(&self, wanted: &[(usize, &Region)], budget: Budget) -> Result<Blocks> {
        let mut found = self.catalog.blocks(wanted, self.index_threads(budget))?;
        if !self.fills_absent_chunks {
            // Any certain damage is the better error, and no option makes it load.
            let absent = found.absent_chunks.take().filter(|_| found.damage.is_empty());
            found.damage.extend(absent);
            self.warnings.lock().append(&mut found.warnings);
        }
        Ok(found)
    }

    fn index_threads(&self, budget: Budget) -> usize {
        budget.threads + self.store.tuning().in_flight
    }

    /// Files that vanish because the checkpoint was deleted or replaced are no damage. And without
    /// checksums, a read that went well may have mixed the old checkpoint with the new.
    pub(super) fn unless_gone(&self, result: Result<()>) -> Result<()> {
        let is_damage = |error: &Error| matches!(error, Error::Corrupt(_) | Error::Storage { .. });
        let is_doubtful = match result {
            Ok(()) => self.stored.format != Format::Shardkeep,
            Err(ref error) => is_damage(error),
        };
        if is_doubtful && self.catalog.is_gone() {
            let why = "was deleted or replaced while it was being read";
            return Err(Error::not_found(format!("{} {why}", self.place)));
        }
        if result.as_ref().is_err_and(is_damage) {
            self.catalog.note_damage();
        }
        result
    }
}
