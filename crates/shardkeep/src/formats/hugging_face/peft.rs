//! Makes a conversion write a LoRA adapter as PEFT does, with a config that fits its tensors.

use std::collections::BTreeMap;

use fancy_regex::Regex;
use serde_json::{Map, Value as Json, json};
use shardkeep_format::lora_config::PREFIX;
use shardkeep_format::{json, printable};

use super::{ADAPTER_CONFIG, flat_tree, tensors};
use crate::error::ensure_no_problems;
use crate::formats::conversion::{Companion, Conversion};
use crate::{Error, Result};

/// How the names of a module's two matrices end.
const MATRICES: [[&str; 2]; 2] =
    [[".lora_A.weight", ".lora_B.weight"], [".lora_embedding_A", ".lora_embedding_B"]];
/// The flags that give each module one more tensor, and how its name ends.
const EXTRAS: [(&str, &str); 2] =
    [("use_dora", ".lora_magnitude_vector"), ("lora_bias", ".lora_B.bias")];

type Fields = Map<String, Json>;
/// The shapes of each adapted module's A and B.
type Pairs<'a> = BTreeMap<String, [Option<&'a [usize]>; 2]>;

/// Which modules a config adapts.
struct Targeting<'a> {
    config: &'a Fields,
    targets: Option<Modules<'a>>,
    excluded: Option<Modules<'a>>,
}

enum Modules<'a> {
    /// It matches a whole name.
    Pattern(Regex),
    /// A list of the last keys of names.
    Ends(&'a Json),
}

/// `fields` is a JSON object with the part of the config that the tensors do not show.
pub(crate) fn apply(fields: Option<&str>, conversion: &mut Conversion<'_>) -> Result<()> {
    let mut config = given_config(fields.unwrap_or("{}"))?;
    let (mut ours, mut problems) = tensors(&conversion.tree);
    let mut pairs = Pairs::new();
    for tensor in &ours {
        if let Some((module, side)) = matrix_of(without_prefix(&tensor.name)) {
            let shape = &conversion.source.contents().arrays[tensor.array].shape;
            pairs.entry(module.into()).or_default()[side] = Some(shape);
        }
    }
    for tensor in &mut ours {
        let name = without_prefix(&tensor.name);
        match loaded_name(name, &pairs, &config) {
            Ok(name) => tensor.name = format!("{PREFIX}{name}"),
            Err(why) => problems.push(format!("{}: {why}", printable(name))),
        }
    }
    let targeting = Targeting::of(&config)?;
    let mut ranks = BTreeMap::new();
    for (module, pair) in &pairs {
        match rank_of(*pair).and_then(|rank| targeting.ensure_has(module).map(|()| rank)) {
            Ok(rank) => drop(ranks.insert(module.as_str(), rank)),
            Err(why) => problems.push(format!("{}: {why}", printable(module))),
        }
    }
    ensure_no_problems("the tensors are no LoRA adapter as PEFT stores it", problems)?;
    set_ranks(&mut config, &ranks)?;
    if given(&config, "target_modules").is_none() {
        config.insert("target_modules".into(), ranks.keys().copied().collect());
    }
    let bytes = json::format_indented(&config.into()).into_bytes();
    conversion.tree = flat_tree(&ours);
    conversion.companions = vec![Companion { name: ADAPTER_CONFIG.into(), bytes }];
    Ok(())
}

fn given_config(text: &str) -> Result<Fields> {
    let mut config: Fields = json::parse(text.as_bytes())
        .map_err(|why| Error::mismatch(format!("peft must be a JSON object, and {why}")))?;
    if !given(&config, "lora_alpha").is_some_and(Json::is_number) {
        return Err(Error::mismatch(
            "peft must have the number lora_alpha, as in {\"lora_alpha\": 16}. PEFT multiplies a \
             module's update by lora_alpha over its rank, and the tensors do not show that factor.",
        ));
    }
    if *config.entry("peft_type").or_insert(json!("LORA")) != "LORA" {
        return Err(Error::unsupported("only adapters whose peft_type is LORA are written"));
    }
    config.entry("inference_mode").or_insert(json!(true));
    Ok(config)
}

fn given<'a>(config: &'a Fields, key: &str) -> Option<&'a Json> {
    config.get(key).filter(|value| !value.is_null())
}

fn strings(list: Option<&Json>) -> impl Iterator<Item = &str> {
    list.and_then(Json::as_array).into_iter().flatten().filter_map(Json::as_str)
}

/// The module that a matrix is of, and 0 for its A or 1 for its B.
fn matrix_of(name: &str) -> Option<(&str, usize)> {
    let mut ends = MATRICES.iter().flat_map(|pair| pair.iter().enumerate());
    ends.find_map(|(side, end)| Some((name.strip_suffix(end)?, side)))
}

fn without_prefix(name: &str) -> &str {
    name.strip_prefix(PREFIX).unwrap_or(name)
}

