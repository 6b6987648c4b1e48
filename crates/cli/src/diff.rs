//! `shardkeep diff`.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;

use serde_json::{Value as Json, json};
use shardkeep::engine::format::{ListedLeaf, Role, list_leaves};
use shardkeep::engine::{Source, ViewOptions, read_whole, select};
use shardkeep::{DType, Result, Tree, Value};

use crate::distance::{self, Distance};
use crate::exit::{self, Outcome};
use crate::numbers::Number;
use crate::options::{AbsentChunks, Memory, Reshaping, Selection};
use crate::session::Session;
use crate::text;

#[derive(clap::Args)]
pub struct Diff {
    /// A checkpoint of any format, which --rename and --mapping apply to
    a: PathBuf,
    /// Another. Either may be merged(BASE, ADAPTER) or average(A, B, ...)
    b: PathBuf,
    /// Take the subtree of this name, on each side that has one
    #[arg(long, value_name = "NAME")]
    at: Option<String>,
    #[command(flatten)]
    reshaping: Reshaping,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    absent_chunks: AbsentChunks,
    #[command(flatten)]
    memory: Memory,
}

/// What each side has under one name.
struct Pair<'a> {
    sides: [Option<&'a ListedLeaf<'a>>; 2],
    /// The first way in which they differ, if any.
    change: Option<&'static str>,
    distance: Distance,
}

impl Diff {
    pub fn run(self, session: &Session) -> Outcome {
        let rename = &self.reshaping.renames();
        let mapping = self.reshaping.mapping()?;
        let mut opened = [session.open(&self.a)?, session.open(&self.b)?];
        // Two quantised checkpoints are compared as they are stored.
        if !opened.iter().all(Source::has_scales) {
            opened = [opened[0].dequantised()?, opened[1].dequantised()?];
        }
        let [a, b] = self.subtrees(opened.map(|source| self.absent_chunks.apply(source)))?;
        b.check_agreement(None)?;
        let a =
            a.view(ViewOptions { rename, mapping: mapping.as_ref(), ..ViewOptions::default() })?;
        let sources = [&a, &b];
        let trees = self.select(sources)?;
        // Formats differ in the containers and the kinds of keys that they keep, and new names have none.
        let is_strict =
            a.contents().format == b.contents().format && rename.is_empty() && mapping.is_none();
        let mut leaves = [0, 1].map(|side| {
            trees[side]
                .as_ref()
                .map_or(Vec::new(), |t| list_leaves(t, &sources[side].contents().arrays))
        });
        leaves.iter_mut().for_each(|leaves| leaves.retain(|leaf| is_strict || leaf.node.is_leaf()));
        let mut pairs = pair_up(&leaves);
        let mut measured = Vec::new();
        for pair in &mut pairs {
            pair.compare(sources, is_strict)?;
            measured.extend(pair.arrays().map(|arrays| (arrays, pair)));
        }
        let arrays: Vec<_> = measured.iter().map(|(arrays, _)| *arrays).collect();
        let (distances, read) = session.watch("Comparing", |monitor| {
            (
                distance::measure(sources, &arrays, self.memory.limit(), monitor),
                monitor.progress().0,
            )
        });
        for ((_, pair), distance) in measured.into_iter().zip(distances?) {
            pair.change = pair.change.or((distance.differing > 0).then_some("values"));
            pair.distance = distance;
        }
        sources.into_iter().for_each(|source| session.warn(source));

        // As for `show`, `None` and empty containers are no leaves.
        let is_counted =
            |pair: &&Pair<'_>| pair.change.is_some() || pair.any().any(|leaf| leaf.node.is_leaf());
        let compared = pairs.iter().filter(is_counted).count();
        pairs.retain(|pair| pair.change.is_some());
        let json = || {
            let differences: Vec<_> = pairs.iter().map(Pair::json).collect();
            json!({"equal": pairs.is_empty(), "compared": compared, "bytes_read": read, "differences": differences})
        };
        session.print(json, || {
            let headings = ["name", "differs in", "A", "B", ">elements", ">largest difference"];
            let mut lines =
                text::table(&headings, &pairs.iter().map(Pair::row).collect::<Vec<_>>());
            let all = text::count(compared, "leaf", "leaves");
            lines.push(format!(
                "{} in {all}",
                text::count(pairs.len(), "difference", "differences")
            ));
            lines
        })?;
        Ok(if pairs.is_empty() { exit::YES } else { exit::NO })
    }

