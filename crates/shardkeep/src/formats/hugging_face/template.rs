//! Gives a conversion the names, the dtypes, the config and the tokenizer of a published model.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use shardkeep_array::DType;
use shardkeep_format::model_config::{EMBEDDINGS, HEAD, parse_config};
use shardkeep_format::{ArrayInfo, printable};

use super::config::Config;
use super::{ADAPTER_CONFIG, CONFIG, Tensor, flat_tree, is_companion, tensors};
use crate::error::ensure_no_problems;
use crate::formats::conversion::{Companion, Conversion, Part, ReadAs, scan};
use crate::read::Source;
use crate::{Error, Result};

/// How the names of the scales for activations end. A dequantised model has no use for them.
const INPUT_SCALE: &str = ".input_scale";

/// The tensors that a model's files must have.
type Expected = BTreeMap<String, ArrayInfo>;

/// A model of which everything but the elements is taken over.
pub(crate) struct Template {
    source: Source,
    config: Config,
    companions: Vec<Companion>,
}

impl Template {
    pub fn new(source: Source) -> Result<Self> {
        let folder = source.store();
        let config = folder.decode(CONFIG, parse_config)?.map(Config).ok_or_else(|| {
            Error::mismatch(format!(
                "the template must be a model with a {CONFIG}, and {folder} has none"
            ))
        })?;
        let mut companions = Vec::new();
        for name in folder.names()? {
            if is_companion(&name) && name != ADAPTER_CONFIG {
                let bytes = folder.read(&name)?.ok_or_else(|| folder.missing(&name))?;
                companions.push(Companion { name, bytes });
            }
        }
        Ok(Self { source, config, companions })
    }

    pub fn is_quantised(&self) -> bool {
        self.source.has_scales()
    }

    /// Checks the conversion's tensors against the model's, and sets what it is to write.
    pub fn apply(mut self, conversion: &mut Conversion<'_>) -> Result<()> {
        let (mut ours, mut problems) = tensors(&conversion.tree);
        let mut config = self.config.clone();
        let mut expected = expected_in(&self.source);
        adopt_prefixes(&mut ours, &expected);
        if self.is_dequantised_in(&ours) {
            expected = self.dequantised()?;
            expected.retain(|name, _| !name.ends_with(INPUT_SCALE));
            ours.retain(|tensor| !tensor.name.ends_with(INPUT_SCALE));
            config.remove("quantization_config");
        }
        let arrays = &conversion.source.contents().arrays;
        ours.retain(|it| {
            expected.contains_key(&it.name) || !is_buffer(&it.name, &arrays[it.array])
        });
        settle_head(conversion, &mut ours, &mut expected, &mut config)?;

        for Tensor { name, array } in &ours {
            let found = &arrays[*array];
            let shown = printable(name);
            match expected.get(name) {
                None => problems.push(format!("{shown}: is not in the template")),
                Some(wanted) if wanted.shape != found.shape => problems.push(format!(
                    "{shown}: has the shape {:?}, and {:?} in the template",
                    found.shape, wanted.shape
                )),
                Some(wanted) if wanted.dtype.is_float() != found.dtype.is_float() => {
                    problems.push(format!(
                        "{shown}: is {}, and {} in the template",
                        found.dtype, wanted.dtype
                    ));
                }
                Some(wanted) => {
                    let asked = conversion.options.dtype.filter(|_| wanted.dtype.is_float());
                    let dtype = asked.unwrap_or(wanted.dtype);
                    if wanted.dtype.size() == 1 && dtype.size() > 1 {
                        config.remove("quantization_config");
                    }
                    conversion.dtypes.insert(*array, dtype);
                }
            }
        }
        let present: HashSet<_> = ours.iter().map(|tensor| &tensor.name).collect();
        for (name, info) in &expected {
            if !present.contains(name) && !is_buffer(name, info) {
                problems.push(format!("{}: is missing", printable(name)));
            }
        }
        ensure_no_problems("the tensors do not fit the template", problems)?;

        match main_dtype(ours.iter().map(|tensor| conversion.info(tensor.array))) {
            Some(dtype) if conversion.options.dtype.is_some() => config.set_dtype(dtype),
            Some(dtype) => config.update_dtype(dtype),
            None => {}
        }
        // It names the template's file of weights.
        config.remove("transformers_weights");
        // transformers reads no file that has a byte-order mark.
        let is_plain = |file: &Companion| file.name == CONFIG && file.bytes.starts_with(b"{");
        if config != self.config || !self.companions.iter().any(is_plain) {
            self.companions.retain(|file| file.name != CONFIG);
            self.companions.push(Companion { name: CONFIG.into(), bytes: config.encode() });
        }
        conversion.tree = flat_tree(&ours);
        conversion.companions = self.companions;
        Ok(())
    }

    /// Whether the model has scales, and `ours` has none of them.
    fn is_dequantised_in(&self, ours: &[Tensor]) -> bool {
        let (mut scales, _) = tensors(&self.source.contents().tree);
        scales.retain(|tensor| self.source.is_scale(tensor.array));
        let names: HashSet<_> = scales.iter().map(|scale| &scale.name).collect();
        !names.is_empty() && !ours.iter().any(|tensor| names.contains(&tensor.name))
    }