/// The name under which PEFT loads a tensor. It passes over any other without a word.
fn loaded_name(name: &str, pairs: &Pairs<'_>, config: &Fields) -> Result<String, &'static str> {
    if name.contains('/') {
        return Err("PyTorch's names have dots, and no slashes");
    }
    let is_of_adapted = |end| name.strip_suffix(end).is_some_and(|it| pairs.contains_key(it));
    let saves_biases = given(config, "bias").is_some_and(|bias| bias != "none");
    // PEFT wraps an adapted module, whose own tensors are then one level down.
    if let Some(module) = name.strip_suffix(".bias")
        && saves_biases
        && pairs.contains_key(module)
    {
        return Ok(format!("{module}.base_layer.bias"));
    }
    let is_loaded = if matrix_of(name).is_some() {
        true
    } else if let Some(&(flag, end)) = EXTRAS.iter().find(|(_, end)| name.ends_with(end)) {
        is_of_adapted(end) && config.get(flag) == Some(&Json::Bool(true))
    } else if name.contains(".base_layer.") {
        is_of_adapted(".base_layer.weight") || is_of_adapted(".base_layer.bias")
    } else {
        is_saved_whole(name, config) || (saves_biases && name.ends_with(".bias"))
    };
    match is_loaded {
        true => Ok(name.into()),
        false => Err("is no <module>.lora_A.weight or lora_B.weight, and not in modules_to_save"),
    }
}

/// Whether this module or tensor is, or is within, one of `modules_to_save`.
fn is_saved_whole(name: &str, config: &Fields) -> bool {
    let dotted = format!(".{name}.");
    strings(config.get("modules_to_save")).any(|module| dotted.contains(&format!(".{module}.")))
}

fn rank_of(pair: [Option<&[usize]>; 2]) -> Result<usize, String> {
    let [Some(a), Some(b)] = pair else {
        return Err(format!("has no lora_{}", if pair[0].is_none() { "A" } else { "B" }));
    };
    match (a, b) {
        // The two of a square weight also agree if both are transposed, but in too high a rank.
        (&[rank, inputs, ..], &[outputs, other, ref kernel @ ..])
            if rank == other
                && (1..=inputs.max(outputs)).contains(&rank)
                && a.len() == b.len()
                && kernel.iter().all(|&length| length == 1) =>
        {
            Ok(rank)
        }
        _ => Err(format!("lora_A is {a:?} and lora_B {b:?}, and not [rank, in] and [out, rank]")),
    }
}

impl<'a> Targeting<'a> {
    fn of(config: &'a Fields) -> Result<Self> {
        let modules = |field: &str| {
            let value = given(config, field).filter(|value| *value != "all-linear");
            value.map(|value| Modules::new(field, value)).transpose()
        };
        let targets = modules("target_modules")?;
        let excluded = modules("exclude_modules")?;
        Ok(Self { config, targets, excluded })
    }

    /// PEFT would pass over the matrices of a module that the config leaves out.
    fn ensure_has(&self, module: &str) -> Result<(), String> {
        let is_among = |modules: &Option<Modules<'_>>| {
            modules.as_ref().map(|modules| modules.contain(module)).transpose()
        };
        if is_among(&self.targets)? == Some(false) {
            Err("is not in target_modules".into())
        } else if is_among(&self.excluded)? == Some(true) {
            Err("is in exclude_modules".into())
        } else if is_saved_whole(module, self.config) {
            Err("is in modules_to_save, so PEFT would ignore its lora_A and lora_B".into())
        } else {
            Ok(())
        }
    }
}

impl<'a> Modules<'a> {
    fn new(field: &str, value: &'a Json) -> Result<Self> {
        let Json::String(pattern) = value else { return Ok(Self::Ends(value)) };
        Regex::new(&format!("^(?:{pattern})$")).map(Self::Pattern).map_err(|error| {
            Error::mismatch(printable(&format!("peft's {field} is no regular expression: {error}")))
        })
    }

    fn contain(&self, module: &str) -> Result<bool, String> {
        match self {
            Self::Pattern(pattern) => {
                pattern.is_match(module).map_err(|_| "takes too long to match".into())
            }
            Self::Ends(list) => {
                let dotted = format!(".{module}");
                Ok(strings(Some(list)).any(|end| dotted.ends_with(&format!(".{end}"))))
            }
        }
    }
}

/// Sets `r` to the commonest rank unless it is given, and lists the others in `rank_pattern`.
fn set_ranks(config: &mut Fields, ranks: &BTreeMap<&str, usize>) -> Result<()> {
    let mut counts = BTreeMap::<usize, usize>::new();
    ranks.values().for_each(|&rank| *counts.entry(rank).or_default() += 1);
    let Some((&commonest, _)) = counts.iter().max_by_key(|&(_, count)| count) else {
        return Err(Error::mismatch("no tensor is named <module>.lora_A.weight"));
    };
    let usual = match given(config, "r") {
        None => commonest,
        Some(r) => counts.keys().copied().find(|&rank| *r == rank).ok_or_else(|| {
            Error::mismatch(format!("peft has r = {r}, and the tensors' rank is {commonest}"))
        })?,
    };
    // The keys are regular expressions, which without the `^` may match the end of another name.
    let pattern = |module: &str| format!("^{}", fancy_regex::escape(module));
    let others = ranks.iter().filter(|&(_, &rank)| rank != usual);
    let others: Fields = others.map(|(module, &rank)| (pattern(module), rank.into())).collect();
    config.insert("r".into(), usual.into());
    config.insert("rank_pattern".into(), others.into());
    Ok(())
}
