//! `shardkeep show`.

use std::path::PathBuf;

use serde_json::{Value as Json, json};
use shardkeep::engine::format::native::Metrics;
use shardkeep::engine::format::{ListedLeaf, list_leaves, printable};
use shardkeep::engine::{During, Source, select};
use shardkeep::{Error, Format, Result, Tree};

use crate::exit::{self, Outcome};
use crate::fold::fold;
use crate::grid::Grid;
use crate::hub::{self, Need};
use crate::options::{AbsentChunks, Memory, Selection};
use crate::session::{Opened, Session};
use crate::stats::{self, Stats};
use crate::text;

#[derive(clap::Args)]
pub struct Show {
    /// A checkpoint of any format, merged(BASE, ADAPTER), average(A, B, ...), or a run for its latest step
    path: PathBuf,
    #[command(flatten)]
    selection: Selection,
    /// Read the arrays, for their least and greatest finite elements and their NaNs and infinities
    #[arg(long)]
    stats: bool,
    /// List every leaf, and do not fold repeated layers into one line
    #[arg(long)]
    all: bool,
    /// Draw how the array of this name was split when it was saved
    #[arg(long, value_name = "LEAF", conflicts_with_all = ["select", "stats"])]
    grid: Option<String>,
    #[command(flatten)]
    absent_chunks: AbsentChunks,
    #[command(flatten)]
    memory: Memory,
}

struct Row<'a> {
    leaf: ListedLeaf<'a>,
    grid: Option<Grid>,
    stats: Option<Stats>,
    /// The NaNs and infinities that the save counted.
    nonfinite: Option<u64>,
}

impl Show {
    pub fn run(self, session: &Session) -> Outcome {
        // It must last as long as the source.
        let scratch;
        let mut headers = None;
        if hub::url(&self.path).is_some() && !self.stats {
            scratch = tempfile::tempdir().during_at("create", "a temporary folder")?;
            headers = session.fetch(&self.path, Need::Headers(scratch.path()))?;
        }
        let path = headers.as_ref().map_or(&self.path, |fetched| &fetched.path);
        let source = match session.open_or_list(path)? {
            Opened::Checkpoint(source) => match hub::url(&self.path) {
                Some(url) => source.with_place(printable(url)),
                None => source,
            },
            Opened::Run(run, steps) => {
                let latest = steps.values().next_back().map_or("", |entry| &entry.name);
                Source::open(&run.join(latest))?
            }
        };
        source.check_agreement(None)?;
        let source = self.absent_chunks.apply(source);
        let tree = select(&source.contents().tree, self.selection.globs(), &[])?;
        let mut listed = list_leaves(&tree, &source.contents().arrays);
        listed.retain(|leaf| leaf.node.is_leaf());
        if let Some(name) = &self.grid {
            return draw(session, &source, find(&listed, name)?);
        }
        let mut stats = Vec::new().into_iter();
        if self.stats {
            let arrays: Vec<_> = listed.iter().filter_map(|leaf| Some(leaf.numbers()?.0)).collect();
            let gather =
                |monitor: &_| stats::gather(&source, &arrays, self.memory.limit(), monitor);
            stats = session.watch("Reading", gather)?.into_iter();
        }
        let mut leaves = Vec::new();
        let counts = source.nonfinite_counts(&listed);
        for (leaf, nonfinite) in listed.into_iter().zip(counts) {
            let array = leaf.numbers().map(|(array, _)| array);
            let grid = array.map(|array| Grid::of(&source, array));
            leaves.push(Row { leaf, grid, stats: array.and_then(|_| stats.next()), nonfinite });
        }
        session.warn(&source);
        let metrics = source.metrics()?;
        session.print(
            || json(&source, &metrics, &leaves),
            || lines(&source, &metrics, &leaves, self.all),
        )?;
        Ok(exit::YES)
    }
}

