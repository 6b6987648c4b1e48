//! The weighted mean of checkpoints, leaf by leaf.

use std::collections::{BTreeMap, HashSet, VecDeque};

use shardkeep_format::{ArrayInfo, Tree, Value, abridge, printable};

use super::edit::{edit, identity, named_leaves};
use crate::read::{Computation, Disagreement, Formula, Joined, Source};
use crate::{Error, Result};

/// One source, with the leaves that have not been paired yet.
struct Member<'a> {
    place: String,
    weight: f64,
    joined: Joined<'a>,
    leaves: BTreeMap<String, VecDeque<&'a Tree<usize>>>,
}

impl Source {
    /// The mean of the floating-point leaves of `sources`, and the other leaves of the last. A leaf
    /// that has no mean is left out, and [`check_agreement`](Self::check_agreement) reports it.
    pub fn average(sources: &[Self], weights: &[f64]) -> Result<Self> {
        let weights = scaled_weights(weights, sources.len())?;
        let sources = sources.iter().map(Self::dequantised).collect::<Result<Vec<_>>>()?;
        let mut disagreements = Vec::new();
        for source in &sources {
            disagreements.extend_from_slice(source.disagreements());
            disagreements.extend(source.quantised_weights()?);
        }
        let excluded: HashSet<_> = disagreements.iter().map(|leaf| leaf.name.clone()).collect();
        let (last, others) = sources.split_last().ok_or_else(no_sources)?;
        let mut computation = Computation::on(last);
        let mut joined: Vec<_> = others.iter().map(|source| computation.join(source)).collect();
        joined.push(computation.base());
        let mut members = Vec::new();
        for ((source, joined), &weight) in sources.iter().zip(joined).zip(&weights) {
            let mut leaves = BTreeMap::<_, VecDeque<_>>::new();
            for (name, leaf) in named_leaves(&source.contents().tree) {
                if is_averaged(leaf, joined) && !excluded.contains(&name) {
                    leaves.entry(name).or_default().push_back(leaf);
                }
            }
            members.push(Member { place: source.place(), weight, joined, leaves });
        }
        let tree = edit(&last.contents().tree, |name, leaf| {
            if excluded.contains(name) {
                return None;
            }
            if !is_averaged(leaf, computation.base()) {
                return Some(leaf.clone());
            }
            let mean = mean(name, leaf, &mut members, &mut computation);
            mean.map_err(|why| disagreements.push(disagreement(name, &why))).ok()
        });
        for member in &members {
            let unpaired = member.leaves.iter().filter(|(_, left)| !left.is_empty());
            let why = absent_from(&last.place());
            disagreements.extend(unpaired.map(|(name, _)| disagreement(name, &why)));
        }
        let places = abridge(sources.iter().map(Self::place), sources.len(), 3);
        let place = format!("average({})", places.join(", "));
        let mut lines = HashSet::new();
        disagreements.retain(|leaf| lines.insert(leaf.line.clone()));
        let identities = Vec::from_iter(sources.iter().map(|source| &source.contents().identity));
        computation.contents.identity = identity(&format!("{identities:?} {weights:?}"));
        computation.contents.notes.metrics.clear();
        computation.contents.tree = tree;
        Ok(computation.finish(place).with_disagreements(disagreements))
    }

    /// The weights that still have scales. A mean of those beside the last source's integers would
    /// be wrong.
    fn quantised_weights(&self) -> Result<Vec<Disagreement>> {
        if !self.has_scales() {
            return Ok(Vec::new());
        }
        let schemes = self.schemes()?;
        let place = self.place();
        let refused = |(name, leaf): (String, &Tree<usize>)| {
            let scheme = schemes.get(leaf.as_array()?)?;
            let why = scheme.as_ref().err().map_or("its scale is taken", String::as_str);
            let why = format!("is a quantised weight in {place} that cannot be dequantised: {why}");
            Some(disagreement(&name, &why))
        };
        Ok(named_leaves(&self.contents().tree).into_iter().filter_map(refused).collect())
    }
}

fn disagreement(name: &str, why: &str) -> Disagreement {
    let line = format!("{} {why}", printable(name)).trim_start().into();
    Disagreement { name: name.into(), line }
}

fn no_sources() -> Error {
    Error::mismatch("an average needs at least one source")
}

fn absent_from(place: &str) -> String {
    format!("is not among the floating-point leaves of {place}")
}

/// The weights times the power of two that brings their sum to at most 1. That is exact, and keeps
/// a sum of terms from overflowing.
fn scaled_weights(weights: &[f64], count: usize) -> Result<Vec<f64>> {
    if count == 0 {
        return Err(no_sources());
    }
    let total: f64 = weights.iter().sum();
    if weights.len() != count || weights.iter().any(|&weight| weight < 0.0) || !total.is_normal() {
        return Err(Error::mismatch(format!(
            "an average of {count} sources needs as many finite weights, none negative and not all \
             zero, and has {weights:?}"
        )));
    }
    let factor = 0.5f64.powi(total.log2().ceil() as i32);
    Ok(weights.iter().map(|weight| weight * factor).collect())
}

fn is_averaged(leaf: &Tree<usize>, source: Joined<'_>) -> bool {
    match *leaf {
        Tree::Array(array) => source.info(array).dtype.component().is_float(),
        _ => matches!(leaf, Tree::Value(Value::Float(_))),
    }
}

/// The mean of the members' leaves called `name`, of which the last is `like`. The error completes
/// a sentence about them.
fn mean(
    name: &str,
    like: &Tree<usize>,
    members: &mut [Member<'_>],
    computation: &mut Computation<'_>,
) -> Result<Tree<usize>, String> {
    let leaves: Vec<_> = members.iter_mut().map(|m| m.leaves.get_mut(name)?.pop_front()).collect();
    let mut info: Option<ArrayInfo> = like.as_array().map(|&n| computation.base().info(n).clone());
    let divisor = members.iter().map(|member| member.weight).sum();
    let mut formula = Formula { terms: Vec::new(), divisor };
    let mut sum = -0.0;
    for (Member { place, weight, joined, .. }, leaf) in members.iter().zip(&leaves) {
        match (leaf.ok_or_else(|| absent_from(place))?, &mut info) {
            (&Tree::Array(array), Some(info)) => {
                let ArrayInfo { shape, dtype, .. } = joined.info(array);
                if *shape != info.shape {
                    let last = &info.shape[..];
                    return Err(format!(
                        "is {:?} in {place}, and {last:?} in the last",
                        &shape[..]
                    ));
                }
                if !dtype.is_float() {
                    return Err(format!("is {dtype}, which Shardkeep does not average"));
                }
                info.dtype = info.dtype.common_float(*dtype);
                if *weight > 0.0 {
                    formula.add(*weight, joined.formula(array));
                }
            }
            (Tree::Value(Value::Float(number)), None) if *weight > 0.0 => sum += weight * number,
            (Tree::Value(_), None) => {}
            _ => return Err(format!("is an array in only one of {place} and the last")),
        }
    }
    Ok(match info {
        Some(info) => Tree::Array(computation.add(info, formula)),
        None if leaves.iter().all(|leaf| *leaf == Some(like)) => like.clone(),
        None => Tree::Value(Value::Float(sum / divisor)),
    })
}
