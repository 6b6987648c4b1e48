//! Makes a conversion to safetensors write a folder that transformers or peft opens as it is.

mod config;
pub(crate) mod peft;
pub(crate) mod template;

use shardkeep_format::lora_config::LoraConfig;
use shardkeep_format::model_config::ModelConfig;
use shardkeep_format::{KeyPath, Tree};

const CONFIG: &str = ModelConfig::FILE;
pub(crate) const ADAPTER_CONFIG: &str = LoraConfig::FILE;

/// Whether a file of this name in a model's folder is part of its config or its tokenizer.
pub fn is_companion(name: &str) -> bool {
    const NAMES: [&str; 9] = [
        CONFIG,
        ADAPTER_CONFIG,
        "generation_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "merges.txt",
        "bpe.codes",
        "normalizer.json",
        "tekken.json",
    ];
    const STARTS: [&str; 3] = ["tokenizer", "vocab.", "chat_template."];
    const ENDS: [&str; 4] = [".model", ".spm", ".tiktoken", "processor_config.json"];
    // The config of a model that transformers does not know names its code.
    const CODE: [&str; 5] =
        ["configuration_", "modeling_", "tokenization_", "processing_", "image_processing_"];
    let starts_with = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    let is_known = NAMES.contains(&name)
        || (starts_with(&STARTS) && name.contains('.'))
        || ENDS.iter().any(|end| name.ends_with(end))
        || (starts_with(&CODE) && name.ends_with(".py"));
    is_known && !name.starts_with('.') && !name.contains('/')
}

/// An array of a source, under the name that it has in a file.
struct Tensor {
    name: String,
    array: usize,
}

/// The arrays of `tree`, and a line for each other leaf.
fn tensors(tree: &Tree<usize>) -> (Vec<Tensor>, Vec<String>) {
    let mut tensors = Vec::new();
    let mut problems = Vec::new();
    tree.walk(&mut |path, node| {
        match *node {
            Tree::Array(array) => tensors.push(Tensor { name: KeyPath(path).name(), array }),
            _ if node.is_leaf() => problems.push(format!("{}: is no array", KeyPath(path))),
            _ => {}
        }
        true
    });
    (tensors, problems)
}

fn flat_tree(tensors: &[Tensor]) -> Tree<usize> {
    Tree::dict(tensors.iter().map(|tensor| (tensor.name.as_str(), Tree::Array(tensor.array))))
}