    /// A side that lacks the subtree stays whole, as an export of that subtree should.
    fn subtrees(&self, [a, b]: [Source; 2]) -> Result<[Source; 2]> {
        let at = ViewOptions { at: self.at.as_deref(), ..ViewOptions::default() };
        match [a.view(at), b.view(at)] {
            [Err(error), Err(_)] => Err(error),
            [ours, theirs] => Ok([ours.unwrap_or(a), theirs.unwrap_or(b)]),
        }
    }

    /// A glob need only match on one side. A side on which none matches has no tree.
    fn select(&self, sources: [&Source; 2]) -> Result<[Option<Tree<usize>>; 2]> {
        let trees = sources.map(|source| &source.contents().tree);
        let Some(globs) = self.selection.globs() else { return Ok(trees.map(|t| Some(t.clone()))) };
        let matches = [sources[0].matches(globs)?, sources[1].matches(globs)?];
        if let Some(unused) = (0..globs.len()).find(|&i| !matches[0][i] && !matches[1][i]) {
            // This fails, and says what the names look like.
            select(trees[0], Some(&globs[unused..=unused]), &[])?;
        }
        Ok([0, 1].map(|side| {
            let useful = globs.iter().zip(&matches[side]).filter(|(_, matches)| **matches);
            let useful: Vec<_> = useful.map(|(glob, _)| glob.clone()).collect();
            select(trees[side], Some(&useful), &[]).ok()
        }))
    }
}

