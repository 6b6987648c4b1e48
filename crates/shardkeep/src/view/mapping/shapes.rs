//! Works out, from the shapes of a rule's sources, where its sources and its targets lie among the
//! factors of its pattern. Errors here complete a sentence about the sources.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use shardkeep_array::{Dims, Folding, Region, byte_size};
use shardkeep_format::limits;

use super::axes::{self, ELLIPSIS, Group, Pattern};
use super::rule::{End, Rule};

/// The factors of a rule's pattern, in the order in which they first appear, with their lengths.
pub(super) struct Space {
    pub sources: LeafPositions,
    pub targets: LeafPositions,
}

/// Where the leaves of one end of a rule lie.
pub(super) struct LeafPositions {
    whole: Region,
    axes: Arc<[Dims]>,
    /// The factor that each of the end's numbers counts through.
    numbered: Vec<usize>,
    /// The factor along which a list is joined, and the range of each name.
    joined: Option<(usize, Vec<Range<usize>>)>,
    /// The factors that only the other end has.
    absent: Dims,
}

impl LeafPositions {
    /// How many leaves lie along each of the end's numbers.
    pub fn counts(&self) -> Dims {
        self.numbered.iter().map(|&factor| self.whole.shape()[factor]).collect()
    }

    /// The folding of a source, which repeats along the absent factors.
    pub fn input(&self, part: usize, numbers: &[usize]) -> Option<Folding> {
        Folding::repeating(self.factors(part, numbers), Arc::clone(&self.axes))
    }

    /// The folding of a target, which has the first index of each absent factor.
    pub fn output(&self, part: usize, numbers: &[usize]) -> Option<Folding> {
        let first = |factors: Region, &factor: &usize| factors.with_range(factor, 0..1);
        let factors = self.absent.iter().fold(self.factors(part, numbers), first);
        Folding::new(factors, Arc::clone(&self.axes))
    }

    pub fn has_repeats(&self) -> bool {
        !self.absent.is_empty()
    }

    /// A target for every index of the absent factors, stacked on a first axis.
    pub fn repeats(&self, part: usize, numbers: &[usize]) -> Option<Folding> {
        let axes = std::iter::once(&self.absent).chain(self.axes.iter()).cloned();
        Folding::new(self.factors(part, numbers), axes.collect())
    }

    /// The box of the leaf that has these numbers in the `part`th name of the list.
    fn factors(&self, part: usize, numbers: &[usize]) -> Region {
        let mut factors = self.whole.clone();
        if let Some((factor, ranges)) = &self.joined {
            factors = factors.with_range(*factor, ranges[part].clone());
        }
        for (&factor, &number) in self.numbered.iter().zip(numbers) {
            factors = factors.with_range(factor, number..number + 1);
        }
        factors
    }
}

impl Space {
    /// `shapes` has one for each name of the source, and `counts` the length of each of its numbers.
    pub fn new(
        rule: &Rule,
        pattern: &Pattern,
        shapes: &[&[usize]],
        counts: &[usize],
    ) -> Result<Self, String> {
        let solver = Solver::new(rule, pattern, shapes[0].len());
        let mut lengths = solver.whole(shapes)?;
        for (word, &count) in rule.sources.numbers.iter().zip(counts) {
            lengths[solver.position(word)] = count;
            if let Some(size) = solver.size_of(word).filter(|&size| size != count) {
                return Err(format!("{word} counts {count} leaves, and its size is {size}"));
            }
        }
        if byte_size(&lengths, 16).is_none() {
            return Err("the result would be too large for any memory".into());
        }
        let whole = Region::whole(&lengths);
        Ok(Self {
            sources: solver.leaf_positions(&rule.sources, &solver.pattern.left, &whole)?,
            targets: solver.leaf_positions(&rule.targets, &solver.pattern.right, &whole)?,
        })
    }
}

struct Solver<'a> {
    rule: &'a Rule,
    /// Without an ellipsis.
    pattern: Pattern,
    factors: Vec<String>,
}

impl<'a> Solver<'a> {
    fn new(rule: &'a Rule, pattern: &Pattern, rank: usize) -> Self {
        let is_named =
            |group: &&Group| group.is_in_leaf(&rule.sources.numbers) && !group.has(ELLIPSIS);
        let named = pattern.left.iter().filter(is_named).count();
        let pattern = pattern.expanded(rank.saturating_sub(named));
        let mut seen = BTreeSet::new();
        let all = axes::factors(&pattern.left).chain(axes::factors(&pattern.right));
        let factors = all.filter(|factor| seen.insert(*factor)).map(Into::into).collect();
        Self { rule, pattern, factors }
    }

    /// The position of a factor. The rule's own checks have made sure that the pattern has it.
    fn position(&self, factor: &str) -> usize {
        self.factors.iter().position(|other| other == factor).unwrap_or_default()
    }

    fn size_of(&self, factor: &str) -> Option<usize> {
        self.rule.written.sizes.as_ref()?.get(factor).copied()
    }