fn nbytes(leaves: &[Row<'_>]) -> u64 {
    leaves.iter().map(|row| row.leaf.nbytes()).sum()
}

/// Only our own root says so. Of other formats it would take a look at every chunk.
fn stored_bytes(source: &Source) -> Option<u64> {
    (source.contents().format == Format::Shardkeep && !source.has_formulas())
        .then(|| source.stored_bytes().ok())?
}

fn json(source: &Source, metrics: &Metrics, leaves: &[Row<'_>]) -> Json {
    let contents = source.contents();
    json!({
        "path": source.place(),
        "format": contents.format.name(),
        "created": source.created().and_then(text::date),
        "nbytes": nbytes(leaves),
        "stored_bytes": stored_bytes(source),
        "metadata": text::tree_json(&contents.notes.metadata),
        "metrics": text::entries_json(metrics),
        "leaves": Vec::from_iter(leaves.iter().map(Row::json)),
    })
}

fn lines(source: &Source, metrics: &Metrics, leaves: &[Row<'_>], all: bool) -> Vec<String> {
    let contents = source.contents();
    let count = text::count(leaves.len(), "leaf", "leaves");
    let size = text::size(nbytes(leaves));
    let mut summary = format!("{}: {}, {count}, {size}", source.place(), contents.format);
    summary.extend(stored_bytes(source).map(|bytes| format!(" ({} stored)", text::size(bytes))));
    summary.extend(source.created().and_then(text::date).map(|date| format!(", saved {date}")));
    let mut lines = vec![summary];
    if !contents.notes.metadata.children().is_empty() {
        lines.push(format!("metadata: {}", text::json(&text::tree_json(&contents.notes.metadata))));
    }
    if !metrics.is_empty() {
        lines.push(format!("metrics: {}", text::assignments(metrics)));
    }
    let headings =
        ["name", "type", ">size", ">min", ">max", ">nan", ">inf", ">nonfinite", "sharding"];
    lines.push(String::new());
    let rows = leaves.iter().map(Row::cells).collect();
    lines.extend(text::table(&headings, &if all { rows } else { fold(rows) }));
    lines
}

impl Row<'_> {
    fn json(&self) -> Json {
        let mut fields = json!({
            "name": self.leaf.name,
            "dtype": self.leaf.kind(),
            "shape": self.leaf.shape(),
            "nbytes": self.leaf.nbytes(),
            "nonfinite": self.nonfinite,
        });
        if let Tree::Value(value) = self.leaf.node {
            fields["value"] = text::value_json(value);
        }
        if let Some(implementation) = self.leaf.prng() {
            fields["prng"] = implementation.into();
        }
        if let Some(grid) = &self.grid {
            fields["grid"] = grid.counts().into();
            fields["sharding"] = grid.sharding().into();
        }
        if let Some(Stats { range, nan, inf }) = self.stats {
            fields["min"] = range.map(|range| range.0.json()).into();
            fields["max"] = range.map(|range| range.1.json()).into();
            fields["nan"] = nan.into();
            fields["inf"] = inf.into();
        }
        fields
    }

    fn cells(&self) -> Vec<String> {
        let range = self.stats.and_then(|stats| stats.range);
        let cells = [
            Some(self.leaf.label()),
            Some(text::leaf(&self.leaf)),
            self.leaf.array.map(|_| text::size(self.leaf.nbytes())),
            range.map(|range| range.0.text()),
            range.map(|range| range.1.text()),
            self.stats.map(|stats| stats.nan.to_string()),
            self.stats.map(|stats| stats.inf.to_string()),
            text::unless_zero(self.nonfinite.filter(|_| self.stats.is_none())),
            self.grid.as_ref().and_then(Grid::summary),
        ];
        cells.map(Option::unwrap_or_default).into()
    }
}

/// The leaf that has `name`, as it is or as a terminal shows it.
fn find<'a>(listed: &'a [ListedLeaf<'a>], name: &str) -> Result<&'a ListedLeaf<'a>> {
    let named: Vec<_> =
        listed.iter().filter(|leaf| leaf.name == name || leaf.label() == name).collect();
    let why = match named[..] {
        [leaf] => return Ok(leaf),
        [] => match listed.iter().find(|leaf| leaf.name.contains(name)) {
            Some(near) => format!("names no leaf. One that is like it: {}", near.label()),
            None => "names no leaf. `shardkeep show` lists them.".into(),
        },
        _ => format!("is the name of {} leaves", named.len()),
    };
    Err(Error::mismatch(format!("{} {why}", printable(name))))
}

fn draw(session: &Session, source: &Source, leaf: &ListedLeaf<'_>) -> Outcome {
    let Some((array, info)) = leaf.numbers() else {
        return Err(Error::mismatch(format!("{} is no array: {}", leaf.label(), text::leaf(leaf))));
    };
    let grid = Grid::of(source, array);
    let json = || {
        json!({
            "name": leaf.name,
            "dtype": leaf.kind(),
            "shape": info.shape[..],
            "sharding": grid.sharding(),
            "parts": grid.json(),
        })
    };
    session.print(json, || {
        let parts = text::count(grid.parts(), "part", "parts");
        let title = format!("{}: {} in {parts}", leaf.label(), text::leaf(leaf));
        [title]
            .into_iter()
            .chain(grid.sharding().as_deref().map(printable))
            .chain(grid.draw())
            .collect()
    })?;
    Ok(exit::YES)
}
