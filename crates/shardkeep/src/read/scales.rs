//! Recognises quantised weights by the scales that are stored beside them.
//!
//! Such a weight means its elements times its scale. Cast to a wider type alone, it would pass for
//! an ordinary weight, and be wrong by that factor.
//!
//! Weights and scales are paired by their stored names, so that no view can hide a scale.

use std::collections::{HashMap, HashSet};

use shardkeep_array::DType;
use shardkeep_format::{ArrayInfo, KeyPath, Role, Tree, Value, printable};

use super::contents::Contents;

/// What follows a weight's name in that of its scale, as in `up.weight_scale_inv`.
const SUFFIXES: [&str; 11] = [
    "_scale",
    "_scale_inv",
    "_scale_2",
    "_scales",
    "_scaler",
    "_global_scale",
    "_quantized_scale",
    "_absmax",
    ".scale",
    ".scales",
    ".absmax",
];
/// What may end a weight's name, and not be in that of its scale, as in MXFP4's `up_blocks`.
const PACKINGS: [&str; 6] = ["_blocks", "_packed", "_q", "_quantized", "_int8", "_fp8"];
/// A leaf with one of these keys is a weight, so a sibling with a key in [`SIBLINGS`] is its scale.
const WEIGHTS: [&str; 11] = [
    "weight",
    "weights",
    "kernel",
    "embedding",
    "w",
    "q",
    "qweight",
    "qvalue",
    "quantized_value",
    "blocks",
    "_data",
];
const SIBLINGS: [&str; 8] = [
    "scale",
    "scales",
    "scale_inv",
    "_scale",
    "weight_scale",
    "scale_weight",
    "qscale_weight",
    "SCB",
];
/// Each of the names above contains one of these.
const MARKS: [&str; 3] = ["scale", "absmax", "SCB"];
/// A key with one of these in it is of something else that the weights beside it depend on.
const CORRECTIONS: [&str; 7] =
    ["zero", "_zp", "offset", "shift", "g_idx", "pre_quant_scale", "biases"];
/// The same for AQT's `qvalue`. Beside any other weight, a bias is the layer's.
const QVALUE_CORRECTIONS: [&str; 2] = ["bias", "sparsity_mask"];
/// How the names of weights end that have several numbers in each 32-bit integer.
const PACKED_IN_WORDS: [&str; 2] = ["weight", "_packed"];

/// A leaf that a quantised weight must be multiplied with.
#[derive(Clone)]
pub(crate) struct Scale {
    /// The leaf's name, escaped for a message.
    pub name: String,
    pub dotted: String,
    pub(super) leaf: ScaleLeaf,
}

/// A weight that has at least one scale.
pub(super) struct Quantised {
    /// With dots between its keys.
    pub name: String,
    pub scales: Vec<Scale>,
    /// The escaped name of a leaf beside it that is also needed, such as a zero point.
    pub correction: Option<String>,
}

#[derive(Clone, Copy)]
pub(super) enum ScaleLeaf {
    Array(usize),
    Number(f64),
}

/// The leaves that a caller has asked for by name, and so can apply as scales.
#[derive(Default)]
pub(super) struct Taken {
    pub arrays: HashSet<usize>,
    pub numbers: Numbers,
}

/// How often each Python float occurs. One has no identity but its value, which a load may round.
#[derive(Default)]
pub(super) struct Numbers(HashMap<u32, usize>);

impl Numbers {
    pub fn add(&mut self, number: f64) {
        *self.0.entry((number as f32).to_bits()).or_default() += 1;
    }

    fn count(&self, number: f64) -> usize {
        self.0.get(&(number as f32).to_bits()).copied().unwrap_or(0)
    }
}

impl Taken {
    pub fn may_have(&self, scale: &Scale) -> bool {
        match scale.leaf {
            ScaleLeaf::Array(array) => self.arrays.contains(&array),
            ScaleLeaf::Number(number) => self.numbers.count(number) > 0,
        }
    }

    /// A number is surely taken only if all that equal it are.
    pub fn has(&self, scale: &Scale, stored: &Scales) -> bool {
        match scale.leaf {
            ScaleLeaf::Array(_) => self.may_have(scale),
            ScaleLeaf::Number(number) => self.numbers.count(number) >= stored.numbers.count(number),
        }
    }
}

/// The scales of a checkpoint's quantised weights.
#[derive(Default)]
pub(super) struct Scales {
    by_weight: HashMap<usize, Quantised>,
    arrays: HashSet<usize>,
    /// All of the checkpoint's, be they scales or not.
    numbers: Numbers,
}

