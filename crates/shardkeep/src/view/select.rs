//! Picks leaves by globs on their names.

use fancy_regex::Regex;
use shardkeep_format::{Container, KeyPath, Tree, Value, printable};

use super::shortlist::Shortlist;
use crate::{Error, Result};

pub(super) fn compile_glob(glob: &str) -> Result<Regex> {
    Regex::new(&translate(glob).regex).map_err(|error| invalid(glob, error))
}

pub(super) fn invalid(pattern: &str, error: impl std::fmt::Display) -> Error {
    Error::mismatch(format!(
        "the pattern {pattern:?} is not valid: {}",
        printable(&error.to_string())
    ))
}

pub(super) fn unmatched(option: &str, pattern: &str, tree: &Tree<usize>) -> Error {
    let mut names = Vec::new();
    let mut hint = String::new();
    tree.walk(&mut |path, node| {
        if node.is_leaf() && names.len() < 4 {
            names.push(KeyPath(path).to_string());
        } else if option == "select"
            && !path.is_empty()
            && KeyPath(path).name() == pattern.trim_end_matches('/')
        {
            hint = format!(" For all that is under it, pass \"{}/*\".", KeyPath(path));
        }
        true
    });
    let names = names.join(", ");
    Error::mismatch(format!(
        "{option} {pattern:?} matches no leaf. Names look like: {names}.{hint}"
    ))
}

/// What some globs take of a tree.
pub(super) struct Picked {
    tree: Option<Tree<usize>>,
    /// For each glob, whether it matches a leaf.
    pub used: Vec<bool>,
}

pub(super) fn pick(tree: &Tree<usize>, globs: &[String]) -> Result<Picked> {
    let compiled = Globs::new(globs)?;
    let mut used = vec![false; globs.len()];
    let mut is_selected = |name: &str| {
        let matching = compiled.matching(name);
        matching.iter().for_each(|&glob| used[glob] = true);
        !matching.is_empty()
    };
    let tree =
        prune(tree, &mut Vec::new(), &mut |name, end| is_selected(name).then(|| end.clone()));
    Ok(Picked { tree, used })
}

/// Compiled globs. Each name is tried against only the few that could match it.
pub struct Globs<'a> {
    texts: &'a [String],
    patterns: Vec<Regex>,
    shortlist: Shortlist,
}

impl<'a> Globs<'a> {
    pub fn new(texts: &'a [String]) -> Result<Self> {
        let patterns = texts.iter().map(|glob| compile_glob(glob)).collect::<Result<_>>()?;
        let literals: Vec<_> = texts.iter().map(|glob| translate(glob).literals).collect();
        Ok(Self { texts, patterns, shortlist: Shortlist::new(&literals)? })
    }

    /// The positions of the globs that match `name`, or are that very name.
    pub fn matching(&self, name: &str) -> Vec<usize> {
        let mut found = self.shortlist.candidates(name);
        found
            .retain(|&i| self.texts[i] == name || self.patterns[i].is_match(name).unwrap_or(false));
        found
    }
}

/// As [`pick`], but every glob must match.
pub(super) fn pick_by_all(tree: &Tree<usize>, globs: &[String]) -> Result<Tree<usize>> {
    let picked = pick(tree, globs)?;
    match picked.used.iter().position(|used| !used) {
        Some(unused) => Err(unmatched("select", &globs[unused], tree)),
        None => picked.tree.ok_or_else(|| Error::mismatch("select is an empty list")),
    }
}

struct Translation {
    regex: String,
    /// The texts between the wildcards.
    literals: Vec<String>,
}

/// `*` is any text, `?` any character, and `[...]` or `[!...]` a set, as in Python's `fnmatch`.
fn translate(glob: &str) -> Translation {
    let mut regex = String::from("(?s)^");
    let mut literals = Vec::new();
    let mut literal = String::new();
    let mut rest = glob;
    while let Some(c) = rest.chars().next() {
        rest = &rest[c.len_utf8()..];
        let negated = rest.strip_prefix('!');
        let members = negated.unwrap_or(rest);
        let close = || members.char_indices().skip(1).find(|&(_, c)| c == ']').map(|(at, _)| at);
        match (c, (c == '[').then(close).flatten()) {
            ('*', _) => regex.push_str(".*"),
            ('?', _) => regex.push('.'),
            ('[', Some(close)) => {
                regex.push_str(if negated.is_some() { "[^" } else { "[" });
                let escape =
                    |c: char| if c == '-' { "-".into() } else { format!("\\x{{{:x}}}", c as u32) };
                regex.extend(members[..close].chars().map(escape));
                regex.push(']');
                rest = &members[close + 1..];
            }
            _ => {
                regex.push_str(&fancy_regex::escape(c.encode_utf8(&mut [0; 4])));
                literal.push(c);
                continue;
            }
        }
        literals.push(std::mem::take(&mut literal));
    }
    literals.push(literal);
    Translation { regex: regex + "$", literals }
}

/// The tree with what `change` makes of each leaf, `None` and empty container, given its name.
pub(super) fn prune<'a>(
    tree: &'a Tree<usize>,
    path: &mut Vec<&'a Value>,
    change: &mut impl FnMut(&str, &Tree<usize>) -> Option<Tree<usize>>,
) -> Option<Tree<usize>> {
    let (Tree::Branch(container, _), [_, ..]) = (tree, tree.children()) else {
        return change(&KeyPath(path).name(), tree);
    };
    let mut children = Vec::new();
    let mut any = false;
    for (key, child) in tree.children() {
        path.push(key);
        let kept = prune(child, path, change);
        path.pop();
        any |= kept.is_some();
        if kept.is_some() || *container != Container::Dict {
            children.push((key.clone(), kept.unwrap_or(Tree::Value(Value::None))));
        }
    }
    any.then_some(Tree::Branch(*container, children))
}
