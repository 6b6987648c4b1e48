//! PEFT's `adapter_config.json`, as far as merging a LoRA adapter depends on it.

use serde_json::{Map, Value as Json};

use crate::error::{Result, damaged, ensure, unsupported};
use crate::model_config::{is_set, parse_config};
use crate::{limits, printable};

/// PEFT puts this before the name of each of the model's modules.
pub const PREFIX: &str = "base_model.model.";
/// Fields that are read below, or whose whole effect shows in the adapter's tensors. Any other
/// field that is set may change what the tensors mean.
const UNDERSTOOD: [&str; 28] = [
    "peft_type",
    "r",
    "lora_alpha",
    "use_rslora",
    "fan_in_fan_out",
    "rank_pattern",
    "alpha_pattern",
    "init_lora_weights",
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_bias",
    "lora_dropout",
    "megatron_core",
    "merge_weights",
    "modules_to_save",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
];
/// Ways to initialise an adapter that leave the base as it is. PiSSA, OLoRA and LoftQ do not.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
/// PEFT's value for a rank or an alpha that the file leaves out.
const DEFAULT: f64 = 8.0;

/// A number that may differ between modules.
#[derive(Debug, PartialEq)]
pub struct ByModule {
    pub default: f64,
    /// Regular expressions for the end of a module's name. The first that matches counts.
    pub patterns: Vec<(String, f64)>,
}

#[derive(Debug, PartialEq)]
pub struct LoraConfig {
    pub rank: ByModule,
    pub alpha: ByModule,
    pub use_rslora: bool,
    pub fan_in_fan_out: bool,
    /// Whether a tied head keeps the base's embedding when the adapter has trained a copy of that.
    pub leaves_head_behind: bool,
}

impl LoraConfig {
    pub const FILE: &str = "adapter_config.json";

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let fields = parse_config(bytes)?;
        let refuse = |name: &str, value: &Json, why: &str| {
            let field = printable(&format!("{name} = {:.80}", value.to_string()));
            Err(unsupported!("has {field}, {why}"))
        };
        let kind = fields.get("peft_type").ok_or_else(|| damaged!("has no peft_type"))?;
        if kind != "LORA" {
            return refuse("peft_type", kind, "and only \"LORA\" can be merged");
        }
        for (name, value) in fields.iter().filter(|(_, value)| is_set(value)) {
            if !UNDERSTOOD.contains(&name.as_str()) {
                return refuse(name, value, "which Shardkeep cannot merge");
            }
            let is_plain = value.as_str().is_none_or(|start| PLAIN_STARTS.contains(&start));
            if name == "init_lora_weights" && !is_plain {
                let why =
                    "which may change the base. Have PEFT convert it to a plain LoRA adapter.";
                return refuse(name, value, why);
            }
        }
        let task = fields.get("task_type").and_then(Json::as_str);
        let may_have_head = task.is_none_or(|task| task.ends_with("_LM"));
        Ok(Self {
            leaves_head_behind: may_have_head && !flag(&fields, "ensure_weight_tying")?,
            rank: by_module(&fields, "r", "rank_pattern")?,
            alpha: by_module(&fields, "lora_alpha", "alpha_pattern")?,
            use_rslora: flag(&fields, "use_rslora")?,
            fan_in_fan_out: flag(&fields, "fan_in_fan_out")?,
        })
    }
}

fn by_module(fields: &Map<String, Json>, name: &str, patterns_name: &str) -> Result<ByModule> {
    let number = |name: &str, value: &Json| {
        value.as_f64().ok_or_else(|| damaged!("has no finite number for {}", printable(name)))
    };
    let default = fields.get(name).map_or(Ok(DEFAULT), |value| number(name, value))?;
    let mut patterns = Vec::new();
    if let Some(given) = fields.get(patterns_name).filter(|given| is_set(given)) {
        let given =
            given.as_object().ok_or_else(|| damaged!("has no object for {patterns_name}"))?;
        let most = limits::LORA_PATTERNS;
        ensure!(given.len() <= most, "has more than {most} entries in {patterns_name}");
        for (pattern, value) in given {
            let most = limits::MAPPING_NAME_BYTES;
            ensure!(
                pattern.len() <= most,
                "has a key of more than {most} bytes in {patterns_name}"
            );
            patterns
                .push((pattern.clone(), number(&format!("{pattern} in {patterns_name}"), value)?));
        }
    }
    Ok(ByModule { default, patterns })
}

fn flag(fields: &Map<String, Json>, name: &str) -> Result<bool> {
    match fields.get(name) {
        None | Some(Json::Null) => Ok(false),
        Some(value) => {
            value.as_bool().ok_or_else(|| damaged!("has neither true nor false for {name}"))
        }
    }
}
