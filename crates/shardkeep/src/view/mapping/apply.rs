//! Applies a weight map to a tree. It needs only names and shapes, and reports all problems at once.

use std::collections::{BTreeMap, HashMap};

use shardkeep_array::{DType, Dims, Folding};
use shardkeep_format::{ArrayInfo, Container, Role, Tree, limits, printable};

use super::axes::Pattern;
use super::boxes::{self, BOX};
use super::names::Template;
use super::problems::{MOST_LISTED, Problem, Problems};
use super::rule::{Copying, Rule};
use super::search::Bindings;
use super::search::TooManySplits;
use super::shapes::Space;
use super::{Rest, WeightMap};
use crate::read::{Composite, Input, Source, Twin, Twins};
use crate::view::rebuild::{PartialTree, PathKey, ends, name_of};
use crate::view::shortlist::Shortlist;
use crate::view::tally::Tally;
use crate::{Error, Result};

/// The search for more problems ends once leaves have matched a second rule this many times.
const MOST_RETAKEN: usize = 1 << 16;

/// A node of the old tree that has no children.
struct Leaf<'a> {
    steps: Vec<PathKey>,
    name: String,
    /// The name with `/value` after it.
    boxed: String,
    node: &'a Tree<usize>,
}

/// The leaves that one use of a rule takes: by their place in its list, and by their numbers.
type Members<'a> = BTreeMap<(usize, Dims), &'a Leaf<'a>>;

/// For each text of the placeholders that carry over, in the order of the tree, its members.
#[derive(Default)]
struct Uses<'a> {
    all: Vec<(Bindings<'a>, Members<'a>)>,
    positions: HashMap<Bindings<'a>, usize>,
}

/// One use of a rule, whose sources have been found to fit it.
struct Fitted<'a> {
    rule: &'a Rule,
    carried: Bindings<'a>,
    members: Members<'a>,
    /// With the dtype of the sources. `None` if the rule only renames.
    space: Option<(Space, DType)>,
}

impl Fitted<'_> {
    /// The name of each target, its place in the rule's list, and its numbers.
    fn targets(&self) -> impl Iterator<Item = (String, usize, Dims)> {
        let end = &self.rule.targets;
        let counts = self.space.as_ref().map_or(Dims::new(), |(space, _)| space.targets.counts());
        indices(counts).flat_map(move |numbers| {
            let parts = 0..end.templates.len();
            parts.map(move |part| (end.name(part, &self.carried, &numbers), part, numbers.clone()))
        })
    }
}

struct Planner<'a> {
    arrays: &'a [ArrayInfo],
    /// The new leaves, each with its name and its rule.
    made: Vec<(String, Tree<usize>, &'a Rule)>,
    composites: Vec<(ArrayInfo, Composite)>,
    twins: Twins,
    /// Pairs of a source and a target so far.
    pairs: usize,
    /// How often a rule has taken a leaf that another had taken.
    retaken: usize,
    problems: Problems,
}

/// The new tree, the arrays that it needs, whose numbers follow those of the old ones, and twins.
type Mapped = (Tree<usize>, Vec<(ArrayInfo, Composite)>, Twins);

