//! JSON as Python writes it: with NaN and long integers.

mod surrogates;
mod typos;

use std::borrow::Cow;

use num_bigint::BigInt;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
pub use surrogates::{Data, NotUnicode, spell_out_surrogates};
pub use typos::find_typo;

use crate::error::{Result, damaged, unsupported};
use crate::{Container, Tree, Value, limits, printable};

/// The one key of an object that stands for a number that strict JSON cannot hold.
const NUMBER: &str = "\0number";
/// Python reads no longer integer, since conversion is quadratic.
const MOST_DIGITS: usize = 4300;

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    parse_up_to(bytes, limits::NODES)
}

/// A value takes two bytes in a file and about a hundred in memory, so they are counted first.
pub(crate) fn parse_up_to<T: DeserializeOwned>(bytes: &[u8], most: usize) -> Result<T> {
    // An editor may have saved the file again, with a byte-order mark.
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    if has_more_values(text, most) {
        return Err(unsupported!("has more than {most} values"));
    }
    serde_json::from_slice(&strict(text)).map_err(|error| match error.to_string() {
        why if why.starts_with("recursion limit") => {
            damaged!("is nested more than {} deep: {why}", limits::JSON_DEPTH)
        }
        why => damaged!("is malformed: {}", printable(&why)),
    })
}

/// Counts each item of a list and each field of an object, and one for a container that has none.
pub(crate) fn has_more_values(text: &[u8], most: usize) -> bool {
    if text.len() <= most {
        return false;
    }
    let mut count = 0;
    let mut at = 0;
    while at < text.len() && count <= most {
        if matches!(text[at], b',' | b'[' | b'{') {
            count += 1;
        }
        at = if text[at] == b'"' { past_string(text, at) } else { at + 1 };
    }
    count > most
}

/// Where the string that opens at `at` has ended.
fn past_string(text: &[u8], mut at: usize) -> usize {
    at += 1;
    while at < text.len() && text[at] != b'"' {
        at += if text[at] == b'\\' { 2 } else { 1 };
    }
    at + 1
}

/// Wraps each number that a strict parser would refuse or round in a [`NUMBER`] object.
fn strict(text: &[u8]) -> Cow<'_, [u8]> {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.');
    let mut out = Vec::new();
    let mut copied = 0;
    let mut at = 0;
    while at < text.len() {
        if text[at] == b'"' {
            at = past_string(text, at);
            continue;
        }
        let word = &text[at..at + text[at..].iter().take_while(|byte| is_word(byte)).count()];
        if needs_wrapping(word) {
            out.extend([&text[copied..at], br#"{"\u0000number":""#, word, br#""}"#].concat());
            copied = at + word.len();
        }
        at += word.len().max(1);
    }
    if out.is_empty() { text.into() } else { [&out, &text[copied..]].concat().into() }
}

fn needs_wrapping(word: &[u8]) -> bool {
    let digits = word.strip_prefix(b"-").unwrap_or(word);
    let overflows = || str::from_utf8(word).is_ok_and(|word| word.parse::<i64>().is_err());
    matches!(digits, b"NaN" | b"Infinity")
        || (digits.len() > 18 && digits.iter().all(u8::is_ascii_digit) && overflows())
}

/// The spelling of a number that [`parse`] had to wrap.
pub(crate) fn wrapped(json: &Json) -> Option<&str> {
    json.as_object().filter(|fields| fields.len() == 1)?.get(NUMBER)?.as_str()
}

/// The reverse of [`parse`]: the numbers that it had to wrap are written as they were.
pub(crate) fn format(json: &Json) -> String {
    if let Some(word) = wrapped(json).filter(|word| needs_wrapping(word.as_bytes())) {
        return word.into();
    }
    match json {
        Json::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(format)).join(",")),
        Json::Object(fields) => {
            let field =
                |(key, value): (&String, _)| format!("{}:{}", Json::from(&**key), format(value));
            format!("{{{}}}", Vec::from_iter(fields.iter().map(field)).join(","))
        }
        plain => plain.to_string(),
    }
}

