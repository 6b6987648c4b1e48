//! What a checkpoint knows of its quantised weights, and the reads that it refuses for their sake.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use shardkeep_array::{Casting, DType};
use shardkeep_format::model_config::ModelConfig;
use shardkeep_format::{ArrayInfo, Tree, Value};

use super::scales::{Scale, Scales, Taken, is_widened};
use super::schemes::{Scheme, recognise};
use super::source::Source;
use crate::error::Hint;
use crate::{Error, Result};

impl Source {
    fn scales(&self) -> Arc<Scales> {
        Arc::clone(self.scales.lock().get_or_insert_with(|| Arc::new(Scales::find(&self.stored))))
    }

    /// Whether the checkpoint has a quantised weight with a scale beside it, in this view or not.
    pub fn has_scales(&self) -> bool {
        !self.scales().is_empty()
    }

    /// Whether an array is, or is made of, the scale of a quantised weight.
    pub fn is_scale(&self, array: usize) -> bool {
        let scales = self.scales();
        self.origins(array).any(|stored| scales.is_scale(stored))
    }

    /// The names of the scales that only `chosen` weights have, with dots between their keys.
    pub(crate) fn scales_of_only(&self, chosen: impl Fn(usize) -> bool) -> HashSet<String> {
        let scales = self.scales();
        let names = |is_chosen: bool| -> HashSet<_> {
            let weights = scales.weights().filter(|&(array, _)| chosen(array) == is_chosen);
            weights.flat_map(|(_, found)| &found.scales).map(|scale| scale.dotted.clone()).collect()
        };
        &names(true) - &names(false)
    }

    /// The `config.json` beside the weights. Without one, nothing is known.
    pub(crate) fn model_config(&self) -> Result<ModelConfig> {
        Ok(self.store.decode(ModelConfig::FILE, ModelConfig::decode)?.unwrap_or_default())
    }

    /// How each quantised weight is dequantised, or why it cannot be.
    pub(crate) fn schemes(&self) -> Result<BTreeMap<usize, Result<Scheme, String>>> {
        let config = match self.model_config() {
            Err(error @ (Error::Corrupt(_) | Error::Unsupported(_))) => Err(error.to_string()),
            result => Ok(result?),
        };
        let scheme = |array, found| {
            let scheme = recognise(&self.stored, array, found, config.as_ref()?)?;
            // Where merging has replaced a weight or a scale, the two no longer belong together.
            let is_replaced = scheme.formula.operands().any(|one| self.is_computed(one.array));
            if is_replaced { Err("it or its scale is from an adapter".into()) } else { Ok(scheme) }
        };
        Ok(self.scales().weights().map(|(array, found)| (array, scheme(array, found))).collect())
    }

    /// Whether [`taking`](Self::taking) has named this weight or its scale.
    pub(crate) fn is_taken(&self, weight: usize, scale: &Scale) -> bool {
        self.taken.arrays.contains(&weight) || self.taken.may_have(scale)
    }

    /// The same checkpoint, for a caller who loads each of these arrays and numbers. A quantised
    /// weight whose scale is among them may then be cast to a wider dtype.
    pub fn taking(&self, arrays: &[usize], numbers: &[f64]) -> Self {
        let mut taken = Taken::default();
        taken.arrays.extend(arrays.iter().flat_map(|&array| self.origins(array)));
        numbers.iter().for_each(|&number| taken.numbers.add(number));
        let mut source = self.clone();
        source.taken = Arc::new(taken);
        source
    }

    /// Refuses to read a quantised weight as a wider dtype without its scale. Every read checks this,
    /// and a caller with many reads ahead can check it first.
    pub fn check_widening(&self, wanted: impl IntoIterator<Item = (usize, DType)>) -> Result<()> {
        for (array, dtype) in wanted {
            let info = self.shown.arrays.get(array).filter(|info| is_widened(info, dtype));
            let Some(ArrayInfo { dtype: stored, .. }) = info else { continue };
            let scales = self.scales();
            for weight in self.origins(array) {
                let is_left = |scale: &&Scale| !self.taken.has(scale, &scales);
                if let Some(scale) = scales.of(weight).iter().find(is_left) {
                    let advice = match self.schemes()?.remove(&weight) {
                        _ if self.taken.may_have(scale) => format!(
                            "Another stored number equals that scale, and it is unclear which is \
                             wanted. Ask for both, or keep the weight as {stored}."
                        ),
                        Some(Err(why)) => format!(
                            "Shardkeep cannot dequantise it: {}. Keep the weight as {stored} with \
                             its scale, and apply the scale yourself.",
                            why.trim_end_matches('.')
                        ),
                        _ => "To dequantise it, give `load`, `open` or `convert` a wider dtype, \
                              and leave the scale out of any selection or rule."
                            .into(),
                    };
                    return Err(Error::mismatch(format!(
                        "{}: {} is a quantised {stored} weight, and as {dtype} it would be wrong \
                         without its scale, {}.\n  {advice}",
                        self.place,
                        self.stored.name_of(weight),
                        scale.name,
                    )));
                }
            }
        }
        Ok(())
    }

    /// Refuses to write a quantised weight without its scale. In the new checkpoint nothing would
    /// show that it has one.
    pub(crate) fn check_scales_kept(&self, tree: &Tree<usize>, casting: Casting) -> Result<()> {
        if casting == Casting::Unsafe || !self.has_scales() {
            return Ok(());
        }
        let mut kept = Taken::default();
        tree.walk(&mut |_, node| {
            match *node {
                Tree::Array(array) => kept.arrays.extend(self.origins(array)),
                Tree::Value(Value::Float(number)) => kept.numbers.add(number),
                _ => {}
            }
            true
        });
        let scales = self.scales();
        let weights = kept.arrays.iter().filter(|&&array| !self.is_computed(array));
        let lost = weights.filter_map(|&weight| {
            Some((weight, scales.of(weight).iter().find(|scale| !kept.has(scale, &scales))?))
        });
        let Some((weight, scale)) = lost.min_by_key(|&(weight, _)| weight) else { return Ok(()) };
        Err(Error::mismatch(format!(
            "{}: {} is a quantised weight, and might be written without its scale, {}.\n  \
             Keep the scale too, dequantise with a wider dtype, or ask for an unsafe cast.",
            self.place,
            self.stored.name_of(weight),
            scale.name,
        )))
    }

    /// Refuses to round floats to 8 bits or fewer. That takes a scale, which no cast makes.
    pub fn check_narrowing(
        &self,
        wanted: impl IntoIterator<Item = (usize, DType)>,
        casting: Casting,
    ) -> Result<()> {
        let is_narrowed = |&(array, to): &(usize, DType)| {
            let from = self.shown.arrays[array].dtype;
            casting != Casting::Unsafe && from.is_float() && from != to && to.size() == 1
        };
        let Some((array, to)) = wanted.into_iter().find(is_narrowed) else { return Ok(()) };
        let why = format!(
            "{}: {} is {}, and a cast to {to} without a scale would lose most of its precision.",
            self.place,
            self.shown.name_of(array),
            self.shown.arrays[array].dtype,
        );
        Err(Error::mismatch(why).with_hint(Hint::UnsafeCast))
    }
}
