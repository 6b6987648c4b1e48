//! Names what people type or paste into a JSON file, and what a parser only calls unexpected.

use super::past_string;

/// The first such thing outside the strings of `bytes`, as a clause about the file.
pub fn find_typo(bytes: &[u8]) -> Option<String> {
    let line = |at: usize| bytes[..at].iter().filter(|&&byte| byte == b'\n').count() + 1;
    let text = match str::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => text,
        Ok(_) => return Some("has zero bytes, as UTF-16 does. Save it as UTF-8".into()),
        Err(error) => {
            return Some(format!(
                "is not UTF-8 in line {}. Save it as UTF-8",
                line(error.valid_up_to())
            ));
        }
    };
    let mut at = 0;
    while let Some(rest) = text.get(at..) {
        let first = rest.chars().next()?;
        if let Some((what, advice)) = typo(first, rest) {
            return Some(format!("has {what} in line {}. {advice}", line(at)));
        }
        at = if first == '"' { past_string(bytes, at) } else { at + first.len_utf8() };
    }
    None
}

/// What `rest`, whose first character is `first`, starts with that is wrong, and what to do.
fn typo(first: char, rest: &str) -> Option<(String, &'static str)> {
    let start = |words: &[&'static str]| words.iter().copied().find(|word| rest.starts_with(word));
    let is_invisible = first.is_whitespace() || matches!(first, '\u{200b}' | '\u{feff}');
    if rest.starts_with("```") {
        Some(("a Markdown fence (```)".into(), "Keep only the JSON within it"))
    } else if let Some(mark) = start(&["//", "/*", "#"]) {
        Some((format!("a comment ({mark})"), "JSON has none, so remove it"))
    } else if let Some(word) = start(&["NaN", "Infinity"]) {
        Some((word.into(), "Numbers must be finite"))
    } else if let Some(word) = start(&["None", "True", "False"]) {
        Some((format!("Python's {word}"), "JSON has null, true and false"))
    } else if matches!(first, '\'' | '‘' | '’' | '“' | '”' | '„') {
        Some((format!("the quotation mark {first}"), "JSON takes only straight double quotes"))
    } else if is_invisible && !first.is_ascii() {
        let what = format!("a no-break or other special space (U+{:04X})", first as u32);
        Some((what, "Type a plain space in its place"))
    } else {
        None
    }
}