/// Applies `mapping` to `tree`, whose arrays are those of `source`.
pub(in crate::view) fn apply(
    mapping: &WeightMap,
    source: &Source,
    tree: &Tree<usize>,
) -> Result<Mapped> {
    let place = &source.place();
    let mut found = Vec::new();
    ends(tree, &mut Vec::new(), &mut found);
    let leaf = |(steps, node): (Vec<_>, _)| {
        let name = name_of(&steps);
        Leaf { boxed: format!("{name}{BOX}"), name, steps, node }
    };
    let leaves: Vec<_> = found.into_iter().map(leaf).collect();
    let names = leaves.iter().filter(|leaf| leaf.node.is_leaf()).map(|leaf| leaf.name.as_str());
    let unboxed = boxes::unboxed(&names.collect::<Vec<_>>());
    let mut planner = Planner {
        arrays: &source.contents().arrays,
        made: Vec::new(),
        composites: Vec::new(),
        twins: Twins::new(),
        pairs: 0,
        retaken: 0,
        problems: Problems::default(),
    };
    let sources = Sources::of(&mapping.rules)?;
    let mut uses: Vec<_> = mapping.rules.iter().map(|_| Uses::default()).collect();
    let mut kept = Vec::new();
    for leaf in &leaves {
        let variable = unboxed.get(leaf.name.as_str()).copied();
        let takers = planner.offer(leaf, variable, &sources, &mut uses)?;
        match mapping.rest {
            Rest::Keep if takers.iter().all(|rule| rule.written.copy == Copying::Yes) => {
                kept.push(leaf);
            }
            Rest::Error if takers.is_empty() && leaf.node.is_leaf() => {
                let is_scale = leaf.node.as_array().is_some_and(|&array| source.is_scale(array));
                let problem = if is_scale { Problem::UntakenScale } else { Problem::Untaken };
                planner.problems.add(problem, printable(&leaf.name));
            }
            _ => {}
        }
        if planner.retaken > MOST_RETAKEN {
            std::mem::take(&mut planner.problems).check(place)?;
        }
    }
    let mut fitted = Vec::new();
    // Optional rules must not make an empty tree out of the wrong checkpoint.
    let drops_all = mapping.rest == Rest::Drop && uses.iter().all(|uses| uses.all.is_empty());
    for (rule, uses) in mapping.rules.iter().zip(uses) {
        if drops_all && rule.written.optional {
            planner.problems.add(Problem::NothingLeft, rule.written.to_string());
        } else if uses.all.is_empty() && !rule.written.optional {
            planner.problems.add(Problem::UnusedRule, rule.written.to_string());
        }
        let uses = uses.all.into_iter();
        fitted.extend(uses.filter_map(|(carried, members)| planner.fit(rule, carried, members)));
    }
    // A short rule can call for millions of long names, so they are counted before any is kept.
    let too_large = |why| Error::mismatch(format!("{place}: the mapping makes a tree that {why}"));
    let mut tally = Tally::default();
    for (name, ..) in fitted.iter().flat_map(Fitted::targets) {
        tally.add(&name).map_err(too_large)?;
    }
    for one in &fitted {
        if planner.make(one).is_none() {
            let line = format!("the rule {} does not use each element once", one.rule.written);
            planner.problems.add(Problem::Misfit, line);
        }
    }
    planner.undo_copies(&kept, &unboxed);
    let tree = planner.tree(&kept);
    planner.problems.check(place)?;
    tree.check_size().map_err(too_large)?;
    Ok((tree, planner.composites, planner.twins))
}

/// The source names of all rules.
struct Sources<'a> {
    rules: &'a [Rule],
    /// For each name, the position of its rule, and its own in that rule's list.
    places: Vec<(usize, usize)>,
    shortlist: Shortlist,
}

impl<'a> Sources<'a> {
    fn of(rules: &'a [Rule]) -> Result<Self> {
        let mut places = Vec::new();
        let mut literals = Vec::new();
        for (number, rule) in rules.iter().enumerate() {
            places.extend((0..rule.sources.templates.len()).map(|part| (number, part)));
            literals.extend(rule.sources.templates.iter().map(Template::literals));
        }
        Ok(Self { rules, places, shortlist: Shortlist::new(&literals)? })
    }
}

fn undecided(rule: &Rule, leaf: &Leaf<'_>) -> Error {
    Error::mismatch(format!(
        "the rule {} repeats placeholders, and could split {} among them in more than {} ways. \
         Put text in the place of some.",
        rule.written,
        printable(&leaf.name),
        limits::MAPPING_SPLITS
    ))
}

impl<'a> Planner<'a> {
    /// Adds `leaf` to the uses of the rules that take it, and returns those. If none takes it by its
    /// own name, it goes by that of its `variable`, or else by the name that it would have in one.
    fn offer(
        &mut self,
        leaf: &'a Leaf<'a>,
        variable: Option<&'a str>,
        sources: &Sources<'a>,
        uses: &mut [Uses<'a>],
    ) -> Result<Vec<&'a Rule>> {
        if !leaf.node.is_leaf() {
            return Ok(Vec::new());
        }
        let mut takers = self.offer_as(leaf, &leaf.name, sources, uses)?;
        if takers.is_empty() {
            takers = self.offer_as(leaf, variable.unwrap_or(&leaf.boxed), sources, uses)?;
        }
        let exclusive = takers.iter().filter(|rule| rule.written.copy != Copying::Yes);
        let exclusive: Vec<_> = exclusive.map(|rule| &rule.written).collect();
        if exclusive.len() > 1 {
            self.retaken += exclusive.len() - 1;
            let rules: Vec<_> = exclusive.iter().map(ToString::to_string).collect();
            let line = format!("{}: {}", printable(&leaf.name), rules.join(" and "));
            self.problems.add(Problem::TakenTwice, line);
        }
        self.pairs += takers.len() - exclusive.len();
        if self.pairs > limits::NODES {
            return Err(Error::mismatch(too_many_pairs()));
        }
        Ok(takers)
    }

