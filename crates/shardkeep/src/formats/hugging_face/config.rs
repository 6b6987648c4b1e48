//! A model's `config.json`, and the edits that keep it true of the weights beside it.

use serde_json::{Map, Value as Json};
use shardkeep_array::DType;
use shardkeep_format::json;
use shardkeep_format::model_config::TIED;

/// transformers 5 writes the first, and earlier releases the second.
const DTYPE_KEYS: [&str; 2] = ["dtype", "torch_dtype"];

type Fields = Map<String, Json>;

#[derive(Clone, PartialEq)]
pub(super) struct Config(pub Fields);

impl Config {
    /// A field of the model, or of the language model in it.
    fn get(&self, key: &str) -> Option<&Json> {
        let field = self.0.get(key).filter(|value| !value.is_null());
        field.or_else(|| self.0.get("text_config")?.get(key))
    }

    pub fn dtype(&self) -> Option<DType> {
        let named = DTYPE_KEYS.iter().find_map(|key| DType::from_name(self.get(key)?.as_str()?));
        named.filter(|dtype| dtype.is_float())
    }

    /// Whether the head is the embedding. `None` leaves that to the model's class.
    pub fn is_tied(&self) -> Option<bool> {
        self.get(TIED)?.as_bool()
    }

    /// T5 and its kin also compute differently if their head is tied.
    pub fn can_untie(&self) -> bool {
        self.get("is_encoder_decoder") != Some(&Json::Bool(true))
    }

    pub fn untie(&mut self) {
        self.0.insert(TIED.into(), false.into());
        for_each_model(&mut self.0, &|fields| update(fields, &[TIED], &false.into()));
    }

    /// Corrects the model's dtype, if the config has one.
    pub fn update_dtype(&mut self, dtype: DType) {
        update(&mut self.0, &DTYPE_KEYS, &dtype.name().into());
    }

    /// Says that all parts of the model have this dtype.
    pub fn set_dtype(&mut self, dtype: DType) {
        if !DTYPE_KEYS.iter().any(|key| self.0.contains_key(*key)) {
            self.0.extend(DTYPE_KEYS.map(|key| (key.into(), Json::Null)));
        }
        for_each_model(&mut self.0, &|fields| update(fields, &DTYPE_KEYS, &dtype.name().into()));
    }

    pub fn remove(&mut self, key: &str) {
        for_each_model(&mut self.0, &|fields| drop(fields.shift_remove(key)));
    }

    pub fn encode(self) -> Vec<u8> {
        json::format_indented(&self.0.into()).into_bytes()
    }
}

fn update(fields: &mut Fields, keys: &[&str], value: &Json) {
    for key in keys {
        if let Some(field) = fields.get_mut(*key) {
            field.clone_from(value);
        }
    }
}

/// Edits the config, and those of the model's parts, such as `vision_config`.
fn for_each_model(fields: &mut Fields, edit: &dyn Fn(&mut Fields)) {
    edit(fields);
    for (key, value) in fields {
        if let Json::Object(part) = value
            && key.ends_with("_config")
            && key != "quantization_config"
        {
            for_each_model(part, edit);
        }
    }
}