/// Matches leaves by their keys, and then by their names.
fn pair_up<'a>([ours, theirs]: &'a [Vec<ListedLeaf<'a>>; 2]) -> Vec<Pair<'a>> {
    let keys = |leaf: &ListedLeaf<'a>| leaf.route.iter().map(|step| step.1).collect::<Vec<_>>();
    let by_keys: HashMap<_, _> =
        theirs.iter().enumerate().map(|(i, leaf)| (keys(leaf), i)).collect();
    let mut free: Vec<_> = theirs.iter().map(Some).collect();
    let same_keys = |leaf| [Some(leaf), by_keys.get(&keys(leaf)).and_then(|&i| free[i].take())];
    let mut pairs: Vec<_> = ours.iter().map(same_keys).collect();
    let mut by_name = HashMap::<_, VecDeque<_>>::new();
    for (i, leaf) in theirs.iter().enumerate().filter(|&(i, _)| free[i].is_some()) {
        by_name.entry(&leaf.name).or_default().push_back(i);
    }
    for (leaf, [_, other]) in ours.iter().zip(&mut pairs) {
        *other = other.or_else(|| free[by_name.get_mut(&leaf.name)?.pop_front()?].take());
    }
    pairs.extend(free.into_iter().flatten().map(|leaf| [None, Some(leaf)]));
    let pair = |sides| Pair { sides, change: None, distance: Distance::default() };
    pairs.into_iter().map(pair).collect()
}

impl Pair<'_> {
    /// Finds all that does not need the elements of two arrays.
    fn compare(&mut self, sources: [&Source; 2], is_strict: bool) -> Result<()> {
        let [Some(a), Some(b)] = self.sides else {
            self.change = Some(if self.sides[0].is_some() { "only_in_a" } else { "only_in_b" });
            return Ok(());
        };
        let change = match (a.array, b.array) {
            (Some(_), Some(_))
                if a.kind() != b.kind() && a.numbers().and(b.numbers()).is_none() =>
            {
                Some("type")
            }
            (Some((_, x)), Some((_, y))) if x.shape != y.shape => {
                Some(if a.numbers().is_some() { "shape" } else { "values" })
            }
            (Some((_, x)), Some((_, y))) if x.dtype != y.dtype => Some("dtype"),
            (Some(_), Some(_)) => (is_strict && a.prng() != b.prng()).then_some("type"),
            _ if is_strict && a.kind() != b.kind() => Some("type"),
            _ => match (plain(sources[0], a)?, plain(sources[1], b)?) {
                (x, y) if x == y => None,
                (Tree::Value(x), Tree::Value(y)) => {
                    let largest = match (&x, &y) {
                        (Value::Int(x), Value::Int(y)) => {
                            Some(Number::Integer(x.abs_diff(*y).into()))
                        }
                        (Value::Float(x), Value::Float(y)) => Some(Number::Float((x - y).abs())),
                        _ => None,
                    };
                    self.distance =
                        Distance { differing: if largest.is_some() { 1 } else { 0 }, largest };
                    Some(if same_kind(&x, &y) { "values" } else { "type" })
                }
                _ => Some("type"),
            },
        };
        self.change = change.or((is_strict && a.route != b.route).then_some("nesting"));
        Ok(())
    }

    /// The two arrays, if their elements can be held against each other.
    fn arrays(&self) -> Option<[usize; 2]> {
        let [(a, x), (b, y)] = [self.sides[0]?.array?, self.sides[1]?.array?];
        (x.shape == y.shape && self.change != Some("type")).then_some([a, b])
    }

    fn any(&self) -> impl Iterator<Item = &ListedLeaf<'_>> {
        self.sides.into_iter().flatten().take(1)
    }

    fn json(&self) -> Json {
        let [a, b] = self.sides.map(|leaf| leaf.map(text::leaf));
        json!({
            "name": self.any().map(|leaf| leaf.name.as_str()).collect::<String>(),
            "change": self.change,
            "a": a,
            "b": b,
            "elements": self.distance.differing,
            "largest_difference": self.distance.largest.map(Number::json),
        })
    }

    fn row(&self) -> Vec<String> {
        let [a, b] = self.sides.map(|leaf| leaf.map_or("(absent)".into(), text::leaf));
        let change =
            if self.sides.iter().all(Option::is_some) { self.change } else { Some("presence") };
        let mut row =
            vec![self.any().map(ListedLeaf::label).collect(), change.unwrap_or("").into(), a, b];
        if let Some(largest) = self.distance.largest {
            row.extend([self.distance.differing.to_string(), largest.text()]);
        }
        row
    }
}

fn same_kind(a: &Value, b: &Value) -> bool {
    let is_int = |value| matches!(value, &Value::Int(_) | &Value::BigInt(_));
    std::mem::discriminant(a) == std::mem::discriminant(b) || (is_int(a) && is_int(b))
}

/// A leaf, with an array turned into the Python value that some formats store as one.
fn plain(source: &Source, leaf: &ListedLeaf<'_>) -> Result<Tree<usize>> {
    let Some((array, info)) = leaf.array else { return Ok(leaf.node.clone()) };
    if leaf.numbers().is_some() && !info.shape.is_empty() {
        return Ok(leaf.node.clone());
    }
    let bytes = read_whole(source, array)?;
    Ok(Tree::Value(match (&info.role, info.dtype, <[u8; 8]>::try_from(&bytes[..])) {
        (Role::Text, ..) => Value::Str(String::from_utf8_lossy(&bytes).into_owned()),
        (Role::Bytes, ..) => Value::Bytes(bytes),
        (_, DType::Bool, _) => Value::Bool(bytes != [0]),
        (_, DType::Int64, Ok(word)) => Value::Int(i64::from_le_bytes(word)),
        (_, DType::Float64, Ok(word)) => Value::Float(f64::from_le_bytes(word)),
        _ => return Ok(leaf.node.clone()),
    }))
}