    /// The lengths of the factors once the list of sources is joined, but not yet stacked.
    fn whole(&self, shapes: &[&[usize]]) -> Result<Dims, String> {
        let written = &self.rule.written;
        let Some(join) = &written.join else { return self.of_leaf(shapes[0], None) };
        let total = written.parts.as_ref().map(|parts| parts.iter().sum()).or(self.size_of(join));
        let ranges = total.map(|total| self.ranges(shapes.len(), total)).transpose()?;
        let mut each = Vec::new();
        for (part, shape) in shapes.iter().enumerate() {
            each.push(self.of_leaf(shape, ranges.as_ref().map(|ranges| ranges[part].len()))?);
        }
        let joined = self.position(join);
        let parts: Vec<_> = each.iter().map(|lengths| lengths[joined]).collect();
        let mut whole = each[0].clone();
        for (factor, name) in self.factors.iter().enumerate().filter(|&(i, _)| i != joined) {
            if each.iter().any(|lengths| lengths[factor] != whole[factor]) {
                return Err(format!("they differ in {name}, and are joined along {join}"));
            }
        }
        // The inverse has only the rule to go by, and would cut equal parts.
        if written.parts.is_none() && parts.iter().any(|&part| part != parts[0]) {
            return Err(format!("they differ in {join}, so the rule needs parts={parts:?}"));
        }
        whole[joined] = parts.into_iter().fold(0, usize::saturating_add);
        Ok(whole)
    }

    /// The lengths of the factors in one leaf. `joined` is that of `join`, if the rule gives it.
    fn of_leaf(&self, shape: &[usize], joined: Option<usize>) -> Result<Dims, String> {
        let numbers = &self.rule.sources.numbers;
        let given = |factor: &String| match factor {
            _ if numbers.contains(factor) => Some(1),
            _ if self.rule.written.join.as_ref() == Some(factor) => joined,
            _ => self.size_of(factor),
        };
        let groups: Vec<_> = self.pattern.left.iter().filter(|g| g.is_in_leaf(numbers)).collect();
        if groups.len() != shape.len() {
            return Err(format!("the pattern is for {} axes, not {}", groups.len(), shape.len()));
        }
        let mut lengths: Dims = self.factors.iter().map(|f| given(f).unwrap_or(0)).collect();
        for (Group { factors, .. }, &length) in groups.into_iter().zip(shape) {
            let known = factors.iter().filter_map(given).fold(1, usize::saturating_mul);
            let unknown: Vec<_> = factors.iter().filter(|f| given(f).is_none()).cloned().collect();
            let axis = format!("({}) has the length {length}", factors.join(" "));
            match &unknown[..] {
                [] if known == length => {}
                [] => return Err(format!("{axis}, and not {known}")),
                [factor] if length % known == 0 => lengths[self.position(factor)] = length / known,
                [_] => return Err(format!("{axis}, which does not divide by {known}")),
                _ => {
                    return Err(format!(
                        "{axis}: give sizes for all but one of {}",
                        unknown.join(", ")
                    ));
                }
            }
        }
        Ok(lengths)
    }

    /// Where each of `count` names lies along `join`.
    fn ranges(&self, count: usize, total: usize) -> Result<Vec<Range<usize>>, String> {
        let lengths = match &self.rule.written.parts {
            Some(parts) if count > 1 => parts.clone(),
            _ if total.is_multiple_of(count) => vec![total / count; count],
            _ => {
                let join = self.rule.written.join.as_deref().unwrap_or_default();
                return Err(format!(
                    "{join} has the length {total}, which does not divide into {count} parts"
                ));
            }
        };
        let next = |end: &mut usize, length| Some(std::mem::replace(end, *end + length)..*end);
        Ok(lengths.into_iter().scan(0, next).collect())
    }

    fn leaf_positions(
        &self,
        end: &End,
        side: &[Group],
        whole: &Region,
    ) -> Result<LeafPositions, String> {
        let positions = |factors: &[String]| factors.iter().map(|f| self.position(f)).collect();
        let groups = side.iter().filter(|group| group.is_in_leaf(&end.numbers));
        let axes: Arc<[Dims]> = groups.map(|group| positions(&group.factors)).collect();
        if axes.len() > limits::RANK {
            return Err(format!("the result would have more than {} axes", limits::RANK));
        }
        let mut joined = None;
        if let Some(factor) = self.rule.written.join.as_ref().map(|join| self.position(join)) {
            joined = Some((factor, self.ranges(end.templates.len(), whole.shape()[factor])?));
        }
        let numbered = end.numbers.iter().map(|word| self.position(word)).collect();
        let is_absent =
            |&factor: &usize| !side.iter().any(|group| group.has(&self.factors[factor]));
        let absent = (0..self.factors.len()).filter(is_absent).collect();
        Ok(LeafPositions { whole: whole.clone(), axes, numbered, joined, absent })
    }
}
