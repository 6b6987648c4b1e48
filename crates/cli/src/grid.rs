//! Draws how a stored array was split, and who held each part.

use std::ops::Range;

use serde_json::{Value as Json, json};
use shardkeep::Region;
use shardkeep::engine::format::native::SavedSharding;
use shardkeep::engine::format::printable;
use shardkeep::engine::{Source, Split};

/// Columns of the terminal past which the grid goes on below.
const WIDTH: usize = 100;
/// Runs of process numbers that a cell lists.
const MOST_RUNS: usize = 4;

pub struct Grid {
    shape: Vec<usize>,
    split: Split,
}

impl Grid {
    pub fn of(source: &Source, array: usize) -> Self {
        Self { shape: source.contents().arrays[array].shape.to_vec(), split: source.layout(array) }
    }

    /// Parts along each axis.
    pub fn counts(&self) -> Vec<usize> {
        (0..self.shape.len()).map(|axis| self.count(axis)).collect()
    }

    /// As the saving program wrote it.
    pub fn sharding(&self) -> Option<String> {
        self.split.sharding.as_ref().map(SavedSharding::to_string)
    }

    /// The sharding, or failing that the number of parts, fit for a terminal.
    pub fn summary(&self) -> Option<String> {
        let counts = || Vec::from_iter(self.counts().iter().map(usize::to_string)).join(" x ");
        let parts = || (self.parts() > 1).then(|| counts() + " parts");
        self.sharding().as_deref().map(printable).or_else(parts)
    }

    fn count(&self, axis: usize) -> usize {
        self.shape[axis].div_ceil(self.split.shard[axis].max(1)).max(1)
    }

    fn range(&self, axis: usize, index: usize) -> Range<usize> {
        let length = self.split.shard[axis];
        index * length..self.shape[axis].min((index + 1) * length)
    }

    /// The processes that held a part, ascending. Empty if that is not known.
    fn holders(&self, part: usize) -> Vec<u32> {
        let is_known = self.split.holders.len() == self.parts();
        let mut holders = if is_known { self.split.holders[part].clone() } else { Vec::new() };
        holders.sort_unstable();
        holders.dedup();
        holders
    }

    pub fn parts(&self) -> usize {
        self.counts().iter().product()
    }

    /// How far apart the numbers of neighbours along `axis` are.
    fn stride(&self, axis: usize) -> usize {
        self.counts()[axis + 1..].iter().product()
    }

    fn index(&self, part: usize, axis: usize) -> usize {
        part / self.stride(axis) % self.count(axis)
    }

    fn region(&self, part: usize) -> Region {
        Region::new((0..self.shape.len()).map(|axis| self.range(axis, self.index(part, axis))))
    }

    pub fn json(&self) -> Json {
        let part = |part| {
            let ranges: Vec<_> = self.region(part).ranges().map(|r| [r.start, r.end]).collect();
            json!({"ranges": ranges, "processes": self.holders(part)})
        };
        (0..self.parts()).map(part).collect()
    }

    /// One panel for each part of the axes that are not drawn.
    pub fn draw(&self) -> Vec<String> {
        // The last two axes that are split are drawn, or else the leading ones.
        let mut axes: Vec<_> = (0..self.shape.len()).collect();
        axes.sort_by_key(
            |&axis| if self.count(axis) > 1 { -1 - axis as isize } else { axis as isize },
        );
        axes.truncate(2);
        axes.sort_unstable();
        let across = axes.last().copied();
        let down = (axes.len() == 2).then(|| axes[0]);
        let is_corner = |&part: &usize| axes.iter().all(|&axis| self.index(part, axis) == 0);
        let mut lines = Vec::new();
        for corner in (0..self.parts()).filter(is_corner) {
            lines.push(String::new());
            if self.shape.len() > 2 {
                let label = |(axis, range)| match Some(axis) {
                    axis if axis == down => "rows".into(),
                    axis if axis == across => "columns".into(),
                    _ => span(&range),
                };
                let axes: Vec<_> = self.region(corner).ranges().enumerate().map(label).collect();
                lines.push(format!("[{}]", axes.join(", ")));
            }
            lines.extend(self.panel(corner, down, across));
        }
        lines
    }

    fn panel(&self, corner: usize, down: Option<usize>, across: Option<usize>) -> Vec<String> {
        let labels = |axis: Option<usize>| match axis {
            Some(axis) => (0..self.count(axis))
                .map(|i| (span(&self.range(axis, i)), i * self.stride(axis)))
                .collect(),
            None => vec![(String::new(), 0)],
        };
        let rows: Vec<_> = labels(down);
        let columns: Vec<_> = labels(across);
        let cells = rows
            .iter()
            .flat_map(|row| columns.iter().map(|c| self.cell(corner + row.1 + c.1).len()));
        let width = cells.chain(columns.iter().map(|column| column.0.len())).max().unwrap_or(0);
        let margin = rows.iter().map(|row| row.0.len()).max().unwrap_or(0);
        let mut lines = Vec::new();
        for band in columns.chunks((WIDTH.saturating_sub(margin + 2) / (width + 3)).max(1)) {
            let line = |label: &str,
                        [left, between, right]: [&str; 3],
                        cell: &dyn Fn(&(String, usize)) -> String| {
                let cells: Vec<_> =
                    band.iter().map(|column| format!("{:^width$}", cell(column))).collect();
                let line = format!("{label:>margin$} {left}{}{right}", cells.join(between));
                line.trim_end().to_owned()
            };
            let rule = |joints| line("", joints, &|_| "─".repeat(width));
            lines.push(line("", ["  ", "   ", ""], &|column| column.0.clone()));
            for (i, (label, offset)) in rows.iter().enumerate() {
                lines.push(rule(if i == 0 {
                    ["┌─", "─┬─", "─┐"]
                } else {
                    ["├─", "─┼─", "─┤"]
                }));
                lines.push(line(label, ["│ ", " │ ", " │"], &|column| {
                    self.cell(corner + offset + column.1)
                }));
            }
            lines.push(rule(["└─", "─┴─", "─┘"]));
        }
        lines
    }

    fn cell(&self, part: usize) -> String {
        let holders = self.holders(part);
        let run = |run: &[u32]| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        };
        let runs: Vec<_> = holders.chunk_by(|a, b| a + 1 == *b).map(run).collect();
        match (holders.len(), runs.len()) {
            (0, _) => format!("part {part}"),
            (1, _) => format!("process {}", runs[0]),
            (_, ..=MOST_RUNS) => format!("processes {}", runs.join(",")),
            (count, _) => format!("{count} processes from {}", holders[0]),
        }
    }
}

fn span(range: &Range<usize>) -> String {
    format!("{}:{}", range.start, range.end)
}
