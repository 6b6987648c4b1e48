//! One rule of a weight map: as it is written, and compiled.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};
use shardkeep_array::Scaling;
use shardkeep_format::{limits, printable};

use super::axes::{self, ELLIPSIS, Pattern};
use super::names::Template;
use crate::{Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "a source or a target must be a name or a list of names")]
enum Names {
    One(String),
    List(Vec<String>),
}

impl Names {
    fn all(&self) -> &[String] {
        match self {
            Self::One(name) => std::slice::from_ref(name),
            Self::List(names) => names,
        }
    }
}

/// A rule as it is written.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a rule with a `source` and a `target`")]
pub(super) struct MapRule {
    source: Names,
    target: Names,
    #[serde(skip_serializing_if = "Option::is_none")]
    axes: Option<String>,
    #[serde(default, deserialize_with = "sizes", skip_serializing_if = "Option::is_none")]
    pub sizes: Option<BTreeMap<String, usize>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub join: Option<String>,
    #[serde(default, deserialize_with = "parts", skip_serializing_if = "Option::is_none")]
    pub parts: Option<Vec<usize>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    scale: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    offset: Option<f64>,
}

/// A length, which a program that divided to get it may have written as `64.0`.
#[derive(Deserialize)]
#[serde(try_from = "serde_json::Value")]
struct Length(usize);

impl TryFrom<serde_json::Value> for Length {
    type Error = String;

    fn try_from(json: serde_json::Value) -> Result<Self, String> {
        let is_whole = |number: &f64| number.fract() == 0.0 && (0.0..1e15).contains(number);
        let whole = json.as_u64().or(json.as_f64().filter(is_whole).map(|number| number as u64));
        let length = whole.and_then(|whole| usize::try_from(whole).ok());
        length.map(Self).ok_or_else(|| format!("a length must be a whole number, not {json}"))
    }
}

fn sizes<'de, D: Deserializer<'de>>(json: D) -> Result<Option<BTreeMap<String, usize>>, D::Error> {
    let sizes = Option::<BTreeMap<String, Length>>::deserialize(json)?;
    Ok(sizes.map(|sizes| sizes.into_iter().map(|(axis, length)| (axis, length.0)).collect()))
}

fn parts<'de, D: Deserializer<'de>>(json: D) -> Result<Option<Vec<usize>>, D::Error> {
    let parts = Option::<Vec<Length>>::deserialize(json)?;
    Ok(parts.map(|parts| parts.into_iter().map(|length| length.0).collect()))
}

/// Its names, fit for a message.
impl fmt::Display for MapRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [source, target] = [&self.source, &self.target].map(|names| names.all().join(" + "));
        f.write_str(&printable(&format!("{source} -> {target}")))
    }
}

/// The sources or the targets of a rule.
#[derive(Clone, Debug)]
pub(super) struct End {
    pub templates: Vec<Template>,
    /// The placeholders that only this end has. Each is an axis, along which its leaves lie.
    pub numbers: Vec<String>,
}

/// A rule that has been parsed and checked.
#[derive(Clone, Debug)]
pub(super) struct Rule {
    pub written: MapRule,
    pub sources: End,
    pub targets: End,
    /// `None` if the rule only renames.
    pub pattern: Option<Pattern>,
    pub scaling: Option<Scaling>,
}

impl Rule {
    pub fn new(written: MapRule) -> Result<Self> {
        Self::compile(&written)
            .map_err(|why| Error::mismatch(format!("the rule {written} {}.", printable(&why))))
    }

    pub fn inverse(&self) -> Result<Self> {
        let mut inverse = self.written.clone();
        std::mem::swap(&mut inverse.source, &mut inverse.target);
        if let Some((left, right)) =
            self.written.axes.as_ref().and_then(|axes| axes.split_once("->"))
        {
            inverse.axes = Some(format!("{} -> {}", right.trim(), left.trim()));
        }
        inverse.scale = self.written.scale.map(f64::recip);
        // Multiplying as the elements will be makes `offset` itself come back as exactly zero.
        inverse.offset = self.written.offset.map(|offset| -offset * inverse.scale.unwrap_or(1.0));
        Self::compile(&inverse).map_err(|why| {
            let rule = &self.written;
            let why = printable(&why);
            Error::mismatch(format!("the rule {rule} has no inverse: read backwards, it {why}."))
        })
    }

