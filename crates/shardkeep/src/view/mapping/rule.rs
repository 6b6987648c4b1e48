//! One rule of a weight map: as it is written, and compiled.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Deserializer, Serialize};
use shardkeep_array::{Dims, Scaling};
use shardkeep_format::{limits, printable};

use super::axes::{self, ELLIPSIS, Pattern};
use super::names::Template;
use super::search::Bindings;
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
    #[serde(default, deserialize_with = "sizes", skip_serializing_if = "Option::is_none")]
    start: Option<BTreeMap<String, usize>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
    #[serde(default, skip_serializing_if = "Copying::is_no")]
    pub copy: Copying,
}

/// What a rule shares with another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "serde_json::Value", into = "serde_json::Value")]
pub(super) enum Copying {
    #[default]
    No,
    /// Its sources, which it leaves for another rule or for `rest`.
    Yes,
    /// Its targets, which must equal the leaves of their names, and are then left out.
    Undo,
}

impl Copying {
    fn is_no(&self) -> bool {
        *self == Self::No
    }
}

impl TryFrom<serde_json::Value> for Copying {
    type Error = String;

    fn try_from(json: serde_json::Value) -> Result<Self, String> {
        let mut all = [Self::No, Self::Yes, Self::Undo].into_iter();
        all.find(|&copying| serde_json::Value::from(copying) == json)
            .ok_or_else(|| format!("copy must be true, false or \"undo\", not {json}"))
    }
}

impl From<Copying> for serde_json::Value {
    fn from(copying: Copying) -> Self {
        match copying {
            Copying::No => false.into(),
            Copying::Yes => true.into(),
            Copying::Undo => "undo".into(),
        }
    }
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
    /// The values that each of `numbers` may have in a name. The first is index 0 of its axis.
    pub ranges: Vec<RangeInclusive<usize>>,
}

impl End {
    fn new(templates: Vec<Template>, numbers: Vec<String>, written: &MapRule) -> Self {
        let range = |word: &String| {
            let given = |all: &Option<BTreeMap<String, usize>>| all.as_ref()?.get(word).copied();
            match (given(&written.start), given(&written.sizes)) {
                (Some(first), Some(count)) => first..=first.saturating_add(count - 1),
                (first, _) => first.unwrap_or(0)..=usize::MAX,
            }
        };
        Self { templates, ranges: numbers.iter().map(range).collect(), numbers }
    }

    /// Takes the numbers out of what a name has matched, as indices. `None` if one is out of range.
    pub fn take_indices(&self, matched: &mut Bindings<'_>) -> Option<Dims> {
        let index = |(word, range): (&String, &RangeInclusive<usize>)| {
            // A number that is too large to hold leaves gaps below it like any other.
            let number = matched.remove(word.as_str())?.parse().unwrap_or(usize::MAX);
            range.contains(&number).then(|| number - range.start())
        };
        self.numbers.iter().zip(&self.ranges).map(index).collect()
    }

    /// The `part`th name of the list, for the leaf at these indices.
    pub fn name(&self, part: usize, carried: &Bindings<'_>, indices: &[usize]) -> String {
        let numbers =
            self.ranges.iter().zip(indices).map(|(all, &i)| all.start().saturating_add(i));
        let digits: Vec<_> = numbers.map(|number| number.to_string()).collect();
        let mut bindings = carried.clone();
        bindings.extend(self.numbers.iter().zip(&digits).map(|(word, text)| (&**word, &**text)));
        self.templates[part].format(&bindings)
    }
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
        inverse.copy = match self.written.copy {
            Copying::No => Copying::No,
            Copying::Yes => Copying::Undo,
            Copying::Undo => Copying::Yes,
        };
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
        let mut known = BTreeSet::new();
        if let Some(pattern) = &pattern {
            check_sides(written, pattern, &stacked, &unstacked)?;
            known.extend(axes::factors(&pattern.left).chain(axes::factors(&pattern.right)));
        }
        known.remove(ELLIPSIS);
        let mut started = written.start.iter().flat_map(BTreeMap::keys);
        if let Some(word) = started.find(|word| !numbers.contains(word)) {
            return Err(format!("has a start for {word}, which neither stacks nor unstacks"));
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
        let sources = End::new(sources, stacked, written);
        let targets = End::new(targets, unstacked, written);
        Ok(Self { written: written.clone(), sources, targets, pattern, scaling })
    }

    /// One of its sources, as it is written.
    pub fn source_name(&self, part: usize) -> &str {
        &self.written.source.all()[part]
    }
}

fn check_sides(
    written: &MapRule,
    pattern: &Pattern,
    stacked: &[String],
    unstacked: &[String],
) -> Result<(), String> {
    for (words, side, name) in
        [(stacked, &pattern.left, "left"), (unstacked, &pattern.right, "right")]
    {
        if let Some(word) = words.iter().find(|word| !side.iter().any(|group| group.has(word))) {
            return Err(format!(
                "has {{{word}}} in only one name, so {word} must be in its axes, on the {name}"
            ));
        }
    }
    for axis in pattern.one_sided() {
        let fault = format!("has the axis {axis} on only one side of \"->\"");
        if axis == ELLIPSIS || written.join.as_deref() == Some(axis) {
            return Err(fault);
        }
        if !written.sizes.as_ref().is_some_and(|sizes| sizes.contains_key(axis)) {
            return Err(format!("{fault}. To repeat along it, give its length in sizes"));
        }
    }
    Ok(())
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
