//! Moves leaves within a tree by regular expressions on their names.

use std::collections::HashMap;

use fancy_regex::CompileError::NamedBackrefOnly;
use fancy_regex::Error::CompileError;
use fancy_regex::{Expander, Expr, Regex};
use shardkeep_format::{Container, FormatError, Tree, Value, limits, printable};

use super::rebuild::{PartialTree, PathKey, ends, name_of};
use super::select::{invalid, unmatched};
use super::shortlist::Shortlist;
use super::tally::Tally;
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

/// Patterns and replacements are written as for Python's `re.sub`.
pub(super) fn rename(tree: &Tree<usize>, renames: &[(String, String)]) -> Result<Tree<usize>> {
    let mut found = Vec::new();
    ends(tree, &mut Vec::new(), &mut found);
    let old: Vec<_> = found.iter().map(|(steps, _)| name_of(steps)).collect();
    let mut renamer = Renamer::new(renames)?;
    let mut tally = Tally::default();
    let mut new = Vec::with_capacity(old.len());
    for name in &old {
        let renamed = renamer.apply(name)?;
        if renamed != *name {
            tally.add(&renamed).map_err(too_large)?;
        }
        new.push(renamed);
    }
    if let Some(unused) = renamer.used.iter().position(|used| !used) {
        return Err(unmatched("rename", &renames[unused].0, tree));
    }
    let clash = |a: usize, b: usize| {
        let [a, b, name] = [&old[a], &old[b], &new[b]].map(|name| printable(name));
        Error::mismatch(format!("rename puts both {a} and {b} at {name}"))
    };
    // Leaves go in first, so that a `None` or an empty container gives way to them.
    let mut draft = PartialTree::default();
    let mut owners = HashMap::new();
    let (leaves, others): (Vec<_>, Vec<_>) = (0..found.len()).partition(|&i| found[i].1.is_leaf());
    for i in leaves.into_iter().chain(others) {
        let (steps, node) = &found[i];
        let steps = if new[i] == old[i] { steps.clone() } else { retrace(steps, &new[i]) };
        if steps.len() > limits::DEPTH {
            return Err(Error::mismatch(format!(
                "rename nests {} more than {} deep",
                printable(&old[i]),
                limits::DEPTH
            )));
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
    Tree::check_totals(draft.count_nodes(), 0).map_err(too_large)?;
    let renamed = draft.finish(&|i| found[i].1.clone());
    renamed.check_size().map_err(too_large)?;
    Ok(renamed)
}

fn too_large(why: FormatError) -> Error {
    Error::mismatch(format!("rename makes a tree that {why}"))
}

/// Applies all renames, in turn, to one name after another.
struct Renamer<'a> {
    renames: &'a [(String, String)],
    regexes: Vec<Regex>,
    shortlist: Shortlist,
    /// For each rename, whether it has matched a name.
    used: Vec<bool>,
}

impl<'a> Renamer<'a> {
    fn new(renames: &'a [(String, String)]) -> Result<Self> {
        let regexes = renames.iter().map(|(pattern, template)| compile_rename(pattern, template));
        let regexes = regexes.collect::<Result<_>>()?;
        let literals: Vec<_> = renames.iter().map(|(pattern, _)| literals(pattern)).collect();
        let shortlist = Shortlist::new(&literals)?;
        Ok(Self { renames, regexes, shortlist, used: vec![false; renames.len()] })
    }

    fn apply(&mut self, old: &str) -> Result<String> {
        let mut name = old.to_owned();
        let mut candidates = self.shortlist.candidates(&name).into_iter();
        while let Some(number) = candidates.next() {
            let renamed = self.replace(number, &name)?;
            if renamed != name {
                name = renamed;
                // Other renames may match the new name than matched the old one.
                let mut later = self.shortlist.candidates(&name);
                later.retain(|&other| other > number);
                candidates = later.into_iter();
            }
        }
        Ok(name)
    }

    fn replace(&mut self, number: usize, name: &str) -> Result<String> {
        let (pattern, template) = &self.renames[number];
        let longest = limits::RENAMED_BYTES.max(name.len());
        let mut inserted = 0;
        let expand = |groups: &fancy_regex::Captures<'_, str>| {
            self.used[number] = true;
            // The name is refused below, so it need not grow any further.
            if inserted > longest {
                return String::new();
            }
            let expansion = Expander::python().expansion(template, groups);
            inserted += expansion.len();
            expansion
        };
        let renamed = self.regexes[number].try_replacen(name, 0, expand);
        let renamed = renamed.map_err(|error| invalid(pattern, error))?;
        if renamed.len() > longest {
            let most = limits::RENAMED_BYTES;
            let why = format!("rename {pattern:?} makes a name of more than {most} bytes");
            return Err(Error::mismatch(why));
        }
        Ok(renamed.into_owned())
    }
}

/// Texts that every match of a regular expression contains.
fn literals(pattern: &str) -> Vec<String> {
    fn collect(expression: &Expr, texts: &mut Vec<String>) {
        match (expression, texts.last_mut()) {
            (Expr::Literal { val, casei: false }, Some(text)) => text.push_str(val),
            (Expr::Concat(parts), _) => parts.iter().for_each(|part| collect(part, texts)),
            (Expr::Group(inner), _) => collect(inner, texts),
            _ => texts.push(String::new()),
        }
    }
    let mut texts = vec![String::new()];
    if let Ok(parsed) = Expr::parse_tree(pattern) {
        collect(&parsed.expr, &mut texts);
    }
    texts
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