    /// The error completes a sentence about the rule.
    fn compile(written: &MapRule) -> Result<Self, String> {
        let (sources, targets) = (templates(&written.source)?, templates(&written.target)?);
        let only_in = |ours: &[Template], theirs: &[Template]| -> Vec<String> {
            let (ours, theirs) = (ours[0].placeholders(), theirs[0].placeholders());
            ours.into_iter().filter(|word| !theirs.contains(word)).map(Into::into).collect()
        };
        let (stacked, unstacked) = (only_in(&sources, &targets), only_in(&targets, &sources));
        if [written.scale, written.offset].into_iter().flatten().any(|number| !number.is_finite()) {
            return Err("has a scale or an offset that is not finite".into());
        }
        let scaling = Scaling::new(written.scale.unwrap_or(1.0), written.offset.unwrap_or(0.0));
        let numbers = [&stacked[..], &unstacked].concat();
        let pattern = match &written.axes {
            Some(axes) => Some(Pattern::parse(axes)?),
            None if !stacked.is_empty() && !unstacked.is_empty() => {
                return Err("both stacks and unstacks, so it needs axes".into());
            }
            None if numbers.is_empty() && scaling.is_none() => None,
            None => Some(Pattern::parse(&format!("{0} ... -> {0} ...", numbers.join(" ")))?),
        };
        let mut known: BTreeSet<_> = pattern.iter().flat_map(|p| axes::factors(&p.left)).collect();
        known.remove(ELLIPSIS);
        if let Some(word) = numbers.iter().find(|word| !known.contains(word.as_str())) {
            return Err(format!("has {{{word}}} in only one name, so {word} must be in its axes"));
        }
        for (axis, &length) in written.sizes.iter().flatten() {
            if !known.contains(axis.as_str()) {
                return Err(format!("has a size for {axis}, which is not in its axes"));
            } else if length == 0 {
                return Err(format!("gives {axis} the size 0"));
            }
        }
        known.retain(|axis| !numbers.iter().any(|word| word == axis));
        check_join(written, &known)?;
        let sources = End { templates: sources, numbers: stacked };
        let targets = End { templates: targets, numbers: unstacked };
        Ok(Self { written: written.clone(), sources, targets, pattern, scaling })
    }

    /// The name of one of its sources, fit for a message.
    pub fn source_name(&self, part: usize) -> String {
        printable(&self.written.source.all()[part])
    }
}

fn templates(names: &Names) -> Result<Vec<Template>, String> {
    if !(1..=limits::MAPPING_LIST).contains(&names.all().len()) {
        return Err(format!("needs lists of 1 to {} names", limits::MAPPING_LIST));
    }
    let all = names.all().iter().map(|name| Template::parse(name));
    let all = all.collect::<Result<Vec<_>, _>>()?;
    let kinds: BTreeSet<_> = all.iter().map(|t| BTreeSet::from_iter(t.placeholders())).collect();
    if kinds.len() > 1 {
        return Err("has a list whose names differ in their placeholders".into());
    }
    Ok(all)
}

/// `axes` are those of the pattern that no placeholder counts through.
fn check_join(written: &MapRule, axes: &BTreeSet<&str>) -> Result<(), String> {
    let lengths = [&written.source, &written.target].map(|names| names.all().len());
    let longest = lengths[0].max(lengths[1]);
    match &written.join {
        None if longest > 1 => return Err("has a list of names, so it needs axes and join".into()),
        None if written.parts.is_some() => return Err("has parts, so it needs join".into()),
        Some(join) if !axes.contains(join.as_str()) => {
            return Err(format!("joins along {join}, which is not an axis of its leaves"));
        }
        _ => {}
    }
    let Some(parts) = &written.parts else { return Ok(()) };
    if let Some(names) = lengths.iter().find(|&&n| n != parts.len() && (n > 1 || n == longest)) {
        return Err(format!("has {} parts for a list of {names}", parts.len()));
    }
    let total = parts.iter().try_fold(0usize, |sum, &part| sum.checked_add(part));
    let size =
        written.sizes.as_ref().zip(written.join.as_ref()).and_then(|(all, join)| all.get(join));
    match total.filter(|_| !parts.contains(&0)) {
        None => Err("has a part that is empty or too long".into()),
        Some(total) if size.is_some_and(|&size| size != total) => {
            Err(format!("has parts that add up to {total}, and another length in sizes"))
        }
        Some(_) => Ok(()),
    }
}
