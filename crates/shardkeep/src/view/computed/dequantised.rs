//! Quantised weights as the floats that they stand for, in place of themselves and their scales.

use std::collections::HashMap;

use shardkeep_array::DType;
use shardkeep_format::{ArrayInfo, Role, Tree, Value};

use super::edit::edit;
use crate::read::{Computation, Source};
use crate::{Error, Result};

impl Source {
    /// This checkpoint with the weights of known schemes dequantised. A weight stays as it is if
    /// [`taking`](Self::taking) has named it or its scale. A view that was made before does too.
    pub fn dequantised(&self) -> Result<Self> {
        if self.is_view() || !self.has_scales() {
            return Ok(self.clone());
        }
        let dtype = self.usual_float();
        let mut computation = Computation::on(self);
        let mut suffixes = HashMap::new();
        for (array, scheme) in self.schemes()? {
            let Ok(scheme) = scheme else { continue };
            if !self.is_taken(array, &scheme.scale) {
                let info = ArrayInfo { shape: scheme.shape, dtype, role: Role::Array };
                computation.replace(array, info, scheme.formula);
                suffixes.insert(array, scheme.suffix);
            }
        }
        if suffixes.is_empty() {
            return Ok(self.clone());
        }
        let spent = self.scales_of_only(|array| suffixes.contains_key(&array));
        let mut tree =
            edit(&self.contents().tree, |name, leaf| (!spent.contains(name)).then(|| leaf.clone()));
        strip_suffixes(&mut tree, &suffixes);
        let clash = |why| Error::mismatch(format!("{}, once dequantised, {why}", self.place()));
        tree.validate(computation.contents.arrays.len()).map_err(clash)?;
        computation.contents.tree = tree;
        Ok(computation.finish(self.place()))
    }

    /// The dtype of the largest array that is not quantised, which is as a rule the model's own.
    fn usual_float(&self) -> DType {
        let arrays = self.contents().arrays.iter().enumerate();
        let floats = arrays.filter(|&(n, info)| info.dtype.is_wide_float() && !self.is_scale(n));
        let tensors = floats.map(|(_, info)| info).filter(|info| info.region().len() > 1);
        tensors.max_by_key(|info| info.region().len()).map_or(DType::Float32, |info| info.dtype)
    }
}

/// Gives each packed weight the name that it has unpacked.
fn strip_suffixes(tree: &mut Tree<usize>, suffixes: &HashMap<usize, &str>) {
    let Tree::Branch(_, children) = tree else { return };
    for (key, child) in children {
        let array = child.get("value").unwrap_or(child).as_array();
        if let (Value::Str(key), Some(suffix)) = (key, array.and_then(|array| suffixes.get(array)))
        {
            *key = key.strip_suffix(suffix).unwrap_or(key).to_owned();
        }
        strip_suffixes(child, suffixes);
    }
}