    fn offer_as(
        &mut self,
        leaf: &'a Leaf<'a>,
        name: &'a str,
        sources: &Sources<'a>,
        uses: &mut [Uses<'a>],
    ) -> Result<Vec<&'a Rule>> {
        let mut takers = Vec::new();
        for candidate in sources.shortlist.candidates(name) {
            let (number, part) = sources.places[candidate];
            let rule = &sources.rules[number];
            let uses = &mut uses[number];
            // No placeholder may match a `value` that the leaf does not have.
            if name == leaf.boxed && !rule.source_name(part).ends_with(BOX) {
                continue;
            }
            let found = rule.sources.templates[part].matches(name, &rule.sources.numbers);
            let Some(mut carried) = found.map_err(|TooManySplits| undecided(rule, leaf))? else {
                continue;
            };
            let Some(numbers) = rule.sources.take_indices(&mut carried) else { continue };
            takers.push(rule);
            let position = *uses.positions.entry(carried).or_insert_with_key(|carried| {
                uses.all.push((carried.clone(), Members::new()));
                uses.all.len() - 1
            });
            if let Some(other) = uses.all[position].1.insert((part, numbers), leaf) {
                let line = format!("{} has the same place as {}", leaf.name, other.name);
                self.problems.add(Problem::Misfit, printable(&line));
            }
        }
        Ok(takers)
    }