    /// The model's tensors as they were before it was quantised.
    fn dequantised(&self) -> Result<Expected> {
        let dtype = self.config.dtype().filter(|dtype| dtype.size() > 1).unwrap_or(DType::BFloat16);
        let source = self.source.dequantised()?;
        let mut expected = expected_in(&source);
        for Tensor { name, array } in tensors(&source.contents().tree).0 {
            if source.is_computed(array) {
                expected.entry(name).and_modify(|info| info.dtype = dtype);
            }
        }
        Ok(expected)
    }
}

fn expected_in(source: &Source) -> Expected {
    let contents = source.contents();
    let (found, _) = tensors(&contents.tree);
    found.into_iter().map(|tensor| (tensor.name, contents.arrays[tensor.array].clone())).collect()
}

/// Spells names as the template does. A file may lack the prefix of the base model, as GPT-2's
/// lacks `transformer.`, and transformers loads both spellings.
fn adopt_prefixes(ours: &mut [Tensor], expected: &Expected) {
    const PREFIXES: [&str; 4] = ["transformer.", "model.", "bert.", "roberta."];
    let known = |name: &String| expected.contains_key(name);
    for tensor in ours.iter_mut().filter(|tensor| !known(&tensor.name)) {
        let without = PREFIXES.iter().filter_map(|prefix| tensor.name.strip_prefix(prefix));
        let with = PREFIXES.iter().map(|prefix| format!("{prefix}{}", tensor.name));
        let respelt = without.map(String::from).chain(with).find(known);
        if let Some(name) = respelt {
            tensor.name = name;
        }
    }
}

/// Whether this is a table that PyTorch's models compute, and that only older files hold.
fn is_buffer(name: &str, info: &ArrayInfo) -> bool {
    const ENDS: [&str; 3] = [".masked_bias", ".rotary_emb.inv_freq", ".position_ids"];
    let is_causal_mask = name.ends_with(".bias") && matches!(info.shape[..], [1, 1, _, _]);
    is_causal_mask || ENDS.iter().any(|end| name.ends_with(end))
}

/// Where the template's head is its embedding, ours may be absent, a copy, or a tensor of its own.
/// The last unties the config, or else the head would be ignored.
fn settle_head(
    conversion: &Conversion<'_>,
    ours: &mut Vec<Tensor>,
    expected: &mut Expected,
    config: &mut Config,
) -> Result<()> {
    let stored = expected.keys().find(|name| name.ends_with(HEAD)).cloned();
    // PyTorch's files hold a tied head too, so with a silent config only the model's class knows.
    let is_in_doubt = config.is_tied().is_none() && stored.is_some();
    if config.is_tied() == Some(false) {
        return Ok(());
    }
    let Some(position) = ours.iter().position(|tensor| tensor.name.ends_with(HEAD)) else {
        if !is_in_doubt {
            expected.retain(|name, _| Some(name) != stored.as_ref());
        }
        return Ok(());
    };
    let head = &ours[position];
    let arrays = &conversion.source.contents().arrays;
    let embedding = ours.iter().find(|tensor| {
        EMBEDDINGS.iter().any(|end| tensor.name.ends_with(end))
            && arrays[tensor.array].shape == arrays[head.array].shape
    });
    let Some((embedding, info)) = embedding.and_then(|it| Some((it, expected.get(&it.name)?)))
    else {
        return Ok(());
    };
    if are_equal(conversion, [head.array, embedding.array])? {
        if stored.is_none() {
            ours.remove(position);
        }
    } else if config.can_untie() {
        let info = info.clone();
        expected.entry(head.name.clone()).or_insert(info);
        config.untie();
    } else {
        return Err(Error::mismatch(format!(
            "{} differs from {}, and in the template they are one tensor",
            printable(&head.name),
            printable(&embedding.name)
        )));
    }
    Ok(())
}

/// Compares two arrays of one shape, in a dtype that holds both.
fn are_equal(conversion: &Conversion<'_>, arrays: [usize; 2]) -> Result<bool> {
    let Conversion { source, options, monitor, .. } = *conversion;
    let [first, second] = arrays.map(|array| &source.contents().arrays[array]);
    let dtype = first.dtype.common_float(second.dtype);
    let arrays = arrays.map(|array| ReadAs { array, dtype });
    let part = Part { leaf: 0, region: first.region(), arrays };
    let differ = AtomicBool::new(false);
    scan([source, source], &[part], options.memory_limit, monitor, |_, [a, b]| {
        differ.fetch_or(a != b, Relaxed);
    })?;
    Ok(!differ.into_inner())
}

/// The dtype that most elements have, of those that a model can compute in. A quantised model
/// computes in the dtype of its embedding, which outweighs its scales.
fn main_dtype(infos: impl Iterator<Item = ArrayInfo>) -> Option<DType> {
    let mut counts = HashMap::<_, usize>::new();
    for info in infos.filter(|info| info.dtype.is_wide_float()) {
        *counts.entry(info.dtype).or_default() += info.region().len();
    }
    counts.into_iter().max_by_key(|&(dtype, count)| (count, dtype.name())).map(|(dtype, _)| dtype)
}
