//! Strings with lone surrogates, as in a file name that is not UTF-8. Python's `json` writes and
//! reads them, but a Rust string cannot hold them.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use serde::Deserializer;
use serde::de::Visitor;

use super::{has_more_values, parse, past_string, to_tree};
use crate::error::{Result, damaged, unsupported};
use crate::{Tree, Value, limits, printable};

/// The bytes in `\ud800`.
const ESCAPE: usize = 6;

/// A part of a document that a tree of plain values cannot hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NotUnicode {
    /// A string, as UTF-8 that also encodes surrogates.
    Text(Vec<u8>),
    /// An object that has such a string as a key.
    Object,
}

/// A user's JSON, exactly. Each array in `tree` is a position in `others`.
#[derive(Debug)]
pub struct Data {
    pub tree: Tree<usize>,
    pub others: Vec<NotUnicode>,
}

impl Data {
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        if has_more_values(bytes, limits::NODES) {
            return Err(unsupported!("has more than {} values", limits::NODES));
        }
        let (plain, strings) = set_aside(bytes)?;
        let mut others = Vec::new();
        let tree = put_back(to_tree(&parse(&plain)?)?, &strings, &mut others);
        Ok(Self { tree, others })
    }
}

/// The same JSON, in which each lone surrogate has become the six characters of its escape. This is
/// for notes, such as metrics, which must not keep a checkpoint from opening.
pub fn spell_out_surrogates(text: &[u8]) -> Cow<'_, [u8]> {
    let mut out = Vec::new();
    let mut copied = 0;
    for at in lone_surrogates(text) {
        out.extend(&text[copied..=at]);
        copied = at;
    }
    if out.is_empty() { text.into() } else { [&out, &text[copied..]].concat().into() }
}

/// Where the escape of each lone surrogate starts.
fn lone_surrogates(text: &[u8]) -> impl Iterator<Item = usize> {
    let mut at = 0;
    std::iter::from_fn(move || {
        loop {
            at += text.get(at..)?.iter().position(|&byte| byte == b'\\')?;
            match (code_unit(text, at), code_unit(text, at + ESCAPE)) {
                (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => at += 2 * ESCAPE,
                (Some(0xd800..=0xdfff), _) => {
                    at += ESCAPE;
                    return Some(at - ESCAPE);
                }
                _ => at += 2,
            }
        }
    })
}

fn code_unit(text: &[u8], at: usize) -> Option<u16> {
    let digits = text.get(at..at + ESCAPE)?.strip_prefix(br"\u")?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

/// Takes out the strings with lone surrogates, and leaves for each a NUL and its position. Strings
/// that start with a NUL are taken out too, so that none is mistaken for that.
fn set_aside(text: &[u8]) -> Result<(Vec<u8>, Vec<Vec<u8>>)> {
    let mut out = Vec::with_capacity(text.len());
    let mut strings = Vec::new();
    // A key that an object repeats must stay one key.
    let mut positions = HashMap::new();
    let mut at = 0;
    while at < text.len() {
        let end = if text[at] == b'"' { past_string(text, at).min(text.len()) } else { at + 1 };
        let token = &text[at..end];
        if token.starts_with(br#""\u0000"#) || lone_surrogates(token).next().is_some() {
            let position = *positions.entry(unescape(token)?).or_insert_with_key(|string| {
                strings.push(string.clone());
                strings.len() - 1
            });
            out.extend(format!(r#""\u0000{position}""#).bytes());
        } else {
            out.extend(token);
        }
        at = end;
    }
    Ok((out, strings))
}

/// serde_json lets surrogates through if it is asked for a string's bytes.
fn unescape(quoted: &[u8]) -> Result<Vec<u8>> {
    struct Bytes;

    impl Visitor<'_> for Bytes {
        type Value = Vec<u8>;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("a string")
        }

        fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Vec<u8>, E> {
            Ok(bytes.into())
        }
    }

    let bytes = serde_json::Deserializer::from_slice(quoted).deserialize_bytes(Bytes);
    bytes.map_err(|why| damaged!("has a malformed string: {}", printable(&why.to_string())))
}

/// The reverse of [`set_aside`], on the parsed tree.
fn put_back(tree: Tree<usize>, strings: &[Vec<u8>], others: &mut Vec<NotUnicode>) -> Tree<usize> {
    let other = match tree {
        Tree::Value(value) => match original(value, strings) {
            Ok(value) => return Tree::Value(value),
            Err(bytes) => NotUnicode::Text(bytes),
        },
        Tree::Branch(container, children) => {
            let children: Result<Vec<_>, Vec<u8>> = (children.into_iter())
                .map(|(key, child)| Ok((original(key, strings)?, put_back(child, strings, others))))
                .collect();
            match children {
                Ok(children) => return Tree::Branch(container, children),
                Err(_) => NotUnicode::Object,
            }
        }
        leaf => return leaf,
    };
    others.push(other);
    Tree::Array(others.len() - 1)
}

/// The value that was in this one's place, or its bytes if it is not Unicode.
fn original(value: Value, strings: &[Vec<u8>]) -> Result<Value, Vec<u8>> {
    let position = |text: &str| text.strip_prefix('\0')?.parse::<usize>().ok();
    let Value::Str(text) = &value else { return Ok(value) };
    let Some(bytes) = position(text).and_then(|at| strings.get(at)) else { return Ok(value) };
    String::from_utf8(bytes.clone()).map(Value::Str).map_err(|error| error.into_bytes())
}