    /// `None` if the leaves do not fit the rule, which is noted among the problems.
    fn fit(
        &mut self,
        rule: &'a Rule,
        carried: Bindings<'a>,
        members: Members<'a>,
    ) -> Option<Fitted<'a>> {
        let count = |axis: usize| {
            members.keys().map(|(_, numbers)| numbers[axis].saturating_add(1)).max().unwrap_or(0)
        };
        let counts: Dims = (0..rule.sources.numbers.len()).map(count).collect();
        self.find_gaps(rule, &carried, &members, &counts);
        let Some(pattern) = &rule.pattern else {
            return Some(Fitted { rule, carried, members, space: None });
        };
        match self.solve(rule, pattern, &members, &counts) {
            Ok(space) => Some(Fitted { rule, carried, members, space: Some(space?) }),
            Err(line) => {
                self.problems.add(Problem::Misfit, printable(&line));
                None
            }
        }
    }

    fn find_gaps(
        &mut self,
        rule: &Rule,
        carried: &Bindings<'_>,
        all: &Members<'_>,
        counts: &[usize],
    ) {
        for part in 0..rule.sources.templates.len() {
            let missing = indices(counts.into())
                .filter(|numbers| !all.contains_key(&(part, numbers.clone())));
            for numbers in missing.take(MOST_LISTED + 1) {
                let name = rule.sources.name(part, carried, &numbers);
                self.problems.add(Problem::Gap, printable(&name));
            }
        }
    }

    /// Where the leaves of one use of a rule lie, and their dtype. `None` if some are missing. The
    /// error is a line that names the leaves.
    fn solve(
        &mut self,
        rule: &Rule,
        pattern: &Pattern,
        members: &Members<'a>,
        counts: &[usize],
    ) -> Result<Option<(Space, DType)>, String> {
        let examples = self.examples(rule, members)?;
        if examples.len() < rule.sources.templates.len() {
            return Ok(None);
        }
        let misfit = |why: String| {
            let names: Vec<_> = examples.iter().map(|(leaf, info)| describe(leaf, info)).collect();
            format!("{}: {why}", names.join(" and "))
        };
        let shapes: Vec<_> = examples.iter().map(|(_, info)| &info.shape[..]).collect();
        let space = Space::new(rule, pattern, &shapes, counts).map_err(misfit)?;
        let expected = counts.iter().fold(examples.len(), |n, &count| n.saturating_mul(count));
        if members.len() < expected {
            return Ok(None);
        }
        let unstacked = space.targets.counts();
        let targets = rule.targets.templates.len().saturating_mul(unstacked.iter().product());
        self.pairs = self.pairs.saturating_add(targets.saturating_mul(members.len()));
        if self.pairs > limits::NODES {
            return Err(misfit(too_many_pairs()));
        }
        Ok(Some((space, examples[0].1.dtype)))
    }

    /// Makes the targets of one use of a rule. `None` unless they use each element once.
    fn make(&mut self, fitted: &Fitted<'a>) -> Option<()> {
        let Fitted { rule, members, .. } = fitted;
        let Some((space, dtype)) = &fitted.space else {
            for ((name, ..), leaf) in fitted.targets().zip(members.values()) {
                let node = match (leaf.node, rule.written.copy) {
                    (&Tree::Array(array), Copying::Yes) => Tree::Array(self.copy_of(array)?),
                    (node, _) => node.clone(),
                };
                self.made.push((name, node, rule));
            }
            return Some(());
        };
        let input = |((part, numbers), leaf): (&(usize, Dims), &&Leaf<'_>)| {
            let folding = space.sources.input(*part, numbers)?;
            Some(Input { array: *leaf.node.as_array()?, folding })
        };
        let inputs: Vec<_> = members.iter().map(input).collect::<Option<_>>()?;
        let compose = |planner: &mut Self, folding: Folding| {
            let info = ArrayInfo { shape: folding.shape(), dtype: *dtype, role: Role::Array };
            Some(planner.add(info, Composite::new(folding, &inputs, rule.scaling)?))
        };
        for (name, part, numbers) in fitted.targets() {
            let array = compose(self, space.targets.output(part, &numbers)?)?;
            if space.targets.has_repeats() {
                let repeats = compose(self, space.targets.repeats(part, &numbers)?)?;
                let complaint = format!(
                    "the rule {} keeps one of several repeats for {}, and they differ.",
                    rule.written,
                    printable(&name)
                );
                self.twins.entry(array).or_default().push(Twin { array: repeats, complaint });
            }
            self.made.push((name, Tree::Array(array), rule));
        }
        Some(())
    }

    /// Returns the new array's number.
    fn add(&mut self, info: ArrayInfo, composite: Composite) -> usize {
        self.composites.push((info, composite));
        self.arrays.len() + self.composites.len() - 1
    }

    /// Another array with the same elements, since a tree has each array once.
    fn copy_of(&mut self, array: usize) -> Option<usize> {
        let info = self.arrays[array].clone();
        let axes = (0..info.shape.len()).map(|axis| Dims::from_elem(axis, 1));
        let folding = Folding::new(info.region(), axes.collect())?;
        let input = Input { array, folding: folding.clone() };
        Some(self.add(info, Composite::new(folding, &[input], None)?))
    }

    /// Takes out the targets of rules that undo a copy, wherever another leaf has their name. Their
    /// arrays become its twins.
    fn undo_copies(&mut self, kept: &[&Leaf<'_>], unboxed: &HashMap<&str, &str>) {
        let all = std::mem::take(&mut self.made).into_iter();
        let (copies, made): (Vec<_>, _) =
            all.partition(|(_, _, rule)| rule.written.copy == Copying::Undo);
        self.made = made;
        if copies.is_empty() {
            return;
        }
        let mut originals = HashMap::new();
        for Leaf { name, node, .. } in kept.iter().filter(|leaf| leaf.node.is_leaf()) {
            let names = unboxed.get(name.as_str()).copied().into_iter().chain([name.as_str()]);
            originals.extend(names.map(|name| (name.to_owned(), (*node).clone())));
        }
        originals.extend(self.made.iter().map(|(name, node, _)| (name.clone(), node.clone())));
        for (name, copy, rule) in copies {
            let Some(original) = originals.get(&name) else {
                originals.insert(name.clone(), copy.clone());
                self.made.push((name, copy, rule));
                continue;
            };
            let complaint = format!(
                "the rule {} undoes a copy of {}, and the two differ.",
                rule.written,
                printable(&name)
            );
            match (original, &copy) {
                (&Tree::Array(original), &Tree::Array(array))
                    if self.are_alike(original, array) =>
                {
                    self.twins.entry(original).or_default().push(Twin { array, complaint });
                }
                _ if *original == copy => {}
                _ => self.problems.add(Problem::Misfit, complaint),
            }
        }
    }

    /// Whether two arrays, old or new, can have the same values.
    fn are_alike(&self, first: usize, second: usize) -> bool {
        let [first, second] = [first, second].map(|array| {
            self.arrays.get(array).unwrap_or_else(|| &self.composites[array - self.arrays.len()].0)
        });
        let are_floats = first.dtype.is_float() && second.dtype.is_float();
        first.shape == second.shape && (first.dtype == second.dtype || are_floats)
    }

    /// A leaf for each name of the source that has any, once all are found to be alike.
    fn examples(
        &self,
        rule: &Rule,
        members: &Members<'a>,
    ) -> Result<Vec<(&'a Leaf<'a>, &'a ArrayInfo)>, String> {
        let mut examples = BTreeMap::new();
        for (&(part, _), &leaf) in members {
            let info = leaf.node.as_array().map(|&array| &self.arrays[array]);
            let info =
                info.filter(|info| matches!(info.role, Role::Array | Role::Weak | Role::Scalar));
            let Some(info) = info else {
                return Err(format!(
                    "{} is not an array of numbers, so it can only be renamed",
                    leaf.name
                ));
            };
            if rule.scaling.is_some() && !info.dtype.is_float() {
                return Err(format!("{}: scale and offset need floats", describe(leaf, info)));
            }
            let alike: (_, &ArrayInfo) = *examples.entry(part).or_insert((leaf, info));
            let first = examples.values().next().copied().unwrap_or(alike);
            let other = if info.shape == alike.1.shape { first } else { alike };
            if info.shape != alike.1.shape || info.dtype != first.1.dtype {
                return Err(format!(
                    "{} is unlike {}",
                    describe(leaf, info),
                    describe(other.0, other.1)
                ));
            }
        }
        Ok(examples.into_values().collect())
    }

    /// The new leaves and those that are kept. A new one goes into a kept list or dict of its name.
    fn tree(&mut self, kept: &[&Leaf<'_>]) -> Tree<usize> {
        let mut parents = HashMap::new();
        for Leaf { steps, .. } in kept {
            parents.extend((1..steps.len()).map(|end| (name_of(&steps[..end]), &steps[..end])));
        }
        let mut all: Vec<_> = kept.iter().map(|leaf| (leaf.steps.clone(), leaf.node)).collect();
        all.extend(self.made.iter().map(|(name, node, _)| (steps_to(name, &parents), node)));
        let origin = |i: usize| match kept.get(i) {
            Some(leaf) => format!("the kept {}", printable(&leaf.name)),
            None => {
                let (name, _, rule) = &self.made[i - kept.len()];
                format!("{} of the rule {}", printable(name), rule.written)
            }
        };
        // Leaves go in first, so that a `None` or an empty container gives way to them.
        let (leaves, others): (Vec<_>, Vec<_>) = (0..all.len()).partition(|&i| all[i].1.is_leaf());
        let mut draft = PartialTree::default();
        let mut owners = HashMap::new();
        for i in leaves {
            let steps = &all[i].0;
            if steps.len() > limits::DEPTH {
                let line = format!("{} is nested more than {} deep", origin(i), limits::DEPTH);
                self.problems.add(Problem::Clash, line);
                continue;
            }
            let namesake = owners.insert(name_of(steps), i).filter(|_| i >= kept.len());
            if let Some(other) = draft.insert(steps, i).err().or(namesake) {
                let line = format!("{} collides with {}", origin(i), origin(other));
                self.problems.add(Problem::Clash, line);
            }
        }
        others.into_iter().for_each(|i| _ = draft.insert(&all[i].0, i));
        match all.is_empty() {
            true => Tree::Branch(Container::Dict, Vec::new()),
            false => draft.finish(&|i| all[i].1.clone()),
        }
    }
}

/// The keys of a new leaf: those of the nearest of `parents` that it is under, and then strings.
fn steps_to(name: &str, parents: &HashMap<String, &[PathKey]>) -> Vec<PathKey> {
    let mut splits = name.rmatch_indices('/').map(|(at, _)| (&name[..at], &name[at + 1..]));
    let known = splits.find_map(|(parent, rest)| Some((*parents.get(parent)?, rest)));
    let (head, rest) = known.unwrap_or((&[], name));
    let tail =
        rest.split('/').filter(|_| !name.is_empty()).map(|key| (Container::Dict, key.into()));
    head.iter().cloned().chain(tail).collect()
}

/// Every index of an array of this shape, in row-major order.
fn indices(shape: Dims) -> impl Iterator<Item = Dims> {
    let first = (!shape.contains(&0)).then(|| Dims::from_elem(0, shape.len()));
    std::iter::successors(first, move |index| {
        let axis = (0..shape.len()).rfind(|&axis| index[axis] + 1 < shape[axis])?;
        let mut next = index.clone();
        next[axis] += 1;
        next[axis + 1..].fill(0);
        Some(next)
    })
}

fn too_many_pairs() -> String {
    format!("the mapping pairs sources and targets over {} times", limits::NODES)
}

fn describe(leaf: &Leaf<'_>, info: &ArrayInfo) -> String {
    format!("{} {}{:?}", leaf.name, info.dtype, &info.shape[..])
}