/// The contents of a file for people to read. One with a wrapped number stays on one line.
pub fn format_indented(json: &Json) -> String {
    let exact = format(json);
    if exact == *json.to_string() { format!("{json:#}\n") } else { exact + "\n" }
}

/// The dicts, lists and values that Python's `json` would make of what [`parse`] returned.
pub fn to_tree(json: &Json) -> Result<Tree<usize>> {
    if let Some(word) = wrapped(json) {
        let value = match word {
            "NaN" | "-NaN" | "Infinity" | "-Infinity" => word.parse().ok().map(Value::Float),
            _ => hexadecimal(word).map(Value::BigInt),
        };
        return value.map(Tree::Value).ok_or_else(|| damaged!("has a number that is too long"));
    }
    Ok(match json {
        Json::Null => Tree::Value(Value::None),
        Json::Bool(value) => Tree::Value(Value::Bool(*value)),
        Json::Number(number) => Tree::Value(match number.as_i64() {
            Some(value) => Value::Int(value),
            None => Value::Float(number.as_f64().unwrap_or(f64::NAN)),
        }),
        Json::String(text) => Tree::Value(text.as_str().into()),
        Json::Array(items) => Tree::list(items.iter().map(to_tree).collect::<Result<Vec<_>, _>>()?),
        Json::Object(fields) => {
            let children = fields.iter().map(|(key, child)| Ok((key.as_str(), to_tree(child)?)));
            Tree::dict(children.collect::<Result<Vec<_>>>()?)
        }
    })
}

fn hexadecimal(decimal: &str) -> Option<String> {
    if decimal.trim_start_matches('-').len() > MOST_DIGITS {
        return None;
    }
    Some(format!("{:#x}", decimal.parse::<BigInt>().ok()?))
}

/// The reverse of [`hexadecimal`], with the same limit.
fn decimal(hex: &str) -> Option<String> {
    // A number has no more hexadecimal digits than decimal ones, so this only saves time.
    if hex.len() > MOST_DIGITS {
        return None;
    }
    let decimal = BigInt::parse_bytes(hex.replacen("0x", "", 1).as_bytes(), 16)?.to_string();
    (decimal.trim_start_matches('-').len() <= MOST_DIGITS).then_some(decimal)
}

/// The reverse of [`to_tree`]. Fails with the keys, each after a `/`, that lead to what JSON lacks.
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
        Value::BigInt(hex) => decimal(hex)?,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::FormatError;

    #[test]
    fn values_are_counted_and_what_is_in_strings_is_not() {
        let text = br#"{"a,[{": [1, 2, "\",,,"], "b": null}"#;
        assert!(parse_up_to::<Json>(text, 5).is_ok());
        assert!(matches!(parse_up_to::<Json>(text, 4), Err(FormatError::Unsupported(_))));
    }

    #[test]
    fn every_integer_that_is_read_can_be_written() {
        let read = |text: &str| to_tree(&parse(text.as_bytes()).unwrap());
        for text in ["9".repeat(40), format!("-{}", "9".repeat(MOST_DIGITS))] {
            assert_eq!(encode(&read(&text).unwrap()), Ok(text));
        }
        assert!(read(&"9".repeat(MOST_DIGITS + 1)).is_err());
        let too_long = Value::BigInt(format!("0x{}", "f".repeat(4000)));
        assert!(encode(&Tree::Value(too_long)).is_err());
    }

    #[test]
    fn pythons_numbers_are_exact_and_strings_are_left_alone() {
        let text = "\u{feff}[-Infinity,\r\n1180591620717411303425, \"\\\" NaN\", 1.0, 1]";
        let values = [
            Value::Float(f64::NEG_INFINITY),
            Value::BigInt("0x400000000000000001".into()),
            "\" NaN".into(),
            Value::Float(1.0),
            Value::Int(1),
        ];
        let tree = to_tree(&parse(text.as_bytes()).unwrap()).unwrap();
        assert_eq!(tree, Tree::list(values.map(Tree::Value)));
        assert_eq!(hexadecimal("-1180591620717411303425").unwrap(), "-0x400000000000000001");
    }
}
