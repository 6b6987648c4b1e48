//! What a LoRA adapter in PEFT's layout holds, and by how much each of its updates is scaled.

use std::collections::BTreeMap;

use fancy_regex::Regex;
use shardkeep_format::lora_config::{ByModule, LoraConfig, PREFIX};
use shardkeep_format::printable;

use super::edit::named_leaves;
use crate::read::Source;
use crate::{Error, Result};

/// A name with one of these is of a part of an adapter, and never of a tensor of the model.
const ADAPTER_MARKS: [&str; 4] =
    ["lora_", "trainable_tokens", "modules_to_save.", "original_module."];

/// The arrays of one module's update, which is B times A.
#[derive(Default)]
pub(super) struct Update {
    pub a: Option<usize>,
    pub b: Option<usize>,
    pub bias: Option<usize>,
    pub is_embedding: bool,
}

pub(super) struct Adapter {
    pub config: LoraConfig,
    /// By the name of the module.
    pub updates: BTreeMap<String, Update>,
    /// The tensors that it holds whole, by their names in the model.
    pub wholes: Vec<(String, usize)>,
    /// The names of the leaves that are neither.
    pub unknown: Vec<String>,
    ranks: Vec<Regex>,
    alphas: Vec<Regex>,
}

impl Adapter {
    pub fn of(source: &Source) -> Result<Self> {
        let config = read_config(source)?;
        let compile = |by_module: &ByModule| -> Result<Vec<_>> {
            by_module.patterns.iter().map(|(pattern, _)| compile(pattern, source)).collect()
        };
        let (ranks, alphas) = (compile(&config.rank)?, compile(&config.alpha)?);
        let (updates, wholes, unknown) = Default::default();
        let mut adapter = Self { config, updates, wholes, unknown, ranks, alphas };
        let contents = source.contents();
        for (name, leaf) in named_leaves(&contents.tree) {
            let array = leaf.as_array().filter(|&&n| contents.arrays[n].as_unreadable().is_none());
            let within = name.strip_prefix(PREFIX).unwrap_or(&name);
            if array.and_then(|&array| adapter.add(within, array)).is_none() {
                adapter.unknown.push(name);
            }
        }
        Ok(adapter)
    }

    /// `None` if the array has no place, or if another has taken it.
    fn add(&mut self, name: &str, array: usize) -> Option<()> {
        if !ADAPTER_MARKS.iter().any(|mark| name.split_inclusive('.').any(|k| k.starts_with(mark)))
        {
            self.wholes.push((name.replace(".base_layer.", "."), array));
            return Some(());
        }
        let (module, part) = name.rsplit_once(".lora_")?;
        let known = ["A.weight", "B.weight", "B.bias", "embedding_A", "embedding_B"];
        known.contains(&part).then_some(())?;
        let update = self.updates.entry(module.into()).or_default();
        update.is_embedding |= part.starts_with("embedding");
        let slot = match part {
            "A.weight" | "embedding_A" => &mut update.a,
            "B.weight" | "embedding_B" => &mut update.b,
            _ => &mut update.bias,
        };
        slot.replace(array).is_none().then_some(())
    }

    /// What the update of `module` is multiplied with. The error completes a sentence about it.
    pub fn scaling(&self, module: &str, rank: usize) -> Result<f64, String> {
        let stated = look_up(&self.config.rank, &self.ranks, module)?;
        if stated != rank as f64 || rank == 0 {
            return Err(format!("has rank {rank}, and {} says {stated}", LoraConfig::FILE));
        }
        let alpha = look_up(&self.config.alpha, &self.alphas, module)?;
        Ok(alpha / if self.config.use_rslora { stated.sqrt() } else { stated })
    }
}

/// The config of an adapter, or the one config of all the adapters in a mean.
fn read_config(source: &Source) -> Result<LoraConfig> {
    let file = LoraConfig::FILE;
    let read = |input: &Source| {
        input.store().decode(file, LoraConfig::decode)?.ok_or_else(|| {
            Error::mismatch(format!("{} is no PEFT adapter: it has no {file}", input.place()))
        })
    };
    let mut configs = source.inputs().iter().map(read).collect::<Result<Vec<_>>>()?;
    configs.dedup();
    let differ = || format!("{}: the adapters differ in their {file}", source.place());
    configs.pop().filter(|_| configs.is_empty()).ok_or_else(|| Error::mismatch(differ()))
}

/// As in PEFT, a pattern matches the whole name or all that follows one of its dots.
fn compile(pattern: &str, source: &Source) -> Result<Regex> {
    Regex::new(&format!(r"^(?:.*\.)?(?:{pattern})$")).map_err(|error| {
        let why = printable(&format!("the pattern {pattern:?}, which is not valid: {error}"));
        Error::mismatch(format!("{}: {} has {why}", source.place(), LoraConfig::FILE))
    })
}

fn look_up(numbers: &ByModule, compiled: &[Regex], module: &str) -> Result<f64, String> {
    for ((pattern, number), regex) in numbers.patterns.iter().zip(compiled) {
        let undecided = |_| printable(&format!("takes too long to match with {pattern:?}"));
        if regex.is_match(module).map_err(undecided)? {
            return Ok(*number);
        }
    }
    Ok(numbers.default)
}