impl Scales {
    pub fn find(contents: &Contents) -> Self {
        let mut found = Self::default();
        if !contents.arrays.iter().any(may_be_quantised) {
            return found;
        }
        let mut weights = Vec::new();
        let mut candidates = HashMap::new();
        // By the name of their parent.
        let mut corrections = HashMap::new();
        // By the name of the weight.
        let mut own_corrections = HashMap::new();
        contents.tree.walk(&mut |path, node| {
            if !node.is_leaf() {
                return true;
            }
            let name = KeyPath(path).name();
            let dotted = dotted(&name);
            // AQT keeps a tensor's scale in a list.
            let unlisted = dotted.strip_suffix(".0").unwrap_or(&dotted);
            let (parent, key) = split_key(unlisted);
            if CORRECTIONS.iter().any(|mark| key.contains(mark)) {
                corrections.insert(parent.to_owned(), printable(&name));
            }
            if QVALUE_CORRECTIONS.contains(&key) {
                own_corrections.insert(format!("{parent}qvalue"), printable(&name));
            }
            let leaf = match *node {
                Tree::Array(array) => ScaleLeaf::Array(array),
                Tree::Value(Value::Float(number)) => {
                    found.numbers.add(number);
                    ScaleLeaf::Number(number)
                }
                _ => return true,
            };
            if MARKS.iter().any(|mark| dotted.contains(mark)) {
                let scale = Scale { name: printable(&name), dotted: dotted.clone(), leaf };
                candidates.insert(unlisted.to_owned(), scale);
            }
            if let ScaleLeaf::Array(array) = leaf {
                let info = &contents.arrays[array];
                let has_name = !is_word(info) || PACKED_IN_WORDS.iter().any(|e| key.ends_with(e));
                weights.extend((may_be_quantised(info) && has_name).then_some((array, dotted)));
            }
            true
        });
        for (array, name) in weights.into_iter().filter(|_| !candidates.is_empty()) {
            let mut scales = Vec::new();
            for first in scale_names(&name).iter().filter(|&name| candidates.contains_key(name)) {
                let rest_of_list = (1..).map_while(|n| candidates.get(&format!("{first}.{n}")));
                scales.extend(candidates.get(first).into_iter().chain(rest_of_list).cloned());
            }
            for scale in &scales {
                if let ScaleLeaf::Array(scale) = scale.leaf {
                    found.arrays.insert(scale);
                }
            }
            let beside = corrections.get(split_key(&name).0);
            let below = corrections.get(&format!("{name}."));
            let correction = beside.or(below).or(own_corrections.get(&name)).cloned();
            if !scales.is_empty() {
                found.by_weight.insert(array, Quantised { name, scales, correction });
            }
        }
        found
    }

    pub fn is_empty(&self) -> bool {
        self.by_weight.is_empty()
    }

    pub fn of(&self, weight: usize) -> &[Scale] {
        self.by_weight.get(&weight).map_or(&[], |found| &found.scales)
    }

    pub fn weights(&self) -> impl Iterator<Item = (usize, &Quantised)> {
        self.by_weight.iter().map(|(&array, found)| (array, found))
    }

    pub fn is_scale(&self, array: usize) -> bool {
        self.arrays.contains(&array)
    }
}

/// Whether a cast of this array to `dtype` needs the scale, if it has one.
pub(super) fn is_widened(info: &ArrayInfo, dtype: DType) -> bool {
    (info.dtype.size() == 1 && dtype.size() > 1) || (is_word(info) && dtype.is_float())
}

fn is_word(info: &ArrayInfo) -> bool {
    matches!(info.dtype, DType::Int32 | DType::UInt32) && info.shape.len() > 1
}

/// Every quantised dtype takes one byte in memory, unless it is packed into words.
fn may_be_quantised(info: &ArrayInfo) -> bool {
    let is_narrow = info.dtype.size() == 1 && info.dtype != DType::Bool;
    (is_narrow || is_word(info)) && info.role == Role::Array && !info.shape.is_empty()
}

/// A name with dots between its keys, as flat files have it, and without NNX's last key.
pub(crate) fn dotted(name: &str) -> String {
    name.strip_suffix("/value").unwrap_or(name).replace('/', ".")
}

/// The names that a scale of this weight may have.
fn scale_names(weight: &str) -> Vec<String> {
    let unpacked = PACKINGS.iter().filter_map(|packing| weight.strip_suffix(packing));
    let mut names = Vec::new();
    for stem in unpacked.chain([weight]) {
        names.extend(SUFFIXES.map(|suffix| format!("{stem}{suffix}")));
    }
    let (parent, key) = split_key(weight);
    if WEIGHTS.contains(&key) {
        names.extend(SIBLINGS.map(|sibling| format!("{parent}{sibling}")));
    }
    names.sort_unstable();
    names.dedup();
    names
}

/// All up to the last dot, and the rest.
fn split_key(name: &str) -> (&str, &str) {
    name.split_at(name.rfind('.').map_or(0, |dot| dot + 1))
}
