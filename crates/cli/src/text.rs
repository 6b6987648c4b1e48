//! Figures, values and tables as text for a terminal, and as JSON.

use chrono::{DateTime, SecondsFormat};
use serde_json::{Value as Json, json};
use shardkeep::engine::format::{ListedLeaf, printable};
use shardkeep::{Container, Tree, Value};
use unicode_width::UnicodeWidthStr;

/// Characters of a value that a line shows.
const LONGEST_VALUE: usize = 60;
/// Milliseconds from 1970 to the year 10000.
const END_OF_DATES: u64 = 253_402_300_800_000;

pub fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

/// The moment so many milliseconds after 1970, in UTC.
pub fn date(milliseconds: u64) -> Option<String> {
    let time = DateTime::from_timestamp_millis(milliseconds.try_into().ok()?)?;
    (milliseconds < END_OF_DATES).then(|| time.to_rfc3339_opts(SecondsFormat::Secs, true))
}

pub fn count(number: usize, one: &str, many: &str) -> String {
    format!("{number} {}", if number == 1 { one } else { many })
}

/// Six significant digits.
pub fn float(value: f64) -> String {
    let rounded = format!("{value:.5e}").parse().unwrap_or(value);
    format!("{rounded:?}").to_lowercase()
}

/// Short, printable, and much as Python writes it.
pub fn value(value: &Value) -> String {
    let text = match value {
        Value::Str(text) => format!("\"{text}\""),
        Value::Float(value) => float(*value),
        other => other.to_string(),
    };
    match text.char_indices().nth(LONGEST_VALUE) {
        Some((end, _)) => printable(&text[..end]) + "...",
        None => printable(&text),
    }
}

/// Such as `float32[8, 128]` or `int 100`.
pub fn leaf(leaf: &ListedLeaf<'_>) -> String {
    match (leaf.node, leaf.numbers()) {
        (_, Some((_, info))) => {
            let keys = leaf.prng().map(|name| format!(" ({} keys)", printable(name)));
            format!("{}{:?}{}", info.dtype, info.shape, keys.unwrap_or_default())
        }
        (Tree::Value(plain), _) if leaf.node.is_leaf() => {
            format!("{} {}", leaf.kind(), value(plain))
        }
        (Tree::Branch(..), _) => format!("empty {}", leaf.kind()),
        _ if leaf.unreadable().is_some() => format!("{}{:?}", leaf.kind(), leaf.shape()),
        _ => leaf.kind().into(),
    }
}

/// A count for a column that shows only where there is something to see.
pub fn unless_zero(count: Option<u64>) -> Option<String> {
    count.filter(|&count| count > 0).map(|count| count.to_string())
}

/// `name=value` for each of `entries`.
pub fn assignments<'a>(entries: impl IntoIterator<Item = (&'a String, &'a Value)>) -> String {
    let format = |(name, entry): (&String, _)| format!("{}={}", printable(name), value(entry));
    entries.into_iter().map(format).collect::<Vec<_>>().join(" ")
}

/// Rows in columns, under headings. A column whose heading starts with `>` is aligned to the right,
/// and one with nothing in it is left out.
pub fn table(headings: &[&str], rows: &[Vec<String>]) -> Vec<String> {
    let mut lines = vec![String::new(); rows.len() + 1];
    for (column, heading) in headings.iter().enumerate() {
        let cells = rows.iter().map(|row| row.get(column).map_or("", String::as_str));
        let Some(width) = cells.clone().map(str::width).max().filter(|&width| width > 0) else {
            continue;
        };
        let title = heading.trim_start_matches('>');
        for (line, cell) in lines.iter_mut().zip([title].into_iter().chain(cells)) {
            let spaces = " ".repeat(width.max(title.len()).saturating_sub(cell.width()));
            let padded = if heading.starts_with('>') { [&*spaces, cell] } else { [cell, &*spaces] };
            *line += &(padded.concat() + "  ");
        }
    }
    lines.iter().map(|line| line.trim_end().to_owned()).filter(|line| !line.is_empty()).collect()
}

/// A number, or else `"nan"`, `"inf"` or `"-inf"`, which JSON lacks.
pub fn float_json(value: f64) -> Json {
    if value.is_finite() { json!(value) } else { json!(float(value)) }
}

/// What JSON lacks becomes a string.
pub fn value_json(value: &Value) -> Json {
    match value {
        Value::Float(value) => float_json(*value),
        Value::None | Value::Bool(_) | Value::Int(_) | Value::Str(_) => value.clone().into(),
        other => other.to_string().into(),
    }
}

pub fn entries_json<'a>(entries: impl IntoIterator<Item = (&'a String, &'a Value)>) -> Json {
    entries.into_iter().map(|(name, value)| (name.clone(), value_json(value))).collect()
}

pub fn tree_json(tree: &Tree<usize>) -> Json {
    match tree {
        Tree::Value(value) => value_json(value),
        Tree::Branch(Container::Dict, children) => {
            children.iter().map(|(key, child)| (key.to_string(), tree_json(child))).collect()
        }
        Tree::Branch(_, children) => children.iter().map(|(_, child)| tree_json(child)).collect(),
        _ => Json::Null,
    }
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
