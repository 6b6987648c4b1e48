//! Makes a source that has the arrays of another, and some that are computed.

use std::collections::HashMap;

use shardkeep_format::ArrayInfo;

use super::contents::Contents;
use super::formula::{Formula, Operand, Term};
use super::source::Source;

/// The base's arrays keep their numbers, so the loader reads those without a formula as ever.
pub(crate) struct Computation<'a> {
    base: &'a Source,
    inputs: Vec<Source>,
    formulas: HashMap<usize, Formula>,
    /// At first a copy of the base's, for the caller to change.
    pub contents: Contents,
}

/// A source whose arrays can be used in the formulas of a [`Computation`].
#[derive(Clone, Copy)]
pub(crate) struct Joined<'a> {
    source: &'a Source,
    first_input: usize,
}

impl<'a> Computation<'a> {
    pub fn on(base: &'a Source) -> Self {
        let mut contents = base.stored.with_tree(base.stored.tree.clone());
        contents.notes.nonfinite = None;
        Self { base, inputs: base.inputs().to_vec(), formulas: (*base.formulas).clone(), contents }
    }

    pub fn base(&self) -> Joined<'a> {
        Joined { source: self.base, first_input: 0 }
    }

    pub fn join(&mut self, source: &'a Source) -> Joined<'a> {
        let first_input = self.inputs.len();
        self.inputs.extend_from_slice(source.inputs());
        Joined { source, first_input }
    }

    /// Returns the new array's number.
    pub fn add(&mut self, info: ArrayInfo, formula: Formula) -> usize {
        let array = self.contents.arrays.len();
        self.contents.arrays.push(info);
        self.formulas.insert(array, formula);
        array
    }

    pub fn replace(&mut self, array: usize, info: ArrayInfo, formula: Formula) {
        self.contents.arrays[array] = info;
        self.formulas.insert(array, formula);
    }

    pub fn finish(self, place: String) -> Source {
        self.base.with_formulas(place, self.contents, self.inputs, self.formulas)
    }
}

impl<'a> Joined<'a> {
    pub fn info(self, array: usize) -> &'a ArrayInfo {
        &self.source.stored.arrays[array]
    }

    pub fn formula(self, array: usize) -> Formula {
        let stored = || Formula::of(1.0, Term::Stored(Operand::new(0, array, self.info(array))));
        let own = self.source.formulas.get(&array).cloned().unwrap_or_else(stored);
        own.after_inputs(self.first_input)
    }
}
