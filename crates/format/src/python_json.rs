//! Trees of plain values as the JSON that Python's `json` reads, which has NaN and infinities.

use serde_json::Value as Json;

use crate::{Container, Tree, Value, printable};

/// Fails with the keys, each after a `/`, that lead to what JSON cannot spell.
pub fn encode(tree: &Tree<usize>) -> Result<String, String> {
    let Tree::Branch(container, children) = tree else {
        return if let Tree::Value(value) = tree { plain(value) } else { None }
            .ok_or_else(String::new);
    };
    let item = |(key, child): &(Value, Tree<usize>)| {
        let item = match (container, key) {
            (Container::Dict, Value::Str(key)) => {
                encode(child).map(|child| format!("{}: {child}", Json::from(key.as_str())))
            }
            (Container::Dict, _) => Err(String::new()),
            _ => encode(child),
        };
        item.map_err(|under| format!("/{}{under}", printable(&key.to_string())))
    };
    let items = children.iter().map(item).collect::<Result<Vec<_>, _>>()?.join(", ");
    Ok(if *container == Container::Dict { format!("{{{items}}}") } else { format!("[{items}]") })
}

fn plain(value: &Value) -> Option<String> {
    Some(match value {
        Value::Float(value) if value.is_nan() => "NaN".into(),
        Value::Float(f64::INFINITY) => "Infinity".into(),
        Value::Float(f64::NEG_INFINITY) => "-Infinity".into(),
        Value::None | Value::Bool(_) | Value::Int(_) | Value::Float(_) | Value::Str(_) => {
            Json::from(value.clone()).to_string()
        }
        Value::BigInt(hex) => {
            i128::from_str_radix(&hex.replacen("0x", "", 1), 16).ok()?.to_string()
        }
        _ => return None,
    })
}
