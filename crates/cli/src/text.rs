//! Figures, values and tables as text for a terminal.

use serde_json::Value as Json;
use shardkeep::engine::format::printable;

pub fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

/// JSON that a terminal can show: it escapes more than JSON demands.
pub fn json(value: &Json) -> String {
    let mut shown = String::new();
    for c in value.to_string().chars() {
        if c < '\x7f' || printable(c.encode_utf8(&mut [0; 4])).starts_with(c) {
            shown.push(c);
        } else {
            shown.push_str(&format!("\\u{:04x}", c as u32));
        }
    }
    shown
}
