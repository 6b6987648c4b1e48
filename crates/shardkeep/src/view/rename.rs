//! Moves leaves within a tree by regular expressions on their names.

use std::collections::HashMap;

use fancy_regex::CompileError::NamedBackrefOnly;
use fancy_regex::Error::CompileError;
use fancy_regex::{Expander, Regex};
use shardkeep_format::{Container, Tree, Value, limits, printable};

use super::rebuild::{PartialTree, PathKey, ends, name_of};
use super::select::{invalid, unmatched};
use crate::{Error, Result};

/// Also checks that `template` refers only to groups that the pattern has.
pub(super) fn compile_rename(pattern: &str, template: &str) -> Result<Regex> {
    let regex = Regex::new(pattern).map_err(|error| invalid(pattern, error))?;
    match Expander::python().check(template, &regex) {
        // Python lets a replacement refer to a named group by its number.
        Err(CompileError(why)) if matches!(*why, NamedBackrefOnly) => {}
        checked => checked.map_err(|error| invalid(template, error))?,
    }
    Ok(regex)
}

/// Patterns and replacements are spelt as for Python's `re.sub`.
pub(super) fn rename(tree: &Tree<usize>, renames: &[(String, String)]) -> Result<Tree<usize>> {
    let mut found = Vec::new();
    ends(tree, &mut Vec::new(), &mut found);
    let old: Vec<_> = found.iter().map(|(steps, _)| name_of(steps)).collect();
    let mut new = old.clone();
    for (pattern, template) in renames {
        let regex = compile_rename(pattern, template)?;
        let mut used = false;
        for name in &mut new {
            let expand = |groups: &fancy_regex::Captures<'_, str>| {
                used = true;
                Expander::python().expansion(template, groups)
            };
            *name = regex
                .try_replacen(name, 0, expand)
                .map_err(|error| invalid(pattern, error))?
                .into_owned();
        }
        if !used {
            return Err(unmatched("rename", pattern, tree));
        }
    }
    let clash = |a: usize, b: usize| {
        let [a, b, name] = [&old[a], &old[b], &new[b]].map(|name| printable(name));
        Error::Mismatch(format!("rename puts both {a} and {b} at {name}"))
    };
    // Leaves go in first, so that a `None` or an empty container gives way to them.
    let (mut draft, mut owners) = (PartialTree::default(), HashMap::new());
    let (leaves, others): (Vec<_>, Vec<_>) = (0..found.len()).partition(|&i| found[i].1.is_leaf());
    for i in leaves.into_iter().chain(others) {
        let (steps, node) = &found[i];
        let steps = if new[i] == old[i] { steps.clone() } else { retrace(steps, &new[i]) };
        if steps.len() > limits::DEPTH {
            return Err(Error::Mismatch(format!("rename nests {} too deep", printable(&old[i]))));
        }
        let inserted = draft.insert(&steps, i);
        if node.is_leaf() {
            inserted.map_err(|other| clash(other, i))?;
            match owners.insert(&new[i], i) {
                Some(other) if new[i] != old[i] || new[other] != old[other] => {
                    return Err(clash(other, i));
                }
                _ => {}
            }
        }
    }
    Ok(draft.finish(&|i| found[i].1.clone()))
}

/// Steps for a new name. Keys that the name kept also keep their type and container.
fn retrace(old: &[PathKey], name: &str) -> Vec<PathKey> {
    let texts: Vec<_> = old.iter().map(|(_, key)| key.to_string()).collect();
    let mut parts: Vec<_> = name.split('/').collect();
    let (mut head, mut tail) = (0, old.len());
    // A key with a slash in it spans several parts.
    let split = |text: &'_ String| text.split('/').map(str::to_owned).collect::<Vec<_>>();
    while head < tail
        && parts.get(..split(&texts[head]).len()).is_some_and(|p| p == split(&texts[head]))
    {
        parts.drain(..split(&texts[head]).len());
        head += 1;
    }
    while head < tail
        && let Some(at) = parts.len().checked_sub(split(&texts[tail - 1]).len())
        && parts[at..] == split(&texts[tail - 1])
    {
        parts.truncate(at);
        tail -= 1;
    }
    let aligned = parts.len() == tail - head;
    let mut unused = head;
    let middle = parts.iter().enumerate().map(|(i, &part)| {
        if let Some(same) = (unused..tail).find(|&j| texts[j] == part) {
            unused = same + 1;
            return old[same].clone();
        }
        let index = part.parse().ok().filter(|index: &i64| index.to_string() == part);
        match (aligned.then(|| &old[head + i]), index) {
            (Some((container, Value::Int(_))), Some(index)) => (*container, Value::Int(index)),
            _ => (Container::Dict, part.into()),
        }
    });
    old[..head].iter().cloned().chain(middle).chain(old[tail..].iter().cloned()).collect()
}
