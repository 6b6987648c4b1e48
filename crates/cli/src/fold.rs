//! Merges the rows of a long table that differ only by the numbers in their names.

use std::collections::{BTreeSet, HashMap};

/// A table with more rows than this is folded, as the Python package's are.
const MOST_UNFOLDED: usize = 100;

/// Like rows as one, such as `layers/{0..31}/kernel ×32`. The first cell of a row is its name.
pub fn fold(rows: Vec<Vec<String>>) -> Vec<Vec<String>> {
    if rows.len() <= MOST_UNFOLDED {
        return rows;
    }
    let mut groups = Vec::new();
    let mut positions = HashMap::new();
    for row in &rows {
        let (texts, numbers) = split(&row[0]);
        let position = *positions.entry((texts.clone(), &row[1..])).or_insert(groups.len());
        if position == groups.len() {
            groups.push((texts, &row[1..], Vec::new()));
        }
        groups[position].2.push(numbers);
    }
    let merge = |(texts, cells, members): (Vec<&str>, &[String], Vec<Vec<u64>>)| {
        let mut name = texts[0].to_owned();
        for (position, text) in texts[1..].iter().enumerate() {
            name += &format_numbers(members.iter().map(|numbers| numbers[position]).collect());
            name += text;
        }
        if members.len() > 1 {
            name += &format!(" ×{}", members.len());
        }
        [&[name], cells].concat()
    };
    groups.into_iter().map(merge).collect()
}

/// The numbers in a name, and the text before, between and after them.
fn split(name: &str) -> (Vec<&str>, Vec<u64>) {
    let mut texts = Vec::new();
    let mut numbers = Vec::new();
    let mut text_start = 0;
    let mut start = 0;
    for run in name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
        let end = start + run.len();
        let digits = &name[start..end];
        if let Some(number) = digits.parse().ok().filter(|n: &u64| n.to_string() == digits) {
            texts.push(&name[text_start..start]);
            numbers.push(number);
            text_start = end;
        }
        start = end;
    }
    texts.push(&name[text_start..]);
    (texts, numbers)
}

/// As in `7`, or `{0..3,6,7}`.
fn format_numbers(numbers: BTreeSet<u64>) -> String {
    let numbers = Vec::from_iter(numbers);
    let run = |run: &[u64]| match run {
        [first, _, .., last] => format!("{first}..{last}"),
        _ => Vec::from_iter(run.iter().map(u64::to_string)).join(","),
    };
    let runs = Vec::from_iter(numbers.chunk_by(|a, b| a + 1 == *b).map(run)).join(",");
    if numbers.len() == 1 { runs } else { format!("{{{runs}}}") }
}
