//! A Hugging Face model's `config.json`, as far as merging and dequantising depend on it.

use serde_json::{Map, Value as Json};

use crate::error::{Result, damaged, ensure};
use crate::{json, limits};

/// How the name of a model's head over its vocabulary ends.
pub const HEAD: &str = "lm_head.weight";
/// How the names end of the embeddings that a head may be tied to.
pub const EMBEDDINGS: [&str; 4] =
    ["embed_tokens.weight", "wte.weight", "word_embeddings.weight", "shared.weight"];
const CONV1D_MODELS: [&str; 4] = ["gpt2", "openai-gpt", "imagegpt", "decision_transformer"];
/// The field that says whether the head is the embedding.
pub const TIED: &str = "tie_word_embeddings";

#[derive(Debug, Default)]
pub struct ModelConfig {
    pub model_type: String,
    /// As in transformers, this is true unless the file says otherwise.
    pub ties_embeddings: bool,
    /// Whether the model ends in a head over its vocabulary.
    pub has_lm_head: bool,
    pub quant_method: Option<String>,
    /// Whether the weights were rotated before they were quantised.
    pub has_transforms: bool,
    /// The rows and columns that share a scale, for each group of layers that has blocks.
    pub blocks: Vec<[usize; 2]>,
}

impl ModelConfig {
    pub const FILE: &str = "config.json";

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let model = Json::Object(parse_config(bytes)?);
        let places = [
            &model["quantization_config"],
            &model["text_config"]["quantization_config"],
            &model["compression_config"],
        ];
        let quantisation = places.into_iter().find(|place| is_set(place)).unwrap_or(&Json::Null);
        let mut blocks = Vec::from_iter(block(&quantisation["weight_block_size"]));
        for (_, group) in quantisation["config_groups"].as_object().into_iter().flatten() {
            blocks.extend(block(&group["weights"]["block_structure"]));
            blocks.extend(length(&group["weights"]["group_size"]).map(|columns| [1, columns]));
        }
        blocks.sort_unstable();
        blocks.dedup();
        let class = model["architectures"][0].as_str().unwrap_or_default();
        let is_tied = model[TIED].as_bool().or(model["text_config"][TIED].as_bool());
        Ok(Self {
            has_lm_head: class.ends_with("ForCausalLM") || class.ends_with("LMHeadModel"),
            model_type: model["model_type"].as_str().unwrap_or_default().into(),
            ties_embeddings: is_tied.unwrap_or(true),
            quant_method: quantisation["quant_method"].as_str().map(Into::into),
            has_transforms: is_set(&quantisation["transform_config"]),
            blocks,
        })
    }

    /// Whether some of the model's layers keep their weights as (in, out).
    pub fn has_conv1d_layers(&self) -> bool {
        CONV1D_MODELS.contains(&self.model_type.as_str())
    }
}

fn block(value: &Json) -> Option<[usize; 2]> {
    let [rows, columns] = &value.as_array()?[..] else { return None };
    Some([length(rows)?, length(columns)?])
}

fn length(value: &Json) -> Option<usize> {
    value.as_f64().filter(|&n| n >= 1.0 && n.fract() == 0.0).map(|n| n as usize)
}

/// Parses a file that people edit by hand.
pub fn parse_config(bytes: &[u8]) -> Result<Map<String, Json>> {
    ensure!(bytes.len() <= limits::CONFIG_BYTES, "has more than {} bytes", limits::CONFIG_BYTES);
    // A byte-order mark selects UTF-16.
    let (text, encoding, has_errors) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!has_errors, "is not valid {}", encoding.name());
    match json::parse(text.as_bytes()) {
        Ok(Json::Object(fields)) => Ok(fields),
        Ok(_) => Err(damaged!("is not a JSON object")),
        Err(error) => match json::find_typo(text.as_bytes()) {
            Some(typo) => Err(damaged!("is malformed: it {typo}.")),
            None => Err(error),
        },
    }
}

/// Whether a field is other than null, false or empty.
pub(crate) fn is_set(value: &Json) -> bool {
    match value {
        Json::Null | Json::Bool(false) => false,
        Json::Array(items) => !items.is_empty(),
        Json::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}
